"""Puts a user's equation and events in the form that `OdeFlow` solves, and solves them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np

from parallel_ad.core.mode import current_mode
from parallel_ad.core.tensor import Tensor, Value
from parallel_ad.ir.bodies import record
from parallel_ad.ops.activations import as_real
from parallel_ad.ops.logic import detached
from parallel_ad.solvers.ode.events import NEVER, Event
from parallel_ad.solvers.ode.fields import (
    Field,
    OdePoint,
    RecordedField,
    Slope,
    in_real_parts,
    taking_real_parts,
)
from parallel_ad.solvers.ode.flow import OdeFlow, Problem, Solved
from parallel_ad.solvers.ode.numerics import numerically
from parallel_ad.solvers.ode.sliding import slid
from parallel_ad.solvers.ode.stepper import Options
from parallel_ad.solvers.ode.stops import FINISHED, Stops
from parallel_ad.solvers.ode.untraceable import Exploring, UntraceableField
from parallel_ad.solvers.typed import abs
from parallel_ad.solvers.vectors import VectorLayout
from parallel_ad.transforms.containers import traced
from parallel_ad.transforms.fallback import refuse_draws, traced_or_looped, trusted
from parallel_ad.transforms.implicit import may_be_differentiated
from parallel_ad.transforms.scan import scan
from parallel_ad.transforms.signatures import Function
from parallel_ad.trees import Tree

T = TypeVar("T")
_TOLERANCE = 1.49012e-8


class EventFunction(NamedTuple):
    """A function of the state and the time, and the last three fields of its Event."""

    function: Function
    direction: int
    terminal: int
    capacity: int


class Equation:
    """The user's equation, for a state that is one real vector. Its functions take it first."""

    def __init__(
        self,
        options: Options,
        function: Function,
        y0: Tree,
        times: Value,
        tolerances: tuple[Tree, Tree],
        events: Sequence[EventFunction] = (),
        keeps_steps: bool = False,
    ) -> None:
        self.options, self._function, self.events = options, function, events
        #: Whether eager mode should give a result at every step.
        self.keeps_steps = keeps_steps
        self.layout = layout = VectorLayout(y0, f"{options.caller}: y0")
        self.clock = np.result_type(times.dtype, np.finfo(layout.dtype).dtype)
        self._is_complex = layout.dtype.kind == "c"
        rtol, atol = (np.tile(self._tolerance(x), 1 + self._is_complex) for x in tolerances)
        self.problem = Problem(rtol, atol, times.astype(float), self._to_real(layout.start), (), ())

    def _tolerance(self, given: Tree) -> Value:
        precision, what = np.finfo(self.layout.dtype), f"{self.options.caller}: a tolerance"
        if given is None:
            given = max(_TOLERANCE, 50 * float(precision.eps))
        if not isinstance(given, int | float):
            return abs(detached(self.layout.vector(given, what, broadcast=True)))
        if not given >= 0:
            raise ValueError(f"{what} must not be negative, as {given} is.")
        return np.broadcast_to(traced(precision.dtype.type(given)), self.layout.start.shape)

    def _to_real(self, y: Value) -> Value:
        return np.concatenate([y.real, y.imag]) if self._is_complex else y

    def from_real(self, y: Value) -> Value:
        size = len(self.layout.start)
        return y[..., :size] + 1j * y[..., size:] if self._is_complex else y

    def _call(self, function: Function, y: Value, time: Value) -> Tree:
        return function(self.layout.nested(self.from_real(y).copy()), time.astype(self.clock)[()])

    def _slope(self, y: Value, time: Value) -> Value:
        name = "func" if self.options.caller == "odeint" else "fun"
        result = self._call(self._function, y, time)
        return self._to_real(self.layout.vector(result, f"{self.options.caller}: {name}'s result"))

    def _level(self, function: Function, y: Value, time: Value) -> Value:
        what = f"{self.options.caller}: an event"
        level = traced(as_real(self._call(function, y, time), what))
        if level.size != 1:
            raise ValueError(f"{what} must give one number, not shape {level.shape}.")
        return level.reshape(()).astype(float)

    def functions(self) -> list[Slope]:
        """The slope, and then each event's level."""
        return [self._slope, *(partial(self._level, event.function) for event in self.events)]


class Path(NamedTuple):
    """A solution, whose times and states have all their derivatives."""

    #: At each of the times, from the first. A state that was not `reached` is the last that was.
    points: OdePoint
    reached: Value
    #: Each event's occurrences. Beyond its count they are placeholders.
    occurrences: list[OdePoint]
    stops: Stops


