"""Large factorisations and solves go in blocks, which idle workers share without changing a bit."""

import numpy as np
import pytest
import scipy.linalg
from many_cores import check_same_bits, engine_with_cores, piece_counts

import parallel_ad as pad
from parallel_ad.kernels import lu
from parallel_ad.native import IS_BUILT
from parallel_ad.ops.definite import DefiniteInverse

pytestmark = pytest.mark.skipif(not IS_BUILT, reason="Only C makes pieces.")
DTYPES = pytest.mark.parametrize("dtype", ["f4", "f8"])
BOTH_WAYS = pytest.mark.parametrize("run", [lambda f: f, pad.jit], ids=["eager", "jit"])
la = np.linalg


def draw(dtype, *shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def definite(dtype, *shape):
    x = draw(dtype, *shape, shape[-1])
    return (x + x.mT) / (8 * shape[-1] ** 0.5) + np.eye(shape[-1], dtype=dtype)


def general(dtype, *shape):
    """Well conditioned, but its rows must be swapped."""
    a = definite(dtype, *shape) + draw(dtype, *shape, shape[-1]) / shape[-1]
    return a[..., np.random.default_rng(0).permutation(shape[-1]), :]


def inverse_of(factor):
    return DefiniteInverse.apply(factor, factor)


def check(function, arrays, expected, rounds=1):
    def call():
        return function(*map(pad.Tensor, arrays))

    found = np.asarray(check_same_bits(call))
    assert found.dtype == arrays[0].dtype
    np.testing.assert_allclose(found, expected, atol=200 * np.finfo(found.dtype).eps)
    assert len(piece_counts(call)) >= rounds


@pytest.mark.parametrize(
    ("n", "order", "dtype"), [(283, "C", "f4"), (334, "F", "f8"), (803, "C", "f8")]
)
def test_cholesky_and_its_inverse_read_only_the_lower_triangle(n, order, dtype):
    a, above = definite(dtype, n), np.triu(np.full((n, n), np.nan, dtype), 1)
    factor = la.cholesky(a)
    check(la.cholesky, [np.asarray(a + above, order=order)], factor, rounds=4)
    check(inverse_of, [np.asarray(factor + above, order=order)], la.inv(a))


@DTYPES
@pytest.mark.parametrize("n", [331, 384])
def test_lu_and_what_is_made_of_it(n, dtype):
    a = general(dtype, n)
    factors, pivots = scipy.linalg.lu_factor(a)
    check(lambda a: pad.linalg.lu_factor(a)[0], [a], factors, rounds=3)
    assert np.array_equal(pad.linalg.lu_factor(a)[1], pivots)
    check(la.inv, [a], la.inv(a), rounds=4)
    a = a / np.exp(la.slogdet(a).logabsdet / n)
    check(la.det, [a], la.det(a), rounds=3)


@pytest.mark.parametrize("trans", [0, 1])
@pytest.mark.parametrize(
    ("n", "columns", "dtype"),
    [(131, 1401, "f4"), (405, 131, "f8"), (1301, 7, "f8"), (2101, 1, "f4")],
)
def test_solves(n, columns, trans, dtype):
    a, b = general(dtype, n), draw(dtype, columns, n).T
    factors, pivots = scipy.linalg.lu_factor(a)
    expected = scipy.linalg.lu_solve((factors, pivots), b, trans)
    check(lambda x, b: pad.linalg.lu_solve((x, pivots), b, trans), [factors, b], expected)
    for lower in False, True:

        def solve(a, b, module=pad.linalg, lower=lower):
            return module.solve_triangular(a, b, trans, lower)

        check(solve, [factors, b], solve(factors, b, scipy.linalg))


def test_a_small_matrix_with_many_columns_is_shared_by_columns():
    a, b = general("f8", 64), draw("f8", 64, 4000)
    assert piece_counts(lambda: pad.jit(np.linalg.solve)(a, b))


def test_few_columns_are_shared_block_by_block():
    a, b = pad.Tensor(definite("f8", 1500)), draw("f8", 1500, 4)
    assert len(piece_counts(lambda: pad.linalg.solve_triangular(a, b))) >= 8


@pytest.mark.parametrize(
    "function",
    [la.cholesky, la.inv, la.det, la.eigvalsh, la.svdvals, lambda a: la.solve(a, a[0, 0] + 1)],
)
@pytest.mark.parametrize("shape", [(2, 400, 12), (1, 9, 130)])
def test_batches(function, shape):
    a = definite("f8", *shape)
    check(function, [a], function(a))


@BOTH_WAYS
def test_gradients(run):
    a, b = definite("f8", 200), draw("f8", 200, 40)

    def loss(a, b):
        density = pad.stats.multivariate_normal.logpdf(b[:, 0], b[:, 1], a)
        solved = la.solve(a, b) + pad.linalg.cho_solve(pad.linalg.cho_factor(a), b)
        return density + np.sin(solved).sum() + la.slogdet(a).logabsdet + np.sin(la.inv(a)).sum()

    both = run(pad.value_and_grad(loss))
    _, gradient = check_same_bits(lambda: both(a, b))
    assert len(piece_counts(lambda: both(a, b))) >= 12
    step = 1e-6 * draw("f8", 200, 200)
    slope = (both(a + step, b)[0] - both(a - step, b)[0]) / 2
    np.testing.assert_allclose((gradient * step).sum(), slope, rtol=1e-5)


@BOTH_WAYS
@pytest.mark.parametrize("place", [0, 150, 299])
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (la.cholesky, "not positive definite"),
        (la.inv, "Singular"),
        (lambda a: la.solve(a, a), "Singular"),
        (lambda a: pad.linalg.solve_triangular(a, a), "Singular"),
    ],
)
def test_a_zero_in_any_block_raises(function, message, place, run):
    a, function = definite("f8", 300), run(function)
    with engine_with_cores(16):
        function(pad.Tensor(a))
        a[place] = a[:, place] = 0
        with pytest.raises(la.LinAlgError, match=message):
            function(pad.Tensor(a))


def test_one_bad_matrix_in_a_shared_batch_raises():
    a = definite("f8", 900, 9)
    a[700] = -1
    with engine_with_cores(16), pytest.raises(la.LinAlgError, match="not positive definite"):
        la.cholesky(pad.Tensor(a))


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("function", [inverse_of, lambda a: pad.linalg.solve_triangular(a.T, a)])
def test_what_is_not_finite_spreads_alike_and_without_a_warning(function, bad):
    a = definite("f8", 250)
    a[120, 70] = bad
    with np.errstate(all="raise"):
        assert not np.isfinite(check_same_bits(lambda: function(pad.Tensor(a))).data).all()


@pytest.mark.parametrize(
    ("library", "single"),
    [({"internal_api": "mkl", "num_threads": 1}, False), ({"num_threads": 4}, True)],
)
def test_no_piece_calls_a_blas_that_could_start_threads(library, single, monkeypatch):
    monkeypatch.setattr(lu.blas, "describe", lambda: [{"internal_api": "openblas", **library}])
    one, many = pad.Tensor(definite("f8", 300)), pad.Tensor(definite("f8", 900, 9))
    assert bool(piece_counts(lambda: la.cholesky(one))) == single
    assert not piece_counts(lambda: la.cholesky(many))
