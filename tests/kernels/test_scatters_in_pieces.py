"""Idle workers share sums, maxima and assignments of rows, without changing a bit."""

import numpy as np
import pytest
from many_cores import check_same_bits, piece_counts

import parallel_ad as pad
from parallel_ad.kernels import lookup
from parallel_ad.kernels.tiling import Tiles
from parallel_ad.native import IS_BUILT

pytestmark = pytest.mark.skipif(not IS_BUILT, reason="Only C makes pieces.")
BOTH_WAYS = pytest.mark.parametrize("run", [lambda f: f, pad.jit], ids=["eager", "jit"])
RNG = np.random.default_rng(0)


def picks_of(kind, count, rows):
    picks = RNG.integers(rows, size=count)
    if kind == "crowded":
        picks[::3] = rows - 1
    return np.sort(picks) if kind == "sorted" else picks


def folding(kernel, values, picks, given):
    def call():
        out = np.empty(given.shape, given.dtype)
        assert Tiles(kernel, [{}], cost=1e6).run_in_c((values, picks, given, out))
        return out

    return call


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("kind", ["random", "sorted", "crowded"])
@pytest.mark.parametrize("kernel", [lookup.add_rows, lookup.max_rows, lookup.put_rows])
@pytest.mark.parametrize(
    ("count", "width", "rows"),
    [
        (30_001, 1, 2999),
        (9001, 5, 701),
        (5001, 20, 90),
        (90_001, 1, 3),
        (150, 700, 7),
        (2100, 2, 50_000),
    ],
)
def test_any_table(count, width, rows, kernel, kind, dtype):
    values, given = (RNG.standard_normal((n, width)).astype(dtype) for n in (count, rows))
    values[count // 2, 0] = np.nan
    picks = picks_of(kind, count, rows)
    call = folding(kernel, values, picks, given)
    with np.errstate(invalid="ignore"):
        expected = kernel.definition(values.astype(float), picks, given.astype(float))
    tolerance = 1e-5 if dtype == "f4" else 1e-12
    np.testing.assert_allclose(check_same_bits(call), expected, tolerance, tolerance)
    assert piece_counts(call)


@pytest.mark.parametrize("dtype", ["?", "i4", "i8", "c8", "c16"])
def test_other_dtypes_in_a_batch_with_any_strides(dtype):
    values, given = (RNG.integers(3, size=(n, 2, 40)).astype(dtype).T for n in (3, 3))
    values, given = np.tile(values, (1, 1000, 1)), np.tile(given, (1, 50, 1))
    picks = RNG.integers(100, size=(40, 2000))
    call = folding(lookup.add_rows, values[:, ::-1], picks, given)
    expected = lookup.add_rows.definition(values[:, ::-1], picks, given)
    assert np.array_equal(check_same_bits(call), expected) and piece_counts(call)


def test_picks_outside_the_table_are_skipped():
    picks = RNG.integers(-500, 1500, size=40_000)
    call = folding(lookup.add_rows, np.ones((len(picks), 1)), picks, np.zeros((1000, 1)))
    inside = picks[(picks >= 0) & (picks < 1000)]
    assert np.array_equal(check_same_bits(call)[:, 0], np.bincount(inside))


def test_a_table_of_one_row_still_has_many_pieces():
    values, picks = np.full((400_000, 1), 0.1, "f4"), np.zeros(400_000, np.int64)
    call = folding(lookup.add_rows, values, picks, np.zeros((1, 1), "f4"))
    assert check_same_bits(call) == 40_000 and max(piece_counts(call)) >= 16


def test_two_workers_do_not_sort_narrow_rows():
    picks = picks_of("random", 100_000, 5000)
    call = folding(lookup.add_rows, np.ones((len(picks), 1)), picks, np.zeros((5000, 1)))
    assert not piece_counts(call, workers=2) and len(piece_counts(call, workers=16)) == 2


@BOTH_WAYS
@pytest.mark.parametrize("function", [pad.sparse.segment_sum, pad.sparse.segment_max])
def test_segments(function, run):
    data, ids = RNG.standard_normal((60_000, 2), np.float32), picks_of("random", 60_000, 3000)
    fold = run(lambda data: function(data, ids, 3000))
    check_same_bits(lambda: fold(data))
    assert piece_counts(lambda: fold(data))


@pytest.mark.parametrize("bad", [-1, 3000])
def test_many_ids_are_checked_without_a_copy(bad):
    ids = picks_of("random", 5000, 3000)
    assert lookup.placed(ids, 0, 3000) is ids
    ids[4000] = bad
    with pytest.raises(IndexError, match=f"index {bad} is not from 0 to 2999"):
        pad.sparse.segment_sum(np.ones(5000), ids, 3000)


@BOTH_WAYS
@pytest.mark.parametrize(("shape", "arrays"), [((3000,), 1), ((3000, 4), 1), ((60, 50), 2)])
def test_gradients_of_lookups(shape, arrays, run):
    index = tuple(RNG.integers(-n, n, size=70_000) for n in shape[:arrays])
    x, expected = np.zeros(shape, "f4"), np.zeros(shape)
    weights = RNG.standard_normal(x[index].shape, np.float32)
    np.add.at(expected, index, weights)
    gradient = run(pad.grad(lambda x: (x[index] * weights).sum()))
    np.testing.assert_allclose(check_same_bits(lambda: gradient(x)), expected, atol=1e-5)
    assert piece_counts(lambda: gradient(x))
