"""Hooks, snapshots and anomaly mode."""

import threading

import numpy as np
import pytest

import parallel_ad as pad
from parallel_ad.testing import concurrently
from parallel_ad.testing.random_graphs import Blend

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
modes = pytest.mark.parametrize("wrap", [lambda f: f, pad.jit], ids=["eager", "compiled"])


@modes
def test_hooks_run_in_order_once_a_pass_on_the_callers_thread(wrap):
    w, seen = pad.Parameter(np.ones(2, np.float32)), []
    step = wrap(lambda: Blend.apply(w, w).backward())
    step()
    remove = w.register_hook(lambda grad: grad * np.float64(10))
    w.register_hook(lambda grad: seen.append((grad[0], threading.get_ident())))
    with pad.Engine(3):
        step()
        remove()
        step()
    assert seen == [(20, threading.get_ident()), (2, threading.get_ident())]
    assert (w.grad.tolist(), w.grad.dtype) == ([24, 24], np.float32)


def test_a_hook_holds_no_lock():
    w, seen = pad.Parameter([1.0]), []
    w.register_hook(lambda _: seen.extend(concurrently(lambda: w.grad, timeout=60)))
    w.backward()
    assert seen == [None]


@pytest.mark.parametrize(
    ("hook", "message"),
    [
        (lambda grad: grad[:1], r"hook returned float64 of shape \(1,\)"),
        (lambda grad: grad * 1j, "hook returned complex128"),
        (lambda grad: grad.fill(0), "read-only"),
    ],
)
def test_a_bad_hook_changes_no_gradient(hook, message):
    a, b = pad.Parameter(np.ones(2)), pad.Parameter(np.ones(2))
    b.register_hook(hook)
    with pytest.raises(ValueError, match=message):
        (a * b).backward()
    assert a.grad is b.grad is None


@modes
def test_a_snapshot_keeps_its_weights_while_steps_go_on(wrap):
    w = pad.Parameter([3.0])
    optimizer, step = pad.optim.SGD([w], lr=1.0), wrap(lambda: (w * w).backward())
    with pad.snapshot([w]):
        for _ in range(2):
            step()
            optimizer.step()
        assert w.data == 3
    assert w.data == 3 - 6 - 6


@modes
def test_anomaly_in_forward_names_the_operation_and_the_line(wrap):
    @wrap
    def loss(x):
        return np.log(x - 2)

    message = r"Log.forward made a NaN, at .*test_inspection.py, line \d+\n +return np.log\(x - 2\)"
    with pad.detect_anomaly(), pytest.raises(pad.AnomalyError, match=message):
        loss(pad.Parameter([1.0]))


class Broken(pad.Operation):
    def forward(self, a, b):
        return a + b

    def backward(self, grad):
        return grad, grad * np.nan


@pytest.mark.parametrize("workers", [1, 3])
def test_anomaly_in_backward_names_the_forward_line(workers):
    w = pad.Parameter([1.0])
    with pad.Engine(workers), pad.detect_anomaly():
        y = Broken.apply(w, w)
        with pytest.raises(pad.AnomalyError, match=r"Broken.backward made.*\n +y = Broken.apply"):
            (y + Blend.apply(w, w)).backward()
    assert w.grad is None


def test_a_nan_that_no_input_needs_is_no_anomaly():
    w = pad.Parameter([1.0])
    with pad.detect_anomaly():
        Broken.apply(w, np.ones(1)).backward()
    assert w.grad == 1


def test_anomalies_from_data_seeds_and_sums():
    w = pad.Parameter([1.0])
    with pad.detect_anomaly():
        with pytest.raises(pad.AnomalyError, match="forward was given a NaN"):
            w * np.nan
        with pytest.raises(pad.AnomalyError, match="backward was given a NaN"):
            (w * 2).backward([np.nan])
        with pytest.raises(pad.AnomalyError, match="Adding up"):
            pad.backward([w, w], [[np.inf], [-np.inf]])
    assert w.grad is None
