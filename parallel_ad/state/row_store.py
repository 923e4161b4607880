"""The memory of a table whose rows are read and updated in place, by many threads.

Reads and updates join a queue, and take effect in that order (native/python/access.c). Rows are
written only while nothing outside this file refers to the array. Otherwise the table first moves to
a copy, so whoever holds the array keeps its values.
"""

import weakref
from collections.abc import Callable, Sequence

import numpy as np

from parallel_ad.arrays import Array, DType
from parallel_ad.core.ownership import is_donatable
from parallel_ad.native import extension
from parallel_ad.runtime import sync
from parallel_ad.state.undo import Undo, compacted, undone

Queue = tuple[object, ...]
#: Returns once these accesses are done. Without the extension none is ever left for later.
finish: Callable[[Queue], None] = extension.finish_accesses


class TableMemory:
    """An array, and the one view of it through which all accesses go."""

    __slots__ = ("is_packed", "view", "whole")

    def __init__(self, whole: Array) -> None:
        self.whole, self.view = whole, whole.view()
        self.is_packed = whole.flags.c_contiguous and whole.flags.aligned

    def is_private(self) -> bool:
        # The table, this object and the view each hold it.
        return is_donatable(self, "whole", known=3)


def is_private_view(array: Array) -> bool:
    """Whether `array` is the only way to its memory, provided that only views of it are lent."""
    return array.flags.carray and is_donatable(array, "base")


class RowStore:
    __slots__ = ("block", "lock", "pins", "queue")

    def __init__(self) -> None:
        # Guards the fields below and those of the Pins, and the lending of the array. It is taken
        # after any leaves' locks, and a thread that holds several holds their leaves' too.
        self.lock = sync.make_lock()
        self.block: TableMemory | None = None
        self.queue: Queue = ()
        self.pins: list[weakref.ref[Pin]] = []

    def queue_read(self, block: TableMemory, rows: Array) -> tuple[Array, Queue]:
        """Needs the lock. The rows as they are now, to be used once the accesses are finished."""
        table = block.view
        if not (extension.kernel_dtypes and block.is_packed):  # Then no update is under way either.
            if (outside := (rows < 0) | (rows >= len(table))).any():
                raise IndexError(f"index {rows[outside][0]} is not from 0 to {len(table) - 1}.")
            return table[rows.reshape(-1)].reshape(*rows.shape, table.shape[1]), ()
        values = np.empty((*rows.shape, table.shape[1]), table.dtype)
        self.queue = queue = extension.queue_access(self.queue, (table,), ((rows, values),))
        return values, queue[-1:]

    def keep_for_pins(self, block: TableMemory, parts: Sequence[tuple[Array, Array]]) -> Queue:
        """Needs the lock. Before an update, save its rows for the snapshots that are open."""
        pins = [pin for reference in self.pins if (pin := reference()) and pin.block is block]
        self.pins = list(map(weakref.ref, pins))
        if not pins:
            return ()
        rows = np.concatenate([rows.reshape(-1) for rows, _ in parts])
        values, accesses = self.queue_read(block, rows)
        undo = Undo(rows, values, lambda: finish(accesses))
        for pin in pins:
            pin.undos = (*compacted(pin.undos), undo)
        return accesses


class Pin:
    """A table as it was when a snapshot began: the live rows, less the updates since."""

    __slots__ = ("__weakref__", "block", "store", "undos")

    def __init__(self, store: RowStore, block: TableMemory) -> None:
        """Needs the store's lock."""
        self.store, self.block = store, block
        self.undos: tuple[Undo, ...] = ()
        store.pins = [*(other for other in store.pins if other()), weakref.ref(self)]

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> Array:
        """The whole table, which takes a copy if it has been updated since the snapshot."""
        with self.store.lock:
            whole, undos, queue = self.block.whole, self.undos, self.store.queue
        finish(queue)
        if undos:
            whole = undone(whole.copy(), None, undos)
            block = TableMemory(whole)
            with self.store.lock:
                sync.assign_all([(self, "block", block), (self, "undos", ())])
        return np.array(whole, dtype, copy=copy)
