"""An ODE's solution, whose derivatives solve further ODEs, each with its own error control.

No derivative passes through the solver's steps, which are chosen only for the value: at an
equilibrium one step may span the whole time. The gradient comes from the adjoint equation. That is
linear in its seed, so its own derivatives come from the tangent equation, solved like the original.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, TypeVar, cast

import numpy as np

from parallel_ad import trees
from parallel_ad.core.mode import current_mode
from parallel_ad.core.tensor import Value, settled
from parallel_ad.engine.tape import Tape
from parallel_ad.ir.graph import Grads, Mask, chosen, merged, spread
from parallel_ad.ops.checks import unless
from parallel_ad.ops.elementwise import chain
from parallel_ad.ops.indexing import ARRAY, Index
from parallel_ad.ops.logic import detached
from parallel_ad.ops.segments import SegmentSum
from parallel_ad.solvers.ode.adjoint import Adjoint, accuracy_of
from parallel_ad.solvers.ode.crossings import Crossings
from parallel_ad.solvers.ode.events import Event, Events
from parallel_ad.solvers.ode.fields import Field, OdePoint, Tangent, parts_like
from parallel_ad.solvers.ode.numerics import numerically, recorded_once
from parallel_ad.solvers.ode.stepper import Options, Stepper
from parallel_ad.solvers.ode.steps import span_of
from parallel_ad.solvers.ode.stops import FAILED, Leg, Route, Stops
from parallel_ad.solvers.typed import abs
from parallel_ad.state.effects import eagerly
from parallel_ad.transforms.containers import traced
from parallel_ad.transforms.implicit import Solution
from parallel_ad.transforms.scan import scan
from parallel_ad.trees import Structure, Tree

T = TypeVar("T")
# A tangent's solve meets an event at nearly the same time as the first: within these fractions of
# the time since the start, and since the event's last occurrence. Otherwise it is another.
_MOST_DRIFT, _MOST_OF_GAP = 0.1, 0.5


class Problem(NamedTuple):
    rtol: Value
    atol: Value
    times: Value
    start: Value
    parameters: Sequence[Value]
    #: The parameters of the events. The states at fixed times do not depend on them.
    watched: Sequence[Value]


class Solved(NamedTuple):
    """The results at all the times but the first, and then at each event's occurrences.

    Derivatives are those at fixed times. A result that was not reached repeats the last state.
    """

    states: Value
    times: Value
    reached: Value
    stops: Stops


class _History(NamedTuple):
    """What the gradient needs: the legs, and for each result its row and what a Solved has."""

    legs: Leg
    rows: Value
    times: Value
    reached: Value


@dataclass(frozen=True)
class OdeFlow:
    """It holds no array, since its rules may run in another recording."""

    field: Field
    options: Options
    events: tuple[Event, ...] = ()
    #: How many times the state has been doubled by a tangent.
    order: int = 0

    def _key(self) -> Hashable:
        """Lets `jit` match this call's rules to the next call's."""
        return self.field, self.options, self.events, self.order

    def stops(self, problem: Problem) -> Stops:
        return self._numerically(self._bounded, problem)

    def _bounded(self, problem: Problem) -> Stops:
        return self.route(problem).bounded(sum(event.capacity for event in self.events))

    def _numerically(self, function: Callable[..., T], *values: Tree) -> T:
        # A recording that outlives the call must keep none of the user's objects alive.
        fields = self.field, *(event.field for event in self.events)
        if current_mode().tracer is not None and not any(x.has_user_code() for x in fields):
            function = partial(recorded_once, function)
        return numerically(function, *values)

    def route(self, problem: Problem) -> Route:
        size = len(problem.start) >> self.order
        events = Events(self.events, problem.watched, size) if self.events else None
        return Route(self._stepper(problem), events, problem.start, problem.times)

    def differentiable(self, problem: Problem, stops: Stops) -> Solved:
        """The states at the stops, in the order of the results and with gradients."""
        later, times = stops.legs.y, stops.times()
        if self.events:
            rows, reached = stops.rows(self._capacities(problem))
            later, times = (Index.apply(x, rows, template=(ARRAY,)) for x in (later, times))
        else:
            rows, reached = np.arange(len(times)), stops.numbers[:, 0] > 0
        saved, structure = trees.flatten((problem, _History(stops.legs, rows, times, reached)))
        rule = partial(self._run, self._pull_back, structure)
        later = Solution.apply(later, *saved, rule=rule, has_user_code=self.field.has_user_code())[
            0
        ]
        return Solved(later, times, reached, stops)

    def _capacities(self, problem: Problem) -> list[int]:
        return [len(problem.times) - 1, *(event.capacity for event in self.events)]

    def _run(self, rule: Callable[..., Tree], structure: Structure, *given: Tree) -> Grads:
        """Call a rule with its inputs nested. It gives gradients for the first few of them."""
        wanted, grad, result, *saved = given

        def gradients(grad: Value, result: Value, *saved: Value) -> Grads:
            flags, inputs = (trees.unflatten(structure, x) for x in (wanted, saved))
            found = rule(flags, grad, result, *inputs)
            return [*found, *[None] * (len(saved) - len(found))]

        if self.field.is_fixed:
            return gradients(grad, result, *saved)
        with eagerly(f"differentiates {self.options.caller} in Python, since it is not traced"):
            self.field.check_unchanged()
            return gradients(*map(settled, (grad, result, *saved)))

    def _crossings(self, problem: Problem, varied: Mask) -> Crossings:
        rtol, atol, times, _, parameters, _ = problem
        caller = self.options.caller
        return Crossings(caller, self.field, parameters, varied, rtol, atol, span_of(times))

    def _stepper(self, problem: Problem) -> Stepper:
        rtol, atol, times, start, parameters, _ = problem
        point = OdePoint(start, times[0])
        crossings = self._crossings(problem, (False,) * len(parameters))
        return Stepper(
            lambda y, time: self.field.slope(parameters, OdePoint(y, time)),
            partial(self.field.jacobian, parameters),
            rtol,
            atol,
            self.options,
            switches=crossings.are_possible(point),
            cut=crossings.cut if crossings.may_cut(point) else None,
            has_tangent=self.order > 0,
        ).with_resting_limit(start, times, self.field.is_driven())

    def _pull_back(
        self, flags: Tree, grad: Value, later: Value, problem: Problem, history: _History
    ) -> Grads:
        wanted, varied = flags[0], tuple(flags[0].parameters)
        joined = self._numerically(partial(self._gradients, varied), grad, problem, history)
        saved, structure = trees.flatten((grad, problem, history.times, history.reached))
        rule = partial(self._run, partial(self._pull_back_gradient, varied), structure)
        (joined,) = Solution.apply(joined, *saved, rule=rule)
        *totals, adjoint = _parts(joined, problem, varied)
        by_time = self._in_times(problem, later, history, grad, adjoint) if wanted.times else None
        return [None, None, by_time, adjoint if wanted.start else None, *spread(totals, varied)]

    def _gradients(self, varied: Mask, grad: Value, problem: Problem, history: _History) -> Value:
        """Those in the varied parameters and the start, as one vector."""
        if self.events:
            grad = SegmentSum.apply(grad, history.rows, count=len(history.legs.y))
        adjoint = Adjoint(self._stepper(problem), self._crossings(problem, varied))
        found = adjoint.solve(problem.start, history.legs, grad)
        return np.concatenate([x.reshape(-1) for x in found])

    def _in_times(
        self, problem: Problem, later: Value, history: _History, grad: Value, adjoint: Value
    ) -> Value:
        """The gradient in the times. Each moves its own state, and the first one moves them all."""
        slope, count = partial(self.field.slope, problem.parameters), len(problem.times) - 1
        # The function may not be defined at a time that the solution never reached.
        times = np.where(history.reached[:count], problem.times[1:], history.times[:count])
        points = OdePoint(
            np.concatenate([traced(problem.start)[None], later[:count]]),
            np.concatenate([traced(problem.times)[:1], times]),
        )
        slopes: Value = scan(lambda _, point: (None, slope(point)), None, points)[1]
        seeds = np.concatenate([-adjoint[None], grad[:count]])
        return chain(seeds, slopes).sum(axis=1).astype(float)

    def _tangents(
        self, varied: Mask, problem: Problem, direction: Value, times: Value, reached: Value
    ) -> Value:
        """How the later states change, when the varied parameters and the start do."""
        rtol, atol, _, start, parameters, _ = problem
        *pushes, tangent = _parts(direction, problem, varied)
        # The equation is linear, so it is solved for a normalised direction.
        pairs = zip(pushes, chosen(parameters, varied), strict=True)
        sizes = [abs(x) / np.maximum(abs(p), 1) for x, p in pairs]
        size = detached(np.concatenate([x.reshape(-1) for x in (*sizes, abs(tangent))]).max())
        usable, size = np.isfinite(size), np.where(size > 0, size, 1.0)

        def scaled(x: Value) -> Value:
            return np.where(usable, x / size, 0.0).astype(x.dtype)

        relative, floor = accuracy_of(rtol, atol)
        both = problem._replace(
            rtol=np.concatenate([rtol, relative]),
            atol=np.concatenate([atol, floor]),
            start=np.concatenate([start, scaled(tangent)]),
            parameters=[*parameters, *map(scaled, pushes)],
        )
        flow = replace(self, field=Tangent(self.field, varied), order=self.order + 1)
        solved = flow.differentiable(both, flow.stops(both))
        size = np.where(usable, size, np.nan)
        if not self.options.failure:
            size = unless(
                cast(Value, (reached & self._strays(problem, solved, times)).any()),
                size,
                f"{self.options.caller} solves again for forward mode and higher derivatives, but "
                "that failed or met other events. A derivative of its function may not be finite. "
                "If an event may have been stepped over, lower the tolerances or max_step.",
            )
        return (solved.states[:, len(start) :] * size).astype(start.dtype)

    def _strays(self, problem: Problem, solved: Solved, times: Value) -> Value:
        """Which results of a tangent's solve are not those that the first one had at `times`."""
        since = abs(times - detached(traced(problem.times)[0]))
        capacities = self._capacities(problem)
        repeats = np.concatenate([np.arange(count) > 0 for count in capacities])
        repeats[: capacities[0]] = False
        gaps = abs(times - np.concatenate([times[:1], times[:-1]]))
        allowed = np.minimum(_MOST_DRIFT * since, np.where(repeats, _MOST_OF_GAP * gaps, np.inf))
        is_far = abs(solved.times - times) > allowed + 1e-9 * since.max()
        return is_far | ((solved.stops.status == FAILED) & ~solved.reached)

    def _pull_back_gradient(
        self, varied: Mask, flags: Tree, direction: Value, _: Value, *saved: Tree
    ) -> Grads:
        grad, problem, times, reached = trees.map_leaves(traced, saved)
        (arrays, structure), wanted = trees.flatten(problem), trees.flatten(flags[1])[0]

        def tangents(*values: Value) -> Value:
            given = trees.unflatten(structure, merged(values, wanted, arrays))
            return self._tangents(varied, given, traced(direction), times, reached)

        tape = Tape(tangents, chosen(arrays, wanted), self.options.caller, has_aux=False)
        in_arrays = tape.gradients([grad], retain=True)[0] if any(wanted) else []
        return [tape.value() if flags[0] else None, *spread(in_arrays, wanted)]


def _parts(joined: Value, problem: Problem, varied: Mask) -> list[Value]:
    """A vector, cut into arrays like the varied parameters and the start."""
    return parts_like([*chosen(problem.parameters, varied), problem.start], joined)
