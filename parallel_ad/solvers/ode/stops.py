"""Solves from one *stop* to the next: a time that was asked for, or an event.

Each stop keeps all that is needed to repeat the very steps that led to it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from parallel_ad import trees
from parallel_ad.core.tensor import Value
from parallel_ad.ops.checks import unless
from parallel_ad.ops.indexing import ARRAY, Index, Scatter
from parallel_ad.solvers.ode.events import Events, Watch
from parallel_ad.solvers.ode.fields import OdePoint
from parallel_ad.solvers.ode.stepper import Progress, Stepper
from parallel_ad.solvers.ode.steps import Interval
from parallel_ad.solvers.typed import ZERO, abs
from parallel_ad.transforms.containers import traced
from parallel_ad.transforms.scan import scan
from parallel_ad.transforms.while_loop import while_loop
from parallel_ad.trees import Tree

#: The states of a solve. The last three are SciPy's `status`.
RUNNING, FAILED, FINISHED, TERMINATED = 2, -1, 0, 1


class Leg(NamedTuple):
    """The way to a stop, from `begun` to `ended` of an Interval."""

    interval: Interval
    begun: Value
    ended: Value
    #: The state at the stop.
    y: Value
    steps: Value
    #: The step size and the method's memory that it began with.
    dt: Value
    memory: Tree


class Stops(NamedTuple):
    """One row for each stop, in order. Rows after the end of the solve repeat its last state."""

    legs: Leg
    #: A column for the times, then one for each event: which occurrence this is from 1, or else 0.
    numbers: Value
    status: Value
    #: How often each event occurred, even beyond its capacity.
    counts: Value
    #: How many slopes, Jacobians and factorisations it took.
    work: Value

    def times(self) -> Value:
        return self.legs.interval.time(self.legs.ended)

    def rows(self, capacities: Sequence[int]) -> tuple[Value, Value]:
        """The row of each result, or else the last row, and whether it has one.

        Results come column by column, with this many in each.
        """
        total, count = sum(capacities), len(self.numbers)
        firsts = np.cumsum([0, *capacities[:-1]])
        places = np.where(self.numbers > 0, self.numbers + (firsts - 1), total).reshape(-1)
        rows = traced(np.repeat(np.arange(1.0, count + 1), len(capacities)))
        settings = {"templates": [(ARRAY,)], "shape": (total + 1,), "dtype": rows.dtype}
        rows = Scatter.apply(rows, places, **settings)[:total].astype(np.int64)
        return np.where(rows > 0, rows, count) - 1, rows > 0


class _Course(NamedTuple):
    status: Value
    #: How many of the times after the first have been reached.
    reached: Value
    progress: Progress
    watch: Watch | None


def _is_at_end(interval: Interval, elapsed: Value) -> Value:
    rounding = 2.0**-51 * (abs(interval.start) + abs(interval.end))
    return abs(interval.end - interval.time(elapsed)) <= rounding


class Route:
    def __init__(self, stepper: Stepper, events: Events | None, y: Value, times: Value) -> None:
        self._stepper, self._events, self._times = stepper, events, times
        watch = events.start(OdePoint(y, times[0])) if events else None
        self._start = _Course(np.full((), RUNNING), ZERO, stepper.start(y, times), watch)

    def bounded(self, occurrences: int) -> Stops:
        """A row for each later time, and for this many occurrences of events."""
        times = self._times
        if self._events is None:
            return self._stops(*scan(self._leg, self._start, Interval(times[:-1], times[1:])))
        return self._stops(*scan(self._leg, self._start, length=len(times) - 1 + occurrences))

    def unbounded(self, at_each_step: bool) -> Stops:
        """As many rows as it takes, and so only for eager mode."""
        course, rows = self._start, []
        while course.status == RUNNING:
            course, row = self._leg(course, None, at_each_step)
            rows.append(trees.flatten(row)[0])
        columns = map(np.stack, zip(*rows, strict=True))
        legs, numbers = trees.unflatten(trees.flatten(row)[1], columns)
        if at_each_step:
            numbers[:, 0] *= numbers[:, 0].cumsum()
        return self._stops(course, (legs, numbers))

    def _stops(self, last: _Course, rows: tuple[Leg, Value]) -> Stops:
        counts = last.watch.counts if last.watch else np.zeros(0, np.int64)
        return Stops(*rows, last.status, counts, last.progress.work)

    def _leg(
        self, course: _Course, interval: Interval | None, at_each_step: bool = False
    ) -> tuple[_Course, tuple[Leg, Value]]:
        (status, reached, first, watch), stepper, events = course, self._stepper, self._events
        last, is_running = len(self._times) - 1, status == RUNNING
        if interval is None:
            index = np.minimum(reached, last - 1)
            ends = (Index.apply(self._times, k, template=(ARRAY,)) for k in (index, index + 1))
            interval = Interval(*ends)
        progress, watch, levels = self._stepped(course, interval, at_each_step)
        step = progress.step
        ended, y, slope, kinds = step.ended, step.resumed, step.last_slope, []
        has_ended = is_running & (ended == interval.end - interval.start)
        is_time = has_ended | (progress.steps > 0) if at_each_step else has_ended
        has_stopped = is_time
        if events and watch:
            ended, fired, watch = events.first_in(step, interval, watch, levels)
            is_event = fired.any()
            y = np.where(is_event, step.at(step.fraction(ended), interval).y, y)
            slope = stepper.slope(y, interval.time(ended))
            has_ended, has_stopped = has_ended & ~is_event, is_time | is_event
            is_time, terminates = is_time & ~is_event, events.terminates(watch, fired)
            status = np.where(terminates, TERMINATED, status)
            if not at_each_step:
                # The solve stops just short of an event, and so of a time that falls on it.
                is_due = terminates & (reached + 1 < last) & _is_at_end(interval, ended)
                has_ended, is_time = has_ended | is_due, is_time | is_due
            kinds = [np.where(fired, watch.counts, 0)]
        has_failed = is_running & ~has_stopped
        if stepper.options.failure:
            y = unless(has_failed, y, stepper.options.failure)
        reached = reached + has_ended
        status = np.where(has_failed, FAILED, np.where(reached == last, FINISHED, status))
        numbers = np.concatenate(
            [np.where(is_time, 1 if at_each_step else reached, 0).reshape(1), *kinds]
        )
        leg = Leg(
            interval, first.step.ended, ended, y, progress.steps, first.dt, first.state.memory
        )
        elapsed = np.where(has_ended & (reached < last), 0.0, ended)
        following = Progress.at(elapsed, y, slope, progress.dt, progress.state)
        return _Course(status, reached, following._replace(work=progress.work), watch), (
            leg,
            numbers,
        )

    def _stepped(
        self, course: _Course, interval: Interval, only_once: bool
    ) -> tuple[Progress, Watch | None, Tree]:
        """Step until a stop is within the last step. Also the watch before it, and its levels."""
        stepper, events, whole = self._stepper, self._events, interval.end - interval.start

        def goes_on(state: Tree) -> Value:
            attempts, progress, watch, levels = state
            is_short: Value = (course.status == RUNNING) & (progress.step.ended != whole)
            if events:
                is_short = is_short & ~events.fired(watch, levels).any()
            if only_once:
                is_short = is_short & (progress.steps == 0)
            return is_short & stepper.may_go_on(attempts, progress, interval)

        def attempt(state: Tree) -> tuple[Value, Progress, Watch | None, Tree]:
            attempts, before, watch, levels = state
            progress = stepper.attempt(before, interval)
            if events:
                end = OdePoint(progress.step.new, interval.time(progress.step.ended))
                watch = events.advanced(watch, levels)
                levels = np.where(progress.steps > before.steps, events.levels(end), levels)
            return attempts + 1, progress, watch, levels

        start = ZERO, course.progress, course.watch, course.watch.levels if course.watch else None
        return while_loop(goes_on, attempt, start)[1:]
