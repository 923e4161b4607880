import ctypes

import numpy as np
import pytest
import scipy.linalg
from scientific.checks import assert_batches, assert_close, assert_compiles_natively, both_ways
from scipy.linalg import cython_lapack

import parallel_ad as pad
from parallel_ad.backends.cpu.instructions.inner_loops import native_loop
from parallel_ad.kernels.factors import CALLING_LAPACK
from parallel_ad.kernels.kernel import KERNELS
from parallel_ad.kernels.lu import load_lapack

la = np.linalg
RNG = np.random.default_rng(0)
ROOTS = RNG.normal(size=(3, 11, 11))
STACK, B = ROOTS @ ROOTS.mT + np.eye(11), RNG.normal(size=(11, 2))
HERMITIAN = STACK + 0.05j * (ROOTS - ROOTS.mT)
WIDE_SIGNATURE = b"void (int64_t *, int64_t *)"
CALLS = {
    "cholesky": la.cholesky,
    "cho_solve": lambda a: pad.linalg.cho_solve(pad.linalg.cho_factor(a), B),
    "solve_triangular": lambda a: pad.linalg.solve_triangular(a, B, "T", unit_diagonal=False),
    "solve_banded": lambda a: pad.linalg.solve_banded(
        (1, 1), a[..., :3, :] + 30 * np.eye(3)[:, 1:2], B
    ),
    "solve": lambda a: la.solve(a, B),
    "lu_solve": lambda a: pad.linalg.lu_solve(pad.linalg.lu_factor(a), B),
    "det": lambda a: la.det(a / 8),
    "slogdet": lambda a: la.slogdet(a).logabsdet,
    "inv": la.inv,
    "expm": lambda a: pad.linalg.expm(a / -9),
    "eigvalsh": la.eigvalsh,
    "qr": lambda a: la.qr(a[..., :4]).Q,
    "svdvals": lambda a: la.svdvals(a[..., :4]),
}


@pytest.mark.parametrize("name", CALLS)
def test_values_and_gradients_run_without_python_and_batch(name):
    both = pad.value_and_grad(lambda a: np.sin(CALLS[name](a)).sum())
    assert_compiles_natively(both, STACK)
    assert_batches(both, STACK)


@pytest.mark.parametrize("name", CALLS)
def test_complex_matrices_run_without_python(name, no_generated_code):
    both = pad.value_and_grad(lambda a: np.sin(abs(CALLS[name](a))).sum())
    assert_compiles_natively(both, HERMITIAN)


@both_ways
@pytest.mark.parametrize("function", [la.cholesky, la.inv, la.det, la.slogdet, la.eigvalsh, la.qr])
def test_complex_matrices_in_any_layout_give_what_numpy_gives(function, run):
    for a in HERMITIAN.mT, HERMITIAN[::-1, ::-2, ::-2], HERMITIAN.astype(np.complex64):
        tolerance = 1e3 * np.finfo(a.dtype).eps
        assert_close(run(function)(pad.Tensor(a)), function(a), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("function", [la.eigh, la.svd, lambda a: la.qr(a[..., :3], "complete")])
def test_whole_decompositions_run_without_python(function):
    assert_compiles_natively(function, STACK)


def test_a_solve_and_a_log_determinant_share_their_factors():
    step = pad.jit(pad.grad(lambda a: la.solve(a, B).sum() + la.slogdet(a).logabsdet))
    assert str(step.plan(STACK[0])).count("lu_factor") == 1


@both_ways
@pytest.mark.parametrize(
    "function", [la.cholesky, la.inv, la.det, la.slogdet, la.eigvalsh, la.svdvals]
)
def test_any_layout_and_single_precision_give_what_numpy_gives(function, run):
    for a in STACK.mT, STACK[::-1, ::-2, ::-2], STACK.astype(np.float32):
        assert_close(run(function)(pad.Tensor(a)), function(a), rtol=1e3 * np.finfo(a.dtype).eps)


@both_ways
@pytest.mark.parametrize(
    ("function", "bad", "message"),
    [
        (la.cholesky, -1.0, "not positive definite"),
        (la.inv, 0.0, "Singular"),
        (lambda a: la.solve(a, B), 0.0, "Singular"),
        (lambda a: pad.linalg.solve_triangular(a, B), 0.0, "Singular"),
        (lambda a: pad.linalg.solve_banded((0, 1), a[..., :2, :], B), 0.0, "Singular"),
        (la.svdvals, np.nan, "did not converge"),
    ],
)
def test_one_bad_matrix_in_a_later_call_raises(function, bad, message, run):
    function = run(function)
    function(pad.Tensor(STACK))
    with pytest.raises(la.LinAlgError, match=message):
        function(pad.Tensor(STACK * np.array([1, bad, 1])[:, None, None]))


def test_a_determinant_survives_a_partial_product_that_overflows():
    assert_close(la.det(pad.Tensor(np.diag([1e200, 1e200, -1e-200, 1e-200]))), -1.0)


def test_an_infinity_gives_singular_values_of_nan():
    assert np.isnan(la.svdvals(pad.Tensor([[np.inf, 1], [2, 3]])).data).all()


@pytest.mark.parametrize("function", [pad.linalg.sqrtm, pad.linalg.expm, pad.linalg.block_diag])
def test_matrix_functions_batch(function):
    assert_batches(pad.grad(lambda a: np.sin(function(a)).sum()), STACK[:, :3, :3] / 9)


def test_a_root_has_a_gradient_where_eigenvalues_repeat():
    gradient = pad.grad(lambda a: (pad.linalg.sqrtm(a) * ROOTS[0]).sum())(4 * np.eye(11))
    assert_close(gradient, ROOTS[0] / 4)


def test_a_real_matrix_with_a_complex_root_is_refused():
    with pytest.raises(la.LinAlgError, match="astype"):
        pad.linalg.sqrtm(np.diag([1.0, -1.0]))
    assert_close(pad.linalg.sqrtm(np.diag([1, -1 + 0j])), scipy.linalg.sqrtm(np.diag([1.0, -1.0])))


def test_a_lapack_with_64_bit_integers_is_reached_only_through_its_wrappers(monkeypatch):
    def results():
        gradients = [pad.value_and_grad(lambda a, f=f: np.sin(f(a)).sum()) for f in CALLS.values()]
        return [run(STACK) for both in gradients for run in (both, pad.jit(both))]

    expected = results()
    new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)
    # To call this address would crash.
    wide = new_capsule(("PyCapsule_New", ctypes.pythonapi))(1, WIDE_SIGNATURE, None)
    routines = dict.fromkeys(cython_lapack.__pyx_capi__, wide)
    monkeypatch.setattr(cython_lapack, "__pyx_capi__", routines)
    for name in CALLING_LAPACK:
        monkeypatch.setattr(KERNELS[name], "ufunc", KERNELS[name].ufunc)  # To have it put back.
    try:
        load_lapack.__wrapped__()
        native_loop.cache_clear()
        assert not any(KERNELS[name].ufunc for name in CALLING_LAPACK)
        for found, wanted in zip(results(), expected, strict=True):
            assert_close(found, wanted, rtol=1e-7)
    finally:
        native_loop.cache_clear()
