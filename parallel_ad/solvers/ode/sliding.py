"""Gives an event's time and state their derivatives, by sliding along the solution to the event.

The solver gives the state at the event's time as if that time were fixed. If something changes, the
level g there is off by some amount. With g in place of the time as the independent variable,
dy/dg = f / g' and dt/dg = 1 / g', where g' is the level's rate along the solution. Following that
equation until the level is back gives the moved event, exactly. The distance is zero in value, so
nothing has to be solved: its derivatives are the rates, and the adjoint equation over no distance.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from parallel_ad.core.tensor import Value
from parallel_ad.ir.graph import Grads, Graph, Mask, Var, chosen, split, spread
from parallel_ad.ir.replay import replay
from parallel_ad.ops.elementwise import chain
from parallel_ad.ops.logic import detached
from parallel_ad.solvers.ode.fields import OdePoint, gradients_of, parts_like
from parallel_ad.transforms.containers import traced
from parallel_ad.transforms.implicit import Solution
from parallel_ad.transforms.pullbacks import derive

_FLOAT = np.dtype(float)


def slid(field: Graph, event: Graph, parameters: Sequence[Value], point: OdePoint) -> OdePoint:
    """The point of an event, from one with the derivatives that it has at a fixed time.

    The Graphs are those of two Fields, and `parameters` has the first's and then the second's.
    """
    level = traced(replay(event, [*parameters[len(field.inputs) - 2 :], *point])[0])
    rates = event.derived(("sliding", field), partial(_in_level, field, event))
    start = np.concatenate([point.y.astype(float), point.time.reshape(1)])
    end = _followed(_Equation(rates, ()), detached(level) - level, start, parameters)
    return OdePoint(end[:-1].astype(point.y.dtype), end[-1])


def _in_level(field: Graph, event: Graph) -> Graph:
    """From the parameters and the state joined to the time, to its derivative in the level."""
    (*own, y, _), watched = field.inputs, event.inputs[:-2]

    def rates(*values: Value) -> list[Value]:
        first, second, (joined,) = split(values, len(own), len(watched))
        point = joined[:-1].astype(y.dtype), joined[-1]
        slope = traced(replay(field, [*first, *point])[0])
        varied = (*[False] * len(watched), True, True)
        used = (True, *[False] * (len(event.outputs) - 1))
        in_y, in_time = gradients_of(event, varied, used, [*second, *point, traced(np.ones(()))])
        motion = np.concatenate([slope.astype(float), np.ones(1)])
        return [motion / (chain(slope, in_y).sum() + in_time)]

    return derive(rates, [*own, *watched, Var((y.size + 1,), _FLOAT)])[0]


class _Equation(NamedTuple):
    """An equation, joined by its adjoint once for each order of derivative so far."""

    base: Graph
    #: For each order, the parameters that it is taken in.
    orders: tuple[Mask, ...]

    def graph(self) -> Graph:
        """Made only when it is needed, since the last order needs no derivative of the rates."""
        graph = self.base
        for varied in self.orders:
            graph = graph.derived(("adjoint", varied), partial(_with_adjoint, graph, varied))
        return graph


def _with_adjoint(graph: Graph, varied: Mask) -> Graph:
    """The rates of the vector, then of its gradient, then of the varied parameters' gradients."""
    *parameters, vector = graph.inputs

    def rates(*values: Value) -> list[Value]:
        *own, joined = values
        inputs, seed = [*own, joined[: vector.size]], joined[vector.size : 2 * vector.size]
        *in_parameters, in_vector = gradients_of(graph, (*varied, True), (True,), [*inputs, seed])
        backwards = (-x.reshape(-1).astype(float) for x in (in_vector, *in_parameters))
        return [np.concatenate([traced(replay(graph, inputs)[0]), *backwards])]

    size = 2 * vector.size + sum(x.size for x in chosen(parameters, varied))
    return derive(rates, [*parameters, Var((size,), _FLOAT)])[0]


def _followed(
    equation: _Equation, distance: Value, start: Value, parameters: Sequence[Value]
) -> Value:
    """The solution after a distance whose value is zero."""
    inputs = detached(start), distance, start, *parameters
    rule = partial(_pull_back, equation)
    return Solution.apply(*inputs, rule=rule, has_user_code=equation.base.calls_users)[0]


def _pull_back(equation: _Equation, wanted: Mask, grad: Value, *saved: Value) -> Grads:
    (end, distance, _, *parameters), varied = map(traced, saved), tuple(wanted[2:])
    in_distance = chain(traced(grad), traced(replay(equation.graph(), [*parameters, end])[0])).sum()
    models = [end, end, *chosen(parameters, varied)]
    joined = np.concatenate([end, grad, np.zeros(sum(x.size for x in models[2:]))])
    adjoint = equation._replace(orders=(*equation.orders, varied))
    _, in_start, *totals = parts_like(models, _followed(adjoint, -distance, joined, parameters))
    return [in_distance, in_start, *spread(totals, varied)]
