"""Lazy imports that a fork waits for, since its child would hang on a half-imported module."""

import importlib
import threading
from types import ModuleType

from parallel_ad.runtime import sync

# An import may itself be waiting for a thread that the fork holds up.
_LONGEST_WAIT_SECONDS = 10.0
# Guards additions to _under_way. Not held while importing, which takes Python's own locks.
_gate = sync.make_lock()
#: By thread, a lock that it holds while it imports.
_under_way: dict[int, sync.Lock] = {}
_finished: set[str] = set()


def import_module(name: str) -> ModuleType:
    if (thread := threading.get_ident()) in _under_way or name in _finished:
        return importlib.import_module(name)
    own = sync.make_lock()

    def announced() -> ModuleType:
        with _gate:
            _under_way[thread] = own
        module = importlib.import_module(name)
        _finished.add(name)
        return module

    with own:
        return sync.with_cleanup(announced, lambda: _under_way.pop(thread, None))


def _await_imports() -> None:
    for lock in _under_way.copy().values():
        if lock.acquire(timeout=_LONGEST_WAIT_SECONDS):
            lock.release()


# A fork runs these hooks last first: it takes the gate, so no import begins while it waits.
sync.before_fork(_await_imports)
sync.hold_across_fork(_gate)
