"""The semaphore and the pool: who may compute, and how a caller gets help.

A crew has `workers` permits. A caller waits for one, first come first served, unless its thread
already has one. A helper from the pool only ever takes a permit that is free, and gives it up
as soon as a caller waits. Help is an offer, never a promise: a caller can finish alone.
"""

import queue
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any, TypeVar

from parallel_ad.native import extension
from parallel_ad.threads import sync
from parallel_ad.threads.cores import available_cores
from parallel_ad.threads.settings import special_errors_are_reported

T = TypeVar("T")
Work = Callable[[], object]

# A rule may start a thread, and wait for that thread's backward. To break that deadlock, the
# first waiter goes ahead when no permit has changed hands for this long.
STALL_SECONDS = 5.0


class _ThreadState(threading.local):
    has_permit = False


_thread = _ThreadState()
_crews: "weakref.WeakSet[Crew]" = weakref.WeakSet()


class Crew:
    def __init__(self, workers: int) -> None:
        self.workers = workers
        self.closed = False
        # Guards the fields that `_reset` sets, and `closed`.
        self._lock = sync.make_lock()
        self._reset()
        _crews.add(self)

    def _reset(self) -> None:
        self._holders: set[int] = set()
        self._waiting: dict[int, sync.Mailbox] = {}
        self._requests: dict[Work, int] = {}
        self._starting = 0
        self._releases = 0
        self._pool: Executor | None = None
        # Where helpers wait, outside Python, for the next piece of native work.
        self.team: Any = extension and extension.Team(self.workers <= available_cores())

    def run(self, work: Callable[[], T], wait: bool = True) -> T:
        """Run `work` on this thread with a permit. Unless `wait`, go without if none is free."""
        if _thread.has_permit:
            return work()

        def permitted() -> T:
            self._acquire(wait)
            _thread.has_permit = True
            return work()

        return sync.with_cleanup(permitted, self._release)

    def request(self, work: Work, helpers: int = 1) -> None:
        """Ask for helpers to call `work`, which must not raise."""
        if self.workers == 1:
            return
        with self._lock:
            self._requests[work] = min(self._requests.get(work, 0) + helpers, self.workers - 1)
        if self.team and work != self.team.serve:
            self.team.dismiss()
        self._start_helpers()

    def muster(self, tasks: int) -> Any:
        """The team to run this many native tasks with, if any, once helpers have been asked for."""
        # Native helpers cannot adopt `scipy.special.errstate`, so under it the caller works alone.
        if self.workers == 1 or not (team := self.team) or special_errors_are_reported():
            return None
        if (missing := min(self.workers, tasks) - 1 - team.helpers()) > 0:
            self.request(team.serve, missing)
        return team

    def withdraw(self, work: Work) -> None:
        with self._lock:
            self._requests.pop(work, None)

    def close(self) -> None:
        with self._lock:
            self.closed = True
            pool, self._pool = self._pool, None
            idle = len(self._holders) <= (self.team.helpers() if self.team else 0)
        if self.team:
            self.team.dismiss()
        if pool is not None:
            # Joining would wait on other threads' passes, or on this very thread.
            pool.shutdown(wait=idle and not _thread.has_permit)

    def _acquire(self, wait: bool) -> None:
        me = threading.get_ident()
        with self._lock:
            if len(self._holders) < self.workers:
                self._holders.add(me)
                return
            if not wait:
                return
            mailbox = self._waiting[me] = sync.make_mailbox()
            releases = self._releases
        if self.team:
            self.team.dismiss()
        while True:
            try:
                return mailbox.get(timeout=STALL_SECONDS)
            except queue.Empty:
                with self._lock:
                    if releases == self._releases and next(iter(self._waiting), None) == me:
                        self._releases += 1
                        self._holders.add(me)
                        del self._waiting[me]
                        return
                    releases = self._releases

    def _release(self) -> None:
        _thread.has_permit = False
        with self._lock:
            self._give_up_permit()
            help_wanted = bool(self._requests)
        if help_wanted:
            self._start_helpers()

    def _give_up_permit(self) -> None:
        me = threading.get_ident()
        self._waiting.pop(me, None)
        if me in self._holders:  # Work that went without a permit must not hide a stall.
            self._releases += 1
            self._holders.remove(me)
        # Written so that running it again completes a hand-over that an interrupt cut short.
        for thread, mailbox in list(self._waiting.items()):
            if thread not in self._holders and len(self._holders) >= self.workers:
                break
            self._holders.add(thread)
            mailbox.put(None)
            del self._waiting[thread]

    def _helpers_needed(self) -> int:
        if self.closed:
            return 0
        free = self.workers - len(self._holders)
        return min(free, sum(self._requests.values())) - self._starting

    def _start_helpers(self) -> None:
        with self._lock:
            needed = self._helpers_needed()
        if needed > 0:
            sync.uninterrupted(self._submit)

    def _submit(self) -> None:
        with self._lock:
            for _ in range(self._helpers_needed()):
                self._pool = self._pool or sync.make_pool(self.workers)
                try:
                    self._pool.submit(self._help)
                except RuntimeError:
                    return  # The interpreter is exiting, or has no thread to give.
                self._starting += 1

    def _help(self) -> None:
        with self._lock:
            # A submit that raised may still run, without having been counted.
            self._starting = max(0, self._starting - 1)
            if len(self._holders) >= self.workers:
                return
            self._holders.add(threading.get_ident())
        _thread.has_permit = True
        try:
            while work := self._next_request():
                work()
        except BaseException:  # Such as a MemoryError outside any task.
            self._release()
            raise

    def _next_request(self) -> Work | None:
        with self._lock:
            if self._waiting or self.closed or not self._requests:
                _thread.has_permit = False
                self._give_up_permit()
                return None
            work = next(iter(self._requests))
            if (remaining := self._requests.pop(work) - 1) > 0:
                self._requests[work] = remaining
            return work


def _reset_all() -> None:
    for crew in _crews:
        crew._reset()


sync.after_fork(_reset_all)
