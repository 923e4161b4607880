"""Finds which elements of a result can reach the loss, for the rules that ask (ops/reach.py).

It is a backward pass over masks. Only selection stops a mask: an index, a branch not taken, a
constant factor of zero. A slope that is zero at this one point does not.
"""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np

from parallel_ad.arrays import Value
from parallel_ad.engine.accumulation import accumulate, total_of
from parallel_ad.engine.rules import entries_of, gradient_of
from parallel_ad.graph.mode import changed_mode, current_mode
from parallel_ad.graph.node import Node
from parallel_ad.graph.operation import Operation
from parallel_ad.graph.outputs import Output
from parallel_ad.ops.activations import Rectifier
from parallel_ad.ops.arithmetic import Multiply
from parallel_ad.ops.complex_parts import Imag, Real, Sign
from parallel_ad.ops.elementwise import Elementwise
from parallel_ad.ops.indexing import Assign, Index, Lookup
from parallel_ad.ops.joining import Concatenate, Stack
from parallel_ad.ops.kinks import Marker, UnknownSlope
from parallel_ad.ops.logic import Where
from parallel_ad.ops.matmul import MatMul
from parallel_ad.ops.piecewise import Choice, ClipBelow, Step
from parallel_ad.ops.reach import Singular
from parallel_ad.ops.reductions import Extreme, Sum
from parallel_ad.ops.shapes import BroadcastTo, Cast, Copy, Reshape, Transpose

# Their rules only move gradients, or drop them.
_MOVING = (Reshape, Transpose, BroadcastTo, Concatenate, Stack, Sum)
_SELECTING = (
    Index,
    Lookup,
    Assign,
    Where,
    Choice,
    ClipBelow,
    Rectifier,
    Extreme,
    Step,
    UnknownSlope,
)
_ELEMENTWISE = (Elementwise, Marker, Cast, Copy, Real, Imag)


def with_reach(
    roots: Sequence[Node], operations: dict[Node, Any], kinds: set[type]
) -> dict[Node, Operation]:
    """Copies of the operations that need their `reach`, since other passes may share them."""
    keeps_graph = current_mode().keeps_graph
    kinds = {x for x in kinds if issubclass(x, Singular) and (keeps_graph or x.at_first_order)}
    if not kinds:
        return {}
    asking = [
        node
        for node, operation in operations.items()
        if type(operation) in kinds and operation.may_be_singular(*operation._saved)
    ]
    if not asking:
        return {}
    with changed_mode(recording=False, watcher=None):
        masks = _masks(roots, operations, asking)
    told = {}
    for node in asking:
        told[node] = operation = copy.copy(operations[node])
        outputs = range(len(operation._outputs))
        by_output = tuple([masks.get((node, k), False) for k in outputs])
        operation.reach = by_output or masks.get(node, False)
    return told


def _masks(
    roots: Sequence[Node], operations: dict[Node, Any], asking: Sequence[Node]
) -> dict[object, Value]:
    """By node, and by `(node, position)` for one of several results. Absent means unreached."""
    readers: dict[Node | None, list[Node]] = {}
    for node in operations:
        for edge in node.edges:
            readers.setdefault(edge, []).append(node)
    waiting, pending = {}, list(asking)
    while pending:
        if (node := pending.pop()) not in waiting:
            waiting[node] = len(readers.get(node, ()))
            pending += readers.get(node, ())

    masks: dict[object, Value] = dict.fromkeys(roots, True)

    def add(key: object, mask: Value) -> None:
        earlier = masks.setdefault(key, mask)
        if earlier is not mask:
            masks[key] = True if earlier is True or mask is True else earlier | mask

    ready = [node for node, count in waiting.items() if not count]
    while ready:
        operation = operations[node := ready.pop()]
        for position, edge in enumerate(node.edges):
            if edge is None or edge not in waiting:
                continue
            if node in masks:
                if type(operation) is Output:
                    add((edge, operation.index), masks[node])
                if (mask := _passed_on(masks[node], node, operation, position, edge)) is not None:
                    add(edge, mask)
            waiting[edge] -= 1
            if not waiting[edge]:
                ready.append(edge)
    return masks


def _passed_on(mask: Value, node: Node, operation: Any, position: int, edge: Node) -> Value:
    """The mask of one input, given that of the result."""
    scales = type(operation) is Multiply and node.edges[1 - position] is None
    steps = type(operation) is Sign and node.dtype.kind != "c"
    if scales or steps or isinstance(operation, _SELECTING):
        return _through_rule(mask, node, operation, position, edge)
    if mask is True:
        return True
    if isinstance(operation, _MOVING):
        return _through_rule(mask, node, operation, position, edge)
    if isinstance(operation, _ELEMENTWISE):
        return _fitted(mask, edge)
    if isinstance(operation, MatMul) and min(mask.ndim, len(edge.shape)) >= 2:
        return _fitted(mask.any(axis=(-2, -1), keepdims=True), edge)
    return _fitted(mask.any(), edge)


def _through_rule(mask: Value, node: Node, operation: Any, position: int, edge: Node) -> Value:
    mode = current_mode()
    if mask is True:
        mask = np.True_ if mode.tracer is None else mode.tracer.adopt(np.True_)
    ones = np.broadcast_to(mask.astype(node.dtype), node.shape)
    if type(operation) is Multiply:  # Its own rule would let factors of either sign cancel.
        return _fitted(ones * (operation._saved[1 - position] != 0) != 0, edge)
    part = gradient_of(entries_of(node, operation, ones, mode)[position], edge, operation, 0, mode)
    return None if part is None else total_of(accumulate(None, part, edge), edge) != 0


def _fitted(mask: Value, edge: Node) -> Value:
    """With the shape of `edge`, from one that broadcasts against it."""
    extra = mask.ndim - len(edge.shape)
    axes = [k for k, n in enumerate(mask.shape) if k < extra or n != 1 == edge.shape[k - extra]]
    if axes:
        mask = mask.any(axis=tuple(axes), keepdims=True)
        mask = mask.reshape(mask.shape[max(extra, 0) :])
    return mask if mask.shape == edge.shape else np.broadcast_to(mask, edge.shape)
