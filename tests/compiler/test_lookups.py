"""Indexing with integer arrays under jit, against NumPy."""

import numpy as np
import pytest
from ways import replayed

import parallel_ad as pad
from parallel_ad.native import IS_BUILT

ARRAY_SHAPES = [(), (3,), (1,), (2, 1), (2, 3)]


def random_index(rng, shape):
    """At least one array, among integers, slices, new axes and perhaps an ellipsis."""
    kinds = rng.integers(4, size=len(shape))
    kinds[rng.integers(len(shape))] = 0
    items = []
    for length, kind in zip(shape, kinds, strict=True):
        array = rng.integers(-length, length, ARRAY_SHAPES[rng.integers(len(ARRAY_SHAPES))])
        stepped = slice(int(rng.integers(length)), None, int(rng.choice([-1, 1, 2])))
        array = array.astype(rng.choice([np.int64, np.int32, np.int8]))
        items.append([array, int(rng.integers(length)), slice(None), stepped][kind])
    if rng.random() < 0.4:
        start = stop = rng.integers(len(items) + 1)
        while stop < len(items) and kinds[stop]:
            stop += 1
        items[start:stop] = [...]
    for _ in range(rng.integers(2)):
        items.insert(rng.integers(len(items) + 1), None)
    return tuple(items)


@pytest.mark.parametrize("seed", range(8))
def test_any_index_gives_numpys_values_and_their_gradient(seed):
    rng = np.random.default_rng(seed)
    for _ in range(60):
        shape = rng.integers(1, 6, size=rng.integers(1, 5))
        axes = rng.permutation(len(shape)) if rng.random() < 0.3 else range(len(shape))
        x = rng.random(shape).astype(rng.choice([np.float32, np.float64]))
        index = random_index(rng, x.transpose(axes).shape)
        picked = x.transpose(axes)[index]
        weights = rng.random(picked.shape).astype(x.dtype)

        def loss(x, weights, axes=axes, index=index):
            y = x.transpose(axes)[index]
            return (y * weights).sum(), y

        (_, y), gradient = replayed(pad.jit(pad.value_and_grad(loss, has_aux=True)), x, weights)
        expected = np.zeros_like(x)
        np.add.at(expected.transpose(axes), index, weights)
        np.testing.assert_array_equal(y, picked, strict=True, err_msg=str(index))
        np.testing.assert_allclose(gradient, expected, rtol=1e-5, err_msg=str(index))


def factorisation(u, v, rows, columns):
    return np.tanh((u[rows] * v[:, columns].T).sum(axis=1)).sum() + (u[1:] * u[:-1]).sum()


def test_large_lookups_follow_their_indices_with_the_same_bits_on_any_workers():
    rng = np.random.default_rng(0)
    eager = pad.grad(factorisation, (0, 1))
    compiled, tables = pad.jit(eager), (rng.random((300, 33)) / 5, rng.random((33, 200)))
    for _ in range(2):
        arguments = *tables, *rng.integers(-200, 200, size=(2, 5001))
        with pad.Engine(1):
            serial = compiled(*arguments)
        with pad.Engine(3):
            for one, many, wanted in zip(
                serial, compiled(*arguments), eager(*arguments), strict=True
            ):
                np.testing.assert_array_equal(many, one)
                np.testing.assert_allclose(many, wanted, rtol=1e-11)
    if IS_BUILT:
        assert "Python" not in compiled.plan(*arguments)


@pytest.mark.parametrize("bad", [40, -41, 2**62, -(2**63)])
@pytest.mark.parametrize("count", [3, 20_000])
def test_an_index_out_of_range_is_named_and_changes_no_gradient(bad, count):
    table, rows = pad.Parameter(np.ones((40, 16))), np.zeros(count, np.int64)
    step = pad.jit(lambda rows: table[rows].sum().backward())
    with pad.Engine(2):
        for message in "out of bounds", "not from -40 to 39":  # Followed, and then replayed.
            with pytest.raises(IndexError, match=f"index {bad} is {message}"):
                step(np.append(rows[1:], bad))
            replayed(step, rows)
    assert table.grad.sum() == 6 * count * 16
