"""Derivatives of `odeint` against closed forms, where the value alone would allow long steps."""

import math

import numpy as np
import pytest
from scientific.checks import assert_close, both_ways

import parallel_ad as pad
from parallel_ad.integrate import odeint
from parallel_ad.linalg import expm

ROD = (np.eye(8, k=1) + np.eye(8, k=-1) - 2 * np.eye(8)) * 81
EXCHANGE = np.array([[-1.0, 1], [1, -1]])
WAVE = (np.sin(40) - 20 * np.cos(40) + 20 * np.exp(-2)) / 401


def end(func, y0, t, **options):
    return odeint(func, y0, t, **options)[-1, 0]


def filling(p):
    return end(lambda y, t: np.where(y < p[1], p[0], 0.2), p[2], [0, 3])


def filled(p):
    return p[1] + 0.2 * (3 - (p[1] - p[2]) / p[0])


def pulse(p):
    return end(lambda y, t: np.where(t < p[0], p[1], 0) - y, 0.0, [0, 3], hmax=1)


def after_pulse(p):
    return p[1] * (np.exp(p[0] - 3) - np.exp(-3))


# Each has the solve, its closed form, and where both are differentiated.
CASES = {
    "heat from one smooth mode": (
        lambda y0: odeint(lambda y, t: ROD @ y, y0, [0, 0.1])[-1, 2] ** 2,
        lambda y0: (expm(0.1 * ROD) @ y0)[2] ** 2,
        np.sin(np.pi * np.arange(1, 9) / 9),
    ),
    "tanks at equilibrium": (
        lambda p: end(lambda y, t, rate: rate * EXCHANGE @ y, p[:2], [0, 1, 9], args=(p[2],)),
        lambda p: (expm(9 * p[2] * EXCHANGE) @ p[:2])[0],
        [1, 1, 3],
    ),
    "a forcing that is off to the second order": (
        lambda p: end(lambda y, t: (p[0] + p[1] * p[2]) * np.sin(20 * t) - y, 1.0, [0, 2]),
        lambda p: np.exp(-2) + (p[0] + p[1] * p[2]) * WAVE,
        [0, 0, 0],
    ),
    "an unstable fixed point": (
        lambda p: end(lambda y, t: p[1] * y * (1 - y), p[0], [0, 2]),
        lambda p: p[0] / (p[0] + (1 - p[0]) * np.exp(-2 * p[1])),
        [0, 2],
    ),
    "times that repeat and turn": (
        lambda t: (odeint(lambda y, t: -t * y, 1.0, t) ** 2).sum(),
        lambda t: np.exp(t[0] ** 2 - t * t).sum(),
        [0.5, 1, 1, 0.2, 2],
    ),
    "a complex state and rate": (
        lambda p: end(lambda y, t, rate: rate * y, p[1] + 1j, [0, 1], args=(p[0] * 1j,)).imag,
        lambda p: (np.exp(p[0] * 1j) * (p[1] + 1j)).imag,
        [2, 1],
    ),
    "a switch in the state": (filling, filled, [2, 1, 0]),
    "a switch in time": (pulse, after_pulse, [1.3, 2]),
    "a switch between equal slopes": (
        lambda p: end(lambda y, t: np.where(y < p[0], 1 + p[1], 1.0), 0.0, [0, 3]),
        lambda p: p[0] + 3 - p[0] / (1 + p[1]),
        [1, 0],
    ),
    "a curved switch in a cond": (
        lambda p: end(
            lambda y, t: pad.cond(y[0] ** 2 < p[0] ** 3, lambda: p[1] * y, lambda: 0 * y + t),
            1.0,
            [0, 3],
        ),
        lambda p: p[0] ** 1.5 + 4.5 - (1.5 * np.log(p[0]) / p[1]) ** 2 / 2,
        [2, 0.8],
    ),
    "a sign": (
        lambda p: end(lambda y, t: 2 + p[1] * np.sign(y - p[0]), 0.0, [0, 3]),
        lambda p: p[0] + (2 + p[1]) * (3 - p[0] / (2 - p[1])),
        [1, 0.5],
    ),
    "a floor": (
        lambda p: end(lambda y, t: 1 + np.floor(p[0] * t) + 0 * y, 0.0, [0, 2]),
        lambda p: 6 - 3 / p[0],
        [1.1],
    ),
    "a duty cycle": (
        lambda p: end(lambda y, t: 1.0 + (t % 1 < p[0]), 0.0, [0.2, 1.2, 1.5]),
        lambda p: 1.1 + 2 * p[0],
        [0.43],
    ),
    "a switch on a clock in the state": (
        lambda p: end(lambda y, t: [np.where(y[1] < 1, p[0] ** 2, 0.0), 1.0], [0.0, 0], [0, 3]),
        lambda p: p[0] ** 2,
        [0.4],
    ),
    "a short dose at a fixed time": (
        lambda p: end(lambda y, t: p[0] * ((t > 5) & (t < 5.01)) - y / 100, 1.0, [0, 30]) ** 2,
        lambda p: (np.exp(-0.3) + 100 * p[0] * (np.exp(-0.2499) - np.exp(-0.25))) ** 2,
        [30],
    ),
    "the kink of maximum": (
        lambda p: end(lambda y, t: 1 + np.maximum(y, 0), -p[0], [0, 2]),
        lambda p: np.exp(2 - p[0]) - 1,
        [0.7],
    ),
    "the kink of relu": (
        lambda p: end(lambda y, t: 1 + pad.nn.relu(y), -p[0], [0, 2]),
        lambda p: np.exp(2 - p[0]) - 1,
        [0.7],
    ),
    "the kink of a table": (
        lambda p: end(lambda y, t: np.interp(y, [-9, 0, 9], [1, 1, 10]), -p[0], [0, 2]),
        lambda p: np.exp(2 - p[0]) - 1,
        [0.7],
    ),
    "the kink of abs": (
        lambda p: end(lambda y, t: 1 + abs(y), -p[0], [0, 2]),
        lambda p: np.exp(2) / (1 + p[0]) - 1,
        [0.7],
    ),
}


