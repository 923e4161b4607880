"""Threads and locks for scenarios: real ones, or under the explorer ones that take turns."""

import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from contextvars import copy_context
from functools import partial
from typing import TypeVar

from parallel_ad.runtime import sync
from parallel_ad.testing.interleaving import current

T = TypeVar("T")


def make_lock() -> sync.Lock:
    """A re-entrant lock that the explorer can see. Make it inside the scenario."""
    return sync.make_lock()


def concurrently(*functions: Callable[[], T], timeout: float = 100.0) -> list[T]:
    """Call each function on a thread of its own, with the caller's engine, and list the results.

    Raises the first error once all have ended. If they take over `timeout` seconds, raises a
    TimeoutError that shows where each thread is.
    """
    results: dict[int, T] = {}
    errors: list[BaseException] = []

    def call(index: int) -> None:
        try:
            results[index] = functions[index]()
        except BaseException as error:
            errors.append(error)

    calls = [partial(copy_context().run, call, index) for index in range(len(functions))]
    if (actor := current.actor) is not None:
        actor.join([actor.run.spawn(work, "caller") for work in calls])
    elif calls:
        _on_real_threads(calls, timeout)
    if errors:
        del errors[1:]
        raise errors.pop()
    return [results[index] for index in range(len(functions))]


def _on_real_threads(calls: Sequence[Callable[[], None]], timeout: float) -> None:
    start = threading.Barrier(len(calls))

    def once_all_exist(call: Callable[[], None]) -> None:
        start.wait()
        call()

    threads = [threading.Thread(target=once_all_exist, args=[call], daemon=True) for call in calls]
    for thread in threads:
        thread.start()
    deadline = time.monotonic() + timeout
    for thread in threads:
        thread.join(max(0.0, deadline - time.monotonic()))
    if any(thread.is_alive() for thread in threads):
        frames = sys._current_frames().values()
        stacks = {"".join(traceback.format_stack(frame, limit=5)) for frame in frames}
        raise TimeoutError(
            f"Threads were still running after {timeout:g} seconds, at:\n" + "\n".join(stacks)
        )
