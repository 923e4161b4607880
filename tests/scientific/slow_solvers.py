"""Checks that take long to compile, and so are not collected. Run pytest on this file by name."""

import numpy as np
import pytest
import scipy.linalg
from scientific import test_solvers
from scientific.checks import assert_close
from scipy.optimize import least_squares

import parallel_ad as pad
from parallel_ad.integrate import odeint


@pytest.mark.parametrize("name", ["root", "fixed_point", "odeint"])
def test_a_batch_of_gradients_runs_without_python(name):
    test_solvers.test_a_batch_of_gradients_runs_without_python(name)


def test_a_compiled_hessian_through_many_steps():
    start, times = np.array([1.0, -1.0]), np.array([0, 0.5, 2])
    a = np.array([[-0.5, 2.0], [-1.0, -0.2]])

    def by_steps(a):
        return (odeint(lambda y, _: a @ y, start, times)[-1] ** 2).sum()

    expected = pad.hessian(lambda a: ((pad.linalg.expm(2 * a) @ start) ** 2).sum())(a)
    assert_close(pad.jit(pad.hessian(by_steps))(a), expected, atol=1e-5)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_least_squares_fits_an_equation_through_its_jacobian(dtype):
    times, truth = np.linspace(0, 3, 12), np.array([[-0.5, 2.0], [-1.0, -0.2]])
    observed = np.stack([scipy.linalg.expm(t * truth)[:, 0] for t in times]).astype(dtype)

    def residuals(p):
        return odeint(lambda y, _: p["a"] @ y, p["start"], times) - observed

    fit = pad.optimize.Objective(
        residuals, {"a": (0.7 * truth).astype(dtype), "start": observed[1]}
    )
    assert_close(fit.nested(least_squares(fit.fun, fit.x0, fit.jac).x)["a"], truth, atol=1e-3)
