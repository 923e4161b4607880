"""The gradient of a solution, from the adjoint equation, with steps that its own error controls.

Backwards in time, the gradient a in the state obeys da/dt = -a @ df/dy, and a parameter's is the
integral of a @ df/dp. The state is never solved backwards, which is unstable wherever it decays.
Each leg is solved forwards again, and the adjoint crosses its steps from last to first,
reading the state from their polynomials. A stack of bounded size holds the steps.
"""

from functools import partial
from typing import NamedTuple, TypeAlias, cast

import numpy as np

from parallel_ad import trees
from parallel_ad.core.tensor import Value
from parallel_ad.ir.graph import Var, chosen
from parallel_ad.ops.checks import unless
from parallel_ad.solvers.ode.crossings import Crossings
from parallel_ad.solvers.ode.fields import OdePoint
from parallel_ad.solvers.ode.methods import MethodState, System, next_dt
from parallel_ad.solvers.ode.stepper import Progress, Stepper
from parallel_ad.solvers.ode.steps import Interval, OdeStep, count_pieces
from parallel_ad.solvers.ode.stops import Leg
from parallel_ad.solvers.typed import FALSE, ZERO, abs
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
    state: MethodState


def _newest(stack: StateStack) -> tuple[OdeStep, Value, Value]:
    """The step, its number, and the step size to try after it."""
    (begun, ended, count, dt), vectors = stack._replace(arrays=stack.arrays[:2]).newest()
    return OdeStep(begun, ended, *vectors), count.astype(np.int64), dt


