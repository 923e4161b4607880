"""`solve_ivp` against SciPy and closed forms. slow_solvers.py has what takes long to compile."""

import math

import numpy as np
import pytest
import scipy.integrate
from scientific.checks import assert_close

import parallel_ad as pad
from parallel_ad.integrate import solve_ivp
from parallel_ad.native import IS_BUILT
from parallel_ad.solvers.ode.stepper import Stepper

both_methods = pytest.mark.parametrize("method", ["RK45", "Radau"])
RATES = np.array([0.04, 3e7, 1e4])


def event(function, terminal=False, direction=0):
    function.terminal, function.direction = terminal, direction
    return function


def robertson(t, y, k):
    slow, fast, back = k[0] * y[0], k[1] * y[1] ** 2, k[2] * y[1] * y[2]
    return [back - slow, slow - fast - back, fast]


def van_der_pol(t, y, mu):
    return [y[1], mu * (1 - y[0] ** 2) * y[1] - y[0]]


def spring(t, y, pace):
    return [y[1], -pace * pace * y[0]]


def decay(t, y):
    return -y


def test_robertson_takes_few_steps_and_fewer_jacobians():
    problem = robertson, (0, 1e11), [1, 0, 0], "Radau"
    options = {"args": (RATES,), "rtol": 1e-4, "atol": [1e-11, 1e-16, 1e-11]}
    found, expected = (f(*problem, **options) for f in (solve_ivp, scipy.integrate.solve_ivp))
    assert_close(found.y[:, -1], expected.y[:, -1], rtol=1e-4, atol=0)
    assert (found.status, found.success, found.t_events) == (0, True, None)
    assert 2 * found.njev < len(found.t) < 1.2 * len(expected.t)
    assert found.nfev < 1.3 * expected.nfev


def test_steps_that_could_grow_only_a_little_share_their_factors():
    found = solve_ivp(spring, (0, 6), [0, 1], "Radau", args=(1,), rtol=1e-6, atol=1e-6)
    assert found.njev == 1 and found.nlu < len(found.t) / 2


@pytest.mark.skipif(not IS_BUILT, reason="it takes thousands of steps")
def test_van_der_pol_and_the_time_of_a_jump_have_a_compiled_gradient():
    def summary(mu, solver=solve_ivp, method="Radau", rtol=1e-8):
        options = {"events": lambda t, y, mu: y[0], "args": (mu,), "rtol": rtol, "atol": rtol / 1e3}
        found = solver(van_der_pol, (0, 2000), [2, 0], method, **options)
        return found.t_events[0][1] / 1000 + found.y[0, -1]

    compiled = pad.jit(pad.value_and_grad(summary))
    below, above = (summary(mu, scipy.integrate.solve_ivp, "LSODA", 1e-9) for mu in (999.0, 1001.0))
    value, slope = compiled(1000.0)
    assert_close(value, (below + above) / 2, rtol=1e-5)
    assert_close(slope, (above - below) / 2, rtol=2e-4)
    assert "in Python" not in str(compiled.plan(1000.0))


def test_a_stiff_component_is_accurate_within_steps():
    def follower(t, y):
        return 1e6 * (np.sin(t) - y) + np.cos(t)

    found = solve_ivp(follower, (0, 9), [0], "Radau", events=lambda t, y: y[0] - 0.5)
    assert_close(found.t_events[0], np.pi / 6 * np.array([1, 5, 13, 17]), rtol=2e-3)


def test_a_component_moves_once_it_is_no_longer_stiff():
    def released(t, y):
        return [np.where(y[1] < 1, -1e9 * y[0], 1.0), y[1]]

    found = solve_ivp(released, (0, 2), [0, np.exp(-1)], "Radau")
    assert_close(found.y[0, -1], 1.0, rtol=1e-3)


@pytest.mark.parametrize(
    ("method", "end", "t_eval"), [("RK45", 30, None), ("Radau", -30, -np.arange(0, 30, 4))]
)
def test_events_are_those_of_scipy(method, end, t_eval):
    events = [
        lambda t, y, pace: y[0],
        event(lambda t, y, pace: y[1], terminal=2, direction=-1),
        event(lambda t, y, pace: t * t - 1, direction=1),
        lambda t, y, pace: y[0] - 7,
    ]
    found, expected = (
        solver(spring, (0, end), [0, 1], method, t_eval, events=events, args=[1], rtol=1e-4)
        for solver in (solve_ivp, scipy.integrate.solve_ivp)
    )
    assert_close(found.t_events, expected.t_events, atol=2e-3)
    assert_close(found.y_events[:3], expected.y_events[:3], atol=2e-3)
    assert_close(found.y, np.stack([np.sin(found.t), np.cos(found.t)]), atol=2e-3)
    assert_close(found["t"][-1], expected.t[-1], atol=2e-3)
    assert (found.status, found.n_events.tolist()) == (1, [3, 2, 1, 0])
    assert "terminal" in found.message


