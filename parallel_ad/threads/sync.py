"""Every lock, mailbox and thread of the library is made here, so that tests can replace them.

Ctrl-C can land between any two bytecodes. `threading.Condition` and `threading.Semaphore` are
Python code that it can leave locked, so everything is built on two primitives written in C.
"""

import _thread
import os
import queue
import signal
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeAlias, TypeVar

T = TypeVar("T")
Lock: TypeAlias = threading.RLock
Mailbox: TypeAlias = "queue.SimpleQueue[None]"

_locks: "weakref.WeakSet[Any]" = weakref.WeakSet()
#: From Python 3.14, Ctrl-C can land after a C lock's `__enter__` and before the `with` block.
WITH_CAN_LEAK_A_LOCK = sys.version_info >= (3, 14)


def _enter_safely(lock: Any) -> bool:
    # Python looks for no signal on the way back from a Python function.
    try:
        lock.acquire()
    except BaseException:
        if lock._is_owned():
            lock.release()
        raise
    return True


_new_lock: Callable[[], Lock] = threading.RLock
if WITH_CAN_LEAK_A_LOCK:
    _new_lock = type("RLock", (_thread.RLock,), {"__enter__": _enter_safely})


def make_lock() -> Lock:
    """A lock that knows its owner, and that a forked child finds unlocked."""
    lock = _new_lock()
    _locks.add(lock)
    return lock


def make_mailbox() -> Mailbox:
    """One thread sleeps in `get` until another calls `put`."""
    return queue.SimpleQueue()


def make_pool(threads: int) -> Executor:
    return ThreadPoolExecutor(threads, thread_name_prefix="parallel_ad")


def with_cleanup(work: Callable[[], T], cleanup: Callable[[], object]) -> T:
    """`try`/`finally` that survives a Ctrl-C inside `cleanup`, which must be safe to repeat."""
    try:
        try:
            return work()
        finally:
            cleanup()
    except KeyboardInterrupt:
        cleanup()
        raise


def holding(locks: Sequence[Lock], work: Callable[[], T]) -> T:
    """Run `work` with all the locks, taken in the order given. Not for locks already held."""

    def locked() -> T:
        for lock in locks:
            lock.acquire()
        return work()

    def release() -> None:
        for lock in locks:
            try:  # noqa: SIM105 (`suppress` costs five times the release)
                lock.release()
            except RuntimeError:
                pass  # An interrupt came before this lock was taken.

    return with_cleanup(locked, release)


def assign_all(assignments: Iterable[tuple[object, str, object]]) -> None:
    """Set plain attributes in one C call, so that Ctrl-C finds all of them set or none."""
    if columns := list(zip(*assignments, strict=True)):
        deque(map(setattr, *columns), maxlen=0)


def uninterrupted(work: Callable[[], object]) -> None:
    """Hold back Ctrl-C until `work` ends, for Python code that it would leave half done."""
    if threading.current_thread() is not threading.main_thread() or not callable(
        handler := signal.getsignal(signal.SIGINT)
    ):
        work()
        return
    held: list[Any] = []
    signal.signal(signal.SIGINT, lambda *arguments: held.append(arguments))
    try:
        work()
    finally:
        signal.signal(signal.SIGINT, handler)
        if held:
            handler(*held[0])


def after_fork(reset: Callable[[], None]) -> None:
    with suppress(AttributeError):  # Windows has no fork.
        os.register_at_fork(after_in_child=reset)


def hold_across_fork(lock: Lock) -> None:
    """Make a fork wait for `lock`, which guards another library's state that we cannot reset."""
    with suppress(AttributeError):
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release)


def _unlock_all() -> None:
    for lock in _locks:
        lock._at_fork_reinit()


after_fork(_unlock_all)
