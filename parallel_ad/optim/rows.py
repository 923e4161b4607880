"""The part of a step that updates rows of tables in place."""

from collections.abc import Callable
from enum import IntEnum
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from parallel_ad.arrays import Array
from parallel_ad.core.sparse_gradient import SparseGradient
from parallel_ad.native import extension
from parallel_ad.optim.groups import Settings, Slot, buffer_dtype, fitted_buffer
from parallel_ad.runtime import sync
from parallel_ad.state.iterations import Assignment
from parallel_ad.state.row_store import Queue, finish, is_private_view
from parallel_ad.state.tables import as_table

if TYPE_CHECKING:
    from parallel_ad.optim.optimizer import Optimizer

Store = Callable[[], None]


class RowAlgorithm(IntEnum):
    """As in native/python/access.c."""

    SGD = 1
    ADAGRAD = 2
    ADAM = 3


class RowRule(NamedTuple):
    """An optimizer's rule for one step, in the terms of native/python/access.c."""

    algorithm: RowAlgorithm
    step_size: float
    eps: float = 0.0
    mean_rate: float = 0.0
    square_rate: float = 0.0


class RowUpdate(NamedTuple):
    slot: Slot
    gradient: SparseGradient
    rule: RowRule
    #: Multiplies the gradient.
    factor: float
    buffer_names: tuple[str, ...]
    settings: Settings


def swap_and_queue(
    optimizer: "Optimizer", swaps: list[Assignment], stores: list[Store], updates: list[RowUpdate]
) -> Queue:
    """Under the leaves' locks. Makes the swaps and queues the updates, all of them or none.

    They then count as made, and the accesses returned can be finished with no lock held.
    """
    if not updates:
        sync.assign_all(swaps, stores)
        return ()
    if (queued := extension.swap_and_queue(swaps, stores, updates)) is not None:
        return queued
    tables = [as_table(update.slot.parameter) for update in updates]

    def locked() -> Queue:
        accesses: Queue = ()
        for update in updates:
            accesses += _prepare(optimizer, update, swaps, stores)
        sync.assign_all(swaps, stores)
        return accesses

    return sync.holding([table._node.store.lock for table in tables], locked)


def _prepare(
    optimizer: "Optimizer", update: RowUpdate, swaps: list[Assignment], stores: list[Store]
) -> Queue:
    slot, gradient, rule, factor, names, settings = update
    table, count = as_table(slot.parameter), slot.history[0] + 1
    buffers = {name: _buffer(slot, name, optimizer._start(settings)) for name in names}
    leaf, block = table._node, table._writable()
    store = leaf.store
    if not all(map(is_private_view, buffers.values())):
        finish(store.queue)
        buffers = {name: array.copy().view() for name, array in buffers.items()}
    swaps += (leaf, "grad", None), (slot, "history", (count, buffers))
    arrays, parts = (block.view, *buffers.values()), gradient._parts
    saving = store.keep_for_pins(block, parts) if store.pins else ()
    if leaf.dtype.char in extension.kernel_dtypes:
        queue = extension.queue_access(store.queue, arrays, parts, rule[0], rule[1:], factor)
        swaps.append((store, "queue", queue))
        return (*saving, queue[-1])
    finish(store.queue)
    rows, values = gradient._merge()
    old = [array[rows] for array in arrays]
    new = [np.empty_like(array) for array in old]
    definition = optimizer._scaled_rule(settings, count, factor)
    # As in PyTorch, the two parts of a complex weight are two real ones.
    definition(*(array.view(array.real.dtype) for array in (values, *old, *new)))
    stores += (
        partial(array.__setitem__, rows, own) for array, own in zip(arrays, new, strict=True)
    )
    return ()


def _buffer(slot: Slot, name: str, start: float) -> Array:
    """The running array of this name, made or converted if it does not fit the table."""
    buffer, table = slot.history[1].get(name), slot.parameter
    if buffer is not None and (buffer.shape, buffer.dtype) == (table.shape, buffer_dtype(table)):
        return buffer
    return fitted_buffer(slot.lent()[1].get(name), table, start).view()
