"""Finds the products that a decomposed matrix is made of, such as `x.T @ x / n + eps * eye`.

A covariance of low rank has a repeated eigenvalue, but no change of `x` splits it to first order.
The rules in ops/decompositions.py use the factors to recognise that case.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from parallel_ad.core.node import Node
from parallel_ad.core.tensor import Value
from parallel_ad.ops.arithmetic import Add, Divide, Multiply, Subtract
from parallel_ad.ops.matmul import MatMul
from parallel_ad.ops.shapes import Cast, Copy, Reshape, Transpose

_MOST_NODES = 32


def factors_of(matrix: Node, operations: Mapping[Node, Any]) -> list[Value]:
    """Left and right factors in turn. Empty if the matrix also depends on anything else."""
    factors: list[Value] = []
    pending = [(matrix, False)]
    for _ in range(_MOST_NODES):
        if not pending:
            return factors
        node, transposed = pending.pop()
        if (operation := operations.get(node)) is None or node.shape != matrix.shape:
            break
        if isinstance(operation, MatMul):
            a, b = operation._saved
            factors += [b.mT, a.mT] if transposed else [a, b]
        elif _swaps_last_axes(operation):
            pending += [(edge, not transposed) for edge in node.edges if edge]
        elif _adds_or_scales(node, operation):
            pending += [(edge, transposed) for edge in node.edges if edge]
        else:
            break
    return []


def _swaps_last_axes(operation: Any) -> bool:
    if type(operation) is not Transpose:
        return False
    *batch, rows, columns = range(len(operation.axes))
    return list(operation.axes) == [*batch, columns, rows]


def _adds_or_scales(node: Node, operation: Any) -> bool:
    if type(operation) is Multiply and None in node.edges:
        return np.size(operation._saved[node.edges.index(None)]) == 1
    if type(operation) is Divide and node.edges[1] is None:
        return np.size(operation._saved[0]) == 1
    return isinstance(operation, Add | Subtract | Cast | Copy | Reshape)
