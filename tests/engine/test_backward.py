"""One pass: its bits, its overlap, its bad inputs, and what other libraries got wrong."""

import math
import random
import threading
from contextvars import ContextVar

import numpy as np
import pytest
from ways import replayed

import parallel_ad as pad
from parallel_ad.core.saved import COPY_LIMIT_BYTES
from parallel_ad.engine import accumulation, rules, visitor
from parallel_ad.runtime import tasks
from parallel_ad.testing import concurrently
from parallel_ad.testing.cases import check_bits
from parallel_ad.testing.random_graphs import RandomGraph, Tap

modes = pytest.mark.parametrize("wrap", [lambda f: f, pad.jit], ids=["eager", "compiled"])


def with_rule(rule, *inputs):
    class Custom(pad.Operation):
        def forward(self, *arrays):
            return sum(arrays)

        def backward(self, grad):
            return rule(grad)

    return Custom.apply(*inputs)


# Both sides of the size at which sums go in place, and of that at which products are tiled.
@pytest.mark.parametrize("side", [math.isqrt(accumulation._SMALL), 23, 228, 232])
@modes
def test_same_bits_at_any_worker_count(side, wrap):
    graph = RandomGraph(random.Random(5), 8, side, whole=False)
    gradient = wrap(pad.grad(lambda ws, x: graph.loss(ws, np.tanh(x @ ws[0]))))
    x, results = graph.draw(), []
    for workers in 1, 2, 3, 8:
        with pad.Engine(workers):
            results.append(gradient(graph.weights, x))
        check_bits(results[-1], results[0], f"{workers} workers")


def test_same_bits_on_both_sides_of_the_parallel_threshold(monkeypatch):
    graph = RandomGraph(random.Random(1), 40, 5, whole=False)
    x, results = graph.draw(), []
    for threshold in 0.0, 10.0, math.nan:  # Every node is worth a thread, some are, none is.
        monkeypatch.setattr(tasks, "WORTH_A_THREAD_NS", threshold)
        with pad.Engine(3):
            results.append(pad.grad(graph.loss)(graph.weights, x))
        check_bits(results[-1], results[0], f"Threshold {threshold}")


@pytest.mark.parametrize(("cheap_steps", "in_parallel"), [(1, True), (500, False)])
def test_one_costly_node_does_not_make_tasks_of_a_long_cheap_chain(
    cheap_steps, in_parallel, monkeypatch
):
    seen, run_tasks = [], tasks.run_tasks
    monkeypatch.setattr(tasks, "run_tasks", lambda tasks: seen.append(run_tasks(tasks)))

    class Costly(pad.Operation):
        cost = 2 * tasks.WORTH_A_THREAD_NS

        def forward(self, x):
            return x.copy()

        def backward(self, grad):
            return grad

    y = Costly.apply(pad.Parameter(1.0))
    for _ in range(cheap_steps):
        y = y + 1
    with pad.Engine(2):
        y.backward()
    assert len(seen) == in_parallel


def test_a_chain_of_builtin_operations_takes_the_loops_shortcuts(monkeypatch):
    w = pad.Parameter(np.ones(3))
    y = np.tanh(w * 2 + 1)
    monkeypatch.setattr(rules, "EXPOSED", {})
    for module, name in (
        (visitor, "entries_of"),
        (visitor, "gradient_of"),
        (rules, "first_overwritten"),
    ):
        monkeypatch.delattr(module, name)
    y.backward()
    assert np.allclose(w.grad, 2 / np.cosh(3) ** 2)


@modes
def test_branches_overlap(wrap):
    a, b = pad.Parameter([1.0]), pad.Parameter([1.0])
    meeting = ContextVar("meeting")  # A change to it does not make jit trace again.
    meeting.set(threading.Barrier(1))

    @wrap
    def step():
        sum(Tap.apply(w, action=lambda: meeting.get().wait(60)) for w in (a, b)).backward()

    with pad.Engine(2):
        step()  # Tracing runs the rules on one thread.
        meeting.set(threading.Barrier(2))
        step()
    assert a.grad == b.grad == 2


def test_the_two_gradients_of_one_node_overlap():
    x, w, meeting = pad.Parameter([1.0]), pad.Parameter([1.0]), threading.Barrier(2)

    def entry():
        meeting.wait(60)
        return np.ones(1)

    with pad.Engine(2):
        with_rule(lambda grad: (entry, entry), x, w).backward()
    assert x.grad == w.grad == 1


def test_rules_on_helpers_see_the_callers_context():
    w, meeting, seen = pad.Parameter([1.0]), threading.Barrier(2), []

    def look():
        meeting.wait(60)
        seen.append((np.geterr()["divide"], (w * 2).requires_grad, pad.get_workers()))

    with pad.Engine(3), np.errstate(divide="raise"):
        (Tap.apply(w, action=look) + Tap.apply(w, action=look)).backward()
    assert seen == [("raise", False, 3)] * 2


def test_no_grad_is_a_shared_recursive_decorator_for_one_thread_at_a_time():
    w, meeting = pad.Parameter([1.0]), threading.Barrier(3)

    @pad.no_grad()
    def descend(depth):
        if depth:
            descend(depth - 1)
        else:
            meeting.wait(60), meeting.wait(60)
        return (w * 2).requires_grad

    def bystander():
        meeting.wait(60)
        recorded = (w * 2).requires_grad
        meeting.wait(60)
        return recorded

    def before_and_after():
        return descend(2), (w * 2).requires_grad

    results = concurrently(before_and_after, before_and_after, bystander)
    assert results == [(False, True), (False, True), True]


