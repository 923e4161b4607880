"""A Parameter that is used by sparse lookups, so that steps update its rows in place."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from parallel_ad.arrays import Array, DType, Shape
from parallel_ad.core.exposure import EXPOSED, expose
from parallel_ad.core.mode import current_mode
from parallel_ad.core.node import Leaf
from parallel_ad.core.tensor import Tensor
from parallel_ad.native import extension
from parallel_ad.runtime import sync
from parallel_ad.state.row_store import Pin, Queue, RowStore, TableMemory, finish
from parallel_ad.state.undo import Undo, undone

_slot = vars(Tensor)["_data"]
_stored: Callable[[Tensor], Array] = _slot.__get__


class QueuedRead(NamedTuple):
    """A lookup that has its place in the table's queue."""

    rows: Array
    values: Array
    accesses: Queue
    undos: tuple[Undo, ...]

    def result(self) -> Array:
        finish(self.accesses)
        return undone(self.values, self.rows, self.undos) if self.undos else self.values


def results_of(readings: Sequence[QueuedRead]) -> list[Array]:
    """Releases the GIL once for all the reads."""
    finish(tuple([access for reading in readings for access in reading.accesses]))
    return [reading.result() for reading in readings]


if TYPE_CHECKING:

    class _TableLeaf(Leaf):
        store: RowStore


class Table(Tensor):
    """Mixed into the class of a Tensor by `as_table`. It behaves as it did before."""

    __slots__ = ()
    _node: "_TableLeaf"
    _plain_class: type[Tensor]

    def _lent(self) -> Array:
        """While anything holds the array that this gives, no step will write to it."""
        store = self._node.store
        with store.lock:
            whole, queue = _stored(self), store.queue
        finish(queue)
        return whole

    # The setter is the slot's own, so that `sync.assign_all` stays one C call.
    _data = property(_lent, _slot.__set__)

    # These must not lend the array, or a step on another thread would have to copy it.
    @property
    def shape(self) -> Shape:  # type: ignore[override]
        return self._node.shape

    @property
    def dtype(self) -> DType:  # type: ignore[override]
        return self._node.dtype

    @property
    def ndim(self) -> int:  # type: ignore[override]
        return len(self._node.shape)

    @property
    def size(self) -> int:
        return math.prod(self._node.shape)

    def _read(self, how: str) -> Array:
        with self._node.store.lock:
            if (block := self._block()).is_private():  # Then no graph has saved it.
                expose(block.whole, may_be_saved=False)
        return super()._read(how)

    def _replace_data(self, value: Any, is_users: bool = False) -> None:
        super()._replace_data(value, is_users)
        with self._node.store.lock:
            self._block()  # Releases the old array.

    def _block(self) -> TableMemory:
        """Needs the store's lock."""
        store: RowStore = self._node.store
        whole = _stored(self)
        if (block := store.block) is None or block.whole is not whole:
            block = store.block = TableMemory(whole)
        return block

    def _pin(self) -> Pin:
        with (store := self._node.store).lock:
            return Pin(store, self._block())

    def _begin_read(self, rows: Array) -> QueuedRead:
        """Queue a read of `rows`, a C-contiguous int64 array, as of now or of the snapshot."""
        store, pinned = self._node.store, current_mode().pinned
        pin = pinned.get(id(self)) if pinned else None
        with store.lock:
            if isinstance(pin, Pin):
                block, undos = pin.block, pin.undos
            else:  # A snapshot that began before this was a Table holds a plain array.
                block, undos = self._block() if pin is None else TableMemory(np.asarray(pin)), ()
            values, accesses = store.queue_read(block, rows)
        return QueuedRead(rows, values, accesses, undos)

    def _writable(self) -> TableMemory:
        """Needs the leaf's lock and the store's, until the update is in the queue."""
        if not (block := self._block()).is_private():
            finish(self._node.store.queue)
            self._data = block.whole.copy()
            block = self._block()
        EXPOSED.pop(id(block.whole), None)  # The user no longer holds it.
        return block

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has the plain class, and becomes a Table again at its first sparse lookup."""
        make, arguments, *state = super().__reduce__()
        make, *plain = (self._plain_class if x is type(self) else x for x in (make, *arguments))
        return make, tuple(plain), *state


@functools.cache
def _table_class(plain: type) -> type:
    members = {"__slots__": (), "__module__": plain.__module__, "_plain_class": plain}
    return type(plain.__name__, (Table, plain), members)


def as_table(tensor: Tensor) -> Table:
    """Make a Tensor that has a Leaf into a Table, in place."""
    if not isinstance(tensor, Table):
        leaf = tensor._node
        assert isinstance(leaf, Leaf)
        with leaf.lock:
            if not isinstance(tensor, Table):
                leaf.store = RowStore()
                plain: type = type(tensor)
                tensor.__class__ = _table_class(plain)
    assert isinstance(tensor, Table)
    return tensor


extension.use_tables(Table, _slot, EXPOSED, sync.assign_all)
