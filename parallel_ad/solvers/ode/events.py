"""Watches functions of the solution for changes of sign, and finds where in a step they happen."""

from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np

from parallel_ad.core.tensor import Value
from parallel_ad.ir.graph import split
from parallel_ad.solvers.ode.fields import Field, OdePoint
from parallel_ad.solvers.ode.steps import Interval, OdeStep
from parallel_ad.solvers.typed import abs
from parallel_ad.transforms.while_loop import while_loop

#: A count that is never reached.
NEVER = 1 << 62


class Event(NamedTuple):
    #: In place of a slope, it gives the *level*: one number, which is zero at the event.
    field: Field
    #: How many parameters the Field takes.
    parameters: int
    #: 1 if only rises count, -1 if only falls, and else 0.
    direction: int
    #: The occurrence that ends the solve, and how many are kept.
    terminal: int
    capacity: int


class Watch(NamedTuple):
    """For each event: its level, the side of zero that it last crossed to, and its occurrences."""

    levels: Value
    sides: Value
    counts: Value


class Events:
    """The events of one solve, with the values of their parameters."""

    def __init__(self, events: Sequence[Event], parameters: Sequence[Value], size: int) -> None:
        self._fields = [event.field for event in events]
        self._parameters = split(parameters, *(event.parameters for event in events))
        #: How many components of the state they see. Any others are tangents.
        self._size = size
        self._directions, self._terminals, self._capacities = np.array([x[2:] for x in events]).T

    def levels(self, point: OdePoint) -> Value:
        own = OdePoint(point.y[: self._size], point.time)
        pairs = zip(self._fields, self._parameters, strict=False)
        return np.stack([field.slope(parameters, own) for field, parameters in pairs])

    def start(self, point: OdePoint) -> Watch:
        """A level that starts at zero has an event as soon as it leaves, as in SciPy."""
        levels = self.levels(point)
        sides = (levels > 0).astype(np.int64) - (levels < 0)
        return Watch(levels, sides, np.zeros(len(self._fields), np.int64))

    def _crossings(self, watch: Watch, levels: Value) -> tuple[Value, Value, Value]:
        """Which levels have risen through zero, which have fallen, and which of those count."""
        # The solve goes on from just before an event, where its level must not turn back at once.
        rises = (watch.sides <= 0) & (levels >= 0) & ~(levels <= watch.levels)
        falls = (watch.sides >= 0) & (levels <= 0) & ~(levels >= watch.levels)
        return rises, falls, (rises & (self._directions >= 0)) | (falls & (self._directions <= 0))

    def fired(self, watch: Watch, levels: Value) -> Value:
        """Which events lie between the watch and these levels, and can be kept."""
        return cast(Value, self._crossings(watch, levels)[2] & (watch.counts < self._capacities))

    def advanced(self, watch: Watch, levels: Value) -> Watch:
        rises, falls, counted = self._crossings(watch, levels)
        sides = np.where(rises, 1, np.where(falls, -1, watch.sides))
        return Watch(levels, sides, watch.counts + counted)

    def terminates(self, watch: Watch, fired: Value) -> Value:
        return cast(Value, (fired & (watch.counts >= self._terminals)).any())

    def first_in(
        self, step: OdeStep, interval: Interval, watch: Watch, levels: Value
    ) -> tuple[Value, Value, Watch]:
        """The last moment before the step's first event, which events those are, and the new watch.

        `watch` is for the step's start and `levels` for its end. Without an event it gives the end.
        Stopping short of the event keeps the slope from before, if that jumps at the same place.
        """
        narrowest = 2.0**-52 * abs(step.ended - step.begun)

        def middle(bracket: _Bracket) -> Value:
            return (bracket.before + bracket.after) / 2

        def is_wide(bracket: _Bracket) -> Value:
            can_split = (middle(bracket) != bracket.before) & (middle(bracket) != bracket.after)
            return can_split & (abs(bracket.after - bracket.before) > narrowest)

        def halved(bracket: _Bracket) -> _Bracket:
            elapsed = middle(bracket)
            there = self.levels(step.at(step.fraction(elapsed), interval))
            earlier = bracket._replace(after=elapsed, levels_after=there)
            later = bracket._replace(before=elapsed, levels_before=there)
            return _chosen(self.fired(watch, there).any(), earlier, later)

        whole = _Bracket(step.begun, step.ended, watch.levels, levels)
        empty = _Bracket(step.ended, step.ended, levels, levels)
        start = _chosen(self.fired(watch, levels).any(), whole, empty)
        before, _, levels_before, levels = while_loop(is_wide, halved, start)
        new = self.advanced(watch, levels)._replace(levels=levels_before)
        return before, self.fired(watch, levels), new


class _Bracket(NamedTuple):
    before: Value
    after: Value
    levels_before: Value
    levels_after: Value


def _chosen(flag: Value | np.bool, if_true: _Bracket, if_false: _Bracket) -> _Bracket:
    return _Bracket(*(np.where(flag, *pair) for pair in zip(if_true, if_false, strict=True)))
