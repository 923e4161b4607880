"""Runs a scenario, and the shipped engine beneath it, through chosen interleavings."""

import gc
import inspect
import random
import re
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

from parallel_ad.runtime import sync, tasks
from parallel_ad.runtime.engine import Engine
from parallel_ad.testing import interleaving
from parallel_ad.testing.interleaving import ScenarioRun, Strategy, current
from parallel_ad.testing.strategies import Branching, Choices, Priorities, Scripted
from parallel_ad.testing.switch_points import SwitchPoints

Scenario = Callable[[], object]
# How long a thread may go without reaching a switch point before it is taken to be blocked.
PATIENCE_SECONDS = 30.0
_SWITCHES_SHOWN = 20
_RealLock: Any = type(threading.RLock())
# The explorer replaces names in the library's modules, so explorations take turns.
_one_at_a_time = threading.Lock()
sync.unlock_after_fork(_one_at_a_time)


class Exploration(NamedTuple):
    """How many schedules passed, and the switch points in the longest of them."""

    schedules: int
    switch_points: int


class ScheduleFailure(AssertionError):
    """A scenario raised or deadlocked. `replay(scenario, failure.seed)` does it again."""

    seed: str


def explore(
    scenario: Scenario, schedules: int = 1000, *, seed: int = 0, depth: int = 3, workers: int = 2
) -> Exploration:
    """Run `scenario()` under random schedules (PCT), and raise ScheduleFailure if one fails.

    The scenario makes its own state, starts threads with `concurrently`, and asserts. Schedules
    aim at bugs that need up to `depth` events in a certain order.
    """
    _check_counts(1, schedules=schedules, depth=depth)
    generator = random.Random(seed)
    with _exploring(scenario, workers) as explorer:
        longest = 0
        steps = explorer.play(Scripted()).step
        for _ in range(schedules):
            steps = explorer.play(Priorities(generator, max(steps, 1), depth)).step
            longest = max(longest, steps)
    return Exploration(schedules, longest)


def explore_all(
    scenario: Scenario, *, preemptions: int = 1, workers: int = 2, limit: int = 100_000
) -> Exploration:
    """Run every schedule that interrupts a running thread at most `preemptions` times.

    Switches from a thread that waits or ends are free. Over `limit` schedules is a ValueError.
    """
    _check_counts(0, preemptions=preemptions, limit=limit)
    pending: list[tuple[Choices, int]] = [((), preemptions)]
    count = longest = 0
    with _exploring(scenario, workers) as explorer:
        while pending:
            if count + len(pending) > limit:
                raise ValueError(
                    f"explore_all: there are more than {limit:,} schedules. Shrink the scenario, "
                    "allow fewer preemptions, raise `limit`, or sample them with `explore`."
                )
            choices, left = pending.pop()
            strategy = Branching(choices, may_preempt=left > 0)
            count, longest = count + 1, max(longest, explorer.play(strategy).step)
            for step, thread, preempts in strategy.branches:
                pending.append(((*choices, (step, thread)), left - preempts))
    return Exploration(count, longest)


def replay(scenario: Scenario, seed: str) -> None:
    """Run the one schedule that a ScheduleFailure's `seed` describes."""
    if not isinstance(seed, str) or not re.fullmatch(r"w\d+(-\d+t\d+)*", seed):
        raise ValueError(f"replay needs a failure's seed, such as 'w2-153t1', not {seed!r}.")
    workers, *numbers = map(int, re.findall(r"\d+", seed))
    with _exploring(scenario, workers) as explorer:
        explorer.play(Scripted(tuple(zip(numbers[::2], numbers[1::2], strict=True))))


def _check_counts(least: int, **counts: int) -> None:
    for name, count in counts.items():
        if not hasattr(count, "__index__") or count < least:
            raise ValueError(f"{name} must be a whole number from {least}, not {count!r}.")


class _Explorer:
    def __init__(
        self, scenario: Scenario, workers: int, points: SwitchPoints, real_locks: list[Any]
    ) -> None:
        self._scenario, self._workers = scenario, workers
        self._points, self._real_locks = points, real_locks

    def play(self, strategy: Strategy) -> ScenarioRun:
        run = ScenarioRun(strategy, self._points.traced, self._holds_real_lock)
        collecting = gc.isenabled()
        gc.disable()  # A finaliser would add switch points at a moment that no seed describes.
        try:
            run.play(self._on_own_engine, PATIENCE_SECONDS)
        finally:
            if collecting:
                gc.enable()
        if run.error is not None:
            raise self._failure(run) from run.error
        return run

    def _on_own_engine(self) -> None:
        with Engine(self._workers):
            self._scenario()

    def _holds_real_lock(self) -> bool:
        return any(map(_RealLock._is_owned, self._real_locks))

    def _failure(self, run: ScenarioRun) -> ScheduleFailure:
        choices = "".join(f"-{turn.step}t{turn.thread}" for turn in run.switches if turn.chosen)
        seed = f"w{self._workers}{choices}"
        history = "".join(
            f"\n  {turn.description}; thread {turn.thread} runs"
            for turn in run.switches[-_SWITCHES_SHOWN:]
        )
        failure = ScheduleFailure(
            f"{type(run.error).__name__}: {run.error}\n"
            f"Replay with pad.testing.replay(scenario, {seed!r}). The last switches:{history}"
        )
        failure.seed = seed
        return failure


@contextmanager
def _exploring(scenario: Scenario, workers: int) -> Iterator[_Explorer]:
    if not callable(scenario):
        raise TypeError(f"A scenario is a function without arguments, not {scenario!r}.")
    if current.actor is not None:
        raise RuntimeError("A scenario cannot start another exploration.")
    workers = Engine(workers).workers
    points = SwitchPoints(_file_of(scenario))
    with _one_at_a_time, ExitStack() as stack:
        # Locks made earlier cannot be replaced, so a thread that holds one is not preempted.
        real_locks = {lock for lock in sync.live_locks() if isinstance(lock, _RealLock)}
        for module, name, value in _replacements():
            if isinstance(old := getattr(module, name), _RealLock):
                real_locks.discard(old)
            stack.enter_context(patch.object(module, name, value))
        stack.enter_context(points.installed())
        explorer = _Explorer(scenario, workers, points, list(real_locks))
        explorer.play(Scripted())  # Fills caches, so that later runs all pass the same points.
        yield explorer


def _file_of(scenario: Any) -> str:
    while isinstance(scenario, partial):
        scenario = scenario.func
    return str(getattr(getattr(inspect.unwrap(scenario), "__code__", None), "co_filename", ""))


def _replacements() -> Iterator[tuple[Any, str, Any]]:
    def in_scenario(name: str, make: Callable[[ScenarioRun], Any]) -> tuple[Any, str, Any]:
        real = getattr(sync, name)
        return sync, name, lambda *size: make(current.actor.run) if current.actor else real(*size)

    yield in_scenario("make_lock", lambda _: interleaving.ExploredLock(threading.RLock()))
    yield in_scenario("make_mailbox", interleaving.ExploredMailbox)
    yield in_scenario("make_pool", interleaving.ExploredPool)
    # Tiny arrays then take the parallel paths, unless an operation declares a cost of zero.
    yield tasks, "WORTH_A_THREAD_NS", sys.float_info.min
    for name, module in list(sys.modules.items()):
        if name.startswith("parallel_ad."):
            for attribute, value in list(vars(module).items()):
                if isinstance(value, _RealLock):
                    yield module, attribute, interleaving.ExploredLock(value)
