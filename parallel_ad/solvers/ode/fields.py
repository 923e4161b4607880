"""The right-hand side of an equation, as a function of the state, the time and its parameters."""

import itertools
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import NamedTuple, cast

import numpy as np

from parallel_ad.core.tensor import Value
from parallel_ad.ir.graph import Graph, Mask, Var, chosen, either, merged, split, spread
from parallel_ad.ir.replay import replay
from parallel_ad.solvers.typed import abs
from parallel_ad.transforms.batching import batched_graph
from parallel_ad.transforms.containers import or_zeros, traced
from parallel_ad.transforms.pullbacks import derive, pull_back, pullback_of

#: The slope, from the state and the time.
Slope = Callable[[Value, Value], Value]


class OdePoint(NamedTuple):
    y: Value
    time: Value


class Field:
    """Its Graph takes the parameters, the state and the time. The first output is the slope."""

    #: Whether one Graph serves every point. If not, the Field cannot take traced values.
    is_fixed = True

    def graph_at(self, parameters: Sequence[Value], point: OdePoint) -> Graph:
        raise NotImplementedError

    def slope(self, parameters: Sequence[Value], point: OdePoint) -> Value:
        return traced(replay(self.graph_at(parameters, point), [*parameters, *point])[0])

    def pull_back(
        self, parameters: Sequence[Value], varied: Mask, point: OdePoint, grad: Value
    ) -> list[Value]:
        """The gradient of `grad @ slope` in the varied parameters, and last in the state."""
        graph = self.graph_at(parameters, point)
        used = (True, *[False] * (len(graph.outputs) - 1))
        return gradients_of(graph, (*varied, True, False), used, [*parameters, *point, grad])

    def jacobian(self, parameters: Sequence[Value], point: OdePoint) -> Value:
        """The slope's derivative in the state, for Newton's method.

        A function that is not traced may take no Tensors at all, so that gets finite differences.
        """
        y, time = point
        if not self.is_fixed:
            nudges = np.diag(np.finfo(y.dtype).eps ** 0.5 * (abs(y) + 1e-6 * abs(y).max() + 1e-12))
            slopes = np.stack([self.slope(parameters, OdePoint(y + x, time)) for x in nudges])
            return cast(Value, (slopes - self.slope(parameters, point)).T / nudges.diagonal())
        graph = self.graph_at(parameters, point)
        varied = (*[False] * len(parameters), True, False)
        pullback = pullback_of(graph, varied, (True, *[False] * (len(graph.outputs) - 1)))
        if not any(pullback.reached):
            return or_zeros(None, Var((y.size, y.size), y.dtype))
        only_seed = (*[False] * len(graph.inputs), True)
        rows, _ = batched_graph(pullback.graph, only_seed, y.size, (True,))
        return traced(replay(rows, [*parameters, *point, traced(np.eye(y.size, dtype=y.dtype))])[0])

    def pushed(self, count: int) -> Mask:
        """Which of its `count` parameters have a tangent in the state."""
        return (False,) * count

    def is_driven(self) -> bool:
        """Whether the slope may depend on the time."""
        return True

    def has_user_code(self) -> bool:
        """Whether it may apply a user's Operation."""
        return True

    def check_unchanged(self) -> None:
        """Raise if this is no longer the function that was solved."""


class RecordedField(Field):
    def __init__(self, graph: Graph) -> None:
        self._graph = graph

    def _key(self) -> Hashable:
        return self._graph

    def graph_at(self, parameters: Sequence[Value], point: OdePoint) -> Graph:
        return self._graph

    def is_driven(self) -> bool:
        return self._graph.inputs[-1] in self._graph.read()

    def has_user_code(self) -> bool:
        return self._graph.calls_users


class Tangent(Field):
    """The state of `base` followed by its tangent. The varied parameters' tangents come last."""

    def __init__(self, base: Field, varied: Mask) -> None:
        self.base, self.varied, self.is_fixed = base, varied, base.is_fixed

    def _key(self) -> Hashable:
        return self.base, self.varied

    def graph_at(self, parameters: Sequence[Value], point: OdePoint) -> Graph:
        own = parameters[: len(self.varied)]
        graph = self.base.graph_at(own, point if self.is_fixed else self.in_base(point))
        return graph.derived(("tangent", self.varied), partial(_with_tangent, graph, self.varied))

    def in_base(self, point: OdePoint) -> OdePoint:
        return OdePoint(point.y[: len(point.y) // 2], point.time)

    def pushed(self, count: int) -> Mask:
        return either(self.varied, self.base.pushed(len(self.varied))) + (False,) * sum(self.varied)

    def is_driven(self) -> bool:
        return self.base.is_driven()

    def has_user_code(self) -> bool:
        return self.base.has_user_code()

    def check_unchanged(self) -> None:
        self.base.check_unchanged()


def gradients_of(graph: Graph, varied: Mask, used: Mask, values: Sequence[Value]) -> list[Value]:
    """The gradient in each varied input. `values` has the inputs, then the used outputs' seeds."""
    pullback = pullback_of(graph, varied, used)
    found = spread(map(traced, replay(pullback.graph, values)), pullback.reached)
    return list(map(or_zeros, chosen(found, varied), chosen(graph.inputs, varied)))


def parts_like(models: Sequence[Value], joined: Value) -> list[Value]:
    """A vector, cut into arrays with the shapes and dtypes of the models."""
    ends = itertools.pairwise([0, *itertools.accumulate(x.size for x in models)])
    pairs = zip(models, ends, strict=True)
    return [joined[a:b].reshape(x.shape).astype(x.dtype, copy=False) for x, (a, b) in pairs]


def _with_tangent(graph: Graph, varied: Mask) -> Graph:
    *parameters, y, time = graph.inputs
    moved = (*varied, True, False)
    pullback = pullback_of(graph, moved, (True, *[False] * (len(graph.outputs) - 1)))

    def both(*values: Value) -> list[Value]:
        own, pushes, (state, now) = split(values, len(parameters), sum(varied))
        inputs = [*own, state[: y.size], now]
        slope, *others = replay(graph, inputs)
        # The pullback is linear in its seed, so its own pullback pushes the tangents forward.
        tangents = chosen(spread([*pushes, state[y.size :]], moved), pullback.reached)
        seed, only_seed = or_zeros(None, y), (*[False] * len(inputs), True)
        change = pull_back(pullback.graph, [*inputs, seed], only_seed, tangents)[1][-1]
        return [np.concatenate([traced(slope), or_zeros(change, y)]), *others]

    doubled = Var((2 * y.size,), y.dtype)
    return derive(both, [*parameters, *chosen(parameters, varied), doubled, time])[0]


def in_real_parts(values: Sequence[Value]) -> list[Value]:
    """Parameters, with each complex one as a stack of its real and imaginary parts."""
    return [np.stack([x.real, x.imag]) if x.dtype.kind == "c" else x for x in values]


def taking_real_parts(graph: Graph) -> Graph:
    """The Graph that takes its inputs as `in_real_parts` gives them."""
    split_up = [var.dtype.kind == "c" for var in graph.inputs]
    if not any(split_up):
        return graph

    def joined(*values: Value) -> list[Value]:
        pairs = zip(values, split_up, strict=True)
        return replay(graph, [x[0] + 1j * x[1] if flag else x for x, flag in pairs])

    halves = [Var((2, *x.shape), np.finfo(x.dtype).dtype) for x in chosen(graph.inputs, split_up)]
    return derive(joined, merged(halves, split_up, graph.inputs))[0]
