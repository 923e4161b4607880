"""Dormand and Prince's Runge-Kutta pair of orders 5 and 4, with steps that adapt."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from parallel_ad.core.tensor import Value
from parallel_ad.ops.checks import unless
from parallel_ad.solvers.ode.fields import OdePoint, Slope
from parallel_ad.solvers.typed import ZERO, abs
from parallel_ad.transforms.scan import scan
from parallel_ad.transforms.while_loop import while_loop
from parallel_ad.trees import Tree

#: For each stage after the first: its fraction of the step, and the weights of earlier slopes.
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
_SHORTEST_FRACTION = 1e-18
# Where the slope jumps within a step, the true error is up to this many times the estimate.
_UNDERESTIMATE = 100
_FINEST_FRACTION, _MOST_EXCUSED = 2.0**-47, 1e4
# A solution is at rest if a step moves it by at most `_RESTING` tolerances. If the slope depends on
# the time, at least `_LOOKS` steps then cover the time span.
_RESTING, _LOOKS = 100, 256


class Limits(NamedTuple):
    """The first step or 0, the longest step, and the most steps between two times."""

    first: float
    longest: float
    steps: int


class Interval(NamedTuple):
    """Two consecutive output times. Steps count from `start`, so large times cost no precision."""

    start: Value
    end: Value

    def time(self, elapsed: Value) -> Value:
        # The sum may round past the end, and so past a switch that the next interval meets again.
        return np.where(elapsed == self.end - self.start, self.end, self.start + elapsed)


class OdeStep(NamedTuple):
    """A step from `begun` to `ended`, measured from its Interval's start. `theta` runs 0 to 1."""

    begun: Value
    ended: Value
    old: Value
    new: Value
    first_slope: Value
    last_slope: Value
    bend: Value
    #: Where the next step starts, which is `new` unless a switch kicks the state.
    resumed: Value

    def at(self, theta: Value, interval: Interval) -> OdePoint:
        """The solution within the step, to the fourth order."""
        s, (rise, second, third) = theta.astype(self.old.dtype), self._coefficients()
        y = self.old + s * (rise + (1 - s) * (second + s * (third + (1 - s) * self.bend)))
        return OdePoint(np.where(theta == 1, self.new, y), interval.time(self._elapsed(theta)))

    def until(self, theta: Value, interval: Interval) -> "OdeStep":
        """The first part of the step, with the same polynomial."""
        length = self.ended - self.begun
        h, s = length.astype(self.old.dtype), theta.astype(self.old.dtype)
        rise, second, third = self._coefficients()
        rate = rise + (1 - 2 * s) * (second + 2 * s * (1 - s) * self.bend) + s * (2 - 3 * s) * third
        # The length must not round to zero, since the adjoint identifies steps by their times.
        least = np.minimum(abs(self.begun / length) * 2.0**-51, 1.0)
        return self._replace(
            ended=self._elapsed(np.maximum(theta, least)),
            new=self.at(theta, interval).y,
            last_slope=rate / h,
            bend=s**4 * self.bend,
        )

    def _elapsed(self, theta: Value) -> Value:
        return np.where(theta == 1, self.ended, self.begun + theta * (self.ended - self.begun))

    def _coefficients(self) -> tuple[Value, Value, Value]:
        h, rise = (self.ended - self.begun).astype(self.old.dtype), self.new - self.old
        second = h * self.first_slope - rise
        return rise, second, rise - h * self.last_slope - second


class Progress(NamedTuple):
    """The last accepted step, how many were accepted, and the step size to try next."""

    step: OdeStep
    steps: Value
    dt: Value


def at_start(y: Value, slope: Value, dt: Value) -> Progress:
    zero: Any = np.float64(0)
    return Progress(OdeStep(zero, zero, y, y, slope, slope, y, y), ZERO, dt)