def test_an_event_at_a_time_that_was_asked_for_occurs_once():
    events = [lambda t, y: y[0] - 1, lambda t, y: t - 1]
    found = solve_ivp(lambda t, y: 1, (0, 2), [0], t_eval=[0.5, 1, 1, 2], events=events)
    assert_close([found.y, *found.t_events], [np.array([[0.5, 1, 1, 2]]), np.ones(1), np.ones(1)])


def fall(p, method="RK45"):
    gravity, height, floor, start = p
    lands = event(lambda t, y: y[0] - floor - t / 10, terminal=True)
    found = solve_ivp(lambda t, y: [y[1], -gravity], (start, 9), [height, 0], method, events=lands)
    return found.t_events[0][0] * found.y_events[0][0, 1] + found.t[-1] * found.y[0, -1]


def fallen(p):
    gravity, height, floor, start = p
    took = (np.sqrt(0.01 + 2 * gravity * (height - floor - start / 10)) - 0.1) / gravity
    return (start + took) * (floor + (start + took) / 10 - gravity * took)


FALL, DIRECTION = np.array([9.8, 10, 1, 0.5]), np.array([1, 2, -1, 0.5])


def along(function):
    return lambda x: pad.jvp(function, (x,), (DIRECTION,))[1]


@pytest.mark.parametrize(
    ("transform", "method"),
    [(pad.value_and_grad, "Radau"), (along, "Radau"), (lambda f: along(pad.grad(f)), "RK45")],
)
def test_derivatives_include_how_an_event_moves(transform, method):
    assert_close(transform(lambda p: fall(p, method))(FALL), transform(fallen)(FALL), rtol=1e-6)


@both_methods
def test_gradients_in_all_the_times(method):
    def solved(t):
        found = solve_ivp(decay, (t[0], t[3]), [1], method, t[1:3], rtol=1e-5)
        return (found.y * found.t).sum() + solve_ivp(decay, t[::3], [1], method, rtol=1e-5).y[0, -1]

    def closed(t):
        return (np.exp(t[0] - t[1:3]) * t[1:3]).sum() + np.exp(t[0] - t[3])

    t = np.array([1, 0.9, 0.7, 0.5])
    assert_close(pad.grad(solved)(t), pad.grad(closed)(t), rtol=1e-4)


def test_an_event_on_a_switch_has_the_slope_from_before():
    def filled(rate):
        options = {"t_eval": [1], "events": lambda t, y: y[0] - 1, "rtol": 1e-5}
        found = solve_ivp(lambda t, y: np.where(y < 1, rate, 0.5), (0, 1), [0], **options)
        return found.t_events[0][0] + found.y[0, 0]

    assert_close(pad.grad(filled)(2.0), -1 / 8, rtol=1e-3)


def test_forward_mode_raises_if_it_meets_an_event_that_the_value_stepped_over():
    def when(gain):
        stop = event(lambda t, y: (y[0] - 3) * (y[0] - 4) * (y[0] - 8), terminal=True)
        found = solve_ivp(
            lambda t, y: [1, gain * np.sin(5 * y[0])], (0, 9), [0, 0], events=stop, first_step=5
        )
        return found.t[-1]

    assert_close(when(0.0), 8.0)
    with pytest.raises(RuntimeError, match="met other events"):
        pad.jvp(when, (0.0,), (1.0,))


def test_a_compiled_batch_has_nan_for_what_is_absent(monkeypatch):
    def solved(pace, floor):
        events = [event(lambda t, y, _: y[0] - floor, terminal=True), lambda t, y, _: y[1]]
        options = {"events": events, "args": (pace,), "rtol": 1e-7, "max_events": 2}
        return solve_ivp(spring, (0, 5), [1, 0], t_eval=[1, 4], **options)

    compiled, nan, floors = pad.jit(pad.vmap(solved)), np.nan, np.full(2, -0.5)
    found = [compiled(np.array([0.25, 1]), floors) for _ in range(3)][-1]
    assert_close(found.t, np.array([[1, 4], [1, nan]]))
    assert_close(found.y[:, 0], np.cos([[0.25, 1], [1, nan]]), atol=1e-5)
    assert_close(found.t_events[0], np.array([[nan], [2 * np.pi / 3]]), atol=1e-5)
    assert_close(found.t_events[1], np.array([[0, nan], [0, nan]]))
    assert (found.status.tolist(), found.n_events.tolist()) == ([0, 1], [[0, 1], [1, 1]])
    assert "replayed: 1" in compiled.explain()
    monkeypatch.delattr(Stepper, "attempt")  # Its recording is kept.
    pad.jit(pad.vmap(solved)).graph(np.ones(2), floors)
    with pytest.raises(RuntimeError, match="more than max_events=2"):
        compiled(np.array([0.25, 3]), 4 * floors)


def test_floats_that_vary_are_replayed():
    compiled = pad.jit(lambda end, start: solve_ivp(decay, (0, end), [start]).y[0, -1])
    for x in np.linspace(1, 2, 6).tolist():
        assert_close(compiled(x, 2 * x), 2 * x * np.exp(-x), rtol=2e-3)
    assert "replayed: 0" not in compiled.explain()


