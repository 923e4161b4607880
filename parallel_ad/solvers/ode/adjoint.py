"""The gradient of a solution, from the adjoint equation, with steps that its own error controls.

Backwards in time, the gradient a in the state obeys da/dt = -a @ df/dy, and a parameter's is the
integral of a @ df/dp. The state is never solved backwards, which is unstable wherever it decays.
Each interval is solved forwards again, and the adjoint crosses its steps from last to first,
reading the state from their polynomials. A stack of bounded size holds the steps.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from parallel_ad.core.tensor import Value
from parallel_ad.ir.graph import Var, chosen
from parallel_ad.ops.failures import unless
from parallel_ad.solvers.ode.crossings import Crossings
from parallel_ad.solvers.ode.fields import Point
from parallel_ad.solvers.ode.runge_kutta import (
    ERROR,
    STAGES,
    Interval,
    Progress,
    Step,
    Stepper,
    at_start,
    combined,
    count_pieces,
    next_reach,
)
from parallel_ad.transforms.cond import cond
from parallel_ad.transforms.containers import or_zeros, traced
from parallel_ad.transforms.scan import scan
from parallel_ad.transforms.state_stack import StateStack
from parallel_ad.transforms.while_loop import while_loop

_FEWEST_PLACES, _MOST_PLACES, _STACK_BYTES = 20, 64, 2700
# A slope may be infinite in the state where a step begins, as a square root's is at an empty tank.
_EDGE = 2.0**-44
_SHORTEST = 1e-200


class Gradients(NamedTuple):
    #: In the varied parameters, and last in the state.
    values: list[Value]
    #: The longest step to try next, or 0 after a failure.
    reach: Value


def _newest(stack: StateStack) -> Progress:
    (begun, ended, count, reach), vectors = stack.newest()
    return Progress(Step(begun, ended, *vectors), count.astype(np.int64), reach)


def _packed(progress: Progress) -> tuple[Value, Value]:
    step, count, reach = progress
    scalars = step.begun, step.ended, count.astype(float), reach
    return np.stack([traced(x) for x in scalars]), np.stack(step[2:])


class _Piece(NamedTuple):
    """Shares of a step with no switch between them, and where the next such piece begins."""

    top: Value
    bottom: Value
    beyond: Value
    #: How many steps of the adjoint were tried in it.
    attempts: Value


def accuracy_of(rtol: Value, atol: Value) -> tuple[Value, Value]:
    """The relative and absolute tolerances of a derivative that has no units."""
    eps = np.finfo(rtol.dtype).eps
    relative = np.maximum(np.where(rtol > 0, rtol, np.minimum(atol, 1e-3)), 10 * eps)
    return relative, np.maximum(np.minimum(atol, relative), eps * np.minimum(relative, 1e-3))


class Adjoint:
    def __init__(self, stepper: Stepper, crossings: Crossings) -> None:
        self._stepper, self._crossings = stepper, crossings
        self._field, self._parameters = crossings.field, crossings.parameters
        self._varied = crossings.varied

    def solve(
        self, states: Value, times: Value, counts: Value, reaches: Value, grads: Value
    ) -> list[Value]:
        """The gradients in the varied parameters and the first state, given the later states'."""
        peak = abs(grads).max()
        # The equation is linear, so it is solved for seeds of one size. A NaN spoils all, at once.
        usable = np.isfinite(peak)
        grads = np.where(usable, grads / np.where(peak > 0, peak, 1.0), 0.0)
        unit = np.where(usable, peak, np.nan)
        self._set_tolerances(states)
        weights = self._stepper.atol + self._stepper.rtol * abs(states).max(axis=0)
        weights = weights + np.finfo(states.dtype).tiny

        def cross(carry: tuple[Gradients, Value], row: tuple[Value, ...]) -> tuple[object, None]:
            (gradients, seen), (interval, y, count, reach, grad) = carry, row
            seen = np.maximum(seen, abs(grad))
            # A component with a coarse tolerance is large, so a small gradient in it counts.
            scales = np.minimum(seen.max(), (seen * weights).max() / weights)
            floors = [*(seen.max() * x for x in self._floors[:-1]), scales * self._floors[-1]]
            *totals, adjoint = gradients.values
            gradients = Gradients([*totals, adjoint + grad], gradients.reach)
            start = at_start(y, self._stepper.slope(y, interval.start), reach)
            count = np.where(seen.max() > 0, count, 0)
            return (self._cross_interval(gradients, floors, interval, start, count), seen), None

        targets = [*chosen(self._parameters, self._varied), states[0]]
        zeros = [or_zeros(None, Var(x.shape, x.dtype)) for x in targets]
        start = Gradients(zeros, np.float64(np.inf)), zeros[-1]
        rows = Interval(times[:-1], times[1:]), states[:-1], counts, reaches, grads
        (gradients, _), _ = scan(cross, start, rows, reverse=True)
        unit = unless(
            ~(gradients.reach > _SHORTEST),
            unit,
            "odeint could not reach the next time for the gradient: a derivative of func is not "
            "finite, or the problem is stiff. If it only needs more steps, raise mxstep or the "
            "tolerances.",
        )
        return [(x * unit).astype(x.dtype) for x in gradients.values]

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
        gradients: Gradients,
        floors: list[Value],
        interval: Interval,
        start: Progress,
        count: Value,
    ) -> Gradients:
        """Fill the stack with steps and unwind it, by turns, until the interval's start."""
        has_switches = self._crossings.are_possible(Point(start.step.new, interval.start))

        def sweep(state: tuple[Value, ...]) -> tuple[Value, ...]:
            position, left, stack, (values, reach) = state
            stack, arrived = self._fill(stack, interval, position, left)
            gradients = Gradients(values, np.where(arrived, reach, 0.0))
            return self._unwind(stack, position, gradients, floors, interval, has_switches)

        position = np.where(count > 0, interval.end - interval.start, 0.0)
        stack = StateStack.holding(_packed(start), _STACK_BYTES, _FEWEST_PLACES, _MOST_PLACES)
        found: Gradients = while_loop(
            lambda state: (state[0] != 0) & (state[-1].reach > _SHORTEST),
            sweep,
            (position, count, stack, gradients),
        )[-1]
        return found

    def _fill(
        self, stack: StateStack, interval: Interval, position: Value, left: Value
    ) -> tuple[StateStack, Value]:
        """Solve forwards until the newest step reaches `position`, at about step number `left`."""

        def is_short(progress: Progress) -> Value:
            return abs(progress.step.ended) < abs(position)

        def next_stop(count: Value, stack: StateStack) -> Value:
            gap = left - count
            return count + cond(
                gap <= stack.free(), lambda: np.int64(1), lambda: stack.steps_to_next_push(gap)
            )

        def attempt(state: tuple[Value, ...]) -> tuple[Value, ...]:
            attempts, progress, stop, stack = state
            progress = self._stepper.attempt(progress, interval)
            # The last place waits for the last step, even if the first solve took fewer.
            kept = ~is_short(progress) | ((progress.count >= stop) & (stack.free() > 1))
            stack = stack.pushed(_packed(progress), kept)
            stop = cond(
                kept & is_short(progress), lambda: next_stop(progress.count, stack), lambda: stop
            )
            return attempts + 1, progress, stop, stack

        newest = _newest(stack)
        _, progress, _, stack = while_loop(
            lambda s: is_short(s[1]) & self._stepper.may_go_on(s[0], s[1], interval),
            attempt,
            (np.int64(0), newest, next_stop(newest.count, stack), stack),
        )
        return stack, ~is_short(progress)

    def _unwind(
        self,
        stack: StateStack,
        position: Value,
        gradients: Gradients,
        floors: list[Value],
        interval: Interval,
        has_switches: bool,
    ) -> tuple[Value, Value, StateStack, Gradients]:
        """Cross the steps on the stack, for as long as each ends where the last began."""
        crossings, zero = self._crossings, traced(np.float64(0))

        def attempt(state: tuple[Value, ...]) -> tuple[Value, ...]:
            _, top, _, _, piece, gradients = state
            step, count, _ = _newest(stack._replace(top=top))

            def bounded() -> _Piece:
                found, inside, outside = crossings.nearest(step, interval, piece.top, zero)
                return _Piece(piece.top, np.where(found, inside, 0.0), outside, piece.attempts)

            if has_switches:
                piece = cond(piece.attempts == 0, bounded, lambda: piece)
            share, (values, reach) = self._attempt(gradients, floors, interval, step, piece)

            def jumped() -> list[Value]:
                sides = step.at(piece.beyond, interval), step.at(piece.bottom, interval)
                return crossings.pull_back(step, *sides, values)

            done = share == piece.bottom
            if has_switches:
                values = cond(done & (piece.bottom != piece.beyond), jumped, lambda: values)
            popped = done & (piece.beyond == 0)
            share = np.where(popped, 1.0, np.where(done, piece.beyond, share))
            attempts = np.where(done, 0, piece.attempts + 1)
            reach = np.where(attempts < self._stepper.limits.steps, reach, 0.0)
            below = _newest(stack._replace(top=top - 1)).step
            return (
                (reach > _SHORTEST) & (~popped | ((top > 1) & (below.ended == step.begun))),
                top - popped,
                step.begun,
                count - 1,
                piece._replace(top=share, attempts=attempts),
                Gradients(values, reach),
            )

        step, count, _ = _newest(stack)
        piece = _Piece((position - step.begun) / (step.ended - step.begun), zero, zero, np.int64(0))
        start = gradients.reach > _SHORTEST, stack.top, position, count, piece, gradients
        _, top, position, left, _, gradients = while_loop(lambda state: state[0], attempt, start)
        return position, left, stack._replace(top=top), gradients

    def _attempt(
        self,
        gradients: Gradients,
        floors: Sequence[Value],
        interval: Interval,
        step: Step,
        piece: _Piece,
    ) -> tuple[Value, Gradients]:
        """Try one step of the adjoint down the piece. Gives the share that it has then reached."""
        (values, reach), whole = gradients, step.ended - step.begun
        pieces = count_pieces((piece.top - piece.bottom) * whole, reach)
        width, lowest = (piece.top - piece.bottom) / pieces, np.maximum(piece.bottom, _EDGE)
        length, adjoint = width * whole, values[-1]
        h, slopes = length.astype(adjoint.dtype), list[list[Value]]()
        shares = dict.fromkeys([0, *(part for part, _ in STAGES)])
        points = {s: step.at(np.maximum(piece.top - s * width, lowest), interval) for s in shares}
        for part, weights in ((0, ()), *STAGES):
            seed = adjoint + h * combined(weights, [x[-1] for x in slopes]) if part else adjoint
            slopes.append(self._field.pull_back(self._parameters, self._varied, points[part], seed))
        news, error = [], traced(np.float64(0))
        for k, (old, column) in enumerate(zip(values, zip(*slopes, strict=True), strict=True)):
            h = length.astype(old.dtype)
            news.append(new := old + h * combined(STAGES[-1][1], column[:-1]))
            allowed = floors[k] + self._relatives[k] * np.maximum(abs(old), abs(new))
            if old.size:
                ratios = abs(h * combined(ERROR, column)) / (allowed + np.finfo(old.dtype).tiny)
                error = np.maximum(error, ratios.max())
        good = error <= 1
        values = [np.where(good, *pair) for pair in zip(news, values, strict=True)]
        reached = np.where(pieces == 1, piece.bottom, piece.top - width)
        reach = next_reach(reach, abs(length), error * error)
        return np.where(good, reached, piece.top), Gradients(values, reach)
