"""Adds up the gradients that one node receives. The caller supplies them in graph order."""

import math
from collections import defaultdict
from typing import Any, TypeAlias, cast

import numpy as np

from parallel_ad.arrays import Array
from parallel_ad.core.deferred import Deferred
from parallel_ad.core.node import Node
from parallel_ad.core.sparse_gradient import SparseGradient
from parallel_ad.core.tensor import Value
from parallel_ad.engine.rules import Part, fitted
from parallel_ad.kernels.kernel import on_workers
from parallel_ad.native import extension

# Below this many elements, a new array is cheaper than keeping track of who owns one.
_SMALL = 512
# Deferred parts are folded into the sum once they keep this many elements alive, and also
# several times the gradient's own size.
_DEFERRED_LIMIT = 1 << 20


class RunningSum:
    """A running total that adds in place, but only into an array that it made itself."""

    __slots__ = ("deferred", "dense", "held", "node", "owned")

    def __init__(self, node: Node) -> None:
        self.node = node
        self.dense: Value | None = None
        self.owned = False
        self.deferred: dict[type[Deferred], list[Deferred]] = defaultdict(list)
        self.held = 0

    def add(self, part: Value | Deferred) -> None:
        if type(part) is not np.ndarray and isinstance(part, Deferred):
            self.deferred[type(part)].append(part)
            self.held += part.size
            if self.held > _DEFERRED_LIMIT and self.held > 4 * math.prod(self.node.shape):
                self.total()
        elif self.dense is None:
            self.dense = part
        elif self.owned and type(part) is np.ndarray:
            if extension.in_place(np.add, self.dense, part) is None:
                self.dense += part
        else:
            plain = type(self.dense) is type(part) is np.ndarray
            self.dense = on_workers(np.add, self.dense, part) if plain else self.dense + part
            self.owned = type(self.dense) is np.ndarray

    def total(self) -> Value | None:
        deferred, self.deferred, self.held = self.deferred, defaultdict(list), 0
        # Those that can be added in place go last, when there may be an array to add them to.
        for kind in sorted(deferred, key=lambda kind: "add_into" in vars(kind)):
            if not (self.owned and kind.add_into(cast(Array, self.dense), deferred[kind])):
                is_first = self.dense is None
                self.add(_evaluate(kind, deferred[kind], self.node))
                self.owned |= is_first and type(self.dense) is np.ndarray
        return self.dense


#: What a node has received so far. Most get one or two small parts, and need no RunningSum.
PartialSum: TypeAlias = Part | RunningSum


def _evaluate(kind: type[Deferred], parts: list[Deferred], node: Node) -> Any:
    value: Any = kind.total(parts, node)
    return value if type(value) in (dict, SparseGradient) else fitted(value, node, parts[0], 0)


def accumulate(so_far: PartialSum, part: Part, node: Node) -> PartialSum:
    if so_far is None or part is None:
        return part if so_far is None else so_far
    if type(so_far) is np.ndarray and type(part) is np.ndarray and part.size <= _SMALL:
        return so_far + part
    if not isinstance(so_far, RunningSum):
        first, so_far = so_far, RunningSum(node)
        so_far.add(first)
    so_far.add(part)
    return so_far


def total_of(so_far: PartialSum, node: Node) -> Any:
    """A Value or None. Deferred parts may also give a SparseGradient, or a dict by output."""
    if isinstance(so_far, RunningSum):
        return so_far.total()
    if isinstance(so_far, Deferred):
        return _evaluate(type(so_far), [so_far], node)
    return so_far
