"""The tangent of one node, from those of its inputs. No operation has a second rule for it.

A rule is linear in its gradient, so pulling back through the rule pushes a tangent forward. That
serves every operation. The commonest have shortcuts: an elementwise rule is its own transpose, and
a linear operation is applied to the tangents. A loop or a branch has a `push` method, which runs
its Graph with the tangents beside the values.
"""

import copy
import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias, cast

import numpy as np

from parallel_ad.core.mode import Mode, current_mode
from parallel_ad.core.node import Node
from parallel_ad.core.operation import Builtin, Operation
from parallel_ad.core.outputs import Output
from parallel_ad.core.saved import reconnected
from parallel_ad.core.tensor import Value, conjugated
from parallel_ad.engine.accumulation import total_of
from parallel_ad.engine.rules import entries_of, gradient_of, one_entry_each
from parallel_ad.engine.tape import Argument, Tape
from parallel_ad.ir.graph import Grads, Var, chosen
from parallel_ad.ops.arithmetic import Add, Divide, Multiply, Negative, Subtract
from parallel_ad.ops.elementwise import Chain, ChainDivide, Elementwise
from parallel_ad.ops.indexing import Assign, Index, Scatter
from parallel_ad.ops.joining import Concatenate, Stack
from parallel_ad.ops.logic import Where
from parallel_ad.ops.matmul import Linear, MatMul, MatVec, chain_matmul
from parallel_ad.ops.reductions import Sum
from parallel_ad.ops.shapes import BroadcastTo, Cast, Copy, Reshape, Transpose
from parallel_ad.transforms.containers import traced
from parallel_ad.transforms.pullbacks import not_none, present

#: From an operation, its node, its inputs' tangents and what it saved. It may decline with None.
_Shortcut: TypeAlias = Callable[[Any, Node, Sequence[Any], Sequence[Any]], Value | None]
_HOLOMORPHIC = (Add, Subtract, Negative, Multiply, Divide, Chain, ChainDivide)


def tangent_of(node: Node, operation: Any, tangents: Grads, mode: Mode, is_curved: bool) -> Any:
    """A Value or None, and for several results a sequence of those. Some input has a tangent.

    `is_curved` says whether the result may go on into a function with curvature.
    """
    if type(operation) is Output:
        return cast(Grads, tangents[0])[operation.index]
    kind: type = type(operation)
    shortcut = _shortcut_for(kind) if getattr(operation, "reach", None) is None else None
    if shortcut is not None or hasattr(operation, "push"):
        saved = reconnected(node, operation) if mode.recording else operation._saved
        if shortcut is None:
            return operation.push(tangents, is_curved, *saved)
        if (tangent := shortcut(operation, node, tangents, saved)) is not None:
            return fitted_to(tangent, node)
    return _by_transposing(node, operation, tangents, mode.recording, is_curved)


def transposed(
    pullback: Callable[..., Grads], seeds: Grads, tangents: Sequence[Value], differentiable: bool
) -> tuple[Grads, Grads]:
    """Push the tangents through a `pullback`, which gives a gradient or None for each of them.

    Also returns its gradients at the `seeds`, of which some may be None.
    """
    gradients: list[Value | None] = []

    def present_gradients(*given: Value | None) -> list[Value]:
        gradients.extend(pullback(*given))
        return not_none(gradients)

    tape = Tape(present_gradients, seeds, "jvp", has_aux=False)
    # It also reaches the arguments of the first transform, but nothing differentiates those.
    tape.differentiable = differentiable
    return tape.gradients(chosen(tangents, present(gradients)), retain=False)[0], gradients


def disconnected(operation: Operation) -> Operation:
    """A copy whose saved values are constants to any graph that its rule makes."""
    if operation._builtin and operation._saved:
        operation = copy.copy(operation)
        operation._origins = (None,) * len(operation._saved)
    return operation


def _by_transposing(
    node: Node, operation: Operation, tangents: Grads, differentiable: bool, is_curved: bool
) -> Any:
    operation = operation if differentiable else disconnected(operation)

    def pullback(*seeds: Value | None) -> Grads:
        mode, grads = (
            current_mode(),
            {k: conjugated(x) for k, x in enumerate(seeds) if x is not None},
        )
        entries = entries_of(node, operation, grads if operation._outputs else grads[0], mode)
        found = [
            total_of(gradient_of(entries[k], edge, operation, k, mode), edge)
            for k, edge in enumerate(node.edges)
            if edge is not None and tangents[k] is not None
        ]
        return [x if x is None else conjugated(x) for x in found]

    # At a kink, a rule takes a gradient of zero as a sign of curvature (ops/kinks.py).
    fill = np.ones if differentiable and not is_curved else np.zeros
    layouts = operation._outputs or [(node.shape, node.dtype)]
    seeds = [fill(shape, dtype) if dtype.kind in "fc" else None for shape, dtype in layouts]
    pushed, _ = transposed(pullback, seeds, not_none(tangents), differentiable)
    return pushed if operation._outputs else pushed[0]