@pytest.mark.parametrize("workers", [1, 2])
def test_a_rule_cannot_edit_the_gradient_that_it_shares(workers):
    w = pad.Parameter(np.ones(3))
    with pad.Engine(workers), pytest.raises(ValueError, match="read-only"):
        ((with_rule(lambda grad: grad.__imul__(2), w) + w) * 3).backward()
    assert w.grad is None


def test_gradients_share_no_memory_with_each_other_or_the_user():
    a, b, c = (pad.Parameter(np.ones(1000)) for _ in range(3))
    kept, seed = np.ones(1000), np.ones(1000)
    for _ in range(2):
        ((a + b) * 1 + with_rule(lambda grad: kept, c)).backward(seed)
    assert all((w.grad == 2).all() for w in (a, b, c))
    assert (kept == 1).all() and (seed == 1).all()


def test_an_unused_child_does_not_hold_its_parent_back():
    w = pad.Parameter([2.0])
    hidden = with_rule(lambda grad: grad, w)
    _unused = hidden * 5
    with pad.Engine(2):
        pad.backward([hidden * 3, hidden], [None, [10.0]])
    assert w.grad == 13


def test_a_step_leaves_a_graph_in_flight_alone():
    w = pad.Parameter(np.full(COPY_LIMIT_BYTES, 3.0))
    in_flight = (w * w).sum()
    w.sum().backward()
    pad.optim.SGD([w], lr=1.0).step()
    in_flight.backward()
    assert (w.data == 2).all() and (w.grad == 6).all()


def test_buffers_refilled_before_backward():
    w = pad.Parameter(np.ones(COPY_LIMIT_BYTES // 8 + 1))
    small, large, indices = np.ones(len(w) - 1), np.ones(len(w)), np.zeros(5000, int)
    safe, unsafe = (w[1:] * small).sum() + w[indices].sum(), (w * large).sum()
    small[:], large[:], indices[:] = 7, 7, 1
    with pytest.raises(pad.GraphError, match="overwritten"):
        unsafe.backward()
    safe.backward()
    w.data -= w.grad
    assert w.data[0] == -4999 and not w.data[1:].any()


def test_recomputation_draws_the_same_mask():
    w = pad.Parameter(np.ones(200))
    y = pad.checkpoint(lambda x: pad.nn.dropout(x, 0.5))(w)
    concurrently(lambda: pad.nn.dropout(np.ones(9)), y.backward)
    assert (w.grad == y.data).all()


def test_a_replay_is_never_stale():
    w, shift = pad.Parameter(np.ones(64)), np.zeros(64)
    compiled = pad.jit(lambda scale: ((w * scale + shift).detach(), pad.nn.dropout(w).detach()))
    first, first_mask = replayed(compiled, np.float64(1))
    w.data = np.full(64, 2.0)
    second, second_mask = compiled(np.float64(3))
    shift[:] = 10
    assert (first == 1).all() and (second == 6).all() and (compiled(np.float64(3))[0] == 16).all()
    assert ((first_mask == 0) != (second_mask == 0)).any()


def test_python_scalars_keep_float32():
    w = pad.Parameter(np.ones(3, np.float32))
    (2.0**w / 3).mean().backward()
    assert w.grad.dtype == np.float32


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize(
    ("act", "error", "message"),
    [
        (lambda w: (w * 2).backward(np.ones(4)), ValueError, r"backward.*shape \(4,\).*\(3,\)"),
        (lambda w: (w * 2).backward(np.ones(3, complex)), TypeError, "complex128 seed"),
        (lambda w: pad.backward([w * 2, w], [None]), ValueError, "1 seed gradients for 2"),
        (lambda w: pad.backward([w * 2, 1.0]), TypeError, "backward needs a Tensor"),
        (lambda w: pad.backward(np.ones(3)), TypeError, "not ndarray"),
        (lambda w: pad.backward(None), TypeError, "not NoneType"),
        (lambda w: pad.backward([w * 2, w.detach()]), pad.GraphError, "no graph"),
        (lambda w: w + np.ones(4), ValueError, r"Add.*\(3,\), \(4,\)"),
        (lambda w: w @ np.ones((4, 2)), ValueError, "matmul: shape mismatch"),
        (lambda w: pad.Parameter([1, 2]), TypeError, "Parameter.*integer"),
        (lambda w: pad.linalg.lu_solve((np.eye(3), [0, 1, 9]), w), ValueError, "pivot"),
        (
            lambda w: (w + with_rule(lambda grad: np.ones(4), w)).backward(),
            ValueError,
            r"Custom.backward.*shape \(4,\)",
        ),
        (
            lambda w: (w + with_rule(lambda grad: (grad, grad), w)).backward(),
            ValueError,
            "Custom.backward returned 2 gradients for 1",
        ),
    ],
)
def test_bad_input_is_named_and_changes_no_gradient(act, error, message, workers):
    w = pad.Parameter(np.ones(3))
    w.grad = np.full(3, 5.0)
    with pad.Engine(workers), pytest.raises(error, match=message):
        act(w)
    assert w.grad.tolist() == [5, 5, 5]


def test_a_second_backward_needs_retain_graph():
    w = pad.Parameter([1.0])
    y = w * 2
    y.backward(retain_graph=True)
    y.backward()
    with pytest.raises(pad.GraphFreedError, match=r"Multiply(.|\n)*retain_graph"):
        y.backward()
    assert w.grad == 4
