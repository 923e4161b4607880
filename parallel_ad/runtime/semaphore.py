"""The semaphore that bounds how many threads compute at once: one permit for each worker.

Callers get permits in the order in which they asked. A rule may wait for another thread's pass, so
when no holder has computed for a while, the first caller in the queue borrows a holder's permit.
native/scheduler/semaphore.c is the same for the C scheduler.
"""

import queue
import sys
import threading
import time
from collections.abc import Callable
from threading import get_ident
from typing import TypeVar

from parallel_ad.native import twin
from parallel_ad.runtime import sync

T = TypeVar("T")
_WATCH_SECONDS = 0.25
# Without a CPU clock for each thread, as on Windows and macOS, every holder looks idle.
_clock_of: Callable[[int], int | None] = getattr(time, "pthread_getcpuclockid", lambda _: None)


class _ThreadState(threading.local):
    #: Set inside `Semaphore.holding`, whether or not the thread got a permit.
    semaphore: "Semaphore | None" = None
    #: Stays true while the permit is lent.
    has_permit = False


this_thread = _ThreadState()


class Semaphore:
    def __init__(self, permits: int) -> None:
        self._permits = permits
        # Guards the fields below.
        self._lock = sync.make_lock()
        self._holders: dict[int, int | None] = {}  # By thread, its CPU clock.
        self._queue: dict[int, sync.Mailbox] = {}  # By thread, in order of arrival.
        self._waits = self._loans = 0

    def holding(self, work: Callable[[], T], wait: bool) -> T:
        """Run `work` with a permit, or unless `wait`, without one if none is free. Re-entrant."""
        # At exit, the holders are daemon threads that will never run again.
        if this_thread.semaphore is not None or sys.is_finalizing():
            return work()

        def admitted() -> T:
            this_thread.semaphore = self
            if not self._try_acquire() and wait:
                self._acquire()
            return work()

        def leave() -> None:
            self._release()
            this_thread.semaphore = None

        return sync.with_cleanup(admitted, leave)

    def counts(self) -> dict[str, int]:
        return {"permits": len(self._holders), "waits": self._waits, "loans": self._loans}

    def _is_first(self) -> bool:
        return next(iter(self._queue), get_ident()) == get_ident()

    def _try_acquire(self) -> bool:
        with self._lock:
            if len(self._holders) == self._permits or not self._is_first():
                return False
            self._holders[get_ident()], this_thread.has_permit = _clock_of(get_ident()), True
            self._leave_queue()
            return True

    def _acquire(self) -> None:
        mailbox = sync.make_mailbox()
        try:
            with self._lock:
                self._queue[get_ident()] = mailbox
                self._waits += 1
            self._await_permit(mailbox)
        except BaseException:
            self._release()
            raise

    def _await_permit(self, mailbox: sync.Mailbox) -> None:
        while not self._try_acquire():
            before = self._cpu_times()
            try:
                mailbox.get(timeout=_WATCH_SECONDS)
            except queue.Empty:
                self._borrow_if_idle(before)

    def _release(self) -> None:
        with self._lock:
            this_thread.has_permit = False
            self._holders.pop(get_ident(), None)
            self._leave_queue()

    def _leave_queue(self) -> None:
        self._queue.pop(get_ident(), None)
        if self._queue and len(self._holders) < self._permits:
            next(iter(self._queue.values())).put(None)

    def _cpu_times(self) -> dict[int, float]:
        return {thread: _seconds_on(clock) for thread, clock in self._holders.copy().items()}

    def _borrow_if_idle(self, before: dict[int, float]) -> None:
        """Take a permit from its holder if since `before` the same holders have only polled."""
        with self._lock:
            now = self._cpu_times()
            if self._is_first() and len(now) == self._permits and now.keys() == before.keys():
                used = sum(now.values()) - sum(before.values())
                if used <= _WATCH_SECONDS * max(0.1, 0.02 * self._permits):
                    del self._holders[next(iter(now))]
                    self._loans += 1


def _seconds_on(clock: int | None) -> float:
    try:
        return 0.0 if clock is None else time.clock_gettime(clock)
    except OSError as error:  # Its thread has ended, or stayed in the parent of a fork.
        if error.errno is None:  # A signal's handler raised it, as TimeoutError.
            raise
        return 0.0


@twin
def reclaim_permit() -> None:
    """Call it after a user's code. If that blocked and our permit was lent, wait for another."""
    semaphore = this_thread.semaphore
    if semaphore and this_thread.has_permit and get_ident() not in semaphore._holders:
        semaphore._acquire()
