"""Rows are updated in place, and yet nothing that anyone holds changes."""

import os
import threading
import tracemalloc
from contextvars import Context

import numpy as np
import pytest

import parallel_ad as pad
from parallel_ad.native import IS_BUILT, extension
from parallel_ad.optim import optimizer as stepping
from parallel_ad.state import undo
from parallel_ad.state.tables import Table

equal = np.testing.assert_array_equal
MODES = pytest.mark.parametrize("mode", [lambda f: f, pad.jit], ids=["eager", "jit"])
native = pytest.mark.skipif(not IS_BUILT, reason="needs the C extension")


def counter(rows=8, width=3, dtype=float):
    """A table of zeros, and a step that adds 1 to the rows that it is given."""
    table = pad.nn.Embedding(rows, width, sparse=True, dtype=dtype)
    pad.nn.init.zeros_(table.weight)
    optimizer = pad.optim.SGD(table.parameters(), lr=1.0, maximize=True)

    def step(rows):
        table(rows).sum().backward()
        optimizer.step()

    return table, step


@MODES
@pytest.mark.parametrize("name", ["SGD", "Adagrad", "SparseAdam"])
@pytest.mark.parametrize("way", ["plain", "snapshot", "sharded"])
def test_a_step_takes_memory_in_proportion_to_its_rows(way, name, mode):
    table = pad.nn.EmbeddingBag(1, 8, sparse=True)
    table.weight.data = np.zeros((100_000, 8), "f")
    optimizer = getattr(pad.optim, name)(table.parameters())
    schedule = pad.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    table.weight.register_hook(lambda gradient: gradient * 2)
    sharded = pad.data_parallel(lambda rows: table(rows).sum(), table.parameters(), 2)

    @mode
    def update(rows):
        sharded(rows) if way == "sharded" else table(rows + 1).sum().backward()
        table(rows).sum().backward()
        optimizer.step(clip_norm=1.0, clip_value=0.5)
        schedule.step()
        optimizer.zero_grad(set_to_none=False)

    def step():
        with pad.snapshot(table.parameters() if way == "snapshot" else []):
            update(rows), update(rows)

    rows = np.array([[5, 99_000], [5, 7]])
    step()
    tracemalloc.start()
    try:
        step()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < table.weight.data.nbytes / 10
    assert table.weight.data[99_000].all()


def test_a_new_table_takes_little_more_than_its_own_memory():
    tracemalloc.start()
    try:
        table = pad.nn.Embedding(40_000, 64, sparse=True)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 1.3 * table.weight.data.nbytes
    assert abs(table.weight.data.std() - 1) < 0.01


@MODES
@pytest.mark.parametrize(
    "hold",
    [
        lambda weight: weight.data,
        lambda weight: weight.data[1:].T,
        lambda weight: memoryview(weight.data),
        lambda weight: weight.detach(),
    ],
)
def test_what_was_taken_from_the_table_keeps_its_values(hold, mode):
    table, step = counter()
    step = mode(step)
    step(np.array([2]))
    held = hold(table.weight)
    step(np.array([2])), step(np.array([2]))
    assert (np.max(held), table.weight.data.max()) == (1, 3)


@pytest.mark.parametrize("cut", [slice(None), slice(0, 8)])
def test_an_array_that_was_assigned_keeps_its_values(cut):
    (table, step), given = counter(), np.zeros((8, 3))
    table.weight.data = given if cut == slice(None) else given[cut]
    step([2])
    assert (given.max(), table.weight.data.max()) == (0, 1)


def test_a_graph_in_flight_keeps_the_weights_that_it_used():
    table, step = counter(2000)
    step([2])
    x, tied = pad.Parameter(np.ones(3)), table.weight.T
    loss = (table.weight @ x).sum() + (table([2]) * x).sum()
    step([2])
    loss.backward()
    equal(x.grad, [2, 2, 2])
    assert tied.data.max() == 2


def test_a_step_is_not_taken_for_a_write_by_whoever_once_had_the_array():
    table, step = counter(2000)
    x = pad.Parameter(np.ones(3))
    loss = (table.weight @ x).sum()
    assert not table.weight.data.any()
    del loss
    step([2])
    (table.weight @ x).sum().backward()
    equal(x.grad, [1, 1, 1])


def test_rows_may_be_assigned_between_steps():
    table, step = counter()
    step([2])
    table.weight.data[2, 0] = 5
    with pad.no_grad():
        table.weight[2, 1] += 1
    step([2])
    equal(table([2]).data, [[6, 3, 2]])


def test_saved_states_keep_their_values(tmp_path):
    table = counter()[0]
    optimizer = pad.optim.Adagrad(table.parameters())

    def step():
        table([1]).sum().backward()
        optimizer.step()

    step()
    state = optimizer.state_dict()
    pad.save_checkpoint(tmp_path / "run", table, optimizer)
    step()
    expected = table.weight.data
    assert state["state"][0]["sum"].max() == 1
    pad.load_checkpoint(tmp_path / "run", table, optimizer)
    step()
    equal(table.weight.data, expected)


