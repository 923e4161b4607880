"""Checks that take long to compile, and so are not collected. Run pytest on this file by name."""

import numpy as np
import pytest
import scipy.integrate
import scipy.linalg
from scientific import test_solve_ivp as ivp
from scientific import test_solvers
from scientific.checks import assert_close, assert_compiles_natively
from scipy.optimize import least_squares

import parallel_ad as pad
from parallel_ad.integrate import odeint, solve_ivp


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


def robertson_with_sensitivities(t, z, k):
    """The state, and its derivatives in the logarithms of the rates."""
    (a, b, c), changes = z[:3], np.array([[-1, 0, 1], [1, -1, -1], [0, 1, 0]]) * k
    in_state = changes @ [[1, 0, 0], [0, 2 * b, 0], [0, c, b]]
    in_rates = changes * [a, b * b, b * c]
    return np.append(ivp.robertson(t, z, k), in_state @ z[3:].reshape(3, 3) + in_rates)


@pytest.mark.parametrize("jacobian", [pad.jacfwd, pad.jacrev])
def test_robertson_agrees_with_its_sensitivity_equations(jacobian):
    times, span = np.array([1e-2, 1e2, 1e5, 1e9]), (0, 1e9)
    options = {"t_eval": times, "args": (ivp.RATES,), "rtol": 1e-11, "atol": 1e-22}
    exact = scipy.integrate.solve_ivp(
        robertson_with_sensitivities, span, np.eye(12)[0], "LSODA", **options
    ).y

    def logarithms(logs):
        options = {"args": (np.exp(logs),), "rtol": 1e-6, "atol": 1e-14}
        return np.log(solve_ivp(ivp.robertson, span, [1, 0, 0], "Radau", times, **options).y)

    expected = exact[3:].reshape(3, 3, -1).swapaxes(1, 2) / exact[:3, :, None]
    assert_close(pad.jit(jacobian(logarithms))(np.log(ivp.RATES)), expected, atol=1e-6)


def test_a_third_derivative_through_an_event():
    solved, closed = (ivp.along(ivp.along(pad.grad(f))) for f in (ivp.fall, ivp.fallen))
    assert_close(solved(ivp.FALL), closed(ivp.FALL), rtol=1e-6)


def test_a_stiff_hessian_compiles_whole():
    def settled(rate):
        def exchange(t, y):
            return [1e6 * (y[1] - y[0]), 1e6 * (y[0] - y[1]) - 2 * rate * y[1]]

        return solve_ivp(exchange, (0, 1), [2, 0], "Radau", rtol=1e-7).y[0, -1]

    compiled = pad.jit(pad.grad(pad.grad(settled)))
    assert_close(compiled(0.5), np.exp(-0.5), rtol=1e-4)
    assert "in Python" not in str(compiled.plan(0.5)) or not pad.native.IS_BUILT


def test_a_ball_bounces_in_a_compiled_loop():
    def third_landing(gravity):
        ground = ivp.event(lambda t, y: y[0], terminal=True, direction=-1)

        def hop(state, _):
            found = solve_ivp(lambda t, y: [y[1], -gravity], (state[0], 9), state[1], events=ground)
            return (found.t[-1], found.y[:, -1] * np.array([1, -0.8])), None

        return pad.scan(hop, (np.float64(0), np.array([1.0, 0])), length=3)[0][0]

    assert_close(pad.value_and_grad(third_landing)(2.0), (3.88, -0.97))
    assert_compiles_natively(pad.value_and_grad(third_landing), 2.0)
