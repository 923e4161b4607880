"""Gradients of the solution of an equation, which do not pass through the solver's steps.

Where r(x, p) = 0, a gradient g in x gives -(dr/dp).T @ u in p, with (dr/dx).T @ u = g. That is made
of operations on x, which is the result of `Solution` itself, so it holds at every order.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from parallel_ad.arrays import Array
from parallel_ad.core.mode import current_mode
from parallel_ad.core.operation import Builtin
from parallel_ad.core.tensor import Operand, Tensor, Value
from parallel_ad.ir.bodies import record
from parallel_ad.ir.eager_recorder import EagerRecorder
from parallel_ad.ir.graph import Grads, Graph, Mask, chosen, spread
from parallel_ad.ir.replay import replay
from parallel_ad.ir.simplify import drop_dead_work, simplified
from parallel_ad.ops.batching import Batched
from parallel_ad.ops.elementwise import chain
from parallel_ad.ops.logic import detached
from parallel_ad.transforms.containers import traced
from parallel_ad.transforms.fallback import refuse_draws, trusted
from parallel_ad.transforms.pullbacks import pullback_of
from parallel_ad.transforms.vmap import BatchedInput, map_over

Map: TypeAlias = Callable[[Value], Value]
#: From a linear map, a vector and a preconditioner, the u that the map turns into the vector.
LinearSolver: TypeAlias = Callable[[Map, Value, Map], Value]


def with_implicit_gradient(
    x: Value,
    residual: Map,
    solve: LinearSolver,
    caller: str,
    is_sound: Operand = np.True_,
    preconditioner: Map = lambda v: v,
) -> Value:
    """The solution `x`, with gradients in all that `residual` closes over: NaN unless `is_sound`.

    `solve` must be differentiable and close over no array, since it may run in another recording.
    """
    if not may_be_differentiated(x := detached(x)):
        return x
    both, captured = _record_at(x, lambda x: (residual(x), preconditioner(x)), caller)
    graph, inverse = (drop_dead_work(both.giving([y])) for y in both.outputs)

    def rule(varied: Mask, grad: Value, x: Value, is_sound: Value, *parameters: Value) -> Grads:
        def pulled(wanted: Mask, u: Value) -> Grads:
            pullback = pullback_of(graph, wanted, (True,))
            return spread(replay(pullback.graph, [*parameters, x, u]), pullback.reached)

        def transposed(u: Value) -> Value:
            found = pulled((*[False] * len(parameters), True), u)[-1]
            return 0 * u if found is None else found

        u = solve(transposed, traced(grad), lambda v: replay(inverse, [*parameters, v])[0])
        # `lost` is NaN for a failed solve whose `grad` is not zero, and else zero, so a masked
        # failure spoils no other member. Reading x makes higher orders NaN too, and keeps the
        # solver's own check from being dropped as dead work.
        poison = x * np.where(traced(is_sound), 0.0, np.nan).astype(x.dtype)
        lost = chain(traced(grad), poison).sum()
        found = pulled((*varied[1:], False), -u)[:-1]
        return [None, *(y if y is None else y + lost.real.astype(y.dtype) for y in found)]

    inputs = x, traced(is_sound), *captured
    return Solution.apply(*inputs, rule=rule, has_user_code=graph.calls_users)[0]


def may_be_differentiated(solution: Value) -> bool:
    """In eager mode, a solution is an ndarray only if no Tensor went into it."""
    mode = current_mode()
    return mode.tracer is not None or (mode.recording and isinstance(solution, Tensor))


def _record_at(
    x: Value, function: Callable[[Value], Sequence[Value]], caller: str
) -> tuple[Graph, list[Value]]:
    """The function's Graph, valid at least at `x`, and the values of its inputs before `x`."""
    if current_mode().tracer is not None:
        graph, captured, draws, _ = record(function, [x], caller)
        refuse_draws(draws, caller)
        return graph, captured
    recorder = EagerRecorder()
    own = (given := recorder.argument(x, differentiable=True))._slot
    outputs = recorder.outputs_of(lambda: function(given))
    inputs = recorder.constants() | {var: tensor for tensor, var in recorder.captured.values()}
    return simplified(Graph([*inputs, own], recorder.steps, outputs)), list(inputs.values())


def scale_of(x: Value) -> Value:
    """The largest magnitude, or 1 if that is 0. A solver divides by it, against underflow."""
    largest = np.abs(detached(x)).max()
    return np.where(largest == 0, 1.0, largest)


class Solution(Builtin):
    """Returns its first input. `rule(varied, grad, x, *parameters)` gives the others' gradients."""

    cost = 1000.0

    def __init__(self, rule: Callable[..., Grads], has_user_code: bool = False) -> None:
        #: Whether the rule calls a user's rule, which forward mode may be unable to differentiate.
        self.rule, self.has_user_code = rule, has_user_code

    def forward(self, x: Array, *parameters: Array) -> tuple[Array]:
        self.save(solution := x.view(), *parameters)
        return (solution,)

    def backward(self, grads: Grads, *saved: Value) -> Grads:
        with trusted():
            return [None, *self.rule(self._varied[1:], *grads, *saved)]

    def batch(self, batched: Batched, x: Value, *parameters: Value) -> Value:
        if not batched[0]:
            x = np.broadcast_to(x, (len(chosen(parameters, batched[1:])[0]), *x.shape))
        # The rule must not close over this operation, or `jit` could not match it to another.
        own_rule, mapped = self.rule, (True, True, *batched[1:])

        def rule(varied: Mask, *values: Value) -> Grads:
            def of_member(*members: Value) -> Grads:
                pairs = zip(spread(members, mapped), values, strict=True)
                return own_rule(varied, *[traced(x) if own is None else own for own, x in pairs])

            found = map_over(of_member, list(map(BatchedInput, chosen(values, mapped))), "vmap")
            pairs = zip(found, batched[1:], strict=True)
            return [y if flag or y is None else y.sum(axis=0) for y, flag in pairs]

        return self.again(x, *parameters, rule=rule)