def fitted_to(tangent: Value, node: Node | Var | Value) -> Value:
    if tangent.dtype != node.dtype:
        is_lost = tangent.dtype.kind == "c" and node.dtype.kind != "c"
        tangent = (tangent.real if is_lost else tangent).astype(node.dtype)
    return tangent if tangent.shape == node.shape else np.broadcast_to(tangent, node.shape)


def sum_of(terms: Iterable[Value | None]) -> Value | None:
    parts = not_none(terms)
    return functools.reduce(operator.add, parts) if parts else None


def _elementwise(
    op: Elementwise, node: Node, tangents: Grads, saved: Sequence[Any]
) -> Value | None:
    dtypes = [node.dtype, *(x.dtype for x in not_none(tangents))]
    if type(op) not in _HOLOMORPHIC and any(dtype.kind == "c" for dtype in dtypes):
        return None

    def term(position: int, tangent: Value) -> Value | None:
        entries = op.backward(fitted_to(tangent, node), *saved)
        entry = one_entry_each(entries, len(tangents), op)[position]
        return cast(Value | None, entry() if callable(entry) else entry)

    return sum_of(term(k, x) for k, x in enumerate(tangents) if x is not None)


def _product(op: Builtin, node: Node, tangents: Grads, saved: Sequence[Value]) -> Value | None:
    (da, db, *bias), (a, b) = tangents, saved

    def times(left: Value | None, right: Value | None) -> Value | None:
        if left is None or right is None:
            return None
        return (
            chain_matmul(left, right)
            if right.ndim > 1
            else chain_matmul(left, right[:, None])[:, 0]
        )

    return sum_of([times(da, b), times(a, db), *bias])


def _where(op: Where, node: Node, tangents: Grads, saved: Sequence[Value]) -> Value:
    zero = np.zeros((), node.dtype)
    return Where.apply(*saved, *(zero if x is None else x for x in tangents[1:]))


def _assign(op: Assign, node: Node, tangents: Grads, arrays: Sequence[Value]) -> Value:
    x, value = (np.zeros((), node.dtype) if t is None else t for t in tangents[:2])
    x = fitted_to(traced(x), node)
    return Assign.apply(
        x, value.real if x.dtype.kind != "c" else value, *arrays, template=op.template
    )


def _scatter(op: Scatter, node: Node, tangents: Grads, arrays: Sequence[Value]) -> Value | None:
    values = tangents[: len(op.templates)]
    settings = {"templates": op.templates, "shape": op.shape, "dtype": op.dtype}
    return Scatter.apply(*values, *arrays, **settings) if all(present(values)) else None


def _join(op: Concatenate | Stack, node: Node, tangents: Grads, _: object) -> Value | None:
    return op.apply(*tangents, axis=op.axis) if all(present(tangents)) else None


_SHORTCUTS: dict[type, _Shortcut] = {
    **dict.fromkeys((Argument, BroadcastTo, Cast, Copy), lambda op, node, ts, saved: ts[0]),
    **dict.fromkeys((MatMul, MatVec, Linear), _product),
    **dict.fromkeys((Concatenate, Stack), _join),
    Elementwise: _elementwise,
    Where: _where,
    Assign: _assign,
    Scatter: _scatter,
    Index: lambda op, node, ts, arrays: Index.apply(ts[0], *arrays, template=op.template),
    Reshape: lambda op, node, ts, saved: Reshape.apply(ts[0], shape=node.shape),
    Transpose: lambda op, node, ts, saved: Transpose.apply(ts[0], axes=op.axes),
    Sum: lambda op, node, ts, saved: Sum.apply(ts[0], axes=op.axes, keepdims=op.keepdims),
}


@functools.cache
def _shortcut_for(kind: type) -> _Shortcut | None:
    family = next(filter(kind.__mro__.__contains__, (Elementwise, MatMul, Linear)), kind)
    return _SHORTCUTS.get(family)