def test_a_member_that_fails_is_nan_and_spoils_no_other():
    def end(start):
        found = solve_ivp(lambda t, y: np.sqrt(y), (0, 1), [start])
        return found.y[0, -1], found

    with np.errstate(invalid="ignore"):
        slopes, found = pad.vmap(pad.grad(end, has_aux=True))(np.array([1.0, -1]))
    assert_close(found.t, np.array([[0, np.nan, 1], [0, np.nan, np.nan]]))
    assert_close(slopes, np.array([1.5, np.nan]), rtol=1e-3)
    assert found.success.tolist() == [True, False] and "failed" in found.message[1]


def test_a_solution_that_blows_up_ends_there():
    found = solve_ivp(lambda t, y: y * y, (0, 2), [1], t_eval=[0.5, 1.5])
    assert (found.status, found.success) == (-1, False)
    assert_close([found.t, found.y], [np.array([0.5]), np.array([[2.0]])], rtol=1e-3)


@both_methods
def test_functions_that_cannot_be_traced(method):
    def halved(rate):
        half = event(lambda t, y: y[0] - rate / 4 if t > 0 else 1, terminal=True)
        found = solve_ivp(
            lambda t, y: -rate * y if y[0] else 0, (0, np.inf), [1], method, None, half
        )
        return found.t[-1]

    assert_close(pad.grad(halved)(2.0), -(1 + np.log(2)) / 4, rtol=5e-3)
    found = solve_ivp(lambda t, y: np.array([math.exp(-y[0])]), (0, 1), [0], method)
    assert_close(found.y[0, -1], np.log(2), rtol=1e-3)


def test_limits_on_steps_and_the_other_options():
    options = {"first_step": 0.125, "max_step": 0.25, "vectorized": True, "jac": None}
    found = solve_ivp(
        lambda t, y: 1j * y[:, :1], (0, 1), np.ones(1, np.complex64), "BDF", **options
    )
    assert found.t[1] == 0.125 and np.diff(found.t).max() <= 0.25 and found.nlu > 0
    assert found.y.dtype == np.complex64
    assert_close(found.y[0], np.exp(1j * found.t), atol=1e-4)


def test_a_tolerance_below_rounding_is_raised():
    found = solve_ivp(decay, (0, 1), np.ones(1, np.float32), "Radau", rtol=1e-14, atol=0)
    assert found.success and len(found.t) < 50
    assert_close(found.y[0, -1], np.exp(-1), rtol=1e-6)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"method": "Euler"}, "method must be one of"),
        ({"t_span": (0, 1, 2)}, "two times"),
        ({"t_span": (0, np.nan)}, "no NaN"),
        ({"t_eval": [0.5, 2]}, "within it"),
        ({"t_eval": [0.5, 0.2]}, "sorted"),
        ({"y0": 1.0}, "y0 must be a vector"),
        ({"fun": lambda t, y: y[:2]}, r"fun's result must be float64\[3\]"),
        ({"events": decay}, "one number"),
        ({"events": [1]}, "must be a function"),
        ({"events": event(lambda t, y: t, terminal=0.5)}, "bool or a count"),
        ({"args": 1.0}, "args must be a tuple"),
        ({"max_step": 0}, "must be positive"),
        ({"atol": -1}, "negative"),
        ({"dense_output": True}, "t_eval"),
        ({"hmax": 1}, "no option 'hmax'"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        solve_ivp(**{"fun": decay, "t_span": (0, 1), "y0": np.ones(3)} | changes)


@both_methods
def test_the_function_may_return_one_buffer_at_every_call(method):
    buffer = np.zeros(1)

    def into_buffer(t, y):
        buffer[0] = -y[0]
        return buffer

    found = solve_ivp(into_buffer, (0, 1), [1.0], method, min_step=0)
    assert found.y[0, -1] == pytest.approx(math.exp(-1), 1e-3)
    found = pad.integrate.odeint(into_buffer, [1.0], [0, 1], tfirst=True)
    assert found[-1, 0] == pytest.approx(math.exp(-1), 1e-6)


def test_a_derivative_through_an_array_from_outside_says_what_to_change():
    def end(rate):
        scratch = np.zeros_like(rate)
        return solve_ivp(lambda t, y: np.multiply(y, rate, out=scratch), (0, 1), [1.0]).y[0, -1]

    with pytest.raises(pad.TraceError, match="Make the array inside"):
        pad.grad(end)(np.ones(1))


@pytest.mark.parametrize("start", [0.0, 100.0])
def test_a_time_that_falls_on_a_terminal_event_is_reached(start):
    stop, times = event(lambda t, y: t - (start + 0.5), True), start + np.array([0.25, 0.5, 0.75])
    found = solve_ivp(decay, (start, start + 1), [1.0], t_eval=times, events=stop)
    assert found.status == 1 and found.t.tolist() == times[:2].tolist()
    assert found.y[0] == pytest.approx(np.exp([-0.25, -0.5]), 1e-3)
