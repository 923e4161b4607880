"""The matrix exponential, and the derivatives of the determinant, in C and in generated code."""

import numpy as np
import pytest
import scipy.linalg
from scientific.checks import assert_close, assert_compiles_natively, needs_extension

import parallel_ad as pad
from parallel_ad.backends.cpu.codegen import fusion, machine
from parallel_ad.kernels import factors
from parallel_ad.linalg import expm
from parallel_ad.ops.determinants import Cofactors, CofactorSlope
from parallel_ad.testing import check_grads


def drawn(*shape, is_complex=False):
    real, imag = np.random.default_rng(shape).standard_normal((2, *shape))
    return real + 1j * imag if is_complex else real


@pytest.mark.parametrize("is_complex", [False, True])
@pytest.mark.parametrize("size", [1, 2, 3, 4, 5, 20])
def test_expm_and_its_gradient_agree_with_scipy_at_any_norm(size, is_complex):
    a, weights = drawn(2, size, size, is_complex=is_complex)
    for scale in 1e-9, 0.3, 20:
        slope = scipy.linalg.expm_frechet(scale * a.conj().T, weights.conj())[1]
        gradient = pad.grad(lambda a: (expm(a) * weights).real.sum())(scale * a)
        for found, expected in (expm(scale * a), scipy.linalg.expm(scale * a)), (gradient, slope):
            assert_close(found, expected, rtol=0, atol=1e-11 * abs(expected).max())


@needs_extension
@pytest.mark.parametrize("fast", [50.0, 1e9, 1e100])
def test_a_slow_rate_survives_beside_a_fast_one(fast):
    def remaining(slow):
        return expm(np.array([[-fast, 0], [fast, 0]]) - slow * np.diag([0, 1]))[1, 1]

    assert_close(pad.value_and_grad(remaining)(2.0), (np.exp(-2), -np.exp(-2)), 1e-13, 0)
    rotation = expm(np.array([[-300, fast], [-1 / fast, -300]]))
    assert_close(rotation[0], np.exp(-300) * np.array([np.cos(1), fast * np.sin(1)]), 1e-12, 0)


def test_expm_keeps_what_is_not_finite_to_its_own_matrix():
    with np.errstate(all="ignore"):
        found = expm(np.array([np.diag([-np.inf, 1000]), [[np.nan, 1], [1, 0]], [[0, 1], [0, 0]]]))
    assert_close(found, np.array([np.diag([0, np.inf]), np.full((2, 2), np.nan), [[1, 1], [0, 1]]]))


@pytest.mark.parametrize("is_complex", [False, True])
def test_expm_to_third_order_and_in_a_loop(is_complex, no_generated_code):
    def loss(a):
        steps = pad.scan(lambda y, t: (expm(a * t) @ y, y[0]), a[0], np.array([0.5, 2.0, 0.1]))
        return (abs(steps[1]) ** 2).sum()

    a = drawn(3, 3, is_complex=is_complex)
    check_grads(expm, (a,), order=3)
    assert_compiles_natively(pad.grad(lambda a: abs(pad.grad(loss)(a)).sum()), a)


@pytest.mark.parametrize("is_complex", [False, True])
@pytest.mark.parametrize("size", [1, 2, 3, 4, 6])
def test_derivatives_of_det_at_any_rank(size, is_complex, monkeypatch):
    def both(a, direction):
        return Cofactors.apply(a), CofactorSlope.apply(a, direction)

    left, right, direction = drawn(3, 10, size, size, is_complex=is_complex)
    kept = np.arange(size) < size - np.arange(10)[:, None, None] % 4
    a = np.where(kept, left, 0) @ right
    a[4], a[5, :, 0], a[6, 0, 0] = left[4] * np.logspace(0, -12, size), 0, np.inf
    with np.errstate(all="ignore"):
        expected = factors.cofactors.definition(a), factors.cofactor_slope.definition(a, direction)
        assert_close(both(a, direction), expected, atol=1e-9)
    monkeypatch.setattr(fusion, "REPAYING_CALLS", 1e30)
    compiled = pad.jit(both)
    assert_close(compiled(a, direction), expected, atol=1e-9)
    if machine.is_available() and size <= 4:
        assert "cofactor_slope(" not in (plan := compiled.plan(a, direction))
        assert "cofactors(" not in plan


@pytest.mark.skipif(not machine.is_available(), reason="llvmlite or the C extension is missing")
def test_the_hessians_of_small_elements_are_made_without_large_temporaries():
    def energy(x, shape):
        strain = x.reshape(4, 3).T @ shape + np.eye(3)
        return np.sum(strain * strain) / 2 + np.log(np.linalg.det(strain)) ** 2

    hessians, args = pad.vmap(pad.hessian(energy)), (drawn(1000, 12) / 30, drawn(1000, 4, 3))
    assert_compiles_natively(hessians, *args)
    plan = pad.jit(hessians).plan(*args)
    (kernel,) = {line for line in plan.splitlines() if "cofactor_slope" in line}
    assert "2 chain_matmul" in kernel or kernel.count("matmul") == 2  # The first and the last.


@pytest.mark.parametrize("function", [np.linalg.det, lambda a: np.linalg.slogdet(a)[1]])
def test_higher_derivatives_of_determinants_run_without_python(function, no_generated_code):
    assert_compiles_natively(pad.vmap(pad.hessian(function)), drawn(3, 5, 5))
    assert_compiles_natively(pad.jacobian(pad.hessian(function)), drawn(3, 3))
