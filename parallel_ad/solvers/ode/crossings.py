"""Where a step crosses a switch, and what that does to derivatives.

A change that delays the crossing by d leaves the state on the old slope for that much longer, and
so adds d times the difference of the two slopes. The crossing is where a level g has a certain
value, so d = -dg / (dg/dt), with dg/dt taken along the solution before the crossing.
The resulting jump of a tangent is called its *kick*. Higher derivatives differentiate the kick.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

import numpy as np

from parallel_ad.core.tensor import Value
from parallel_ad.engine.tape import Tape
from parallel_ad.ir.graph import Mask, chosen, either, merged, split
from parallel_ad.ir.replay import replay
from parallel_ad.ops.checks import unless
from parallel_ad.ops.logic import detached
from parallel_ad.solvers.ode.fields import Field, OdePoint, Tangent, gradients_of
from parallel_ad.solvers.ode.steps import Interval, OdeStep
from parallel_ad.solvers.ode.switches import Switches, switches_of
from parallel_ad.solvers.typed import FALSE, abs
from parallel_ad.transforms.cond import cond
from parallel_ad.transforms.containers import traced
from parallel_ad.transforms.forward import jvp
from parallel_ad.transforms.while_loop import while_loop

_NARROWEST_FRACTION = 2.0**-40


class Crossing(NamedTuple):
    slope_before: Value
    #: The slope before minus the slope after, or zeros if they differ only by rounding.
    jump: Value
    #: The gradient of the crossing's time, in the varied parameters and last in the state.
    delays: list[Value]


@dataclass(frozen=True)
class Crossings:
    caller: str
    field: Field
    parameters: Sequence[Value]
    varied: Mask
    rtol: Value
    atol: Value
    #: The time from the start of the solution to its end.
    span: Value
    only_scheduled: bool = False

    def _switches(self, point: OdePoint) -> Switches:
        moved = either(self.varied, self.field.pushed(len(self.varied)))
        return switches_of(self.field.graph_at(self.parameters, point), moved)

    def base(self) -> "Crossings":
        """The crossings of the Field whose Tangent this is."""
        assert isinstance(self.field, Tangent)
        varied, half = self.field.varied, len(self.rtol) // 2
        own, rtol, atol = self.parameters[: len(varied)], self.rtol[:half], self.atol[:half]
        return Crossings(self.caller, self.field.base, own, varied, rtol, atol, self.span)

    def may_cut(self, point: OdePoint) -> bool:
        if isinstance(self.field, Tangent):
            return self.base().are_possible(self.field.in_base(point))
        return self.field.is_fixed and replace(self, only_scheduled=True).are_possible(point)

    def are_possible(self, point: OdePoint) -> bool:
        return not self.field.is_fixed or any(self._switches(point).watched(self.only_scheduled))

    def nearest(
        self, step: OdeStep, interval: Interval, near: Value, far: Value
    ) -> tuple[Value, Value, Value]:
        """Whether a mode changes between two points of a step, and `theta` on either side of that.

        If none does, both are `far`. It raises if the solution slides along a switch.
        """
        found, inside, outside = self._bracket(step, interval, near, far)
        if not self.only_scheduled:
            unbroken = np.where(found | (near == far), 0.0, np.maximum(near, far))
            found = found | self._refuse_sliding(step, interval, unbroken)
        return found, inside, outside

    def _refuse_sliding(self, step: OdeStep, interval: Interval, theta: Value) -> Value:
        """False, or an error if the step stays beside a switch that only its stages cross.

        That is detected by a straight line along its first slope, which then crosses too.
        """
        if isinstance(self.field, Tangent):
            return self.base()._refuse_sliding(_first_half(step), interval, theta)
        if not any(self._switches(OdePoint(step.old, interval.time(step.begun))).sensitive):
            return FALSE
        slope = step.first_slope
        end = step.old + (step.ended - step.begun).astype(slope.dtype) * slope
        line = step._replace(new=end, last_slope=slope, bend=0 * step.bend)
        met, *thetas = self._bracket(line, interval, traced(np.float64(0)), theta)

        def checked() -> Value:
            jump = self._between(_pace(step), *(line.at(s, interval) for s in thetas)).jump
            # Always false, but using the result keeps `_between`'s check from being dropped.
            return cast(Value, np.isnan(jump).any())

        return cond(met, checked, lambda: FALSE)

    def _bracket(
        self, step: OdeStep, interval: Interval, near: Value, far: Value
    ) -> tuple[Value, Value, Value]:
        def signature(theta: Value) -> Value:
            point = step.at(theta, interval)
            switches = self._switches(point)
            watched = switches.watched(self.only_scheduled)
            return switches.signature([*self.parameters, *point], watched)

        def halve(ends: tuple[Value, Value]) -> tuple[Value, Value]:
            middle = (ends[0] + ends[1]) / 2
            same = signature(middle) == own
            return np.where(same, middle, ends[0]), np.where(same, ends[1], middle)

        own = signature(near)
        found = signature(far) != own
        inside, outside = while_loop(
            lambda ends: abs(ends[1] - ends[0]) > _NARROWEST_FRACTION,
            halve,
            (np.where(found, near, far), far),
        )
        return found, inside, outside

    def cut(self, step: OdeStep, interval: Interval, accepted: Value) -> tuple[OdeStep, Value]:
        """The step up to just past its first switch, and whether it has one.

        A solution may slide along a switch in the state, so only switches in time cut its steps.
        A tangent's steps are cut wherever it may be kicked.
        """
        if isinstance(self.field, Tangent):
            finder, own = self.base(), _first_half(step)
        else:
            finder, own = replace(self, only_scheduled=True), step
        far = np.where(accepted, 1.0, 0.0)
        found, inside, outside = finder.nearest(own, interval, traced(np.float64(0)), far)

        def shortened() -> OdeStep:
            part = step.until(outside, interval)
            kick = self._kick(_pace(step), step.at(inside, interval), step.at(outside, interval))
            return part._replace(resumed=part.new + kick)

        return cond(found, shortened, lambda: step), found

    def pull_back(
        self, step: OdeStep, before: OdePoint, after: OdePoint, gradients: Sequence[Value]
    ) -> list[Value]:
        """The gradients in the varied parameters and the state, carried back over a switch."""
        pace, adjoint = _pace(step), gradients[-1]
        if isinstance(self.field, Tangent):
            tape = Tape(*self._shifted_kick(pace, before, after), self.caller, has_aux=False)
            after = OdePoint(after.y + tape.value(), after.time)
            *direct, in_time = tape.pull_back([adjoint], retain=False)
            slope, jump, delays = self._between(pace, before, after)
            gain = (adjoint * jump + direct[-1] * slope).sum() + in_time
            gradients = [a + b for a, b in zip(gradients, direct, strict=True)]
        else:
            _, jump, delays = self._between(pace, before, after)
            gain = (adjoint * jump).sum()
        return [x + (gain * d).astype(x.dtype) for x, d in zip(gradients, delays, strict=True)]

    def _kick(self, pace: Value, before: OdePoint, after: OdePoint) -> Value:
        """How much the state jumps between two points on either side of a switch."""
        if not isinstance(field := self.field, Tangent):
            return np.zeros_like(detached(before.y))
        base, pushes, half = self.base(), self.parameters[len(field.varied) :], len(pace) // 2
        tangent, pace = before.y[half:], pace[:half]
        before, after = field.in_base(before), field.in_base(after)
        inner = base._kick(pace, before, after)
        slope, jump, delays = base._between(pace, before, OdePoint(after.y + inner, after.time))
        delay: Any = sum((a * b).sum() for a, b in zip(delays, [*pushes, tangent], strict=True))
        change = jump * delay
        if isinstance(field.base, Tangent):
            moved = (tangent + slope * delay).astype(slope.dtype)
            direction = [*pushes, moved, delay.astype(float)]
            change = change + jvp(*base._shifted_kick(pace, before, after), direction)[1]
        return np.concatenate([inner, change.astype(inner.dtype)])

    def _shifted_kick(
        self, pace: Value, before: OdePoint, after: OdePoint
    ) -> tuple[Callable[..., Value], list[Value]]:
        """The kick as a function of the varied parameters, state and time, and their values."""

        def kick(*values: Value) -> Value:
            *varied, y, time = values
            shifted = replace(self, parameters=merged(varied, self.varied, self.parameters))
            # Each point keeps its exact value, and so stays on its side of the switch.
            dy, dt = y - detached(y), time - detached(time)
            moved = OdePoint(detached(after.y) + dy, detached(after.time) + dt)
            return shifted._kick(pace, OdePoint(y, time), moved)

        return kick, [*chosen(self.parameters, self.varied), *before]

    def _between(self, pace: Value, before: OdePoint, after: OdePoint) -> Crossing:
        old, new = (self.field.slope(self.parameters, point) for point in (before, after))
        eps, jump = float(np.finfo(old.dtype).eps), old - new
        felt = abs(jump) * self.span > self.atol + self.rtol * abs(before.y)
        real = (felt & (abs(jump) > eps**0.5 * pace)) | np.isnan(jump)
        seeds, sensitive, timed, unknown = self._flips(before, after, eps)
        # Two sums with different weights are parallel only if all the levels' gradients are.
        normal, other = (self._normal(before, after, seeds, blend) for blend in (0.618, 0.414))
        rate, rate_after, other_rate = (
            (n[-2] * slope).sum() + n[-1]
            for n, slope in ((normal, old), (normal, new), (other, old))
        )
        divisor, other_rate = (np.where(x == 0, 1.0, x) for x in (rate, other_rate))
        delays = [(-x / divisor).astype(x.dtype) for x in normal[:-1]]
        passes = (rate != 0) & (np.sign(rate) * np.sign(rate_after) >= 0)
        for delay, x in zip(delays, other, strict=False):
            if delay.size:
                mismatch = abs(delay + x / other_rate).max()
                passes = passes & (mismatch <= eps**0.25 * abs(delay).max())
        is_sound = passes & ~unknown & ~np.isnan(jump).any()
        jump = unless(
            sensitive & real.any() & ~is_sound & (unknown | ~timed | (rate != 0)),
            # A jump of zero may still have a derivative.
            np.where(sensitive & is_sound, jump - np.where(real, 0.0, detached(jump)), 0.0),
            f"{self.caller} has no gradient across a switch in its function: the solution slides "
            "along it or only touches it, several switches act at once, or it lies in a loop or a "
            "search. Make the switch smooth, as with tanh, or solve each piece by itself.",
        )
        return Crossing(old, jump, [np.where(sensitive & is_sound, d, 0.0) for d in delays])

    def _flips(
        self, before: OdePoint, after: OdePoint, eps: float
    ) -> tuple[list[Value], Value, Value, Value]:
        """Which levels are crossed, and three flags about the modes that change.

        The flags say that one is sensitive, that one without a level is not, and that one without
        a level is.
        """
        sides = []
        for point in before, after:
            switches = self._switches(point)
            values = [traced(x) for x in replay(switches.graph, [*self.parameters, *point])]
            modes, levels = split(values, len(switches.sensitive))
            sides.append((modes, iter(levels)))
        (old_modes, old_levels), (new_modes, new_levels) = sides
        crossed: list[Value] = []
        sensitive = timed = unknown = traced(np.False_)
        for old, new, has_level, senses in zip(
            old_modes, new_modes, switches.has_level, switches.sensitive, strict=False
        ):
            if old.shape != new.shape:
                break
            flipped = old != new
            sensitive = sensitive | (flipped.any() & senses)
            if has_level:
                # A level that itself jumps was not crossed: another switch moved it.
                a, b = next(old_levels), next(new_levels)
                crossed.append(flipped & (abs(a - b) <= eps**0.25 * (1 + abs(a))))
            elif senses:
                unknown = unknown | flipped.any()
            else:
                timed = timed | flipped.any()
            if not self.field.is_fixed and flipped.any():
                break  # After a branch in Python, the two Graphs may no longer match.
        return crossed, sensitive, timed, unknown

    def _normal(
        self, before: OdePoint, after: OdePoint, crossed: list[Value], blend: float
    ) -> list[Value]:
        """The gradient of a sum of the crossed levels, in the varied parameters, state and time."""
        sides = []
        # Both sides count, since a level such as `x - maximum(x, 0)` is flat on one.
        for point in before, after:
            graph, _, sensitive, _ = self._switches(point)
            used = [0 <= k - len(sensitive) < len(crossed) for k in range(len(graph.outputs))]
            seeds, start = [], 1
            for mask, level in zip(crossed, chosen(graph.outputs, used), strict=True):
                weights = 1 + np.sqrt(np.arange(start, start + level.size) * blend % 1)
                seeds.append(np.where(mask, weights.astype(level.dtype), 0.0))
                start += level.size
            values = [*self.parameters, *point, *seeds]
            sides.append(gradients_of(graph, (*self.varied, True, True), tuple(used), values))
        return [a + b for a, b in zip(*sides, strict=True)]


def _first_half(step: OdeStep) -> OdeStep:
    return OdeStep(step.begun, step.ended, *(x[: len(x) // 2] for x in step[2:]))


def _pace(step: OdeStep) -> Value:
    """The scale of the slopes in the step."""
    return np.maximum(abs(step.first_slope), abs(step.last_slope))
