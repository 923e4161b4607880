"""The gradient of a solution, from the adjoint equation, with steps that its own error controls.

Backwards in time, the gradient a in the state obeys da/dt = -a @ df/dy, and a parameter's is the
integral of a @ df/dp. The state is never solved backwards, which is unstable wherever it decays.
Each interval is solved forwards again, and the adjoint crosses its steps from last to first,
reading the state from their polynomials. A stack of bounded size holds the steps.
"""

from typing import NamedTuple, TypeAlias, cast

import numpy as np

from parallel_ad.core.tensor import Value
from parallel_ad.ir.graph import Var, chosen
from parallel_ad.ops.checks import unless
from parallel_ad.solvers.ode import runge_kutta as rk
from parallel_ad.solvers.ode.crossings import Crossings
from parallel_ad.solvers.ode.fields import OdePoint
from parallel_ad.solvers.ode.runge_kutta import STAGES, Interval, OdeStep, Progress, Stepper
from parallel_ad.solvers.typed import ZERO, abs
from parallel_ad.transforms.cond import cond
from parallel_ad.transforms.containers import or_zeros, traced
from parallel_ad.transforms.scan import scan
from parallel_ad.transforms.state_stack import StateStack
from parallel_ad.transforms.while_loop import while_loop
from parallel_ad.trees import Tree

_FEWEST_PLACES, _MOST_PLACES, _STACK_BYTES = 20, 64, 2700
# A slope may be infinite at the very start of a step, as a square root's is at 0, so stay off it.
_EDGE = 2.0**-44
_SHORTEST = 1e-200


class AdjointState(NamedTuple):
    #: The gradients in the varied parameters, and last in the state.
    values: list[Value]
    #: The step size to try next, or 0 after a failure.
    dt: Value


def _newest(stack: StateStack) -> Progress:
    (begun, ended, count, dt), vectors = stack.newest()
    return Progress(OdeStep(begun, ended, *vectors), count.astype(np.int64), dt)


def _packed(progress: Progress) -> tuple[Value, Value]:
    step, count, dt = progress
    scalars = step.begun, step.ended, count.astype(float), dt
    return np.stack([traced(x) for x in scalars]), np.stack(step[2:])


class _TimeSpan(NamedTuple):
    """A range of `theta` with no switch in it. The next one down starts at `beyond`."""

    top: Value
    bottom: Value
    beyond: Value
    #: How many steps of the adjoint were tried in it.
    attempts: Value


#: The time left to cross, about how many steps that takes, the saved steps, and the gradients.
_Sweep: TypeAlias = tuple[Value, Value, StateStack, AdjointState]


def accuracy_of(rtol: Value, atol: Value) -> tuple[Value, Value]:
    """The relative and absolute tolerances for a dimensionless derivative."""
    eps = np.finfo(rtol.dtype).eps
    relative = np.maximum(np.where(rtol > 0, rtol, np.minimum(atol, 1e-3)), 10 * eps)
    return relative, np.maximum(np.minimum(atol, relative), eps * np.minimum(relative, 1e-3))