@dataclass(frozen=True)
class Stepper:
    slope: Slope
    rtol: Value
    atol: Value
    limits: Limits
    #: Whether the slope may jump.
    switches: bool
    #: Ends an acceptable step at the first switch that it crosses, and says whether it did.
    cut: Callable[[OdeStep, Interval, Value], tuple[OdeStep, Value]] | None
    #: Whether the second half of the state is a tangent, which may rest by itself.
    has_tangent: bool = False
    #: At rest the error estimate is zero, so only this keeps the steps from growing.
    longest_at_rest: Value | float = math.inf

    def with_resting_limit(self, y: Value, times: Value, is_driven: bool) -> "Stepper":
        """A Stepper whose steps at rest are short enough to notice when the solution moves again.

        The cause may be a later pulse, or an initial disturbance below the tolerances.
        """
        eps, slope = np.finfo(y.dtype).eps, self.slope(y, times[0])
        pattern = (np.arange(1, y.size + 1) * 0.618 % 1).astype(y.dtype)
        nudge = (abs(y) + 1) * pattern * eps**0.5
        response = self.slope(y + nudge, times[0]) - slope
        rate = np.sqrt((response * response).sum() / (nudge * nudge).sum()).astype(float)
        rise = self.size(slope, abs(y))
        is_disturbed = (slope != 0).any() & (rise < (_RESTING * rate) ** 2) & (rate < math.inf)
        factor = 4 * ((self.rtol + self.atol).mean().astype(float) + eps) ** 0.2
        longest = np.where(is_disturbed, factor / np.where(is_disturbed, rate, 1.0), math.inf)
        if is_driven:
            longest = np.minimum(longest, span_of(times) / _LOOKS)
        return replace(self, longest_at_rest=longest)

    def size(self, x: Value, y: Value, first: int = 0) -> Value:
        """The mean square, in units of the tolerance, of the components from `first` on."""
        scaled: Value = x / (self.atol + self.rtol * y + np.finfo(y.dtype).tiny)
        scaled = scaled[first:] if first else scaled
        return (scaled * scaled).mean().astype(float)

    def attempt(self, progress: Progress, interval: Interval) -> Progress:
        before, count, dt = progress
        elapsed, y, whole = before.ended, before.resumed, interval.end - interval.start
        pieces = count_pieces(whole - elapsed, dt)
        ended = np.where(pieces == 1, whole, elapsed + (whole - elapsed) / pieces)
        length = ended - elapsed
        slopes = [self.slope(y, interval.time(elapsed)) if self.cut else before.last_slope]
        h, end = length.astype(y.dtype), interval.time(ended)
        for theta, weights in STAGES:
            new = y + h * combined(weights, slopes)
            time = end if theta == 1 else interval.start + (elapsed + theta * length)
            slopes.append(self.slope(new, time))
        error = self.size(h * combined(ERROR, slopes), np.maximum(abs(y), abs(new)))
        bend = h * combined(_BEND, slopes)
        step = OdeStep(elapsed, ended, y, new, slopes[0], slopes[-1], bend, new)
        if self.switches:
            # A switch cannot be located more finely than floating-point times are spaced.
            is_finest = (abs(length) <= _FINEST_FRACTION * abs(ended)) & (error < _MOST_EXCUSED**2)
            if self.cut:
                step, is_cut = self.cut(step, interval, (error <= 1) | is_finest)
                error = np.where(is_cut, error * _UNDERESTIMATE**2, error)
            error = np.where(is_finest, 0.0, error)
        good, pairs = error <= 1, zip(step, before, strict=True)
        dt = np.minimum(next_dt(dt, abs(length), error), self.limits.longest)
        at_rest = self.size(new - y, abs(y), len(y) // 2 * self.has_tangent) <= _RESTING**2
        dt = np.where(at_rest, np.minimum(dt, self._resting_dt(whole)), dt)
        return Progress(OdeStep(*(np.where(good, *pair) for pair in pairs)), count + good, dt)

    def _resting_dt(self, whole: Value) -> Value:
        return np.maximum(self.longest_at_rest, 8 * abs(whole) / self.limits.steps)

    def may_go_on(self, attempts: Value, progress: Progress, interval: Interval) -> Value:
        shortest = _SHORTEST_FRACTION * abs(interval.end - interval.start)
        return (attempts < self.limits.steps) & (progress.dt > shortest)

    def solve(self, y: Value, times: Value) -> tuple[Value, Value, Value]:
        """For each interval: the state at its end, its number of steps and its first step size."""

        def cross(carry: tuple[Value, ...], interval: Interval) -> tuple[Tree, Tree]:
            whole = interval.end - interval.start
            _, (step, count, dt) = while_loop(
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
            return (y, step.last_slope, dt), (y, count, carry[-1])

        slope = self.slope(y, times[0])
        start = y, slope, self._first_dt(y, slope, times)
        found: tuple[Value, Value, Value] = scan(cross, start, Interval(times[:-1], times[1:]))[1]
        return found

    def _first_dt(self, y: Value, slope: Value, times: Value) -> Value:
        height, rise = self.size(y, abs(y)), self.size(slope, abs(y))
        usable = (height > 1e-10) & (rise > 1e-10) & (rise < math.inf)
        guess = 0.01 * np.sqrt(height / np.where(usable, rise, 1.0))
        span = np.where(span_of(times) > 0, span_of(times), 1.0)
        # A component that starts at zero with a tiny `atol` would ask for a step of no length.
        dt = np.where(usable, np.maximum(guess, 1e3 * _SHORTEST_FRACTION * span), 1e-6 * span)
        dt = np.minimum(dt, self._resting_dt(span))
        first, longest, _ = self.limits
        return np.minimum(np.where(first > 0, first, dt), longest)


def span_of(times: Value) -> Value:
    return abs(times - times[0]).max()


def combined(weights: Sequence[float], slopes: Sequence[Value]) -> Value:
    terms = (weight * slope for weight, slope in zip(weights, slopes, strict=True) if weight)
    return functools.reduce(operator.add, terms)


def count_pieces(distance: Value, dt: Value) -> Value:
    """How many equal steps cover the distance. Equal steps leave no tiny last one."""
    return np.maximum(np.ceil(abs(distance) / dt), 1)


def next_dt(dt: Value, length: Value, error: Value) -> Value:
    """The step size to try after a squared `error`. A step that was cut short does not lower it."""
    factor = np.minimum(_SAFETY * (error + 1e-30) ** -0.1, _MOST_FACTOR)
    factor = np.where(factor > _LEAST_FACTOR, factor, _LEAST_FACTOR)  # Also for a NaN.
    return np.maximum(length * factor, np.where(factor >= 1, dt, 0.0))
