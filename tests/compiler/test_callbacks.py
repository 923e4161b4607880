"""Hooks, Operations and schedules run inside a replay, and must not change what it skips."""

import re
import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose
from ways import replayed, ways

import parallel_ad as pad
from parallel_ad.optim.lr_scheduler import LambdaLR

X = np.ones(3)


class Flags:
    skips = False

    def note(self, is_large):
        if is_large:
            self.skips = True


def by_attribute():
    state = SimpleNamespace(skips=False)

    def note(is_large):
        state.skips = is_large

    return note, lambda: state.skips


def by_method():
    flags = Flags()
    return flags.note, lambda: flags.skips


def by_closure():
    skips = False

    def note(is_large):
        nonlocal skips
        skips = is_large

    return note, lambda: skips


def by_list():
    events = []
    return (lambda is_large: is_large and events.append(1)), lambda: len(events) > 0


def with_a_log():
    events, settings = [], {"skips": False}
    return events.append, lambda: settings["skips"]


def train(wrap, state, route):
    """The state changes in the middle of the seventh step, and not before."""
    note, skips = state()
    w = pad.Parameter(X)
    optimizer = pad.optim.SGD([w], lr=0.1)
    rule = (lambda k: note(k > 6) or 1.0) if route == "schedule" else (lambda k: 1.0)
    schedule = LambdaLR(optimizer, rule)

    class Watch(pad.Operation):
        def forward(self, x):
            note(bool(x.max() > 6))
            return x.copy()

        def backward(self, grad):
            return grad

    identity = Watch.apply if route == "operation" else np.positive

    @wrap
    def step(x):
        loss = (w * identity(x)).sum()
        loss.backward()
        optimizer.step()
        schedule.step()
        return loss.detach() * (0.0 if skips() else 1.0)

    losses = []
    for k in range(1, 10):
        if (route, k) in (("hook", 1), ("late hook", 5)):
            w.register_hook(lambda grad: note(bool(grad.max() > 6)) or None)
        losses.append(float(step(X * k)))
    return losses, step


ROUTES = ["hook", "late hook", "operation", "schedule"]


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("state", [by_attribute, by_method, by_closure, by_list])
def test_a_change_in_the_middle_of_a_call_is_seen(state, route):
    expected, _ = train(lambda f: f, state, route)
    losses, step = train(pad.jit, state, route)
    assert expected[5] != 0 == expected[6]
    assert_allclose(losses, expected)
    assert "could change during the call" in step.explain()


@pytest.mark.parametrize("route", ROUTES)
def test_a_callback_that_leaves_the_functions_state_alone_allows_replays(route):
    state = (lambda: (bool, bool)) if route == "operation" else with_a_log
    losses, step = train(pad.jit, state, route)
    assert_allclose(losses, train(lambda f: f, state, route)[0])
    assert ways(step).replayed >= 5


def test_a_parameter_that_only_gives_its_dtype_or_length_is_guarded():
    layer, w = pad.nn.Linear(3, 3).astype(np.float32), pad.Parameter(X)
    function = pad.jit(lambda x: x.astype(layer.weight.dtype) * len(w))
    assert replayed(function, X).dtype == np.float32
    layer.astype(np.float64)
    assert function(X).dtype == np.float64
    assert "found a Parameter's shape or dtype changed" in function.explain()
    replayed(function, X)
    w.data = np.ones(5)
    assert_allclose(function(X), 5)


def test_a_patched_optimizer_is_noticed():
    w = pad.Parameter(X)
    optimizer = pad.optim.SGD([w], lr=0.1)
    step = pad.jit(lambda x: ((w * x).sum().backward(), optimizer.step()))
    replayed(step, X)
    with mock.patch.object(pad.optim.SGD, "step") as patched:
        step(X)
    patched.assert_called_once()


def test_patterns_and_the_limits_of_floats_are_pure():
    function = pad.jit(lambda x: x * len(re.findall(r"\w+", "a b")) + sys.float_info.epsilon)
    assert_allclose(replayed(function, X), 2)