def _packed(progress: Progress) -> list[Value]:
    step, count, dt, state, _ = progress
    scalars = np.stack([traced(x) for x in (step.begun, step.ended, count.astype(float), dt)])
    return [scalars, np.stack(step[2:]), *map(traced, trees.flatten(state.memory)[0])]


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
        self._varied, self._method = crossings.varied, stepper.options.method

    def solve(self, first: Value, legs: Leg, grads: Value) -> list[Value]:
        """The gradients in the varied parameters and the first state, given those at the stops."""
        states = np.concatenate([first[None], legs.y])
        peak = abs(grads).max()
        # The equation is linear, so it is solved for normalised seeds. A NaN makes all NaN at once.
        usable = np.isfinite(peak)
        grads = np.where(usable, grads / np.where(peak > 0, peak, 1.0), 0.0)
        unit = np.where(usable, peak, np.nan)
        self._set_tolerances(states)
        weights = self._stepper.allowed(abs(states).max(axis=0))

        def cross(carry: tuple[AdjointState, Value], row: Tree) -> tuple[Tree, None]:
            (gradients, seen), (leg, y, grad) = carry, row
            seen = np.maximum(seen, abs(grad))
            # A component with a coarse tolerance is large, so even a small gradient in it matters.
            scales = np.minimum(seen.max(), (seen * weights).max() / weights)
            floors = [*(seen.max() * x for x in self._floors[:-1]), scales * self._floors[-1]]
            *totals, adjoint = gradients.values
            gradients = gradients._replace(values=[*totals, adjoint + grad])
            leg = leg._replace(steps=np.where(seen.max() > 0, leg.steps, 0))
            return (self._cross_leg(gradients, floors, leg, y), seen), None

        targets = [*chosen(self._parameters, self._varied), first]
        zeros = [or_zeros(None, Var(x.shape, x.dtype)) for x in targets]
        memory = self._method.first_memory(OdePoint(first, legs.interval.start[0]))
        start = AdjointState(zeros, cast(Value, np.float64(np.inf)), self._method.resumed(memory))
        (gradients, _), _ = scan(
            cross, (start, zeros[-1]), (legs, states[:-1], grads), reverse=True
        )
        options = self._stepper.options
        factor = unless(
            ~(gradients.dt > _SHORTEST),
            unit,
            f"{options.caller} could not reach the next time for the gradient: a derivative of its "
            f"function is not finite, or it needs more than {options.steps:,} steps.",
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

    def _cross_leg(
        self, gradients: AdjointState, floors: list[Value], leg: Leg, y: Value
    ) -> AdjointState:
        """Alternately fill the stack with steps and unwind it, until the leg's start at `y`."""
        interval, point = leg.interval, OdePoint(y, leg.interval.time(leg.begun))
        has_switches = self._crossings.are_possible(point)

        def sweep(state: _Sweep) -> _Sweep:
            position, left, stack, gradients = state
            stack, arrived = self._fill(stack, leg, position, left)
            gradients = gradients._replace(dt=np.where(arrived, gradients.dt, 0.0))
            return self._unwind(stack, position, gradients, floors, interval, has_switches)

        position = np.where(leg.steps > 0, leg.ended, leg.begun)
        start = Progress.at(
            leg.begun, y, self._stepper.slope(*point), leg.dt, MethodState(leg.memory)
        )
        stack = StateStack.holding(_packed(start), _STACK_BYTES, _FEWEST_PLACES, _MOST_PLACES)
        return while_loop(
            lambda state: (state[0] != leg.begun) & (state[-1].dt > _SHORTEST),
            sweep,
            (position, leg.steps, stack, gradients),
        )[-1]

    def _fill(
        self, stack: StateStack, leg: Leg, position: Value, left: Value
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
            progress = self._stepper.attempt(progress, leg.interval)
            # The last place is kept for the last step, even if the first solve took fewer steps.
            kept = ~is_short(progress) | ((progress.steps >= stop) & (stack.free() > 1))
            stack = stack.pushed(_packed(progress), kept)
            goes_on = kept & is_short(progress)
            stop = cond(goes_on, lambda: next_stop(progress.steps, stack), lambda: stop)
            return attempts + 1, progress, stop, stack

        memory = trees.unflatten(trees.flatten(leg.memory)[1], stack.newest()[2:])
        newest = Progress.after(*_newest(stack), self._method.resumed(memory))
        _, progress, _, stack = while_loop(
            lambda s: is_short(s[1]) & self._stepper.may_go_on(s[0], s[1], leg.interval),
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
            theta, (values, dt, following) = self._attempt(gradients, floors, interval, step, span)

            def jumped() -> list[Value]:
                sides = step.at(span.beyond, interval), step.at(span.bottom, interval)
                return crossings.pull_back(step, *sides, values)

            done = theta == span.bottom
            if has_switches:
                values = cond(done & (span.bottom != span.beyond), jumped, lambda: values)
            popped = done & (span.beyond == 0)
            theta = np.where(popped, 1.0, np.where(done, span.beyond, theta))
            attempts = np.where(done, 0, span.attempts + 1)
            dt = np.where(attempts < self._stepper.options.steps, dt, 0.0)
            below = _newest(stack._replace(top=top - 1))[0]
            return (
                (dt > _SHORTEST) & (~popped | ((top > 1) & (below.ended == step.begun))),
                top - popped,
                step.begun,
                count - 1,
                span._replace(top=theta, attempts=attempts),
                AdjointState(values, dt, following),
            )

        step, count, _ = _newest(stack)
        span = _TimeSpan(step.fraction(position), zero, zero, ZERO)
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
        (values, dt, state), whole = gradients, step.ended - step.begun
        pieces = count_pieces((span.top - span.bottom) * whole, dt)
        width, lowest = (span.top - span.bottom) / pieces, np.maximum(span.bottom, _EDGE)
        field, method, length = self._field, self._method, width * whole
        points = {
            s: step.at(np.maximum(span.top - s * width, lowest), interval) for s in method.nodes
        }

        def allowed(k: int, magnitude: Value) -> Value:
            tiny = np.finfo(magnitude.dtype).tiny
            return cast(Value, floors[k] + self._relatives[k] * magnitude + tiny)

        system = System(
            lambda seed, s: field.pull_back(self._parameters, self._varied, points[s], seed),
            None,
            lambda point: field.jacobian(self._parameters, point).T,
            points[0],
            partial(allowed, -1),
            self._relatives[-1],
            is_interpolated=False,
        )
        trial, error = method.attempt(system, values, length, state), traced(np.float64(0))
        for k, (old, new, estimate) in enumerate(zip(values, *trial[:2], strict=True)):
            if old.size:
                limit = allowed(k, np.maximum(abs(old), abs(new)))
                error = np.maximum(error, (abs(estimate) / limit).max())
        good, (factor, state) = error * error <= 1, method.judged(trial, error * error, FALSE)
        values = [np.where(good, *pair) for pair in zip(trial.values, values, strict=True)]
        reached = np.where(pieces == 1, span.bottom, span.top - width)
        dt = next_dt(dt, abs(length), factor)
        return np.where(good, reached, span.top), AdjointState(values, dt, state)
