"""Gradients of the solution of an equation, which do not pass through the solver's steps.

Where r(x, p) = 0, a gradient g in x gives -(dr/dp).T @ u in p, with (dr/dx).T @ u = g. That is made
of operations on x, which is the result of `Solution` itself, so it holds at every order.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from parallel_ad.arrays import Array, Value
from parallel_ad.errors import TraceError
from parallel_ad.graph.operation import Builtin
from parallel_ad.ir.bodies import record
from parallel_ad.ir.graph import Graph, Mask, chosen, spread
from parallel_ad.ir.opaque import UserCall, UserForward
from parallel_ad.ir.replay import replay
from parallel_ad.ir.simplify import drop_dead_work
from parallel_ad.ops.batching import Batched
from parallel_ad.ops.elementwise import chain
from parallel_ad.ops.logic import detached
from parallel_ad.transforms.containers import traced
from parallel_ad.transforms.pullbacks import pullback_of
from parallel_ad.transforms.vmap import vmap

Map: TypeAlias = Callable[[Value], Value]
#: From a linear map, a vector and a preconditioner, the u that the map turns into the vector.
LinearSolver: TypeAlias = Callable[[Map, Value, Map], Value]


def with_implicit_gradient(
    x: Value,
    residual: Map,
    solve: LinearSolver,
    caller: str,
    trusted: Value = np.True_,
    preconditioner: Map = lambda v: v,
) -> Value:
    """The solution `x`, with gradients in all that `residual` closes over, or NaN if not `trusted`.

    `solve` must be differentiable and close over no array, since it may run in another recording.
    """
    x = detached(x)
    both, captured, draws, _ = record(lambda x: (residual(x), preconditioner(x)), [x], caller)
    if draws.sources:
        raise TraceError(f"{caller} cannot solve an equation that draws random numbers.")
    graph, inverse = (drop_dead_work(both.giving([y])) for y in both.outputs)

    def rule(
        varied: Mask, grad: Value, x: Value, trusted: Value, *parameters: Value
    ) -> list[Value]:
        def pulled(wanted: Mask, u: Value) -> list[Value]:
            pullback = pullback_of(graph, wanted, (True,))
            return spread(replay(pullback.graph, [*parameters, x, u]), pullback.reached)

        def transposed(u: Value) -> Value:
            found = pulled((*[False] * len(parameters), True), u)[-1]
            return 0 * u if found is None else found

        u = solve(transposed, traced(grad), lambda v: replay(inverse, [*parameters, v])[0])
        # Zero or NaN, but zero where `grad` is, so that a masked failure spoils no other member.
        # It reads x, so higher orders are NaN too, and a solver's own check is never dead work.
        lost = chain(traced(grad), x * np.where(traced(trusted), 0.0, np.nan).astype(x.dtype)).sum()
        found = pulled((*varied[1:], False), -u)[:-1]
        return [None, *(y if y is None else y + lost.real.astype(y.dtype) for y in found)]

    inputs = x, traced(trusted), *captured
    return Solution.apply(*inputs, rule=rule, has_user_code=has_user_code(graph))[0]


def has_user_code(graph: Graph) -> bool:
    return any(step.kind in (UserForward, UserCall) for step in graph.all_steps())


def size_of(x: Value) -> Value:
    """The largest magnitude, or 1 if that is 0. A solver divides by it, against underflow."""
    largest = abs(detached(x)).max()
    return np.where(largest == 0, 1.0, largest)


class Solution(Builtin):
    """Its first input. `rule(varied, grad, x, *parameters)` gives the gradients of the others."""

    cost = 1000.0

    def __init__(self, rule: Callable[..., list[Value]], has_user_code: bool = False) -> None:
        #: Whether the rule calls a user's, which may not allow what forward mode needs.
        self.rule, self.has_user_code = rule, has_user_code

    def forward(self, x: Array, *parameters: Array) -> tuple[Array]:
        self.save(solution := x.view(), *parameters)
        return (solution,)

    def backward(self, grads: Sequence[Value], *saved: Value) -> list[Value]:
        return [None, *self.rule(self._varied[1:], *grads, *saved)]

    def batch(self, batched: Batched, x: Value, *parameters: Value) -> Any:
        if not batched[0]:
            x = np.broadcast_to(x, (len(chosen(parameters, batched[1:])[0]), *x.shape))
        axes = (None, 0, 0, *[0 if flag else None for flag in batched[1:]])

        def rule(varied: Mask, *values: Value) -> list[Value]:
            found = vmap(self.rule, axes)(varied, *values)
            pairs = zip(found, batched[1:], strict=True)
            return [y if flag or y is None else y.sum(axis=0) for y, flag in pairs]

        return self.again(x, *parameters, rule=rule)
