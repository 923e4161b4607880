"""Observation beside profilers, other threads and large data, and what it keeps alive."""

import contextlib
import cProfile
import dataclasses
import functools
import gc
import json
import os
import pstats
import sys
import threading
import time
import tracemalloc
import types
import typing
import weakref

import numpy as np
import pytest

import parallel_ad as pad
from parallel_ad import nn
from parallel_ad.native import IS_BUILT
from parallel_ad.observation import (
    Impure,
    Observation,
    hook,
    is_observing,
    speculate,
    unobserved,
    users_line,
)

native = pytest.mark.skipif(not IS_BUILT, reason="needs the C extension")


def observe(function, *arguments):
    observation = Observation([function, *arguments])
    observation.run(lambda: function(*arguments))
    return observation


def guards_of(function, *arguments, expire=list):
    observation = observe(function, *arguments)
    assert observation.obstacle is None
    return observation.guards(expire)


def pure():
    return 1


def test_an_obstacle_names_the_thing_and_the_line():
    class Trainer:
        steps = 0

        def count(self):
            self.steps += 1

        def clock(self):
            return time.monotonic()

    for method, reason in ("count", "changes `self.steps`"), ("clock", "calls `time.monotonic`"):
        function = getattr(Trainer(), method)
        expected = f"{reason} (test_watching.py:{function.__code__.co_firstlineno + 1})"
        assert str(observe(function).obstacle) == expected
        with pytest.raises(Impure) as raised:
            speculate(function, [function])
        assert str(raised.value) == expected


def test_users_line_looks_past_the_library():
    lines = []
    pad.grad(lambda x: lines.append(users_line()) or x)(1.0)
    assert lines == [f"test_watching.py:{sys._getframe().f_lineno - 1}"]


def test_a_python_profiler_keeps_its_events():
    seen = []

    def profiler(frame, event, argument):
        if frame.f_code is pure.__code__:
            seen.append(event)

    sys.setprofile(profiler)
    try:
        obstacles = observe(pure).obstacle, observe(lambda: time.time()).obstacle
        after = sys.getprofile()
    finally:
        sys.setprofile(None)
    assert seen == ["call", "return"] and after is profiler
    assert obstacles[0] is None and obstacles[1] is not None


def test_cprofile_goes_on_afterwards():
    with cProfile.Profile() as profile:
        assert observe(pure).obstacle is None
        with pytest.raises(Impure):
            speculate(clock := lambda: time.time(), [clock])
        os.getpid()
    assert any("getpid" in name for _, _, name in pstats.Stats(profile).stats)


def test_a_run_that_is_not_seen_whole_is_not_pure():
    observation = Observation([pure])
    observation.run(lambda: (sys.setprofile(None), pure()))
    assert observation.obstacle is not None and sys.getprofile() is None


def test_nothing_is_pure_at_a_debuggers_prompt():
    found, previous = [], sys.gettrace()
    sys.settrace(lambda *_: found.append(observe(pure).obstacle))
    try:
        pure()
    finally:
        sys.settrace(previous)
    assert found and None not in found


def test_unobserved_work_does_not_count():
    state = types.SimpleNamespace(read=lambda: time.time())
    inside = []

    def function(call=False):
        return state.read() if call else 0

    def work():
        inside.extend([is_observing(), unobserved(is_observing)])
        return unobserved(state.read), function()

    observation = Observation([function])
    observation.run(work)
    assert observation.obstacle is None and inside == [True, False] and not is_observing()


@native
def test_the_librarys_frames_do_not_reach_python(monkeypatch):
    x, seen = pad.Parameter(np.ones(2)), []
    observe(function := lambda: np.tanh(x * x).sum())
    monkeypatch.setattr(Observation, "see", lambda self, frame, _: seen.append(frame.f_code))
    observe(function)
    assert function.__code__ in seen and len(seen) <= 3 and hook.IGNORED


def test_a_body_counts_for_the_observation_around_it():
    config = types.SimpleNamespace(rate=2.0)

    def function():
        parts = [1.0]
        result = speculate(body := lambda: parts[0] * config.rate, [body])[0]
        parts.append(result)

    guards = guards_of(function)
    assert guards.hold()
    config.rate = 3.0
    assert guards.first_change() == "config.rate"


