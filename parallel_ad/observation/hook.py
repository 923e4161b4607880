"""The profile hook that reports this thread's calls to its watchers.

A profiler that was installed earlier still gets its events. `sys.settrace` is left alone.
"""

import _thread
import sys
import threading
import time
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, Protocol, TypeVar

from parallel_ad.native import twin

T = TypeVar("T")
#: The trusted code objects whose calls need not be reported, by id.
IGNORED: dict[int, CodeType] = {}
# To hand the GIL to another thread and get it back takes longer than this many nanoseconds.
_GIL_HANDOVER_NS = 5000 if getattr(sys, "_is_gil_enabled", lambda: True)() else 0


class CallWatcher(Protocol):
    def see(self, frame: FrameType, builtin: object) -> None:
        """`frame` is about to run, or if `builtin` is not None, to call that."""

    def look_again(self) -> None:
        """Another thread may have run since the last event."""

    def lose_sight(self) -> None:
        """Some calls may have gone unseen."""


@twin
class ProfileHook:
    def __init__(self, ignored: dict[int, CodeType], pause: int) -> None:
        """Unless `pause` is negative, watchers look again after that long between two events."""
        self._pause, self._last = pause, 0
        self.watchers: tuple[CallWatcher, ...] = ()
        self.events, self._ignored = 0, ignored
        self._previous: Any = None
        self._is_due = False  # Whether `_previous` has yet to be put back.

    def install(self) -> None:
        # It is still installed if an interrupt has cut `remove` short.
        if not self._is_due and not self.is_installed():
            self._previous, self._is_due = sys.getprofile(), True
        previous = self._previous
        # A profiler in C, like cProfile on Python 3.11, can be put back only by its `enable`.
        if previous is None or callable(previous) or hasattr(previous, "enable"):
            sys.setprofile(self)

    def is_installed(self) -> bool:
        return sys.getprofile() is self

    def remove(self) -> None:
        self._is_due = False
        if sys.getprofile() in (self, None):
            if self._previous is None or callable(self._previous):
                sys.setprofile(self._previous)
            else:
                self._previous.enable()

    def __call__(self, frame: FrameType, event: str, argument: object) -> None:
        self.events += 1
        before, self._last = self._last, time.monotonic_ns()
        if 0 <= self._pause <= self._last - before:
            for watcher in self.watchers:
                watcher.look_again()
            self._last = time.monotonic_ns()
        if event in ("call", "c_call") and id(frame.f_code) not in self._ignored:
            for watcher in self.watchers:
                watcher.see(frame, argument if event == "c_call" else None)
        if callable(self._previous):
            self._previous(frame, event, argument)


#: Python removes a hook that is written in Python when that raises.
SURVIVES_ERRORS = ProfileHook.__module__ != __name__


class _State(threading.local):
    hook: ProfileHook | None = None


_state = _State()


def is_observing() -> bool:
    return _state.hook is not None


def unobserved(work: Callable[[], T]) -> T:
    """Run `work`, whose calls and reads are no part of the function that is being observed."""
    if (hook := _state.hook) is None:
        return work()
    try:
        _stop(hook)
        return work()
    finally:
        _start(hook)


def watched(work: Callable[[], T], watcher: CallWatcher, *, minds_threads: bool = False) -> T:
    """Run `work`, and show its calls to `watcher`, after any earlier watchers."""
    # `threading.active_count` takes a lock, which Ctrl-C could leave held.
    pause = _GIL_HANDOVER_NS if minds_threads and _thread._count() else -1
    hook = _state.hook or ProfileHook(IGNORED, pause)
    others = hook.watchers
    try:
        hook.watchers = (*others, watcher)
        _check(hook) if others else _start(hook)
        return work()
    finally:
        try:
            _check(hook) if others else _stop(hook)
        finally:
            hook.watchers = others
            if others and not hook.is_installed():
                hook.install()


def _start(hook: ProfileHook) -> None:
    _state.hook = hook
    hook.install()
    _check(hook)


def _stop(hook: ProfileHook) -> None:
    try:
        _check(hook)
    finally:
        _state.hook = None
        hook.remove()


def _check(hook: ProfileHook) -> None:
    """Tell the watchers if the hook was replaced, or is not called, as at a debugger's prompt."""
    events = hook.events
    if not hook.is_installed() or hook.events == events:  # A working hook counts that call.
        for watcher in hook.watchers:
            watcher.lose_sight()