def along_ones(function):
    return lambda x: pad.jvp(function, (x,), (np.ones_like(x),))[1]


def curvature(function):
    return lambda x: pad.hvp(function)(x, np.arange(1.0, len(x) + 1))


def compiled_batch(function):
    return lambda x: pad.jit(pad.vmap(pad.grad(function)))(np.stack([x, 1.05 * x]))


def assert_agrees(name, transform):
    solved, closed, point = CASES[name]
    point = np.array(point, float)
    assert_close(transform(solved)(point), transform(closed)(point), rtol=2e-5, atol=2e-5)


@pytest.mark.parametrize("transform", [pad.value_and_grad, along_ones, curvature])
@pytest.mark.parametrize("name", CASES)
def test_derivatives_agree_with_the_closed_form(name, transform):
    assert_agrees(name, transform)


@pytest.mark.parametrize("name", ["tanks at equilibrium", "a switch in the state"])
def test_a_compiled_batch_of_gradients(name):
    assert_agrees(name, compiled_batch)


@pytest.mark.parametrize("name", ["an unstable fixed point", "the kink of maximum"])
def test_forward_mode_over_a_gradient(name):
    assert_agrees(name, lambda function: along_ones(pad.grad(function)))


@pytest.mark.parametrize("tolerance", [1e-4, 1e-11])
def test_the_error_of_a_gradient_follows_the_tolerances(tolerance):
    def probe(y0):
        return end(lambda y, t: ROD @ y, y0, [0, 0.1], rtol=tolerance, atol=tolerance)

    assert_close(pad.grad(probe)(np.zeros(8)), expm(0.1 * ROD)[0], rtol=0, atol=3 * tolerance)


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_the_size_of_the_loss_does_not_matter(scale):
    slope = pad.grad(lambda y0: scale * end(lambda y, t: 5 - 5 * y, y0, [0, 1]))(1.0)
    assert_close(slope, scale * np.exp(-5), rtol=1e-5, atol=0)


