"""A Parameter that is used by sparse lookups, so that steps update its rows in place."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from parallel_ad.arrays import Array, DType, Shape
from parallel_ad.core.exposure import EXPOSED, expose
from parallel_ad.core.mode import current_mode
from parallel_ad.core.node import Leaf
from parallel_ad.core.tensor import Tensor
from parallel_ad.native import extension
from parallel_ad.runtime import sync
from parallel_ad.state.row_store import Block, Pin, Queue, RowStore, finish
from parallel_ad.state.undo import Undo, undone

_slot = vars(Tensor)["_data"]
_stored: Callable[[Tensor], Array] = _slot.__get__


class Reading(NamedTuple):
    """A lookup that has its place in the table's queue."""

    rows: Array
    values: Array
    accesses: Queue
    undos: tuple[Undo, ...]

    def result(self) -> Array:
        finish(self.accesses)
        return undone(self.values, self.rows, self.undos) if self.undos else self.values


def results_of(readings: Sequence[Reading]) -> list[Array]:
    """The GIL is given up once for all of them."""
    finish(tuple([access for reading in readings for access in reading.accesses]))
    return [reading.result() for reading in readings]


class Table(Tensor):
    """Mixed into the class of a Tensor by `as_table`. It behaves as it did before."""

    __slots__ = ()
    _node: Leaf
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
            if (block := self._block()).is_private():  # So no graph needs a checksum of it.
                expose(block.whole, may_be_saved=False)
        return super()._read(how)

    def _replace_data(self, value: Any, is_users: bool = False) -> None:
        super()._replace_data(value, is_users)
        with self._node.store.lock:
            self._block()  # Lets go of the old array.

    def _block(self) -> Block:
        """Needs the store's lock."""
        store, whole = self._node.store, _stored(self)
        if (block := store.block) is None or block.whole is not whole:
            block = store.block = Block(whole)
        return block

    def _pin(self) -> Pin:
        with (store := self._node.store).lock:
            return Pin(store, self._block())

    def _begin_read(self, rows: Array) -> Reading:
        """`rows` is a block of int64. The values are of this instant, or of the snapshot's."""
        store, pinned = self._node.store, current_mode().pinned
        pin = pinned.get(id(self)) if pinned else None
        with store.lock:
            if pin is None:
                return Reading(rows, *store.queue_read(self._block(), rows), ())
            if isinstance(pin, Pin):
                return Reading(rows, *store.queue_read(pin.block, rows), pin.undos)
            # The snapshot began before this was a Table.
            return Reading(rows, *store.queue_read(Block(pin), rows), ())

    def _writable(self) -> Block:
        """Needs the leaf's lock and the store's, until the update is in the queue."""
        if not (block := self._block()).is_private():
            finish(self._node.store.queue)
            self._data = block.whole.copy()
            block = self._block()
        EXPOSED.pop(id(block.whole), None)  # Whoever was given it has let go.
        return block

    def __reduce__(self) -> tuple[Any, tuple[Any, ...], Any]:
        restore, (_, *arguments), state = super().__reduce__()
        return _restore_table, (restore, self._plain_class, *arguments), state


def _restore_table(restore: Callable[..., Tensor], *arguments: Any) -> Table:
    """Pickles name this function."""
    return as_table(restore(*arguments))


@functools.cache
def _table_class(plain: type) -> type:
    members = {"__slots__": (), "__module__": plain.__module__, "_plain_class": plain}
    return type(plain.__name__, (Table, plain), members)


def as_table(tensor: Tensor) -> Table:
    """`tensor` itself, which has a Leaf."""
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
