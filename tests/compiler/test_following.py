"""What following costs: how much it records, copies and keeps, and how it reports that."""

import gc
import itertools
import re
import signal
import sys
import threading
import time
import tracemalloc
import weakref
from collections import Counter

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from ways import ways

import parallel_ad as pad
from parallel_ad import nn
from parallel_ad.compiler.following import calls, journal, recordings, running
from parallel_ad.compiler.following.follower import Following
from parallel_ad.native import IS_BUILT
from parallel_ad.observation import hook
from parallel_ad.ops.activations import Tanh

X = np.linspace(0.5, 1, 6).reshape(2, 3)


def by_the_bits(x, path):
    for bit in format(path, "010b"):
        x = np.sin(x) if bit == "1" else np.cos(x)
    return x


def test_a_function_that_always_takes_a_new_path_soon_stops_recording():
    compiled = pad.jit(by_the_bits)
    for path in range(300):
        assert_allclose(compiled(X, path), by_the_bits(X, path))
    assert ways(compiled).recorded <= 3 * recordings.MOST_RECORDINGS_IN_A_ROW
    assert "because it keeps taking new paths" in compiled.explain()
    assert_allclose(compiled(X, 0), by_the_bits(X, 0))


def test_recordings_that_have_grown_too_large_are_dropped(monkeypatch):
    monkeypatch.setattr(recordings, "MOST_PLANS", 8)
    compiled = pad.jit(by_the_bits, always=True)

    def plans_alive():
        gc.collect()
        return sum(type(x).__name__ == "CompiledGraph" for x in gc.get_objects())

    before = plans_alive()
    for path in range(40):
        compiled(X, path)
    assert ways(compiled).plans == 40
    assert plans_alive() - before <= 9


def test_a_long_stretch_is_cut(monkeypatch):
    monkeypatch.setattr(calls, "MOST_OPERATIONS", 4)
    compiled = pad.jit(by_the_bits)
    assert_allclose([compiled(X, 1) for _ in range(3)], [by_the_bits(X, 1)] * 3)
    assert ways(compiled).plans == 2


@pytest.mark.parametrize("kind", [float, int, np.float32, np.float64])
def test_a_scalar_that_varies_becomes_an_input(kind):
    numbers, x = iter(range(1, 40)), X.astype(np.float32)
    compiled = pad.jit(lambda x: x * kind(next(numbers)) + 1)
    for k in range(1, 40):
        assert_array_equal(compiled(x), x * kind(k) + 1, strict=True)
    assert ways(compiled).recorded == 2


@pytest.mark.parametrize("is_argument", [False, True])
def test_a_large_array_is_neither_copied_nor_compared_to_pick_a_few_rows(is_argument):
    table, rows, peaks = np.random.default_rng(0).random((200_000, 4)), np.array([5, 70_000]), []
    compiled = pad.jit(
        (lambda k, table: table[k] * 2) if is_argument else lambda k, _: nn.embedding(k, table) * 2
    )
    for k in range(5):
        tracemalloc.start()
        try:
            found = compiled(rows + k, table if is_argument else None)
            peaks.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()
        assert_array_equal(found, 2 * table[rows + k])
    # Only an observed call takes a copy, of what the function closes over.
    assert max(peaks[1:]) < table.nbytes / 4 if is_argument else peaks[2] < table.nbytes / 4
    assert ways(compiled).replayed == 3 * is_argument


@pytest.mark.parametrize("is_pure", [False, True])
def test_the_backward_of_a_result_is_compiled(is_pure, monkeypatch):
    w, action = pad.Parameter(X), int if is_pure else time.monotonic

    @pad.jit
    def loss(x):
        action()
        return np.tanh(w * x).sum()

    loss(X).backward()
    monkeypatch.setattr(Tanh, "backward", None)
    for k in range(3):
        w.grad = None
        loss(X + k).backward()
        assert_allclose(w.grad, (X + k) / np.cosh(X * (X + k)) ** 2)
    assert ways(loss).replayed == 2 * is_pure


def test_explain_counts_the_ways_and_names_the_line_of_an_obstacle():
    def scaled(x):
        return x * config["scale"]

    def timed(x):
        time.monotonic()
        return -x

    config, compiled = {"scale": 2}, pad.jit(scaled)
    for config["scale"] in 2, 2, 2, 2, 3:
        compiled(X)
    assert re.fullmatch(
        r"\S+scaled: 5 calls\n  replayed: 2\n  followed: 3\n    1 because it found `config.*` "
        r"changed\n  eager: 0\n  recorded: 2 calls, 2 plans",
        compiled.explain(),
    )
    compiled = pad.jit(timed)
    compiled(X), compiled(X)
    place = f"test_following.py:{timed.__code__.co_firstlineno + 1}"
    assert f"because it calls `time.monotonic` ({place})" in compiled.explain()


