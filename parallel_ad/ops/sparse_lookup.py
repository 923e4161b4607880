"""Lookups in a Table, whose gradient is rows and values."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from parallel_ad.arrays import Array, Shape
from parallel_ad.core.deferred import Deferred
from parallel_ad.core.mode import current_mode
from parallel_ad.core.node import Leaf, Node
from parallel_ad.core.operation import Builtin, Gradients
from parallel_ad.core.sparse_gradient import of_lookup, of_parts
from parallel_ad.core.tensor import Tensor, Value, wrap
from parallel_ad.ops.indexing import Lookup, Scattered, lookup_gradient
from parallel_ad.state.effects import read_rows
from parallel_ad.state.tables import Table, as_table


def sparse_lookup(weight: Value, indices: Value, padding: int | None) -> Value:
    """`Lookup`, with a sparse gradient if `weight` is one that collects a `.grad`."""
    mode = current_mode()
    if mode.partition is not None:
        return mode.partition.by_shards(lambda own: sparse_lookup(weight, own, padding), indices)
    is_replaced = mode.stand_ins and id(weight) in mode.stand_ins
    if (
        isinstance(weight, Tensor)
        and isinstance(weight._node, Leaf)
        and not (weight._slot or is_replaced)
    ):
        table = as_table(weight)

        def now() -> Tensor:
            rows = as_rows(indices)
            return joined_to(table, rows, table._begin_read(rows).result(), padding)

        if (taken := read_rows(now, table, indices, padding)) is not None:
            return taken
    return Lookup.apply(weight, indices, frozen=padding)


def as_rows(indices: Value) -> Array:
    """The indices as int64. It copies, since the user may overwrite them before backward."""
    return np.array(indices, np.int64, order="C")


def joined_to(table: Table, rows: Array, values: Array, padding: int | None) -> Tensor:
    """The Tensor for values that were read from these rows. Its graph holds no array but `rows`."""
    if not current_mode().recording:
        return wrap(values, None)
    operation, edges = SparseLookup(rows, padding, table.shape), (table._node,)
    return wrap(values, Node(operation, edges, values.shape, values.dtype, 0, borrowed=False))


class SparseLookup(Builtin):
    index = None  # Read, like `Output.index`, by compiler/following/passes.py.

    def __init__(self, rows: Array, padding: int | None, shape: Shape) -> None:
        self.rows, self.padding, self.shape = rows, padding, shape

    def backward(self, grad: Value) -> Gradients:
        return (_RowGradient(self, grad),)


class _RowGradient(Deferred):
    __slots__ = ("grad", "lookup", "size")

    def __init__(self, lookup: SparseLookup, grad: Any) -> None:
        self.lookup, self.grad, self.size = lookup, grad, grad.size

    @classmethod
    def total(cls, parts: Sequence[Self], node: Node) -> Any:
        """A SparseGradient, unless the pass is recorded: only a dense gradient can be a Tensor."""
        each = [(part.lookup.rows, part.grad, part.lookup.padding) for part in parts]
        if current_mode().keeps_graph:
            return Scattered.total([lookup_gradient(*arguments) for arguments in each], node)
        return of_parts([of_lookup(*arguments) for arguments in each], parts[0].lookup.shape)
