"""Takes the steps of a solution, with lengths that adapt to its error."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

import numpy as np

from parallel_ad.core.tensor import Value
from parallel_ad.solvers.ode.fields import OdePoint, Slope
from parallel_ad.solvers.ode.methods import Method, MethodState, System, next_dt
from parallel_ad.solvers.ode.steps import Interval, OdeStep, count_pieces, span_of
from parallel_ad.solvers.typed import FALSE, ZERO, abs

# The shortest step, as a fraction of the time since the Interval began, and at its very start.
_SHORTEST_FRACTION, _SHORTEST_FIRST = 2.0**-51, 1e-40
# Where the slope jumps within a step, the true error is up to this many times the estimate.
_UNDERESTIMATE = 100
_FINEST_FRACTION, _MOST_EXCUSED = 2.0**-47, 1e4
# If the slope depends on the time, a solution at rest takes this many steps over the time span.
_LOOKS = 256


class Options(NamedTuple):
    #: The public function, for messages.
    caller: str
    method: Method
    #: The first step or 0, the longest step, and the most steps between two times.
    first: float
    longest: float
    steps: int
    #: A solution is at rest if a step moves it by at most this many tolerances.
    resting: float
    #: The message of the error for a solve that fails, or None if its status tells.
    failure: str | None


class Progress(NamedTuple):
    """The last accepted step, how many were accepted, and the step size to try next."""

    step: OdeStep
    steps: Value
    dt: Value
    state: MethodState
    #: The sum of the Trials' counts.
    work: Value

    @classmethod
    def after(cls, step: OdeStep, steps: Value, dt: Value, state: MethodState) -> "Progress":
        return cls(step, steps, dt, state, np.zeros(3, np.int64))

    @classmethod
    def at(
        cls, elapsed: Value, y: Value, slope: Value, dt: Value, state: MethodState
    ) -> "Progress":
        return cls.after(OdeStep(elapsed, elapsed, y, y, slope, slope, y, y), ZERO, dt, state)


@dataclass(frozen=True)
class Stepper:
    slope: Slope
    jacobian: Callable[[OdePoint], Value]
    rtol: Value
    atol: Value
    options: Options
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
        longest = span_of(times) / _LOOKS if is_driven else math.inf
        if self.options.method.is_implicit:  # It is there to step over the fastest rate.
            return replace(self, longest_at_rest=longest)
        eps, slope = np.finfo(y.dtype).eps, self.slope(y, times[0])
        pattern = (np.arange(1, y.size + 1) * 0.618 % 1).astype(y.dtype)
        nudge = (abs(y) + 1) * pattern * eps**0.5
        response = self.slope(y + nudge, times[0]) - slope
        rate = np.sqrt((response * response).sum() / (nudge * nudge).sum()).astype(float)
        is_slow = self.size(slope, abs(y)) < (self.options.resting * rate) ** 2
        is_disturbed = (slope != 0).any() & is_slow & (rate < math.inf)
        factor = 4 * ((self.rtol + self.atol).mean().astype(float) + eps) ** 0.2
        limit = np.where(is_disturbed, factor / np.where(is_disturbed, rate, 1.0), math.inf)
        return replace(self, longest_at_rest=np.minimum(limit, longest))

    def allowed(self, y: Value) -> Value:
        """The error that each component may have, from its magnitude."""
        return cast(Value, self.atol + self.rtol * y + np.finfo(y.dtype).tiny)

    def size(self, x: Value, y: Value, first: int = 0) -> Value:
        """The mean square, in units of the tolerance, of the components from `first` on."""
        scaled = x / self.allowed(y)
        scaled = scaled[first:] if first else scaled
        return (scaled * scaled).mean().astype(float)

    def attempt(self, progress: Progress, interval: Interval) -> Progress:
        (before, count, dt, state, work), method = progress, self.options.method
        elapsed, y, whole = before.ended, before.resumed, interval.end - interval.start
        pieces = count_pieces(whole - elapsed, dt)
        is_endless = pieces == math.inf
        stride = (whole - elapsed) / np.where(is_endless, 1.0, pieces)
        stride = np.where(is_endless, np.sign(whole) * dt, stride)
        ended = np.where(pieces == 1, whole, elapsed + stride)
        length = ended - elapsed
        here, end = OdePoint(y, interval.time(elapsed)), interval.time(ended)

        def rates(new: Value, theta: float) -> list[Value]:
            if 0 < theta < 1:
                return [self.slope(new, interval.start + (elapsed + theta * length))]
            return [self.slope(new, end if theta else here.time)]

        known = None if self.cut else before.last_slope
        system = System(rates, known, self.jacobian, here, self.allowed, self.rtol, True)
        trial = method.attempt(system, [y], length, state)
        (new,), is_cut = trial.values, FALSE
        error = self.size(trial.errors[0], np.maximum(abs(y), abs(new)))
        step = OdeStep(elapsed, ended, y, new, *trial.curve, new)
        if self.switches:
            # A switch cannot be located more finely than floating-point times are spaced.
            is_finest = (abs(length) <= _FINEST_FRACTION * abs(ended)) & (error < _MOST_EXCUSED**2)
            if self.cut:
                step, is_cut = self.cut(step, interval, (error <= 1) | is_finest)
                error = np.where(is_cut, error * _UNDERESTIMATE**2, error)
            error = np.where(is_finest, 0.0, error)
        factor, state = method.judged(trial, error, is_cut)
        dt = np.minimum(next_dt(dt, abs(length), factor), self.options.longest)
        motion = self.size(new - y, abs(y), len(y) // 2 * self.has_tangent)
        at_rest = motion <= self.options.resting**2
        dt = np.where(at_rest, np.minimum(dt, self._resting_dt(whole)), dt)
        good, pairs = error <= 1, zip(step, before, strict=True)
        step = OdeStep(*(np.where(good, *pair) for pair in pairs))
        return Progress(step, count + good, dt, state, work + trial.work)

    def _resting_dt(self, whole: Value) -> Value:
        return np.maximum(self.longest_at_rest, 8 * abs(whole) / self.options.steps)

    def may_go_on(self, attempts: Value, progress: Progress, interval: Interval) -> Value:
        first = _SHORTEST_FIRST * np.minimum(abs(interval.end - interval.start), 1)
        shortest = np.maximum(first, _SHORTEST_FRACTION * abs(progress.step.ended))
        return (attempts < self.options.steps) & (progress.dt > shortest)

    def start(self, y: Value, times: Value) -> Progress:
        slope, method = self.slope(y, times[0]), self.options.method
        height, rise = self.size(y, abs(y)), self.size(slope, abs(y))
        usable = (height > 1e-10) & (rise > 1e-10) & (rise < math.inf)
        guess = 0.01 * np.sqrt(height / np.where(usable, rise, 1.0))
        span = span_of(times)
        span = np.where((span > 0) & (span < math.inf), span, 1.0)
        # A component that starts at zero with a tiny `atol` would ask for a step of no length.
        dt = np.where(usable, np.maximum(guess, 1e-15 * span), 1e-6 * span)
        dt = np.minimum(dt, self._resting_dt(span))
        first, longest = self.options.first, self.options.longest
        dt = np.minimum(np.where(first > 0, first, dt), longest)
        state = method.resumed(method.first_memory(OdePoint(y, times[0])))
        return Progress.at(np.zeros(()), y, slope, dt, state)
