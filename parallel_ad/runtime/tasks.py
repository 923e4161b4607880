"""Hands Python tasks to the scheduler, whose queues it shares with native tasks.

Whichever thread runs a call, it sees a copy of the caller's context and the caller's settings.
"""

import contextvars
import itertools
import sys
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from parallel_ad.runtime import blas
from parallel_ad.runtime.engine import current_scheduler
from parallel_ad.runtime.observing import Released, Task, task_observer
from parallel_ad.runtime.scheduler import Scheduler
from parallel_ad.runtime.settings import ThreadSettings

T = TypeVar("T")
_LAST_NUMBER = 2**31 - 1


def gil_enabled() -> bool:
    return bool(getattr(sys, "_is_gil_enabled", lambda: True)())


# Waking a helper takes about this long, and with the GIL, handing it back and forth adds more.
WORTH_A_THREAD_NS = 150_000.0 if gil_enabled() else 40_000.0


def _run(scheduler: Scheduler, function: Callable[[int], object], count: int) -> None:
    caller, context, settings = threading.get_ident(), contextvars.copy_context(), ThreadSettings()

    def as_the_caller(number: int) -> None:
        if threading.get_ident() == caller:
            context.copy().run(function, number)
        else:
            context.copy().run(settings.run, partial(function, number))

    scheduler.run(as_the_caller, count)


def run_tasks(first: Released) -> None:
    """Run tasks, each a function that returns the tasks it released, until none is left.

    A thread runs the cheap ones itself, keeps one costly successor if it has nothing else to do,
    and shares the rest. The first error is raised once no task is running.
    """
    scheduler = current_scheduler()
    if observer := task_observer.get():
        first = observer.watched_tasks(first)
    shared: dict[int, Task] = {0: lambda: first}
    # A lower number is more urgent, and going depth first frees memory soonest.
    numbers = itertools.count(_LAST_NUMBER, -1)

    def work(number: int) -> None:
        own = [shared.pop(number)]
        while own and not scheduler.has_failed():
            costly: list[Task] = []
            for task, cost in own.pop()():
                (costly if cost >= WORTH_A_THREAD_NS else own).append(task)
            if costly and not own:
                own.append(costly.pop(0))
            for task in costly:
                shared[number := next(numbers)] = task
                scheduler.add(number)

    _run(scheduler, work, 1)


def spread(calls: Sequence[Callable[[], T]]) -> list[T]:
    """Make independent calls over the pool, and return their results in order.

    If several raise, the error is the earliest call's. Never waits for a permit to begin, so it is
    safe under a parameter's lock.
    """
    if observer := task_observer.get():
        calls = observer.watched_calls(calls)
    results: dict[int, T] = {}
    errors: dict[int, Exception] = {}

    def call(index: int) -> None:
        if index < min(errors.copy(), default=len(calls)):
            try:
                results[index] = calls[index]()
            except Exception as error:
                errors[index] = error

    try:
        blas.single_threaded(partial(_run, current_scheduler(), call, len(calls)))
        if errors:
            raise errors[min(errors)]
    finally:
        errors.clear()  # Their tracebacks hold this frame, which would make a cycle.
    return [results[index] for index in range(len(calls))]
