"""Stands in for the native Team where there is no extension. It has one queue a job, no permits."""

import threading
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from parallel_ad.native import twin
from parallel_ad.runtime import sync
from parallel_ad.runtime.worker_pool import WorkerPool

T = TypeVar("T")


class _Job:
    def __init__(self, function: Callable[[int], object], count: int) -> None:
        self._mailbox = sync.make_mailbox()
        # Guards the four fields below.
        self.lock = sync.make_lock()
        self._function: Callable[[int], object] | None = function
        self.ready = list(range(count))[::-1]
        self._busy: set[int] = set()
        self.error: BaseException | None = None

    @property
    def stopped(self) -> bool:
        return self._function is None

    def work(self) -> None:
        while True:
            with self.lock:
                if (function := self._function) is None or not self.ready:
                    return
                number = self.ready.pop()
                self._busy.add(threading.get_ident())
            try:
                function(number)
            except BaseException as error:
                with self.lock:
                    self._function, self.error = None, self.error or error
            del function
            with self.lock:
                self._busy.discard(threading.get_ident())
            self.wake_leader()

    def wake_leader(self) -> None:
        self._mailbox.put(None)

    def lead(self) -> None:
        while True:
            self.work()
            with self.lock:
                if self.stopped or not (self.ready or self._busy):
                    return
            self._mailbox.get()

    def stop(self) -> None:
        while True:
            with self.lock:
                self._function = None
                self._busy.discard(threading.get_ident())
                if not self._busy:
                    return
            self._mailbox.get()


@twin
class Scheduler:
    def __init__(self, workers: int, cores: int, pool: WorkerPool) -> None:
        self._workers, self._submit = workers, pool.submit
        self._running = threading.local()

    def with_permit(self, work: Callable[[], T]) -> T:
        return work()

    def run(self, function: Callable[[int], object], count: int) -> None:
        job = _Job(lambda number: self._as_task_of(job, function, number), count)

        def lead() -> None:
            self._ask_for_help(job, count - 1)
            job.lead()

        sync.with_cleanup(lead, job.stop)
        try:
            if job.error is not None:
                raise job.error
        finally:
            job.error = None  # Its traceback holds the job, which would make a cycle.

    def add(self, number: int) -> None:
        job = self._running.job
        with job.lock:
            job.ready.append(number)
        job.wake_leader()
        self._ask_for_help(job, 1)

    def has_failed(self) -> bool:
        return bool(self._running.job.stopped)

    def close(self) -> bool:
        return False

    def _as_task_of(self, job: _Job, function: Callable[[int], object], number: int) -> None:
        outer = getattr(self._running, "job", None)
        self._running.job = job
        sync.with_cleanup(partial(function, number), partial(setattr, self._running, "job", outer))

    def _ask_for_help(self, job: _Job, helpers: int) -> None:
        for _ in range(min(helpers, self._workers - 1)):
            sync.uninterrupted(partial(self._submit, job.work))


@twin
def reclaim_permit() -> None:
    """Call it after a user's code. If that blocked, the thread's permit may have been lent."""
