"""The profile hook that shows this thread's calls to whoever watches them.

A profiler that was there before goes on getting its events, and tracers are not involved.
"""

import sys
import threading
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, Protocol, TypeVar

T = TypeVar("T")
#: By id, the trusted code whose calls are of no interest to anybody.
IGNORED: dict[int, CodeType] = {}


class Watcher(Protocol):
    def see(self, frame: FrameType, builtin: object) -> None:
        """`frame` is about to run, or if `builtin` is not None, to call that."""

    def lose_sight(self) -> None:
        """Some calls may have gone unseen."""


class _Hook:
    """native/profile.c does the same faster. Python removes this one when it raises."""

    def __init__(self, ignored: dict[int, CodeType], watchers: list[Watcher]) -> None:
        self._ignored, self.watchers, self.paused = ignored, watchers, False
        self._previous: Any = None

    def install(self) -> None:
        self._previous = previous = sys.getprofile()
        # One in C can be put back only by its own `enable`, as cProfile's up to Python 3.11.
        if previous is None or callable(previous) or hasattr(previous, "enable"):
            sys.setprofile(self)

    def is_installed(self) -> bool:
        return sys.getprofile() is self

    def remove(self) -> None:
        if sys.getprofile() in (self, None):
            if self._previous is None or callable(self._previous):
                sys.setprofile(self._previous)
            else:
                self._previous.enable()

    def __call__(self, frame: FrameType, event: str, argument: object) -> None:
        if callable(self._previous):
            self._previous(frame, event, argument)
        if (
            event in ("call", "c_call")
            and not self.paused
            and id(frame.f_code) not in self._ignored
        ):
            for watcher in self.watchers:
                watcher.see(frame, argument if event == "c_call" else None)


#: Whether the hook stays when a watcher raises.
SURVIVES_ERRORS = False
_make_hook: Callable[[dict[int, CodeType], list[Watcher]], _Hook] = _Hook


class _State(threading.local):
    hook: _Hook | None = None


_state = _State()


def is_observing() -> bool:
    return (hook := _state.hook) is not None and not hook.paused


def unobserved(work: Callable[[], T]) -> T:
    """Run `work`, whose calls and reads are no part of the function that is being observed."""
    if (hook := _state.hook) is None or hook.paused:
        return work()
    try:
        hook.paused = True
        return work()
    finally:
        hook.paused = False


def watched(work: Callable[[], T], watcher: Watcher) -> T:
    """Run `work`, and show its calls to `watcher`, after those who were watching already."""
    outer = _state.hook
    others = [] if outer is None or outer.paused else outer.watchers
    hook = _make_hook(IGNORED, [*others, watcher])
    was_paused = outer is None or outer.paused
    if outer is not None and not outer.is_installed():
        for other in outer.watchers:
            other.lose_sight()
    try:
        if outer is not None:
            outer.paused = True
        _state.hook = hook
        hook.install()
        if not hook.is_installed() or not _is_heard(hook):
            watcher.lose_sight()
        return work()
    finally:
        try:
            if not hook.is_installed():
                for each in hook.watchers:
                    each.lose_sight()
        finally:
            hook.remove()
            _state.hook = outer
            if outer is not None:
                outer.paused = was_paused


class _Listener:
    heard = False

    def see(self, frame: FrameType, builtin: object) -> None:
        self.heard = True

    def lose_sight(self) -> None:
        pass


def _is_heard(hook: _Hook) -> bool:
    """No hook is called within a tracer's own call, as at a debugger's prompt."""
    watchers, listener = hook.watchers, _Listener()
    hook.watchers = [listener]
    probe()
    hook.watchers = watchers
    return listener.heard


def probe() -> None:
    """The one function of this package that is never ignored."""