def python_calls_of_a_followed_step(layers):
    model = nn.Sequential(*(nn.Linear(3, 3, dtype=float) for _ in range(layers)))
    scales, rows = itertools.count(0.5, 0.001), np.array([0, 2])

    @pad.jit
    def step(x, rows):
        for layer in model:
            x = np.tanh(layer(x) * 0.5 * next(scales)).sum(axis=0, keepdims=True)
            x = x + nn.embedding(rows, layer.weight)
        x.sum().backward()

    for _ in range(40):  # By then, few calls keep a journal.
        step(X, rows)
    each = []
    for _ in range(3):
        each.append(calls := Counter())

        def note(frame, event, _, calls=calls):
            if event == "call" and re.search(
                "following|pending|operation", frame.f_code.co_filename
            ):
                calls[frame.f_code.co_name] += 1

        sys.setprofile(note)
        try:
            step(X, rows)
        finally:
            sys.setprofile(None)
    return min(each, key=Counter.total)


@pytest.mark.skipif(not IS_BUILT, reason="the C extension is not built")
def test_known_operations_and_their_backward_are_matched_in_c():
    calls = python_calls_of_a_followed_step(6)
    in_python = {"apply_in_python", "key_of", "of_tensor", "enter", "check"}
    in_python |= {"append_outputs", "structure_of", "pending_tensors"}
    assert calls["run_pass"] and not in_python & calls.keys()


class Passing(pad.Operation):
    def forward(self, x):
        self.save(x)
        return x.copy()

    def backward(self, grad, x):
        return grad


STEPS = {
    "training": lambda model, x: model(x).sum().backward(),
    "a result with a graph": lambda model, x: model(x),
    "a value is read": lambda model, x: model(x).sum().item(),
    "a user's Operation": lambda model, x: Passing.apply(model(x)).sum().backward(),
    "a transform": lambda model, x: pad.grad(lambda x: (model(x) ** 3).sum())(x),
}


@pytest.mark.parametrize("name", STEPS)
@pytest.mark.parametrize("kind", [np.array, pad.Tensor])
def test_calls_keep_nothing_of_their_arguments_and_results(name, kind):
    model, compiled = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)), pad.jit(STEPS[name])
    gc.collect()
    gc.disable()
    try:
        for k in range(4):
            result = compiled(model, x := kind(array := X + k))
            held = [x, array, *[result] * isinstance(result, pad.Tensor)]
            references = list(map(weakref.ref, held))
            del result, x, array, held
            assert [reference() for reference in references] == [None] * len(references)
    finally:
        gc.enable()
    references = list(map(weakref.ref, [model, *model.parameters(), *model.buffers()]))
    del model
    gc.collect()
    assert [reference() for reference in references] == [None] * len(references)


def test_followed_calls_do_not_grow():
    w = pad.Parameter(X)
    step = pad.jit(lambda x: (time.monotonic() * w * x).sum().backward())

    def objects_after(calls):
        for _ in range(calls):
            step(X)
        gc.collect()
        return sys.getallocatedblocks()

    before = objects_after(100)
    assert objects_after(1000) - before < 200


@pytest.mark.skipif(not hasattr(signal, "SIGUSR1"), reason="needs signals")
@pytest.mark.parametrize(("owner", "where"), [(Following, "apply"), (Tanh, "forward")])
def test_a_timeout_is_not_taken_for_a_failure_that_another_way_avoids(owner, where, monkeypatch):
    def handler(*_):
        raise RuntimeError("timed out")

    original, previous = getattr(owner, where), signal.signal(signal.SIGUSR1, handler)

    def interrupted(*args):
        monkeypatch.undo()
        signal.raise_signal(signal.SIGUSR1)
        return original(*args)

    monkeypatch.setattr(owner, where, interrupted)
    try:
        with pytest.raises(RuntimeError, match="timed out"):
            pad.jit(lambda x: np.tanh(x))(X)
    finally:
        signal.signal(signal.SIGUSR1, previous)


@pytest.mark.skipif(not IS_BUILT, reason="the C extension is not built")
def test_an_interrupt_of_the_observer_does_not_skip_the_release_of_a_lock():
    lock = threading.Lock()

    class Interrupted:
        def see(self, frame, builtin):
            if builtin == lock.release:
                raise KeyboardInterrupt

    def work():
        lock.acquire()
        lock.release()
        for _ in range(10_000):
            time.sleep(0)

    with pytest.raises(KeyboardInterrupt):
        hook.watched(work, Interrupted())
    assert not lock.locked()


def test_a_whole_training_run_in_one_call_lets_go_of_old_weights():
    w, sizes = pad.Parameter(np.zeros((3, 10_000))), []

    @pad.jit
    def train(x):
        optimizer = pad.optim.SGD([w], lr=0.1)
        for _ in range(100):
            np.tanh(x @ w).mean().backward()
            optimizer.step()
            sizes.append(tracemalloc.get_traced_memory()[0])

    tracemalloc.start()
    try:
        train(X)
    finally:
        tracemalloc.stop()
    assert sizes[-1] - sizes[10] < 5 * w.nbytes


