"""A custom rule in an eager graph. The user's functions get plain arrays, as far as they can."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from parallel_ad.arrays import Array, read_only
from parallel_ad.core.mode import current_mode
from parallel_ad.core.node import Node
from parallel_ad.core.operation import Builtin
from parallel_ad.core.pending import outline_of
from parallel_ad.core.tensor import Tensor, Value, alias, conjugated, unwrap, wrap
from parallel_ad.engine.backward import run_pass
from parallel_ad.engine.tape import Tape
from parallel_ad.engine.traversal import Traversal
from parallel_ad.ir.graph import Grads, Var, chosen
from parallel_ad.runtime.semaphore import reclaim_permit
from parallel_ad.transforms.containers import own
from parallel_ad.transforms.custom.calls import CustomCall
from parallel_ad.transforms.custom.transposition import (
    OF_GRADIENTS,
    Pullback,
    transposed_rule,
)
from parallel_ad.transforms.pullbacks import not_none, present
from parallel_ad.trees import Tree


def apply_eagerly(call: CustomCall) -> Tree:
    result, pullback = call.linearised([x._data for x in call.values])
    others: list[Tensor] = []
    to_others: Pullback | None = None
    if any(getattr(y, "_node", None) is not None for y in result.arrays):
        others, to_others = _closed_over(call)
    if len(levels := current_mode().levels) > 1:
        # The rule may close over an outer transform's values, so its pass must make a graph.
        others.append(_at(Node(None, (), (), np.dtype(float), levels[0])))
    if not result.arrays:
        return result.of(())
    inputs = *call.values, *others, *map(unwrap, result.arrays)
    call.values = []  # A node does not hold the Tensors before it.
    settings = {
        "call": call,
        "pullbacks": (pullback, to_others),
        "counts": (len(others), len(result.arrays)),
    }
    return result.of(_EagerRule.apply(*inputs, **settings))


def _at(node: Node) -> Tensor:
    return wrap(outline_of(node.shape, node.dtype), node)


def _closed_over(call: CustomCall) -> tuple[list[Tensor], Pullback]:
    """The values with a graph that the function reaches by other ways than its arguments.

    The rule says nothing of those, so they get the gradients of the function's own code.
    """
    tape = Tape(lambda *values: call.function(*values).arrays, call.values, call.name, False)
    roots = [y._node for y in tape.outputs]
    edges = not_none([*roots, *(edge for node in tape.nodes() for edge in node.edges)])
    nodes = list(dict.fromkeys(x for x in edges if x.level < tape.level))
    traversal = Traversal(not_none(roots), [*nodes, *tape.targets])
    traversal.keep()

    def pullback(seeds: Sequence[Value]) -> Grads:
        given = list(map(conjugated, chosen(seeds, present(roots))))
        found = run_pass(traversal, given, retain=True, differentiable=current_mode().recording)
        return [conjugated(found[node]) if node in found else None for node in nodes]

    return list(map(_at, nodes)), pullback


class _EagerRule(Builtin):
    """Inputs: the call's values, others that it closes over, and the results, which it returns."""

    cost = None  # type: ignore[assignment]
    _uses_blas = calls_users = True

    def __init__(
        self, call: CustomCall, pullbacks: tuple[Pullback, Pullback | None], counts: tuple[int, int]
    ) -> None:
        self._call, self._name, self._pullbacks, self._counts = call, call.name, pullbacks, counts

    def forward(self, *inputs: Array) -> tuple[Array, ...]:
        self.save(*inputs[: -sum(self._counts)])
        return tuple([y.view() for y in inputs[-self._counts[1] :]])

    def backward(self, grads: Grads, *values: Value) -> Grads:
        pullback, to_others = self._pullbacks
        if any(getattr(x, "_node", None) is not None for x in values):
            # This pass will be differentiated, so the residuals need their own graph.
            _, pullback = self._call.linearised(values)
        pairs = zip(grads, self._outputs, strict=True)
        seeds = [np.zeros(*layout) if grad is None else own(grad) for grad, layout in pairs]
        found = [*map(_unshared, pullback(seeds)), *(to_others(seeds) if to_others else ())]
        reclaim_permit()
        return [*found, *[None] * (len(values) + sum(self._counts) - len(found))]

    def push(self, tangents: Grads, is_curved: bool, *values: Value) -> Grads:
        def linear(*seeds: Value) -> Grads:
            return chosen(self.backward(seeds, *values), present(tangents))

        like = [Var(*layout) for layout in self._outputs]
        return transposed_rule(linear, like, self._name, OF_GRADIENTS)(not_none(tangents))


def _unshared(x: Any) -> Any:
    """Neither the user's code nor the engine may write to what the other holds."""
    return read_only(x) if type(x) is np.ndarray else alias(x)
