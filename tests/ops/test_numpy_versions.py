"""What changed in NumPy 2.5 and 2.6. The reference is whichever NumPy is installed."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import parallel_ad as pad

newest = pytest.mark.skipif(np.lib.NumpyVersion(np.__version__) < "2.6.0", reason="NumPy 2.6")
both_ways = pytest.mark.parametrize(
    "run", [lambda function: function, pad.jit], ids=["eager", "jit"]
)
GAPPY = np.array([[3.0, 1.0, np.nan, 2.0], [0.0, 5.0, 4.0, -1.0]])


def assert_as_numpy(run, function, array):
    assert_array_equal(run(function)(pad.Tensor(array)).data, function(array), strict=True)


@both_ways
@pytest.mark.parametrize("dtype", [np.float32, np.int8])
def test_a_number_in_an_outer_product_is_promoted_as_numpy_does(run, dtype):
    assert_as_numpy(run, lambda x: np.multiply.outer(2, x), np.arange(3, dtype=dtype))
    assert_as_numpy(run, lambda x: np.add.outer(x, 0.5), np.arange(3, dtype=dtype))


def test_an_int_that_is_added_in_place_takes_the_targets_dtype():
    counts = pad.Tensor(np.array([2**60 + 1], np.uint64))
    np.add.at(counts, [0, 0], 1)
    assert counts.data.tolist() == [2**60 + 3]
    with pytest.raises(OverflowError, match="300"):
        np.add.at(pad.Tensor(np.zeros(1, np.int8)), [0], 300)


@both_ways
def test_the_samples_between_equal_infinities_are_infinite(run):
    assert run(lambda x: np.linspace(x, x, 3))(pad.Tensor(np.inf)).data.tolist() == [np.inf] * 3


@newest
@both_ways
def test_descending_orders_leave_nan_last(run):
    assert_as_numpy(run, lambda x: np.sort(x, descending=True), GAPPY)
    assert_as_numpy(run, lambda x: np.argsort(x, descending=True), GAPPY)
    assert_as_numpy(run, lambda x: np.partition(x, 1, descending=True), GAPPY)
    assert_as_numpy(run, lambda x: np.argpartition(x, 1, descending=True), GAPPY)


@newest
@both_ways
@pytest.mark.parametrize("mode", ["largest", "smallest"])
@pytest.mark.parametrize("array", [GAPPY, np.int8([5, -128, 127, 0]), np.uint8([0, 255, 7, 1])])
def test_top_k_orders_nan_and_the_ends_of_the_integers(run, mode, array):
    for k in 0, 2, 4:
        assert_as_numpy(run, lambda x, k=k: np.top_k(x, k, mode=mode)[0], array)
        assert_as_numpy(run, lambda x, k=k: np.top_k(x, k, mode=mode)[1], array)


@newest
@pytest.mark.parametrize(("k", "mode"), [(-1, "largest"), (5, "largest"), (1, "most")])
def test_top_k_refuses_bad_settings(k, mode):
    with pytest.raises(ValueError, match="top_k"):
        np.top_k(pad.Tensor(GAPPY), k, mode=mode)


def test_i0_is_finite_for_as_long_as_it_fits():
    x = np.array([1.0, -710, 713, 714, np.inf, -np.inf])
    expected = [1.26606588, 3.34533456e306, 6.70512826e307, np.inf, np.inf, np.inf]
    with np.errstate(over="ignore"):
        for found in np.i0(pad.Tensor(x)).data, pad.jit(np.i0)(x):
            np.testing.assert_allclose(found, expected, rtol=1e-8)
    np.testing.assert_allclose(pad.grad(np.i0)(-710.0), -3.34533456e306 * (1 - 1 / 1420), rtol=1e-6)