@pytest.mark.parametrize("has_effects", [False, True])
def test_a_loop_over_many_batches_does_not_keep_them_all(monkeypatch, has_effects):
    monkeypatch.setattr(calls, "MOST_COPIED", 4 << 20)
    monkeypatch.setattr(journal, "_MOST_CONSTANT_BYTES", 4 << 20)
    w = pad.Parameter(np.ones(1 << 17))

    def evaluate():
        total = 0
        for k in range(100):
            loss = np.full(w.shape, float(k)) @ w
            if has_effects:
                loss.backward()
            total = total + loss.detach()
        return total

    tracemalloc.start()
    try:
        total, peak = pad.jit(evaluate)(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert total == 4950 * w.size
    assert peak < 50 * w.nbytes


def test_a_call_that_is_interrupted_before_it_begins_is_not_kept(monkeypatch):
    seen = []

    def interrupted(call, *_):
        seen.append(weakref.ref(call))
        raise KeyboardInterrupt

    monkeypatch.setattr(running, "Arguments", interrupted)
    with pytest.raises(KeyboardInterrupt):
        pad.jit(np.sin)(X)
    gc.collect()
    assert seen[0]() is None


def test_a_path_through_except_is_not_replayed_for_values_that_raise_nothing():
    @pad.jit
    def solved(a, b):
        try:
            return np.linalg.solve(a, b)
        except np.linalg.LinAlgError:
            return -b

    for _ in range(4):
        assert solved(np.zeros((2, 2)), np.ones(2)).tolist() == [-1, -1]
    assert solved(2 * np.eye(2), np.ones(2)).tolist() == [0.5, 0.5]


def test_a_layer_norm_is_followed_as_one_operation_and_compiled_in_steps(monkeypatch):
    layer, applied, apply = nn.LayerNorm(3, dtype=np.float64), [], Following.apply

    def noting(call, operation, *rest):
        applied.append(type(operation).__name__)
        return apply(call, operation, *rest)

    monkeypatch.setattr(Following, "apply", noting)
    graph = pad.jit(layer).graph(X)
    assert applied == ["LayerNorm"] and "Normalize" in graph and "LayerNorm" not in graph


@pytest.mark.skipif(not IS_BUILT, reason="the C extension is not built")
def test_labels_that_are_picked_from_good_ones_are_checked_without_being_computed(monkeypatch):
    calls = itertools.count()
    loss = pad.jit(lambda y, order: (next(calls), nn.cross_entropy(X, y[order].reshape(-1)))[1])
    for _ in range(40):
        loss(np.array([0, 2]), np.array([1, 0]))
    with pytest.raises(IndexError, match="label 3"):
        loss(np.array([3, 2]), np.array([1, 0]))
    assert loss(np.array([3, 2]), np.array([1, 1])) > 0
    monkeypatch.setattr("parallel_ad.compiler.following.stretches.evaluate", None)
    assert loss(np.array([0, 1]), np.array([1, 0])) > 0


def test_what_is_unfrozen_before_the_backward_of_a_result_gets_its_gradient():
    w, compiled = pad.Parameter(X), pad.jit(lambda: (w * X).sum())
    for _ in range(4):
        w.requires_grad, w.grad = False, None
        loss = compiled()
        w.requires_grad = True
        loss.backward()
        assert_array_equal(w.grad, X)


def test_a_broadcast_array_is_taken_where_numpy_raises_its_errors():
    layer = nn.Linear(3, 2, dtype=np.float64)
    with np.errstate(invalid="raise"), pad.no_grad():
        found = pad.jit(lambda: pad.Tensor(np.broadcast_to(X[0], (4, 3))) @ layer.weight)()
    assert_allclose(found, np.tile(X[0] @ layer.weight.data, (4, 1)))


def test_a_frozen_parameter_of_a_branch_can_be_unfrozen_before_the_backward():
    w = pad.Parameter(np.ones_like(X))
    compiled = pad.jit(lambda x: pad.cond(x.sum() > -99, lambda: x * w, lambda: x - w).sum())
    for _ in range(4):
        w.requires_grad, w.grad = False, None
        loss = compiled(X)
        w.requires_grad = True
        loss.backward()
        assert_array_equal(w.grad, X)


def test_a_large_array_that_backward_does_not_need_may_change_before_it():
    w = pad.Parameter([1.0, 2.0])
    compiled = pad.jit(lambda added, factor: (w * added.sum() + (w[0] * factor).sum()).sum())
    for _ in range(5):
        added, factor, w.grad = np.ones(5000), np.ones(5000), None
        loss = compiled(added, factor)
        added[0] = 7
        loss.backward()
        assert w.grad.tolist() == [15000, 5000]
    loss = compiled(added, factor)  # A replay, which has no copy of its arguments.
    factor[0] = 7
    with pytest.raises(pad.GraphError, match="overwritten"):
        loss.backward()
