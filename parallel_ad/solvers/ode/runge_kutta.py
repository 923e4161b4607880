"""Dormand and Prince's Runge-Kutta pair of orders 5 and 4, with steps that adapt."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from parallel_ad.core.tensor import Value
from parallel_ad.ops.failures import unless
from parallel_ad.solvers.ode.fields import Point, Slope
from parallel_ad.transforms.scan import scan
from parallel_ad.transforms.while_loop import while_loop

#: For each stage after the first: its share of the step, and the weights of the earlier slopes.
#: The last stage is at the result, so its slope is the next step's first.
STAGES = (
    (1 / 5, (1 / 5,)),
    (3 / 10, (3 / 40, 9 / 40)),
    (4 / 5, (44 / 45, -56 / 15, 32 / 9)),
    (8 / 9, (19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729)),
    (1, (9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656)),
    (1, (35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84)),
)
ERROR = (71 / 57600, 0, -71 / 16695, 71 / 1920, -17253 / 339200, 22 / 525, -1 / 40)
# The highest coefficient of the polynomial that interpolates a step.
_BEND = (
    *(-12715105075 / 11282082432, 0, 87487479700 / 32700410799, -10690763975 / 1880347072),
    *(701980252875 / 199316789632, -1453857185 / 822651844, 69997945 / 29380423),
)
_SAFETY, _LEAST_FACTOR, _MOST_FACTOR = 0.9, 0.2, 10.0
_SHORTEST_SHARE = 1e-18
# Where the slope jumps within a step, the true error is up to this many times the estimate.
_UNDERESTIMATE = 100
_FINEST_SHARE, _MOST_EXCUSED = 2.0**-47, 1e4
# A solution that a step moves by no more tolerances than this is at rest, and takes so many steps.
_RESTING, _LOOKS = 100, 256


class Limits(NamedTuple):
    """The first step or 0, the longest step, and the most steps between two times."""

    first: float
    longest: float
    steps: int


class Interval(NamedTuple):
    """Two neighbouring times. Steps count from the first, so a late epoch costs them no digits."""

    start: Value
    end: Value

    def time(self, elapsed: Value) -> Value:
        # The sum may round past the end, and so past a switch that the next interval meets again.
        return np.where(elapsed == self.end - self.start, self.end, self.start + elapsed)


class Step(NamedTuple):
    """A step from `begun` to `ended`, which count from the start of its Interval."""

    begun: Value
    ended: Value
    old: Value
    new: Value
    first_slope: Value
    last_slope: Value
    bend: Value
    #: Where the next step starts, which is `new` unless a switch kicks the state.
    resumed: Value

    def at(self, share: Value, interval: Interval) -> Point:
        """The solution within the step, to the fourth order."""
        s, (rise, second, third) = share.astype(self.old.dtype), self._coefficients()
        y = self.old + s * (rise + (1 - s) * (second + s * (third + (1 - s) * self.bend)))
        return Point(np.where(share == 1, self.new, y), interval.time(self._elapsed(share)))

    def until(self, share: Value, interval: Interval) -> "Step":
        """The first part of the step, with the same polynomial."""
        length = self.ended - self.begun
        h, s = length.astype(self.old.dtype), share.astype(self.old.dtype)
        rise, second, third = self._coefficients()
        rate = rise + (1 - 2 * s) * (second + 2 * s * (1 - s) * self.bend) + s * (2 - 3 * s) * third
        # A step must not round to no length, since steps are found again by their times.
        least = np.minimum(abs(self.begun / length) * 2.0**-51, 1.0)
        return self._replace(
            ended=self._elapsed(np.maximum(share, least)),
            new=self.at(share, interval).y,
            last_slope=rate / h,
            bend=s**4 * self.bend,
        )

    def _elapsed(self, share: Value) -> Value:
        return np.where(share == 1, self.ended, self.begun + share * (self.ended - self.begun))

    def _coefficients(self) -> tuple[Value, Value, Value]:
        h, rise = (self.ended - self.begun).astype(self.old.dtype), self.new - self.old
        second = h * self.first_slope - rise
        return rise, second, rise - h * self.last_slope - second


class Progress(NamedTuple):
    """The last step that was accepted, how many were, and the longest step to try next."""

    step: Step
    count: Value
    reach: Value


def at_start(y: Value, slope: Value, reach: Value) -> Progress:
    zero = np.float64(0)
    return Progress(Step(zero, zero, y, y, slope, slope, y, y), np.int64(0), reach)


@dataclass(frozen=True)
class Stepper:
    slope: Slope
    rtol: Value
    atol: Value
    limits: Limits
    #: Whether the slope may jump.
    switches: bool
    #: Ends a step at the first switch that it crosses, if it may be accepted. Says if it did.
    cut: Callable[[Step, Interval, Value], tuple[Step, Value]] | None
    #: Whether the second half of the state is a tangent, which may rest by itself.
    has_tangent: bool = False
    #: At rest no error shows, so it is this that keeps steps from growing.
    longest_at_rest: Value = math.inf

    def watching(self, y: Value, times: Value, is_driven: bool) -> "Stepper":
        """One whose steps at rest are short enough to see what may set the solution moving.

        That is a later pulse, or a first disturbance that is too small for the tolerances.
        """
        eps, slope = np.finfo(y.dtype).eps, self.slope(y, times[0])
        pattern = (np.arange(1, y.size + 1) * 0.618 % 1).astype(y.dtype)
        nudge = (abs(y) + 1) * pattern * eps**0.5
        response = self.slope(y + nudge, times[0]) - slope
        rate = np.sqrt((response * response).sum() / (nudge * nudge).sum()).astype(float)
        rise = self.size(slope, abs(y))
        is_disturbed = (slope != 0).any() & (rise < (_RESTING * rate) ** 2) & (rate < math.inf)
        share = 4 * ((self.rtol + self.atol).mean().astype(float) + eps) ** 0.2
        longest = np.where(is_disturbed, share / np.where(is_disturbed, rate, 1.0), math.inf)
        if is_driven:
            longest = np.minimum(longest, span_of(times) / _LOOKS)
        return replace(self, longest_at_rest=longest)

    def size(self, x: Value, y: Value, first: int = 0) -> Value:
        """The mean square, in units of the tolerance, of the components from `first` on."""
        scaled = x / (self.atol + self.rtol * y + np.finfo(y.dtype).tiny)
        scaled = scaled[first:] if first else scaled
        return (scaled * scaled).mean().astype(float)

    def attempt(self, progress: Progress, interval: Interval) -> Progress:
        before, count, reach = progress
        elapsed, y, whole = before.ended, before.resumed, interval.end - interval.start
        pieces = count_pieces(whole - elapsed, reach)
        ended = np.where(pieces == 1, whole, elapsed + (whole - elapsed) / pieces)
        length = ended - elapsed
        slopes = [self.slope(y, interval.time(elapsed)) if self.cut else before.last_slope]
        h, end = length.astype(y.dtype), interval.time(ended)
        for share, weights in STAGES:
            new = y + h * combined(weights, slopes)
            time = end if share == 1 else interval.start + (elapsed + share * length)
            slopes.append(self.slope(new, time))
        error = self.size(h * combined(ERROR, slopes), np.maximum(abs(y), abs(new)))
        step = Step(elapsed, ended, y, new, slopes[0], slopes[-1], h * combined(_BEND, slopes), new)
        if self.switches:
            # A switch cannot be placed more finely than times are spaced.
            is_finest = (abs(length) <= _FINEST_SHARE * abs(ended)) & (error < _MOST_EXCUSED**2)
            if self.cut:
                step, is_cut = self.cut(step, interval, (error <= 1) | is_finest)
                error = np.where(is_cut, error * _UNDERESTIMATE**2, error)
            error = np.where(is_finest, 0.0, error)
        good, pairs = error <= 1, zip(step, before, strict=True)
        reach = np.minimum(next_reach(reach, abs(length), error), self.limits.longest)
        at_rest = self.size(new - y, abs(y), len(y) // 2 * self.has_tangent) <= _RESTING**2
        reach = np.where(at_rest, np.minimum(reach, self._resting_reach(whole)), reach)
        return Progress(Step(*(np.where(good, *pair) for pair in pairs)), count + good, reach)

    def _resting_reach(self, whole: Value) -> Value:
        return np.maximum(self.longest_at_rest, 8 * abs(whole) / self.limits.steps)

    def may_go_on(self, attempts: Value, progress: Progress, interval: Interval) -> Value:
        shortest = _SHORTEST_SHARE * abs(interval.end - interval.start)
        return (attempts < self.limits.steps) & (progress.reach > shortest)

    def solve(self, y: Value, times: Value) -> tuple[Value, Value, Value]:
        """For each interval: the state at its end, its number of steps and its first reach."""

        def cross(carry: tuple[Value, ...], interval: Interval) -> tuple[object, object]:
            whole = interval.end - interval.start
            _, (step, count, reach) = while_loop(
                lambda s: (s[1].step.ended != whole) & self.may_go_on(s[0], s[1], interval),
                lambda s: (s[0] + 1, self.attempt(s[1], interval)),
                (np.int64(0), at_start(*carry)),
            )
            y = unless(
                step.ended != whole,
                step.resumed,
                "odeint could not reach the next time: the solution is not finite, or the problem "
                "is stiff. If it only needs more steps, raise mxstep or the tolerances.",
            )
            return (y, step.last_slope, reach), (y, count, carry[-1])

        slope = self.slope(y, times[0])
        start = y, slope, self._first_reach(y, slope, times)
        found: tuple[Value, Value, Value] = scan(cross, start, Interval(times[:-1], times[1:]))[1]
        return found

    def _first_reach(self, y: Value, slope: Value, times: Value) -> Value:
        height, rise = self.size(y, abs(y)), self.size(slope, abs(y))
        usable = (height > 1e-10) & (rise > 1e-10) & (rise < math.inf)
        guess = 0.01 * np.sqrt(height / np.where(usable, rise, 1.0))
        span = np.where(span_of(times) > 0, span_of(times), 1.0)
        # A component that starts at zero with a tiny `atol` would ask for a step of no length.
        reach = np.where(usable, np.maximum(guess, 1e3 * _SHORTEST_SHARE * span), 1e-6 * span)
        reach = np.minimum(reach, self._resting_reach(span))
        first, longest, _ = self.limits
        return np.minimum(np.where(first > 0, first, reach), longest)


def span_of(times: Value) -> Value:
    return abs(times - times[0]).max()


def combined(weights: Sequence[float], slopes: Sequence[Value]) -> Value:
    terms = (weight * slope for weight, slope in zip(weights, slopes, strict=True) if weight)
    return functools.reduce(operator.add, terms)


def count_pieces(distance: Value, reach: Value) -> Value:
    """Equal steps to a target leave no tiny last one."""
    return np.maximum(np.ceil(abs(distance) / reach), 1)


def next_reach(reach: Value, length: Value, error: Value) -> Value:
    """The longest step to try after a squared `error`. One that was cut short does not lower it."""
    factor = np.minimum(_SAFETY * (error + 1e-30) ** -0.1, _MOST_FACTOR)
    factor = np.where(factor > _LEAST_FACTOR, factor, _LEAST_FACTOR)  # Also for a NaN.
    return np.maximum(length * factor, np.where(factor >= 1, reach, 0.0))
