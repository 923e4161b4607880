"""Finds which elements of a result can reach the loss, for the rules that ask (ops/reach.py).

It is a backward pass over masks. Only selection stops a mask: an index, a branch not taken, or a
constant factor of zero. A slope that happens to be zero at this point does not. A kink matters to
second derivatives, so its mask also stops where those vanish: at a power above two of zero, or at a
factor of zero that itself depends on no kink.
"""

import copy
from collections.abc import Container, Sequence
from typing import Any, TypeAlias

import numpy as np

from parallel_ad.core.mode import changed_mode, current_mode
from parallel_ad.core.node import Node
from parallel_ad.core.outputs import Output
from parallel_ad.engine.accumulation import accumulate, total_of
from parallel_ad.engine.factors import factors_of
from parallel_ad.engine.rules import Operations, entries_of, gradient_of
from parallel_ad.ops.activations import Rectifier
from parallel_ad.ops.arithmetic import Add, Divide, Multiply, Negative, Positive, Power, Subtract
from parallel_ad.ops.complex_parts import Absolute, Imag, Real, Sign
from parallel_ad.ops.decompositions import Decomposition
from parallel_ad.ops.elementwise import Chain, Elementwise
from parallel_ad.ops.indexing import Assign, Index, Lookup
from parallel_ad.ops.joining import Concatenate, Stack
from parallel_ad.ops.kinks import Kinked, Length, Marker, UnknownSlope
from parallel_ad.ops.logic import Where
from parallel_ad.ops.matmul import MatMul, MatVec
from parallel_ad.ops.piecewise import Choice, ClipBelow, PiecewiseConstant
from parallel_ad.ops.reach import Singular
from parallel_ad.ops.reductions import Extreme, Sum
from parallel_ad.ops.shapes import BroadcastTo, Cast, Copy, Reshape, Transpose

#: True for every element, or else booleans: an array, a NumPy scalar or a traced Tensor.
_Mask: TypeAlias = Any
# Their rules only move gradients, or drop them.
_MOVING = (Reshape, Transpose, BroadcastTo, Concatenate, Stack, Sum)
_SELECTING = (
    *(Index, Lookup, Assign, Where, Choice, ClipBelow),
    *(Rectifier, Extreme, PiecewiseConstant, UnknownSlope),
)
_ELEMENTWISE = (Elementwise, Marker, Cast, Copy, Real, Imag)
# None of these sums over an axis.
PIECEWISE_LINEAR = (
    *(Reshape, Transpose, BroadcastTo, Concatenate, Stack, Cast, Copy, *_SELECTING),
    *(Add, Subtract, Negative, Positive, Absolute, Sign),
)


def with_reach(roots: Sequence[Node], operations: dict[Node, Any], kinds: set[type]) -> Operations:
    """Each operation that needs its `reach`, with that set: a copy, since passes may share it."""
    # Kinks matter only to a pass that may itself be differentiated.
    recording = current_mode().recording
    kinds = {
        x for x in kinds if issubclass(x, Singular) and (recording or not issubclass(x, Kinked))
    }
    if not kinds:
        return {}
    asking = [
        node
        for node, operation in operations.items()
        if type(operation) in kinds and operation.may_be_singular(*operation._saved)
    ]
    copies = {}
    for of_kinks in (False, True):
        if not (group := [x for x in asking if isinstance(operations[x], Kinked) == of_kinks]):
            continue
        with changed_mode(recording=False, watcher=None):
            masks, curved = _masks(roots, operations, group, of_kinks)
        for node in group:
            copies[node] = operation = copy.copy(operations[node])
            outputs = range(len(operation._outputs))
            by_output = tuple([masks.get((node, k), False) for k in outputs])
            operation.reach = by_output or masks.get(node, False)
            if isinstance(operation, Kinked):
                operation.curved = node in curved
            elif isinstance(operation, Decomposition) and (matrix := node.edges[0]):
                with changed_mode(recording=False, watcher=None):
                    operation.factors = factors_of(matrix, operations)
    return copies


