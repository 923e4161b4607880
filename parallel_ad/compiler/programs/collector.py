"""Pauses Python's cycle collector while a function compiles.

Compiling makes dozens of objects for each operation, and nearly all of them live to the end.
Searching them again and again for cycles would take up to half of the time.
"""

import gc
from collections.abc import Callable
from typing import TypeVar

from parallel_ad.runtime import sync

T = TypeVar("T")
_pauses: set[object] = set()


def without_collector(work: Callable[[], T]) -> T:
    """Only the thread that began a pause ends it, so overlapping ones cannot prolong it."""
    if not gc.isenabled():
        return work()
    pause = object()

    def paused() -> T:
        _pauses.add(pause)
        gc.disable()
        return work()

    def resume() -> None:
        gc.enable()
        _pauses.discard(pause)

    return sync.with_cleanup(paused, resume)


def _resume_in_child() -> None:
    if _pauses:
        gc.enable()
        _pauses.clear()


sync.after_fork(_resume_in_child)
