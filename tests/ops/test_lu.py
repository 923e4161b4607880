import itertools

import numpy as np
import pytest
import scipy.linalg
from ops.edges import both_ways

import parallel_ad as pad
from parallel_ad.linalg import lu_factor, lu_solve
from parallel_ad.testing import check_grads

BATCHES = [((), ()), ((0,), (0,)), ((2,), (2,)), ((), (2,)), ((2,), ()), ((2, 1), (3,))]
SIZES = [(n, columns) for n in (5, 3, 0) for columns in (0, 1, 6)]


def random(shape, dtype=float, seed=0):
    real, imag = np.random.default_rng(seed).normal(size=(2, *shape))
    return (real + 1j * imag if np.dtype(dtype).kind == "c" else real).astype(dtype)


def needing_swaps(batch, n, dtype=float):
    return np.roll(random((*batch, n, n), dtype) + 6 * np.eye(n, dtype=dtype), 1, axis=-2)


@pytest.mark.parametrize("dtype", [float, complex])
@pytest.mark.parametrize("trans", range(3))
@pytest.mark.parametrize(("a_batch", "b_batch"), BATCHES, ids=str)
def test_lu_solve(a_batch, b_batch, trans, dtype):
    for n, columns in SIZES:
        a, b = needing_swaps(a_batch, n, dtype), random((*b_batch, n, columns), dtype, seed=1)
        factors, pivots = lu_factor(a)
        expected = np.linalg.solve([a, a.mT, a.conj().mT][trans], b)
        np.testing.assert_allclose(lu_solve((factors, pivots), b, trans), expected, atol=1e-12)

        def from_factors(factors, b, pivots=pivots):
            return lu_solve((factors, pivots), b, trans)

        def from_matrix(a, b):
            return lu_solve(lu_factor(a), b, trans)

        for function, first in ((from_factors, factors), (from_matrix, a)):
            check_grads(function, (first, b), order=2 if n == 3 else 1)
            both = pad.vjp(function, first, b)[1](expected)
            for position in range(2):
                inputs = [first, b]
                inputs[position] = alone = pad.Parameter(inputs[position])
                function(*inputs).backward(expected)
                np.testing.assert_array_equal(alone.grad, both[position])


@pytest.mark.parametrize("dtype", [float, complex, np.float32])
@pytest.mark.parametrize(
    ("batch", "n"), list(itertools.product([(), (0,), (2,)], [5, 3, 0])), ids=str
)
def test_lu_factor(batch, n, dtype):
    a = needing_swaps(batch, n, dtype)
    factors, pivots = lu_factor(a)
    assert (factors.shape, factors.dtype, pivots.shape) == (a.shape, dtype, a.shape[:-1])
    for index in np.ndindex(batch if n else (0,)):
        expected, expected_pivots = scipy.linalg.lu_factor(a[index])
        np.testing.assert_allclose(factors[index], expected, atol=1e-5)
        np.testing.assert_array_equal(pivots[index], expected_pivots)
    check_grads(lu_factor, (a,))


@pytest.mark.parametrize("trans", range(3))
@pytest.mark.parametrize(("a_dtype", "b_dtype"), [(float, complex), (complex, float), ("f", "d")])
def test_mixed_dtypes(a_dtype, b_dtype, trans):
    a, b = needing_swaps((), 3, a_dtype), random((3,), b_dtype)
    check_grads(lambda a, b: lu_solve(lu_factor(a), b, trans), (a, b))


@both_ways
@pytest.mark.parametrize("trans", range(3))
@pytest.mark.parametrize("dtype", [float, complex])
def test_solving_skips_the_rule_of_the_factorisation(monkeypatch, dtype, trans, compiled):
    a, b = needing_swaps((2,), 4, dtype), random((4, 2), dtype)

    def loss(a, detour):
        factors, pivots = lu_factor(a)
        return np.sin(lu_solve((factors * 1 if detour else factors, pivots), b, trans)).real.sum()

    expected = pad.grad(loss)(a, True)
    monkeypatch.setattr("parallel_ad.ops.lu._unit_lower", lambda _: pytest.fail("It is cubic."))
    gradient = pad.jit(pad.grad(loss)) if compiled else pad.grad(loss)
    gradient(a[::-1, ::-1].copy(), False)
    np.testing.assert_allclose(gradient(a, False), expected, atol=1e-12)


def test_the_shortcut_is_not_taken_with_other_pivots():
    others = np.arange(3, dtype=np.int32)
    check_grads(lambda a: lu_solve((lu_factor(a)[0], others), np.ones(3)), (needing_swaps((), 3),))


def test_factors_that_are_both_solved_with_and_used():
    def function(a, b):
        pair = lu_factor(a)
        return lu_solve(pair, lu_solve(pair, b), 1), pair[0]

    check_grads(function, (needing_swaps((), 4), random((4,))))


@pytest.mark.parametrize(
    ("pivots", "message"),
    [
        ([0, 1, 3], "from 0 to 2"),
        ([-1, 1, 2], "from 0 to 2"),
        ([2**32, 1, 2], "from 0 to 2"),
        ([0, 1], "do not fit"),
        ([0.0, 1.0, 2.0], "must be integers"),
    ],
)
def test_bad_pivots(pivots, message):
    with pytest.raises((TypeError, ValueError), match=message):
        lu_solve((pad.Parameter(np.eye(3)), pivots), np.ones(3))


def test_bad_pivots_in_a_replay():
    solve = pad.jit(lambda pivots, b: lu_solve((np.eye(3), pivots), b))
    solve(np.arange(3, dtype=np.int32), np.ones(3))
    with pytest.raises(ValueError, match="pivots"):
        solve(np.array([0, 1, 1000], np.int32), np.ones(3))


def test_other_bad_arguments():
    pair = lu_factor(np.eye(3))
    with pytest.raises(ValueError, match="square"):
        lu_factor(np.ones((2, 3)))
    with pytest.raises(ValueError, match="trans must be"):
        lu_solve(pair, np.ones(3), trans=3)
    with pytest.raises(ValueError, match="does not fit"):
        lu_solve(pair, np.ones((2, 3)))
    with pytest.warns(RuntimeWarning, match="singular"):
        lu_factor(np.ones((2, 2)))