def test_a_gradient_through_far_more_steps_than_are_kept():
    def position(stiffness):
        return end(lambda y, t: [y[1], -stiffness * y[0]], [1.0, 0], [0, 200])

    assert_close(pad.jit(pad.grad(position))(1.0), -100 * np.sin(200), rtol=1e-5)


def test_an_infinite_slope_at_the_start_leaves_the_gradient_finite():
    def drained(rate):
        return end(lambda y, t: [np.sqrt(y[1]), rate], [0.0, 0], [0, 1])

    assert_close(pad.jit(pad.grad(drained))(4.0), 1 / 6, rtol=1e-6)


def test_a_solution_at_rest_meets_a_later_bump():
    def total(height):
        return end(lambda y, t: height * np.exp(-4 * (t - 50) ** 2) + 0 * y, 0.0, [0, 100])

    found = pad.jit(pad.value_and_grad(total))(2.0)
    assert_close(found, (np.pi**0.5, np.pi**0.5 / 2), rtol=1e-6)


@pytest.mark.parametrize("is_on", [lambda y, t: t > 9999, lambda y, t: y[1] > 9999])
def test_a_jump_too_sharp_for_the_spacing_of_times(is_on):
    solve = pad.jit(lambda rate: end(lambda y, t: [rate * is_on(y, t), 1.0], [0.0, 0], [0, 1e4]))
    assert_close(solve(1e7), 1e7, rtol=1e-6)


@both_ways
def test_a_float32_state_leaves_times_their_precision(run):
    epoch = 1.7e9

    def total(y0, times):
        return end(lambda y, t: np.cos(t - epoch) * y, y0, times)

    value, (in_y0, in_times) = run(pad.value_and_grad(total, (0, 1)))(
        np.ones(1, np.float32), epoch + np.array([0, 1.0])
    )
    assert value.dtype == in_y0.dtype == np.float32 and in_times.dtype == np.float64
    assert_close([value, in_times], [np.exp(np.sin(1)), value * np.array([-1, np.cos(1)])], 1e-4)


@both_ways
@pytest.mark.parametrize(
    "func",
    [
        lambda y, t, p: [p / 4 - np.sign(y[0] + 0.1), 1.0],
        lambda y, t, p: np.where(y < 1, p, 0.2),
        lambda y, t, p: 0 * y + np.argmax(np.stack([0 * t + 1, p * t])),
    ],
    ids=["sliding", "two at once", "a search"],
)
def test_a_switch_with_no_known_gradient_raises(func, run):
    def total(p):
        return odeint(func, np.zeros(2), [0, 1], (p,), rtol=1e-3, atol=1e-3).sum()

    assert np.isfinite(total(2.0))
    with pytest.raises(RuntimeError, match="across a switch"):
        run(pad.grad(total))(2.0)


def test_a_seed_that_is_not_a_number_spoils_the_gradient_and_raises_nothing():
    assert np.isnan(pad.grad(lambda y0: np.nan * end(lambda y, t: y, y0, [0, 1]))(1.0))


@pytest.mark.parametrize("transform", [pad.jacrev, along_ones])
def test_an_eager_function_may_branch_in_python(transform):
    def level(p):
        return end(lambda y, t: p[0] if y[0] < p[1] else 0.2, p[2], [0, 3])

    point = np.array([2.0, 1, 0])
    assert_close(transform(level)(point), transform(filled)(point), atol=1e-5)


def test_an_eager_function_may_use_a_parameter_only_as_a_threshold():
    slope = pad.grad(lambda stop: end(lambda y, t: 3.0 if t < stop else 1.0, 0.0, [0, 1]))(0.5)
    assert_close(slope, 2.0, rtol=1e-6)


def test_an_eager_function_may_read_the_time_and_reach_a_parameter():
    rate = pad.Parameter(0.5)
    end(lambda y, t: rate * math.cos(t) * y, 1.0, [0, 1]).backward()
    assert_close(rate.grad, np.sin(1) * np.exp(np.sin(1) / 2), rtol=1e-6)


