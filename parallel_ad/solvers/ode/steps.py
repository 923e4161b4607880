"""A step of a solution, with the polynomial that interpolates it."""

from typing import NamedTuple

import numpy as np

from parallel_ad.core.tensor import Value
from parallel_ad.solvers.ode.fields import OdePoint
from parallel_ad.solvers.typed import abs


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

    def fraction(self, elapsed: Value) -> Value:
        """The `theta` at a time that is measured as `begun` is."""
        return (elapsed - self.begun) / np.where(
            self.ended == self.begun, 1, self.ended - self.begun
        )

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


def span_of(times: Value) -> Value:
    return abs(times - times[0]).max()


def count_pieces(distance: Value, dt: Value) -> Value:
    """How many equal steps cover the distance. Equal steps leave no tiny last one."""
    return np.maximum(np.ceil(abs(distance) / dt), 1)