def _masks(
    roots: Sequence[Node], operations: Operations, asking: Sequence[Node], of_kinks: bool
) -> tuple[dict[object, _Mask], set[Node]]:
    """The masks, and the nodes whose way to the loss has curvature (`Kinked.curved`).

    Masks are by node, and by `(node, position)` for one of several results. Absent means unreached.
    """
    readers: dict[Node | None, list[Node]] = {}
    for node in operations:
        for edge in node.edges:
            readers.setdefault(edge, []).append(node)
    waiting, pending = {}, list(asking)
    while pending:
        if (node := pending.pop()) not in waiting:
            waiting[node] = len(readers.get(node, ()))
            pending += readers.get(node, ())

    masks: dict[object, _Mask] = dict.fromkeys(roots, True)
    curved: set[Node] = set()

    def add(key: object, mask: _Mask) -> None:
        earlier = masks.setdefault(key, mask)
        if earlier is not mask:
            masks[key] = True if earlier is True or mask is True else earlier | mask

    ready = [node for node, count in waiting.items() if not count]
    while ready:
        operation: Any = operations[node := ready.pop()]
        for position, edge in enumerate(node.edges):
            if edge is None or edge not in waiting:
                continue
            if node in masks:
                if type(operation) is Output:
                    add((edge, operation.index), masks[node])
                mask = masks[node]
                if (
                    of_kinks
                    and (sensitive := _sensitive(node, operation, position, waiting)) is not True
                ):
                    mask = np.broadcast_to(
                        sensitive if mask is True else mask & sensitive, node.shape
                    )
                if (mask := _passed_on(mask, node, operation, position, edge)) is not None:
                    add(edge, mask)
                    if of_kinks and _curves(node, operation, waiting, node in curved):
                        curved.add(edge)
            waiting[edge] -= 1
            if not waiting[edge]:
                ready.append(edge)
    return masks, curved


def _sensitive(
    node: Node, operation: Any, position: int, after_kinks: Container[Node | None]
) -> _Mask:
    """Where the result may have a first or a second derivative in this input alone."""
    kind, saved = type(operation), operation._saved
    if kind is Multiply and (other := node.edges[1 - position]) and other not in after_kinks:
        return saved[1 - position] != 0
    if kind is Divide and position == 1 and node.edges[0] not in after_kinks:
        return saved[1] != 0
    if kind is Power and position == 0 and node.dtype.kind != "c":
        return (saved[0] != 0) | (saved[1] <= 2)
    return True


def _curves(node: Node, operation: Any, after_kinks: Container[Node | None], later: bool) -> bool:
    """Whether the way from its input to the loss has curvature. `later` says so of its result."""
    moved = [edge in after_kinks for edge in node.edges]
    if isinstance(operation, MatMul | MatVec):
        return all(moved)
    if isinstance(operation, Multiply | Chain):
        return later or all(moved)
    if isinstance(operation, Divide):
        return later or moved[1]
    return (
        later
        if isinstance(operation, PIECEWISE_LINEAR)
        else isinstance(operation, Elementwise | Length)
    )


def _passed_on(mask: _Mask, node: Node, operation: Any, position: int, edge: Node) -> _Mask:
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
        return _unbroadcast(mask, edge)
    if isinstance(operation, MatMul) and min(mask.ndim, len(edge.shape)) >= 2:
        return _unbroadcast(mask.any(axis=(-2, -1), keepdims=True), edge)
    return _unbroadcast(mask.any(), edge)


def _through_rule(mask: _Mask, node: Node, operation: Any, position: int, edge: Node) -> _Mask:
    mode = current_mode()
    if mask is True:
        mask = np.True_
        mask = mask if mode.tracer is None else mode.tracer.adopt(mask)
    ones = np.broadcast_to(mask.astype(node.dtype), node.shape)
    if type(operation) is Multiply:  # Its own rule would let factors of either sign cancel.
        return _unbroadcast(ones * (operation._saved[1 - position] != 0) != 0, edge)
    part = gradient_of(entries_of(node, operation, ones, mode)[position], edge, operation, 0, mode)
    return None if part is None else total_of(accumulate(None, part, edge), edge) != 0


def _unbroadcast(mask: _Mask, edge: Node) -> _Mask:
    """The mask in the shape of `edge`, against which it broadcasts."""
    extra = mask.ndim - len(edge.shape)
    axes = [k for k, n in enumerate(mask.shape) if k < extra or n != 1 == edge.shape[k - extra]]
    if axes:
        mask = mask.any(axis=tuple(axes), keepdims=True)
        mask = mask.reshape(mask.shape[max(extra, 0) :])
    return mask if mask.shape == edge.shape else np.broadcast_to(mask, edge.shape)
