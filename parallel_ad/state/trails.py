"""What a thread has written to a Buffer since its latest optimizer step.

A forward updates running statistics before the step that it belongs to. With their trail, a
checkpoint from another thread can leave out the updates of an unfinished iteration.
"""

import itertools
import threading
from collections.abc import Container
from typing import NamedTuple

from parallel_ad.arrays import Array


class _LatestStep(threading.local):
    time = 0


_latest_step = _LatestStep()
_clock = itertools.count(1)  # The system's may give two events one time.


def mark_step() -> int:
    """Note that the calling thread steps an optimizer now, and return the time."""
    _latest_step.time = next(_clock)
    return _latest_step.time


class Trail(NamedTuple):
    thread: int
    since: int  # The time of the first of these writes.
    before: Array
    after: Array
    writes: int
    usual: int  # How many the iteration before made. More than that are no iteration.


def extended(trail: Trail | None, old: Array, new: Array) -> Trail:
    """The trail once the calling thread has replaced `old` by `new`."""
    thread = threading.get_native_id()
    if trail is None or trail.thread != thread or trail.after is not old:
        return Trail(thread, next(_clock), old, new, 1, 1)
    if trail.since < _latest_step.time:
        return Trail(thread, next(_clock), old, new, 1, trail.writes)
    return trail._replace(after=new, writes=trail.writes + 1)


def as_of(trail: Trail | None, current: Array, threads: Container[object], step_time: int) -> Array:
    """The array without what those threads have written for the iteration after that step."""
    if trail is None or trail.thread not in threads or trail.after is not current:
        return current
    return trail.before if trail.since > step_time and trail.writes <= trail.usual else current