class Adjoint:
    def __init__(self, stepper: Stepper, crossings: Crossings) -> None:
        self._stepper, self._crossings = stepper, crossings
        self._field, self._parameters = crossings.field, crossings.parameters
        self._varied = crossings.varied

    def solve(
        self, states: Value, times: Value, counts: Value, dts: Value, grads: Value
    ) -> list[Value]:
        """The gradients in the varied parameters and the first state, given the later states'."""
        peak = abs(grads).max()
        # The equation is linear, so it is solved for normalised seeds. A NaN makes all NaN at once.
        usable = np.isfinite(peak)
        grads = np.where(usable, grads / np.where(peak > 0, peak, 1.0), 0.0)
        unit = np.where(usable, peak, np.nan)
        self._set_tolerances(states)
        weights = self._stepper.atol + self._stepper.rtol * abs(states).max(axis=0)
        weights = weights + np.finfo(states.dtype).tiny

        def cross(carry: tuple[AdjointState, Value], row: Tree) -> tuple[Tree, None]:
            (gradients, seen), (interval, y, count, dt, grad) = carry, row
            seen = np.maximum(seen, abs(grad))
            # A component with a coarse tolerance is large, so even a small gradient in it matters.
            scales = np.minimum(seen.max(), (seen * weights).max() / weights)
            floors = [*(seen.max() * x for x in self._floors[:-1]), scales * self._floors[-1]]
            *totals, adjoint = gradients.values
            gradients = AdjointState([*totals, adjoint + grad], gradients.dt)
            start = rk.at_start(y, self._stepper.slope(y, interval.start), dt)
            count = np.where(seen.max() > 0, count, 0)
            return (self._cross_interval(gradients, floors, interval, start, count), seen), None

        targets = [*chosen(self._parameters, self._varied), states[0]]
        zeros = [or_zeros(None, Var(x.shape, x.dtype)) for x in targets]
        start = AdjointState(zeros, cast(Value, np.float64(np.inf))), zeros[-1]
        rows = Interval(times[:-1], times[1:]), states[:-1], counts, dts, grads
        (gradients, _), _ = scan(cross, start, rows, reverse=True)
        factor = unless(
            ~(gradients.dt > _SHORTEST),
            unit,
            "odeint could not reach the next time for the gradient: a derivative of func is not "
            "finite, or the problem is stiff. If it only needs more steps, raise mxstep or the "
            "tolerances.",
        )
        return [(x * factor).astype(x.dtype) for x in gradients.values]

    def _set_tolerances(self, states: Value) -> None:
        relative, floor = accuracy_of(self._stepper.rtol, self._stepper.atol)
        self._relatives, self._floors = [], []
        for x in chosen(self._parameters, self._varied):
            eps = float(max(np.finfo(x.dtype).eps, np.finfo(states.dtype).eps))
            self._relatives.append(np.maximum(relative.min(), 10 * eps))
            # Terms of the state's size may cancel in the slope, and leave only their rounding.
            noise = 10 * eps * abs(states).max()
            self._floors.append((floor.min() + noise) / np.maximum(abs(x), 1))
        self._relatives.append(relative)
        self._floors.append(floor)

    def _cross_interval(
        self,
        gradients: AdjointState,
        floors: list[Value],
        interval: Interval,
        start: Progress,
        count: Value,
    ) -> AdjointState:
        """Alternately fill the stack with steps and unwind it, until the interval's start."""
        has_switches = self._crossings.are_possible(OdePoint(start.step.new, interval.start))

        def sweep(state: _Sweep) -> _Sweep:
            position, left, stack, (values, dt) = state
            stack, arrived = self._fill(stack, interval, position, left)
            gradients = AdjointState(values, np.where(arrived, dt, 0.0))
            return self._unwind(stack, position, gradients, floors, interval, has_switches)

        position = np.where(count > 0, interval.end - interval.start, 0.0)
        stack = StateStack.holding(_packed(start), _STACK_BYTES, _FEWEST_PLACES, _MOST_PLACES)
        return while_loop(
            lambda state: (state[0] != 0) & (state[-1].dt > _SHORTEST),
            sweep,
            (position, count, stack, gradients),
        )[-1]

    def _fill(
        self, stack: StateStack, interval: Interval, position: Value, left: Value
    ) -> tuple[StateStack, Value]:
        """Solve forwards until the newest step reaches `position`, at about step number `left`."""

        def is_short(progress: Progress) -> Value:
            return abs(progress.step.ended) < abs(position)

        def next_stop(count: Value, stack: StateStack) -> Value:
            gap = left - count
            is_near = gap <= stack.free()
            return count + cond(is_near, lambda: np.int64(1), lambda: stack.steps_to_next_push(gap))

        def attempt(state: Tree) -> tuple[Value, Progress, Value, StateStack]:
            attempts, progress, stop, stack = state
            progress = self._stepper.attempt(progress, interval)
            # The last place is kept for the last step, even if the first solve took fewer steps.
            kept = ~is_short(progress) | ((progress.steps >= stop) & (stack.free() > 1))
            stack = stack.pushed(_packed(progress), kept)
            goes_on = kept & is_short(progress)
            stop = cond(goes_on, lambda: next_stop(progress.steps, stack), lambda: stop)
            return attempts + 1, progress, stop, stack

        newest = _newest(stack)
        _, progress, _, stack = while_loop(
            lambda s: is_short(s[1]) & self._stepper.may_go_on(s[0], s[1], interval),
            attempt,
            (np.int64(0), newest, next_stop(newest.steps, stack), stack),
        )
        return stack, ~is_short(progress)

    def _unwind(
        self,
        stack: StateStack,
        position: Value,
        gradients: AdjointState,
        floors: list[Value],
        interval: Interval,
        has_switches: bool,
    ) -> _Sweep:
        """Cross the steps on the stack, for as long as each ends where the last began."""
        crossings, zero = self._crossings, traced(np.float64(0))

        def attempt(state: Tree) -> tuple[Value, Value, Value, Value, _TimeSpan, AdjointState]:
            _, top, _, _, span, gradients = state
            step, count, _ = _newest(stack._replace(top=top))

            def bounded() -> _TimeSpan:
                found, inside, outside = crossings.nearest(step, interval, span.top, zero)
                return _TimeSpan(span.top, np.where(found, inside, 0.0), outside, span.attempts)

            if has_switches:
                span = cond(span.attempts == 0, bounded, lambda: span)
            theta, (values, dt) = self._attempt(gradients, floors, interval, step, span)

            def jumped() -> list[Value]:
                sides = step.at(span.beyond, interval), step.at(span.bottom, interval)
                return crossings.pull_back(step, *sides, values)

            done = theta == span.bottom
            if has_switches:
                values = cond(done & (span.bottom != span.beyond), jumped, lambda: values)
            popped = done & (span.beyond == 0)
            theta = np.where(popped, 1.0, np.where(done, span.beyond, theta))
            attempts = np.where(done, 0, span.attempts + 1)
            dt = np.where(attempts < self._stepper.limits.steps, dt, 0.0)
            below = _newest(stack._replace(top=top - 1)).step
            return (
                (dt > _SHORTEST) & (~popped | ((top > 1) & (below.ended == step.begun))),
                top - popped,
                step.begun,
                count - 1,
                span._replace(top=theta, attempts=attempts),
                AdjointState(values, dt),
            )

        step, count, _ = _newest(stack)
        span = _TimeSpan((position - step.begun) / (step.ended - step.begun), zero, zero, ZERO)
        start = gradients.dt > _SHORTEST, stack.top, position, count, span, gradients
        _, top, position, left, _, gradients = while_loop(lambda state: state[0], attempt, start)
        return position, left, stack._replace(top=top), gradients

    def _attempt(
        self,
        gradients: AdjointState,
        floors: list[Value],
        interval: Interval,
        step: OdeStep,
        span: _TimeSpan,
    ) -> tuple[Value, AdjointState]:
        """Try one step of the adjoint down the span. Gives the `theta` at which it then stands."""
        (values, dt), whole = gradients, step.ended - step.begun
        pieces = rk.count_pieces((span.top - span.bottom) * whole, dt)
        width, lowest = (span.top - span.bottom) / pieces, np.maximum(span.bottom, _EDGE)
        length, adjoint = width * whole, values[-1]
        h, slopes = length.astype(adjoint.dtype), list[list[Value]]()
        thetas = dict.fromkeys([0, *(part for part, _ in STAGES)])
        points = {s: step.at(np.maximum(span.top - s * width, lowest), interval) for s in thetas}
        for part, weights in ((0, ()), *STAGES):
            seed = adjoint + h * rk.combined(weights, [x[-1] for x in slopes]) if part else adjoint
            slopes.append(self._field.pull_back(self._parameters, self._varied, points[part], seed))
        news, error = [], traced(np.float64(0))
        for k, (old, column) in enumerate(zip(values, zip(*slopes, strict=True), strict=True)):
            h = length.astype(old.dtype)
            news.append(new := old + h * rk.combined(STAGES[-1][1], column[:-1]))
            allowed = floors[k] + self._relatives[k] * np.maximum(abs(old), abs(new))
            if old.size:
                estimate = abs(h * rk.combined(rk.ERROR, column))
                error = np.maximum(error, (estimate / (allowed + np.finfo(old.dtype).tiny)).max())
        good = error <= 1
        values = [np.where(good, *pair) for pair in zip(news, values, strict=True)]
        reached = np.where(pieces == 1, span.bottom, span.top - width)
        dt = rk.next_dt(dt, abs(length), error * error)
        return np.where(good, reached, span.top), AdjointState(values, dt)