@contextlib.contextmanager
def passes_errors_on():
    yield


class Swallows:
    def __enter__(self):
        pass

    def __exit__(self, *_):
        return True


def with_except():
    try:
        return 1
    except ValueError:
        return 2


def with_finally():
    try:
        return 1
    finally:
        pure()


def with_manager(manager):
    with manager():
        pass


@pytest.mark.parametrize(
    ("function", "catches"),
    [
        (with_except, True),
        (with_finally, True),
        (lambda: (time.time(), with_except()), True),
        (functools.partial(with_manager, Swallows), True),
        (functools.partial(with_manager, contextlib.suppress), True),
        (functools.partial(with_manager, contextlib.ExitStack), True),
        (functools.partial(with_manager, passes_errors_on), False),
        (functools.partial(with_manager, pad.no_grad), False),
        (lambda: [k for k in range(2)] + list(k * k for k in range(2)), False),  # noqa: C400, C416
    ],
)
def test_catches(function, catches):
    assert observe(function).catches is catches


def test_a_swallowed_stop_lets_nothing_happen():
    log, box = [], [0]

    def impure():
        log.append(1)

    def body():
        try:
            impure()
        except BaseException:
            box[0] = 1
        with contextlib.suppress(BaseException):
            impure()

    with pytest.raises(Impure):
        speculate(body, [body])
    assert (log, box) == ([], [0])


def test_an_error_of_a_pure_body_is_its_own_and_one_after_a_write_is_undone():
    box = [0]

    def writes():
        box[0] = 1
        raise KeyError

    with pytest.raises(ZeroDivisionError):
        speculate(divides := lambda: 1 / box[0], [divides])
    with pytest.raises(Impure):
        speculate(writes, [writes])
    assert box == [0]


class Doubling(pad.Operation):
    def forward(self, x):
        self.factor = 2
        return 2 * x


def own_writes(x, shared):
    total, rows, table = 0.0, np.zeros_like(x), {}
    first, second = x
    first += shared.array[0]
    for k in range(2):
        total += x[k] * shared.rate * shared.items[0]
        rows[k] = total
    table["h"] = second
    h = Doubling.apply(x)
    h += x
    return np.tanh(h) + np.dot(rows, x)


def test_another_threads_writes_are_not_undone():
    shared = types.SimpleNamespace(array=np.zeros(2), items=[1], rate=1.0)

    def write():
        shared.array[0], shared.rate = 5, 2.0
        shared.items.append(2)

    def work():
        own_writes(pad.Tensor(np.ones(2)), shared)
        unobserved(lambda: ((thread := threading.Thread(target=write)).start(), thread.join()))

    speculate(work, [own_writes, shared])
    assert (shared.array[0], shared.rate, shared.items) == (5, 2.0, [1, 2])


def test_a_body_that_writes_to_what_it_closes_over_is_stopped_before_it_begins(capsys):
    counts, total = [0], np.zeros(1)

    def counting():
        print("begun")
        counts[0] += 1

    def adding(view):
        view += 1

    for body, work in (counting, counting), (adding, lambda: adding(total[:1])):
        with pytest.raises(Impure, match=r"changes `(counts|view)`"):
            speculate(work, [body, total])
    assert (counts, total[0], capsys.readouterr().out) == ([0], 0, "")


def test_a_write_in_a_branch_that_is_not_taken_undoes_nothing_of_another_threads():
    items = [1]

    def body():
        if not items:
            row = np.asarray(items)
            row[0] = 1

    def work():
        body()
        unobserved(
            lambda: ((t := threading.Thread(target=items.append, args=[2])).start(), t.join())
        )

    speculate(work, [body])
    assert items == [1, 2]


