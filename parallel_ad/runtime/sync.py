"""Every lock, mailbox and thread of the library is made here, so that tests can replace them.

An *interrupt* is an exception that a signal's handler raises, as for Ctrl-C or a timeout. It can
be of any class, and land between any two bytecodes. `threading.Condition` and `threading.Semaphore`
are Python code that it can leave locked, so everything is built on two primitives written in C.
From Python 3.12, an interrupt at a conditional jump back to a loop's start can skip the exit of the
`with` block around it. So such a loop goes in a function of its own, called from the block.
"""

import _thread
import importlib
import os
import queue
import signal
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from itertools import chain, compress
from operator import call, methodcaller
from typing import Any, TypeAlias, TypeVar

from parallel_ad.native import IS_BUILT, extension, twin

T = TypeVar("T")
Lock: TypeAlias = threading.RLock
Mailbox: TypeAlias = "queue.SimpleQueue[None]"

# No WeakSet: its callback is Python code, and Python drops an interrupt that lands in a callback.
_locks: set[weakref.ref[Any]] = set()
_acquire, _release = methodcaller("acquire"), methodcaller("release")
# `signal` wraps these functions to return enums, which makes them ten times slower.
_signal = importlib.import_module("_signal")
_SIGNALS = tuple(map(int, signal.valid_signals()))
# From Python 3.14, an interrupt can land after a C lock's `__enter__` and before the `with` block.
_ENTER_CAN_LEAK = sys.version_info >= (3, 14)
# Without the extension, the profile hook of `jit` is Python. It runs just before a built-in
# `__exit__`, so an interrupt that lands in it skips the release.
_EXIT_CAN_LEAK = not IS_BUILT
#: Whether an interrupt can leave another library's lock held. Ours are safe.
WITH_CAN_LEAK_A_LOCK = _ENTER_CAN_LEAK or _EXIT_CAN_LEAK


def _enter_safely(lock: Any) -> bool:
    # Python does not check for signals on the return from a Python function.
    try:
        lock.acquire()
    except BaseException:
        if lock._is_owned():
            lock.release()
        raise
    return True


_methods: dict[str, object] = {"__enter__": _enter_safely} if _ENTER_CAN_LEAK else {}
if _EXIT_CAN_LEAK:  # Python calls no profile hook for a `partial`.
    _methods["__exit__"] = property(partial(partial, _thread.RLock.__exit__))
_new_lock: Callable[[], Lock] = (
    type("RLock", (_thread.RLock,), _methods) if _methods else _thread.RLock
)


def make_lock() -> Lock:
    """A re-entrant lock that a forked child finds unlocked."""
    lock = _new_lock()
    unlock_after_fork(lock)
    return lock


def unlock_after_fork(lock: Any) -> None:
    """Have a forked child find `lock` free, since the thread that held it is not there."""
    _locks.add(weakref.ref(lock, _locks.discard))


def live_locks() -> list[Any]:
    return [lock for reference in _locks.copy() if (lock := reference()) is not None]


def make_mailbox() -> Mailbox:
    """One thread sleeps in `get` until another calls `put`."""
    return queue.SimpleQueue()


def make_pool(threads: int) -> Executor:
    return ThreadPoolExecutor(threads, thread_name_prefix="parallel_ad")


def with_cleanup(work: Callable[[], T], cleanup: Callable[[], object]) -> T:
    """`try`/`finally` that survives an interrupt in `cleanup`, which must be safe to repeat."""
    try:
        try:
            return work()
        finally:
            cleanup()
    except BaseException:
        cleanup()
        raise


@twin
def holding(locks: Sequence[Lock], work: Callable[[], T]) -> T:
    """Run `work` with all the locks, taken in the order given."""
    held: list[Lock] = []

    def locked() -> T:
        held.extend(filter(_acquire, locks))
        return work()

    # Both loops run in C, so no interrupt can land between taking a lock and recording it.
    return with_cleanup(locked, partial(any, map(_release, held)))


@twin
def assign_all(
    assignments: Iterable[tuple[object, str, object]], stores: Sequence[Callable[[], None]] = ()
) -> None:
    """Set plain attributes in one C call, so that an interrupt finds all set or none.

    `stores` are C functions that it calls first. Only the first may fail, before it writes.
    """
    if columns := list(zip(*assignments, strict=True)):
        deque(chain(map(call, stores), map(setattr, *columns)), maxlen=0)


def uninterrupted(work: Callable[[], object]) -> None:
    """Hold back signals' handlers until `work` ends, for code that they would leave half done."""
    if threading.current_thread() is not threading.main_thread():
        work()
        return
    handled = compress(_SIGNALS, map(callable, map(_signal.getsignal, _SIGNALS)))
    handlers = {number: _signal.getsignal(number) for number in handled}
    arrived: dict[int, object] = {}

    def shielded() -> None:
        for number in handlers:
            _signal.signal(number, arrived.__setitem__)
        work()

    def restore() -> None:
        for number, handler in handlers.items():
            _signal.signal(number, handler)

    try:
        with_cleanup(shielded, restore)
    finally:
        if arrived:
            with ExitStack() as calls:  # It makes every call, even if one raises.
                for number in reversed(arrived):
                    calls.callback(handlers[number], number, arrived[number])


def before_fork(prepare: Callable[[], None]) -> None:
    with suppress(AttributeError):
        os.register_at_fork(before=prepare)


def after_fork(reset: Callable[[], None]) -> None:
    with suppress(AttributeError):  # Windows has no fork.
        os.register_at_fork(after_in_child=reset)


def hold_across_fork(lock: Lock) -> None:
    """Make a fork wait for `lock`, which guards another library's state that we cannot reset."""
    with suppress(AttributeError):
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release)


def _unlock_all() -> None:
    for lock in live_locks():
        lock._at_fork_reinit()


after_fork(_unlock_all)
with suppress(AttributeError):
    os.register_at_fork(
        before=extension.before_fork,
        after_in_parent=partial(extension.after_fork, False),
        after_in_child=partial(extension.after_fork, True),
    )