class _Function(NamedTuple):
    """The slope or a level, with the values of its Field's parameters."""

    field: Field
    parameters: Sequence[Value]


def solve(
    caller: str,
    roots: Sequence[object],
    pose: Callable[[], Equation],
    finish: Callable[[Equation, Path], T],
) -> T:
    """`finish` of an equation and its solution. `roots` are as for `traced_or_looped`."""

    def trace() -> Callable[[], T]:
        equation, functions = pose(), []
        for function in equation.functions():
            body = record(function, [equation.problem.start, equation.problem.times[0]], caller)
            refuse_draws(body.draws, caller)
            functions.append(body)

        def apply() -> T:
            recorded = [
                _Function(RecordedField(taking_real_parts(x.graph)), in_real_parts(x.captured))
                for x in functions
            ]
            with trusted():
                return finish(equation, _path(equation, recorded, _stops(equation, recorded)))

        return apply

    def loop() -> T:
        equation = pose()
        times = equation.problem.times
        times_vary = bool(equation.events) or (isinstance(times, Tensor) and times.requires_grad)
        fields = [UntraceableField(x, times_vary, caller) for x in equation.functions()]
        stops = _stops(equation, [_Function(Exploring(field), ()) for field in fields])
        found = [_Function(x, in_real_parts(list(x.captured.values()))) for x in fields]
        return finish(equation, _path(equation, found, stops))

    return traced_or_looped(caller, roots, trace, loop)


def _is_unbounded(equation: Equation) -> bool:
    """Whether the solve goes on for as many stops as it finds. No recorded loop can."""
    return current_mode().tracer is None and (equation.keeps_steps or bool(equation.events))


def _posed(
    equation: Equation, functions: Sequence[_Function], capacities: Sequence[int]
) -> tuple[OdeFlow, Problem]:
    slope, *levels = functions
    events = [
        Event(level.field, len(level.parameters), event.direction, event.terminal, capacity)
        for level, event, capacity in zip(levels, equation.events, capacities, strict=True)
    ]
    watched = [detached(x) for level in levels for x in level.parameters]
    problem = equation.problem._replace(parameters=slope.parameters, watched=watched)
    return OdeFlow(slope.field, equation.options, tuple(events)), problem


def _stops(equation: Equation, functions: Sequence[_Function]) -> Stops:
    if not _is_unbounded(equation):
        flow, problem = _posed(equation, functions, [x.capacity for x in equation.events])
        return flow.stops(problem)
    flow, problem = _posed(equation, functions, [NEVER] * len(equation.events))
    return numerically(lambda x: flow.route(x).unbounded(equation.keeps_steps), problem)


def _path(equation: Equation, functions: Sequence[_Function], stops: Stops) -> Path:
    is_unbounded = _is_unbounded(equation)
    capacities = stops.counts.tolist() if is_unbounded else [x.capacity for x in equation.events]
    flow, problem = _posed(equation, functions, capacities)
    if is_unbounded and equation.keeps_steps:
        # From here on, the solver's steps are times like any that could have been asked for.
        steps = stops.times()[stops.numbers[:, 0] > 0][: -1 if stops.status == FINISHED else None]
        times = np.concatenate([problem.times[:1], steps, problem.times[1:]])
        problem = problem._replace(times=times)
    solved, end = flow.differentiable(problem, stops), len(problem.times) - 1
    points = OdePoint(np.concatenate([problem.start[None], solved.states[:end]]), problem.times)
    reached, occurrences = np.concatenate([np.ones(1, bool), solved.reached[:end]]), []
    for level, capacity in zip(functions[1:], capacities, strict=True):
        occurrences.append(
            _occurrences(functions[0], level, solved, slice(end, end := end + capacity))
        )
    return Path(points, reached, occurrences, stops)


def _occurrences(slope: _Function, level: _Function, solved: Solved, part: slice) -> OdePoint:
    points = OdePoint(solved.states[part], solved.times[part])
    parameters = [*slope.parameters, *level.parameters]
    if not len(points.y) or not any(map(may_be_differentiated, [points.y, *parameters])):
        return points

    def moved(_: None, point: OdePoint) -> tuple[None, OdePoint]:
        graphs = (x.field.graph_at(x.parameters, point) for x in (slope, level))
        return None, slid(next(graphs), next(graphs), parameters, point)

    found: OdePoint = scan(moved, None, points)[1]
    return found
