"""The explorer, pointed at a user's own code."""

import contextlib
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

import parallel_ad as pad
from parallel_ad.testing import (
    ScheduleFailure,
    concurrently,
    explore,
    explore_all,
    explorer,
    interleaving,
    make_lock,
    replay,
)


def counting(make_guard=contextlib.nullcontext):
    state, guard = SimpleNamespace(count=0), make_guard()

    def increment():
        with guard:
            state.count += 1

    concurrently(increment, increment)
    assert state.count == 2, "lost"


@pytest.mark.parametrize("search", [explore, explore_all])
def test_a_race_inside_one_line_is_found_and_replayed(search):
    with pytest.raises(ScheduleFailure, match=r"lost(.|\n)*preempted at .* in increment") as caught:
        search(counting)
    assert caught.value.seed in str(caught.value)
    for _ in range(3):
        with pytest.raises(ScheduleFailure) as again:
            replay(counting, caught.value.seed)
        assert str(again.value) == str(caught.value)


def test_the_race_needs_a_preemption_and_a_lock_ends_it():
    explore_all(counting, preemptions=0)
    assert explore_all(lambda: counting(make_lock)).schedules > 10


def test_the_exhaustive_search_meets_every_order():
    orders = set()

    def scenario():
        log = []
        concurrently(lambda: [log.append(x) for x in "ab"], lambda: log.append("c"))
        orders.add("".join(log))

    explore_all(scenario)
    assert orders == {"abc", "acb", "cab"}


def test_a_race_in_a_users_operation_is_found():
    def scenario():
        scratch = {}

        class Scale(pad.Operation):
            def forward(self, x, factor):
                self.save(factor)
                return x * factor

            def backward(self, grad, factor):
                scratch["result"] = grad * factor
                return scratch["result"], None

        w = pad.Parameter(1.0)
        (Scale.apply(w, 2.0) + Scale.apply(w, 3.0)).backward()
        assert w.grad == 5

    with pytest.raises(ScheduleFailure, match="in backward"):
        explore(scenario, 20_000, depth=20)


def test_a_deadlock_is_reported_and_leaves_no_thread():
    def scenario():
        a, b = make_lock(), make_lock()

        def take(first, second):
            with first, second:
                pass

        concurrently(lambda: take(a, b), lambda: take(b, a))

    others = set(threading.enumerate())
    with pytest.raises(ScheduleFailure, match=r"Deadlock(.|\n)*waits at .* in take"):
        explore_all(scenario)
    for thread in set(threading.enumerate()) - others:
        thread.join(60)
        assert not thread.is_alive()


def test_polling_is_fair_and_an_endless_loop_is_reported(monkeypatch):
    monkeypatch.setattr(interleaving, "LONGEST_TURN", 200)
    monkeypatch.setattr(interleaving, "MAX_SWITCH_POINTS", 5000)

    def scenario(value):
        flags = {}

        def poll():
            while not flags.get("done"):
                pass

        concurrently(poll, lambda: flags.update(done=value))

    explore(lambda: scenario(True), 10)
    with pytest.raises(ScheduleFailure, match="No end after"):
        explore(lambda: scenario(False))


def test_a_wait_that_the_explorer_cannot_see_is_explained(monkeypatch):
    monkeypatch.setattr(explorer, "PATIENCE_SECONDS", 0.2)
    never = threading.Event()
    with pytest.raises(ScheduleFailure, match=r"testing\.make_lock"):
        explore(never.wait)
    never.set()


def test_parameters_made_outside_the_scenario_work():
    w = pad.Parameter(1.0)
    explore(lambda: concurrently(w.backward, w.backward), 20, depth=50)
    assert w.grad == 2 * 22  # Two runs come before the schedules.


def test_concurrently_gives_results_errors_and_stacks():
    assert concurrently(int, str) == [0, ""]
    with pytest.raises(ZeroDivisionError):
        concurrently(int, lambda: 1 / 0)
    never = threading.Event()
    with pytest.raises(TimeoutError, match="in wait"):
        concurrently(never.wait, timeout=0.05)
    never.set()


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda: explore(counting, 0), "schedules must"),
        (lambda: explore(counting, workers=0), "workers must"),
        (lambda: explore(None), "scenario is a function"),
        (lambda: explore_all(counting, limit=3), "more than 3 schedules"),
        (lambda: replay(counting, "12"), "a failure's seed"),
    ],
)
def test_bad_arguments(act, message):
    with pytest.raises((ValueError, TypeError), match=message):
        act()


def test_no_public_name_is_first_imported_within_a_scenario():
    code = """
import sys, parallel_ad as pad, parallel_ad.testing
loaded, pad.runtime.sync.make_lock = set(sys.modules), None
for name in set(pad.__all__) - {"architecture", "distributed"}:
    getattr(pad, name)
assert set(sys.modules) == loaded
"""
    subprocess.run([sys.executable, "-c", code], cwd=Path(pad.__file__).parents[1], check=True)
