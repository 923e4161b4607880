"""Shares the tasks of each job between its caller and the pool's helpers, within the permits.

native/scheduler/ replaces it where the extension is built, and also runs native tasks.
"""

import threading
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from parallel_ad.native import twin
from parallel_ad.runtime import sync
from parallel_ad.runtime.semaphore import Semaphore, reclaim_permit, this_thread
from parallel_ad.runtime.worker_pool import WorkerPool

T = TypeVar("T")


class _Job:
    """Calls of one function, each with a task's number. The thread that began it is its leader."""

    def __init__(self, function: Callable[[int], object], count: int) -> None:
        self.mailbox = sync.make_mailbox()  # The leader sleeps on it.
        # Guards the four fields below.
        self.lock = sync.make_lock()
        self.function: Callable[[int], object] | None = function  # None once the job has stopped.
        self.ready = list(range(count))[::-1]
        self._busy: set[int] = set()
        self.error: BaseException | None = None

    def run_one(self) -> bool:
        """Returns whether a task was ready."""
        with self.lock:
            if (function := self.function) is None or not self.ready:
                return False
            number = self.ready.pop()
            self._busy.add(threading.get_ident())
        try:
            function(number)
        except BaseException as error:
            with self.lock:
                self.function, self.error = None, self.error or error
        del function
        with self.lock:
            self._busy.discard(threading.get_ident())
        self.mailbox.put(None)
        return True

    def lead(self) -> None:
        while True:
            while self.run_one():
                reclaim_permit()
            with self.lock:
                if self.function is None or not (self.ready or self._busy):
                    return
            self.mailbox.get()

    def stop(self) -> None:
        """Start no more tasks, and wait for those that are running."""
        while True:
            with self.lock:
                self.function = None
                self._busy.discard(threading.get_ident())
                if not self._busy:
                    return
            self.mailbox.get()


@twin
class Scheduler:
    def __init__(self, workers: int, cores: int, pool: WorkerPool) -> None:
        self._workers, self._submit = workers, pool.submit
        self._semaphore = Semaphore(workers)
        self._running = threading.local()
        self._jobs: dict[_Job, None] = {}

    def with_permit(self, work: Callable[[], T]) -> T:
        """Run `work` once this thread has a permit."""
        return self._holding(work, wait=True)

    def run(self, function: Callable[[int], object], count: int) -> None:
        """Call `function` with each number below `count`. It never waits for a permit to begin."""
        job = _Job(lambda number: self._as_task_of(job, function, number), count)

        def lead() -> None:
            self._jobs[job] = None
            self._ask_for_help(job, count - 1)
            job.lead()

        def end() -> None:
            self._jobs.pop(job, None)
            job.stop()

        self._holding(partial(sync.with_cleanup, lead, end), wait=False)
        try:
            if job.error is not None:
                raise job.error
        finally:
            job.error = None  # Its traceback holds the job, which would make a cycle.

    def add(self, number: int) -> None:
        """From a task: add one to its job."""
        job = self._running.job
        with job.lock:
            job.ready.append(number)
        job.mailbox.put(None)
        self._ask_for_help(job, 1)

    def has_failed(self) -> bool:
        """From a task: whether its job has stopped."""
        return self._running.job.function is None

    def counts(self) -> dict[str, int]:
        return self._semaphore.counts()

    def close(self) -> bool:
        """Whether all helpers are known to be idle."""
        return False

    def _holding(self, work: Callable[[], T], wait: bool) -> T:
        result = self._semaphore.holding(work, wait)
        if this_thread.semaphore is None:  # Helpers that found no permit may now get ours.
            for job in self._jobs.copy():
                self._ask_for_help(job, min(len(job.ready), 1))
        return result

    def _as_task_of(self, job: _Job, function: Callable[[int], object], number: int) -> None:
        outer = getattr(self._running, "job", None)
        self._running.job = job
        sync.with_cleanup(partial(function, number), partial(setattr, self._running, "job", outer))

    def _ask_for_help(self, job: _Job, helpers: int) -> None:
        for _ in range(min(helpers, self._workers - 1)):
            sync.uninterrupted(partial(self._submit, partial(self._help, job)))

    def _help(self, job: _Job) -> None:
        # A permit for one task at a time, so that a caller who waits gets it next.
        while self._semaphore.holding(lambda: this_thread.has_permit and job.run_one(), wait=False):
            pass