def test_an_eager_function_that_changes_before_its_gradient_raises():
    rate, settings = pad.Parameter(0.5), {"gain": 1}
    loss = end(lambda y, t: settings["gain"] * rate * math.cos(t), 1.0, [0, 1])
    settings["gain"] = 2
    with pytest.raises(pad.GraphError, match="changed since the solve"):
        loss.backward()


def dosed(*windows):
    """The end of dy/dt = dose - y / 100, from 1 at time 0 to time 100."""
    doses = (np.exp((b - 100) / 100) - np.exp((a - 100) / 100) for a, b in windows)
    return np.exp(-1) + 100 * sum(doses)


@pytest.mark.parametrize(
    ("dose", "windows"),
    [
        (lambda t: t % 24 < 0.5, [(t, t + 0.5) for t in range(0, 100, 24)]),
        (lambda t: abs(t - 50) < 0.1, [(49.9, 50.1)]),
        (lambda t: (t - 50) ** 2 < 0.01, [(49.9, 50.1)]),
        (lambda t: 2.0**t < 1024, [(0, 10)]),
        (lambda t: np.heaviside(t - 50, 0) - np.heaviside(t - 50.1, 0), [(50, 50.1)]),
        (
            lambda t: np.sin(t * np.pi / 20) > np.cos(np.pi / 100),
            [(t - 0.2, t + 0.2) for t in (10, 50, 90)],
        ),
    ],
)
def test_a_dose_is_not_missed_when_it_is_off_at_both_ends_of_a_step(dose, windows):
    found = end(lambda y, t: dose(t) - y / 100, 1.0, [0, 100])
    assert np.isclose(found, dosed(*windows), rtol=1e-6)


def test_derivatives_in_the_middle_and_width_of_a_short_dose():
    def level(p):
        return end(lambda y, t: (abs(t - p[0]) < p[1]) - y / 100, 1.0, [0, 100])

    p, (early, late) = np.array([50, 0.1]), np.exp([-0.501, -0.499])
    for derivative in pad.grad, pad.jacfwd:
        assert np.allclose(derivative(level)(p), [late - early, late + early], atol=1e-6)


def test_a_switch_may_fall_where_another_dose_is_at_its_middle():
    def level(stop):
        return end(lambda y, t: (t < stop) * (abs(t - 5) < 2) - y / 100, 1.0, [0, 100])

    assert np.isclose(pad.grad(level)(5.0), np.exp(-0.95))


def test_a_tangent_at_rest_sees_a_pulse_while_the_state_moves():
    def level(height):
        return end(lambda y, t: height * np.exp(-4 * (t - 37) ** 2) - y / 100, 1.0, [0, 100])

    assert np.isclose(pad.jvp(level, (0.0,), (1.0,))[1], np.exp(-0.63) * np.pi**0.5 / 2, rtol=1e-4)


def test_a_disturbance_below_the_tolerances_grows_at_its_true_rate():
    def infected(seed):
        def spread(y, t):
            return y[0] * y[1] * np.array([-1, 1])

        return odeint(spread, np.stack([1 - seed, seed]), [0, 28])[-1, 1]

    value, slope = pad.value_and_grad(infected)(1e-12)
    expected = 1 / (1 + 1e12 * np.exp(-28))
    assert np.allclose([value, slope / 1e12], [expected, expected * (1 - expected)], rtol=1e-3)


def test_a_tiny_atol_suits_a_component_that_starts_at_zero():
    found = odeint(lambda y, t: y[0] * np.array([-1, 1]), np.array([1.0, 0]), [0, 30], atol=1e-30)
    assert np.allclose(found[-1], [np.exp(-30), 1], rtol=1e-6, atol=0)


def test_jacobian_avoids_forward_mode_through_a_rule_that_takes_only_arrays():
    class Square(pad.Operation):
        def forward(self, x):
            self.save(x)
            return x * x

        def backward(self, grad, x):
            return 2 * np.asarray(x) * np.asarray(grad)

    t = np.linspace(0, 1, 5)
    found = pad.jacobian(lambda p: odeint(lambda y, _: -p * Square.apply(y), 1.0, t)[:, 0])(1.0)
    assert np.allclose(found, -t / (1 + t) ** 2)
