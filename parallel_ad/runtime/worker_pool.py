"""The `concurrent.futures` pool whose threads help an engine's callers.

A caller can always finish alone, so nothing depends on a submitted helper ever running.
"""

from collections.abc import Callable
from concurrent.futures import Executor
from functools import partial
from typing import Protocol

from parallel_ad.runtime import sync


class NeedsHelpers(Protocol):
    """The C scheduler, which counts its own helpers."""

    def enlist(self) -> bool: ...
    def serve(self) -> None: ...
    def give_up(self) -> None: ...


class WorkerPool:
    """A ThreadPoolExecutor that is made on first use."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        # Guards the two fields below.
        self._lock = sync.make_lock()
        self._executor: Executor | None = None
        self.closed = False

    def submit(self, work: Callable[[], object]) -> bool:
        """Whether it was accepted. Work that could not get a thread may still run later."""
        with self._lock:
            if self.closed:
                return False
            self._executor = self._executor or sync.make_pool(self._threads)
            try:
                self._executor.submit(work)
            except RuntimeError:  # The interpreter is exiting, or has no thread to give.
                return False
            return True

    def summon(self, scheduler: NeedsHelpers) -> None:
        """Send the scheduler as many helpers as it lacks."""
        sync.uninterrupted(partial(self._send_helpers, scheduler))

    def _send_helpers(self, scheduler: NeedsHelpers) -> None:
        while scheduler.enlist():
            if not self.submit(scheduler.serve):
                scheduler.give_up()
                return

    def close(self, wait: bool) -> None:
        with self._lock:
            self.closed = True
            executor, self._executor = self._executor, None
        if executor is not None:
            executor.shutdown(wait=wait)
