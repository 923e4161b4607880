"""What an engine consists of: a team, which has the permits and queues, and a pool of threads.

The team is native/team.h. Help is an offer, never a promise: a caller can finish alone.
"""

import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Executor
from functools import partial
from typing import Any, TypeVar

from parallel_ad.native import extension
from parallel_ad.runtime.plain_team import PlainTeam
from parallel_ad.threads import sync
from parallel_ad.threads.cores import available_cores

T = TypeVar("T")
_crews: "weakref.WeakSet[Crew]" = weakref.WeakSet()


class Pool:
    """Starts its threads on first need."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        # Guards the two fields below.
        self._lock = sync.make_lock()
        self._executor: Executor | None = None
        self.closed = False

    def submit(self, work: Callable[[], object]) -> bool:
        """Whether it was accepted. It may run even if not."""
        with self._lock:
            if self.closed:
                return False
            self._executor = self._executor or sync.make_pool(self._threads)
            try:
                self._executor.submit(work)
            except RuntimeError:  # The interpreter is exiting, or has no thread to give.
                return False
            return True

    def summon(self, team: Any) -> None:
        sync.uninterrupted(partial(self._send_helpers, team))

    def _send_helpers(self, team: Any) -> None:
        while team.enlist():
            if not self.submit(team.serve):
                team.give_up()
                return

    def close(self, wait: bool) -> None:
        with self._lock:
            self.closed = True
            executor, self._executor = self._executor, None
        if executor is not None:
            executor.shutdown(wait=wait)


class Crew:
    def __init__(self, workers: int) -> None:
        self.workers = workers
        self.closed = False
        self._start()
        _crews.add(self)

    def _start(self) -> None:
        self._pool = Pool(max(self.workers - 1, 1))
        self.team: Any = (
            extension.Team(self.workers, available_cores(), self._pool.summon)
            if extension
            else PlainTeam(self.workers, self._pool.submit)
        )
        if self.closed:
            self.close()

    def run(self, work: Callable[[], T]) -> T:
        """Run `work` on this thread, once that has a permit."""
        return self.team.with_permit(work)  # type: ignore[no-any-return]

    def close(self) -> None:
        self.closed = True
        # Unless all is idle, joining would wait on other threads' passes, or on this very thread.
        self._pool.close(wait=self.team.close())


def _restart_all() -> None:
    for crew in _crews:
        crew._start()


def _dismiss_helpers() -> None:
    for crew in list(_crews):
        crew.team.close()


sync.after_fork(_restart_all)
# An exit waits for the pool's threads, which a daemon thread could keep busy for ever. Only this
# hook runs before that wait, since `concurrent.futures` has registered its own there already.
threading._register_atexit(_dismiss_helpers)  # type: ignore[attr-defined]
#: Call it after a user's code. If that blocked, the thread's permit may have been lent.
reclaim_permit: Callable[[], object] = extension.reclaim_permit if extension else int