def peak_of(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_body_that_writes_to_its_own_values_copies_no_large_array():
    large, x = np.zeros(20_000_000), pad.Tensor(np.ones(2))

    def body(carry):
        total = 0.0
        a, b = carry
        total += a * large[0]
        b += total
        b[0] = np.maximum(a[0], 1)

    assert peak_of(lambda: speculate(lambda: body((x, x.copy())), [body])) < 1 << 20


def test_large_data_cost_nothing_unless_they_are_named():
    class Trainer:
        def __init__(self):
            self.items, self.array, self.rate = [[]] * 1_000_000, np.zeros(20_000_000), 1.0

    trainer = Trainer()
    assert peak_of(lambda: guards_of(lambda: trainer.rate)) < 1 << 20
    assert observe(lambda: trainer.rate).guard_nanoseconds < 1000
    for function in lambda k=0: trainer.items[k], lambda k=0: trainer.array[k]:
        assert peak_of(functools.partial(observe, function)) < 1 << 20
        assert "too much" in observe(function).obstacle.reason
    assert speculate(function, [function])[1] is False


@pytest.mark.parametrize("items", [[0] * 1_000_000, [(k, [k]) for k in range(30_000)]])
def test_a_body_is_not_watched_over_a_long_list(items):
    with pytest.raises(Impure, match="`items`, which is too much"):
        speculate(body := lambda: items[0], [body])


def test_a_large_array_is_never_copied():
    large = np.zeros(20_000_000)

    def doubtful():
        row = abs(large[:2])
        row += 1

    def plain():
        row = np.tanh(large[:2])
        row += 1
        other = row - large[:2] + row
        other += 1

    def attempt():
        with pytest.raises(Impure, match="might write to `large`"):
            speculate(doubtful, [doubtful])
        speculate(plain, [plain])

    assert peak_of(attempt) < 1 << 20


def test_a_function_with_the_name_of_one_of_numpys_may_give_an_old_array():
    buffer = np.zeros(2)
    pool = types.SimpleNamespace(zeros=lambda size: buffer)

    def body():
        scratch = pool.zeros(2)
        scratch += 1

    with pytest.raises(Impure, match="changes `buffer`"):
        speculate(body, [body])
    assert not buffer.any()


def test_writes_through_a_sum_of_lists_or_a_ufuncs_method_are_undone():
    array = np.ones(2)
    first, second = [array], []

    def joined():
        both = first + second
        both[0] += 1

    def repeated():
        both = first * 2
        both[0] += 1

    for body in joined, repeated, lambda: np.add.accumulate(array, 0, None, array):
        with pytest.raises(Impure, match="changes"):
            speculate(body, [body])
        assert array.tolist() == [1, 1]


def test_an_obstacle_inside_a_package_is_told_by_the_users_line():
    def function():
        return json.loads("1")

    reason, place = observe(function).obstacle
    assert reason.startswith("calls `loads`, which")
    assert place == f"test_watching.py:{function.__code__.co_firstlineno + 1}"


def test_reached():
    config, array = types.SimpleNamespace(), np.ones(2)
    assert not observe(lambda c: array, config).reached(config)
    assert observe(lambda c: (config, array), config).reached(config)
    assert observe(lambda: array).reached(array)


def test_guards_keep_no_model_alive():
    class Net(nn.Module):
        def __init__(self):
            self.layers, self.method = nn.Sequential(nn.Linear(2, 2)), self.scaled

        def scaled(self, x):
            return self.layers(x)

    net, expired = Net(), []
    reference = weakref.ref(net)
    guards = guards_of(
        call := lambda m: m.method(np.ones(2)), net, expire=lambda: expired.append(1)
    )
    assert guards.hold() and call and not expired
    del net
    gc.collect()
    assert reference() is None and expired and not guards.hold()


@native
def test_the_native_check_vouches_for_what_is_unchanged_or_equal():
    net = nn.Sequential(nn.Linear(2, 2), nn.LayerNorm(2))
    state = types.SimpleNamespace(rate=2.0, shape=(1, 500), method=net.forward, members={1})
    state.arrays = [np.ones(2), np.ones((3, 3)).T, np.ones(9000), np.ones(0), np.array([None])]

    def function():
        return state.rate, state.shape, state.members, state.arrays, state.method(np.ones(2))

    guards = guards_of(function)
    assert guards.native.suspects() == []
    state.rate, state.shape, state.method = float("2"), (1, int("500")), net.forward
    state.unrelated = 1
    assert guards.native.suspects() == []


def test_a_class_made_by_the_standard_library_is_the_users():
    kind = dataclasses.make_dataclass("Settings", ["rate"], namespace={"factor": [1]})
    first, second = kind(1.0), kind(1.0)
    for change in lambda: kind.factor.append(2), lambda: setattr(first, "rate", 2.0):
        guards = guards_of(read := lambda: (first == second, first.factor))
        assert guards.hold() and read
        change()
        assert not guards.hold()


def test_state_that_python_keeps_in_plain_view_is_guarded(monkeypatch):
    stop = threading.Event()
    for change in stop.set, lambda: monkeypatch.setenv("PARALLEL_AD_TEST_RATE", "2"):
        guards = guards_of(read := lambda: (stop.is_set(), os.getenv("PARALLEL_AD_TEST_RATE")))
        assert guards.hold() and read
        change()
        assert not guards.hold()


def test_a_cached_property_is_a_write_only_once():
    class Lazy:
        @functools.cached_property
        def value(self):
            return 1

    lazy = Lazy()
    with pytest.raises(Impure):
        speculate(read := lambda: lazy.value, [read])
    assert vars(lazy) == {}
    assert observe(read).obstacle is not None and observe(read).obstacle is None


def test_a_compiled_function_is_transparent():
    config = types.SimpleNamespace(rate=2.0)
    compiled = pad.jit(inner := lambda: config.rate)
    observation = Observation([compiled])
    observation.run(inner)
    assert observation.obstacle is None and observation.reached(config)


def test_a_run_leaves_nothing_for_the_garbage_collector():
    class Holder:
        rate = 1.0

    def body(holder):
        h = pure()
        h += holder.rate

    gc.disable()
    try:
        for run in observe, lambda f, x: speculate(lambda: f(x), [f, x]):
            reference = weakref.ref(holder := Holder())
            run(body, holder)
            del holder
            assert reference() is None
    finally:
        gc.enable()


def test_a_stop_closes_generators_quietly(monkeypatch):
    def body():
        for _ in zip(
            (k for k in "ab"), (time.time() for _ in "ab"), (k for k in "ab"), strict=True
        ):
            pass

    monkeypatch.setattr(sys, "unraisablehook", (errors := []).append)
    with pytest.raises(Impure):
        speculate(body, [body])
    assert errors == []


def test_writes_through_overlapping_arrays_are_undone():
    array = np.zeros(2)
    holder = types.SimpleNamespace(view=array[:])

    def later():
        holder.view[1] = 2

    def body():
        array[0] = 1
        later()

    with pytest.raises(Impure):
        speculate(body, [body])
    assert not array.any()


def test_threads_observe_and_check_independently():
    net, x, results = nn.Sequential(nn.Linear(2, 2), nn.LayerNorm(2)), np.ones(2), []
    shared = guards_of(function := lambda: net(x))

    def work(k):
        for _ in range(20):
            net[0].__dict__["bias"] = net[0].bias
            chosen = function if k % 2 else lambda: time.time()
            results.append((observe(chosen).obstacle is None) == k % 2 and shared.hold())

    threads = [threading.Thread(target=work, args=(k,)) for k in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == [True] * 80


def test_a_change_that_another_thread_takes_back_is_noticed():
    config = types.SimpleNamespace(rate=1.0)

    def set_from_a_thread(rate):
        thread = threading.Thread(target=setattr, args=(config, "rate", rate))
        thread.start()
        thread.join()

    def function(change):
        change(2.0)
        rate = config.rate
        change(1.0)
        return rate

    stop = threading.Event()
    (other := threading.Thread(target=stop.wait)).start()
    try:
        observation = Observation([function])
        found = observation.run(  # What `work` itself defines is no part of the function.
            lambda: function(lambda rate: unobserved(lambda: set_from_a_thread(rate)))
        )
    finally:
        stop.set()
        other.join()
    assert found == 2.0
    assert observation.obstacle.reason == "reads `config.rate` while another thread changes it"


def test_a_protocol_names_the_attributes_that_isinstance_reads():
    @typing.runtime_checkable
    class Scaled(typing.Protocol):
        scale: float

    thing = type("Thing", (), {})()
    isinstance(thing, Scaled)
    guards = guards_of(function := lambda: isinstance(thing, Scaled))
    assert guards.hold()
    thing.scale = 2.0
    assert function() and not guards.hold()