@MODES
@pytest.mark.parametrize("dtype", ["f2", "f8"])
def test_snapshots_keep_their_instants_through_many_steps(dtype, mode):
    (table, step), rng = counter(40, dtype=dtype), np.random.default_rng(0)
    read, everything = pad.no_grad()(mode(table.forward)), np.arange(40)
    live, views = np.zeros(40), []

    def elsewhere(work, *arguments):
        (thread := threading.Thread(target=Context().run, args=(work, *arguments))).start()
        thread.join()

    def train():
        for rows in rng.integers(40, size=(30, 3)):
            step(rows)
            np.add.at(live, rows, 1)

    def watch(depth):
        with pad.snapshot(table.parameters()):
            then = live.copy()
            elsewhere(train)
            if depth:
                elsewhere(watch, depth - 1)
            (pin,) = pad.core.mode.current_mode().pinned.values()
            assert 0 < len(pin.undos) <= undo._MOST_RECORDS
            with pad.snapshot(table.parameters()):
                views.append((then, np.asarray(read(everything))))
            views.append((then, table.weight.data))
            elsewhere(train)
            views.append((then, np.asarray(read(everything))))

    watch(1)
    assert len(views) == 6
    for expected, found in [*views, (live, table.weight.data)]:
        equal(found[:, 2], expected)


def test_a_parameter_may_first_be_looked_up_inside_a_snapshot():
    weight = pad.Parameter(np.zeros((4, 2)))
    optimizer = pad.optim.SGD([weight], lr=1.0)
    with pad.snapshot([weight]):
        for _ in range(2):
            (found := pad.nn.embedding([1], weight, sparse=True)).sum().backward()
            optimizer.step()
    assert (found.data.min(), weight.data.min()) == (0, -2)


@native
def test_an_update_that_its_thread_abandons_is_made_by_whoever_needs_it(monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    table, step = counter()
    monkeypatch.setattr(stepping, "finish", interrupt)
    for rows in [1, 2], [3], [5]:
        with pytest.raises(KeyboardInterrupt):
            step(rows)
    stored = table.weight._node.store.block.view
    equal(table([0, 4]).data, 0)
    assert not stored.any()  # So a lookup of other rows did not wait for the updates.
    equal(table([2, 3]).data, 1)
    equal(stored[:, 0], [0, 1, 1, 1, 0, 0, 0, 0])
    equal(table.weight.data[:, 0], [0, 1, 1, 1, 0, 1, 0, 0])


@native
def test_an_update_goes_ahead_of_earlier_accesses_only_in_other_rows():
    table, found, queue = np.zeros((4, 1)), np.empty((2, 1)), ()

    def add(rows):
        part = np.array(rows), np.ones((len(rows), 1))
        return extension.queue_access(queue, (table,), (part,), 1, (-1, 0, 0, 0), 1)

    queue = add([0])
    queue = extension.queue_access(queue, (table,), ((np.array([0, 1]), found),))
    queue = add([3])
    extension.finish_accesses(queue[-1:])
    equal(table.ravel(), [0, 0, 0, 1])
    queue = add([1, 1])
    extension.finish_accesses(queue[-1:])
    equal(table.ravel(), [1, 2, 0, 1])
    equal(found.ravel(), [1, 0])


@native
@pytest.mark.parametrize(
    ("arrays", "part", "kind"),
    [
        ((np.zeros((4, 2)),), (np.array([0]), np.zeros(3)), 0),
        ((np.zeros((4, 2)),), (np.array([0], "i"), np.zeros(2)), 0),
        ((np.zeros((4, 2)),), (np.array([0]), np.zeros(2, "f")), 1),
        ((np.zeros((2, 4)).T,), (np.array([0]), np.zeros(2)), 1),
        ((np.zeros((4, 2)), np.zeros((3, 2))), (np.array([3]), np.zeros(2)), 2),
        ((np.zeros((4, 2)),), (np.array([0]), np.zeros(2)), 3),
        ((np.zeros((4, 2), object),), (np.array([0]), np.zeros(2, object)), 0),
    ],
)
def test_an_access_that_could_leave_its_arrays_is_refused(arrays, part, kind):
    with pytest.raises(ValueError, match="do not fit"):
        extension.queue_access((), arrays, (part,), kind)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_forked_among_steps_finds_whole_rows():
    (table, step), rows, done = counter(500, 200), np.arange(500), threading.Event()

    def train():
        while not done.is_set():
            step(rows)

    (thread := threading.Thread(target=train)).start()
    try:
        for _ in range(5):
            if not (child := os.fork()):
                try:
                    step(rows)
                    os._exit(int(np.ptp(table.weight.data) != 0))
                finally:
                    os._exit(2)
            assert os.waitpid(child, 0)[1] == 0
    finally:
        done.set()
        thread.join()


@native
@pytest.mark.parametrize("name", ["SGD", "Adagrad", "SparseAdam"])
def test_a_compiled_step_finds_its_rows_and_queues_its_update_in_c(name, monkeypatch):
    def trained(in_c):
        pad.seed(0)
        table, scale = pad.nn.Embedding(9, 4, sparse=True), pad.Parameter(np.float32(2))
        optimizer = getattr(pad.optim, name)(table.parameters(), lr=0.1)

        def step(rows):
            (table(rows) * table(rows[::-1] + 1) * scale).sum().backward()
            optimizer.step()

        step = pad.jit(step) if in_c else step
        step(rows := np.array([1, 7, 1], np.int32)), step(rows)
        if in_c:
            monkeypatch.delattr(Table, "_begin_read"), monkeypatch.delattr(Table, "_writable")
        else:
            monkeypatch.setattr(extension, "swap_and_queue", lambda *_: None)
        step(rows), step(rows - 1)
        monkeypatch.undo()
        return table.weight.data

    np.testing.assert_allclose(trained(True), trained(False), rtol=1e-5)
