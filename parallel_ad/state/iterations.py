"""What a checkpoint must undo if another thread is partway through a training iteration.

The rule: an iteration repeats the one before it, and a checkpoint undoes a repeat that is partly
done. So it undoes a step after which a schedule is due, and the forward's updates of a Buffer.
"""

import itertools
import threading
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from parallel_ad.arrays import Array
from parallel_ad.state.randomness import default_generator, state_of

#: An owner, an attribute and its new value, for `sync.assign_all`.
Assignment: TypeAlias = tuple[object, str, object]
#: An entry of `_intervals` for a new schedule, which is expected after every optimizer step.
EVERY_STEP = 0, 1
_clock = itertools.count(1)  # The system's clock may give two events the same time.
_this_thread = threading.local()  # `stepped_at` is the time of its latest optimizer step.


class StepRecord(NamedTuple):
    time: int
    thread: int
    random_state: Mapping[str, Any]


class StepHistory:
    """The part of an optimizer that can undo its latest step. The optimizer's guard guards it."""

    _latest_step: StepRecord | None
    #: By a schedule's key: the optimizer's steps since it last stepped, and in its last interval.
    _intervals: Mapping[object, tuple[int, int]]
    #: While a schedule is due: each swap since the step began, with the value that it replaced.
    _undo_log: Sequence[tuple[Assignment, object]]

    def _restarting(self, keys: Iterable[object]) -> list[Assignment]:
        """The swaps that forget all steps, and expect the schedules with these keys after each."""
        intervals = dict.fromkeys(keys, EVERY_STEP)
        return [
            (self, "_latest_step", None),
            (self, "_intervals", intervals),
            (self, "_undo_log", ()),
        ]

    def _is_due(self, key: object) -> bool:
        steps, interval = self._intervals[key]
        return steps == interval > 0

    def _must_log_next_step(self) -> bool:
        intervals = self._intervals.values()
        return bool(intervals) and any(steps + 1 == interval for steps, interval in intervals)

    def _note_step(self, swaps: list[Assignment], logged: bool) -> None:
        """Add to a step's swaps those that record it."""
        _this_thread.stepped_at = time = next(_clock)
        record = StepRecord(time, threading.get_native_id(), state_of(default_generator()))
        swaps.append((self, "_latest_step", record))
        if self._intervals:
            log = _with_old_values([x for x in swaps if x[1] != "grad"]) if logged else ()
            intervals = {key: (n + 1, interval) for key, (n, interval) in self._intervals.items()}
            swaps += (self, "_intervals", intervals), (self, "_undo_log", log)

    def _note_schedule_step(self, swaps: list[Assignment], key: object) -> None:
        """The same for a schedule. One that steps before the optimizer's first is never due."""
        steps, interval = self._intervals[key]
        precedes_steps = not (interval and (steps or self._latest_step))
        intervals = {**self._intervals, key: (0, 0 if precedes_steps else steps or interval)}
        others_are_due = self._undo_log and any(map(self._is_due, intervals.keys() - {key}))
        log = [*self._undo_log, *_with_old_values(swaps)] if others_are_due else ()
        swaps += (self, "_intervals", intervals), (self, "_undo_log", log)

    def _before_latest_step(self) -> dict[tuple[int, str], Any]:
        """The old values by owner's id and attribute. Empty if any has been assigned since."""
        latest = {(id(owner), name): (owner, name, new) for (owner, name, new), _ in self._undo_log}
        if any(getattr(owner, name) is not new for owner, name, new in latest.values()):
            return {}
        return {(id(owner), name): old for (owner, name, _), old in reversed(self._undo_log)}


def _with_old_values(swaps: Sequence[Assignment]) -> list[tuple[Assignment, object]]:
    return [(swap, getattr(swap[0], swap[1])) for swap in swaps]


class BufferUpdates(NamedTuple):
    """One thread's updates of a Buffer since its latest optimizer step."""

    thread: int = 0
    began: int = 0
    before: Array | None = None
    after: Array | None = None
    number: int = 0
    #: How many it made in the previous iteration. If there are more now, the thread is not
    #: training (it may be recalibrating), and a checkpoint keeps the updates.
    expected: int = 0

    def extended(self, old: Array, new: Array) -> "BufferUpdates":
        thread = threading.get_native_id()
        is_same_writer = self.thread == thread and self.after is old
        if is_same_writer and self.began > getattr(_this_thread, "stepped_at", 0):
            return self._replace(after=new, number=self.number + 1)
        return BufferUpdates(
            thread, next(_clock), old, new, 1, self.number if is_same_writer else 1
        )

    def are_undone(self, now: Array, trainers: Container[object], step: StepRecord | None) -> bool:
        """Whether a checkpoint omits them, as part of an iteration after `step`."""
        are_latest = self.after is now and self.began > (step.time if step else 0)
        return are_latest and self.thread in trainers and self.number <= self.expected
