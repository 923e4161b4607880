"""Lookups in a Table, whose gradient is rows and values."""

from collections.abc import Sequence
from typing import Self

import numpy as np

from parallel_ad.arrays import Array, Shape
from parallel_ad.core.deferred import Deferred
from parallel_ad.core.mode import current_mode
from parallel_ad.core.node import Leaf, Node
from parallel_ad.core.operation import Builtin, Gradients
from parallel_ad.core.sparse_gradient import of_lookup, of_parts
from parallel_ad.core.tensor import Tensor, Value, wrap
from parallel_ad.ops.indexing import Lookup, Scattered
from parallel_ad.state.effects import read_rows
from parallel_ad.state.tables import Table, as_table


def sparse_lookup(weight: Value, indices: Value, padding: int | None) -> Value:
    """`Lookup`, with a sparse gradient if `weight` is one that collects a `.grad`."""
    mode = current_mode()
    if mode.partition is not None:
        return mode.partition.by_shards(lambda own: sparse_lookup(weight, own, padding), indices)
    collects = isinstance(weight, Tensor) and isinstance(weight._node, Leaf) and not weight._slot
    if collects and not (mode.stand_ins and id(weight) in mode.stand_ins):
        table = as_table(weight)

        def now() -> Tensor:
            rows = as_rows(indices)
            return joined_to(table, rows, table._begin_read(rows).result(), padding)

        if (taken := read_rows(now, table, indices, padding)) is not None:
            return taken
    return Lookup.apply(weight, indices, frozen=padding)


def as_rows(indices: Value) -> Array:
    """A copy, since the user may refill the indices before backward."""
    return np.array(indices, np.int64, order="C")


def joined_to(table: Table, rows: Array, values: Array, padding: int | None) -> Tensor:
    """The Tensor for values that were read from these rows. Its graph holds no array but `rows`."""
    if not current_mode().recording:
        return wrap(values, None)
    operation, edges = SparseLookup(rows, padding, table.shape), (table._node,)
    return wrap(values, Node(operation, edges, values.shape, values.dtype, 0, borrowed=False))


class SparseLookup(Builtin):
    index = None  # As an Output has.

    def __init__(self, rows: Array, padding: int | None, shape: Shape) -> None:
        self.rows, self.padding, self.shape = rows, padding, shape

    def backward(self, grad: Value) -> Gradients:
        return (_Rows(self, grad),)


class _Rows(Deferred):
    __slots__ = ("grad", "lookup", "size")

    def __init__(self, lookup: SparseLookup, grad: Value) -> None:
        self.lookup, self.grad, self.size = lookup, grad, grad.size

    @classmethod
    def total(cls, parts: Sequence[Self], node: Node) -> Value:
        if current_mode().keeps_graph:  # Only a dense gradient can be a Tensor.
            return Scattered.total([part._scattered() for part in parts], node)
        pairs = [of_lookup(x.lookup.rows, x.grad, x.lookup.padding) for x in parts]
        return of_parts(pairs, parts[0].lookup.shape)

    def _scattered(self) -> Scattered:
        scattered: Scattered = Lookup(self.lookup.padding).backward(self.grad, self.lookup.rows)[0]
        return scattered
