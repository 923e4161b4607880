"""Makes Cells of the arrays and Tensors that a call's operations meet.

An operation must see the values of the moment at which the function applied it, though it runs
later. So memory that the user can write to is copied, and compared with the copy at each later use.
The library's own arrays never change, until `.data` hands one out.
"""

from itertools import compress
from typing import TYPE_CHECKING

import numpy as np

from parallel_ad.arrays import Array
from parallel_ad.core.exposure import EXPOSED, owner_of
from parallel_ad.core.mode import changed_mode
from parallel_ad.core.ownership import are_held, other_holders
from parallel_ad.core.pending import Backing, Cell, Pending, pending
from parallel_ad.core.saved import COPY_LIMIT_BYTES
from parallel_ad.core.tensor import Tensor, Value, escaped_trace, visible_data
from parallel_ad.core.views import ParameterView, made_lasting
from parallel_ad.ops.shapes import BroadcastTo
from parallel_ad.stand_ins.arrays import PendingArray

if TYPE_CHECKING:
    from parallel_ad.compiler.following.calls import CallState

_SMALL_BYTES = 1 << 16


def copy_of(array: Array) -> Array:
    return np.array(array, array.dtype.newbyteorder("="), order="C")


def same_bytes(array: Array, copy: Array) -> bool:
    if array.dtype != copy.dtype:
        array = array.astype(copy.dtype)
    if array.nbytes <= _SMALL_BYTES or array.itemsize > 8:
        return array.shape == copy.shape and array.tobytes() == copy.tobytes()
    whole_numbers = f"u{array.itemsize}"  # Unlike floats, these tell NaNs and zeros apart.
    return np.array_equal(array.view(whole_numbers), copy.view(whole_numbers))


class CallInputs:
    __slots__ = ("_call", "_earlier", "_views", "arrays", "has_outside_graph", "tensors")

    def __init__(self, call: "CallState") -> None:
        self._call = call
        # By id. Each holds the array or the Tensor, so that no other takes that id.
        self.arrays: dict[int, PendingArray] = {}
        self._views: dict[int, tuple[Tensor, Cell, Pending]] = {}
        #: The Tensors that it has met since the last effect.
        self.tensors: dict[Tensor, Cell] = {}
        # The Cells from before that effect that are still needed.
        self._earlier: list[Cell] = []
        #: Whether any Tensor was the result of operations from before the call.
        self.has_outside_graph = False

    def stand_in(self, array: Array | np.generic) -> PendingArray:
        """The array is not copied until an operation first uses it."""
        dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
        cell = Cell(self._call, array.shape, dtype, np.asarray(array))
        stand_in = pending(PendingArray, cell, None)
        if type(array) is np.ndarray:
            stand_in._backing = Backing(array)
        return stand_in

    def of_array(self, array: Array) -> Pending:
        if (known := self.arrays.get(id(array))) is not None:
            return known
        if 0 in array.strides and array.size > 1:  # A copy would be as large as the broadcast.
            core = array[(*(slice(None if stride else 1) for stride in array.strides), ...)]
            if core.size < array.size:
                with changed_mode(tracer=self._call, partition=None, watcher=None):
                    return BroadcastTo.apply(self.of_array(core), shape=array.shape)  # type: ignore[return-value]
        self.arrays[id(array)] = stand_in = self.stand_in(array)
        if (journal := self._call.journal) is not None:
            journal.constant(stand_in._cell)
        return stand_in

    def constant(self, array: Array) -> Cell:
        """For an array that nothing will write to."""
        cell = Cell(self._call, array.shape, array.dtype, array)
        if (journal := self._call.journal) is not None:
            journal.constant(cell)
        return cell

    def refresh(self, tensor: Pending, part: Value | None = None) -> None:
        """Bring its Cell in line with its real memory, or with this part of that."""
        backing = tensor._backing
        assert backing is not None
        array, copy = backing.array, backing.copy
        if copy is not None:
            if part is None and same_bytes(array, copy):
                return
            if part is not None and same_bytes(np.asarray(array[part]), np.asarray(copy[part])):
                return
        backing.copy = copy_of(array)
        if tensor._cell.array is array:
            tensor._cell.array = backing.copy
        else:
            tensor._cell = self.constant(backing.copy)

    def of_tensor(self, tensor: Tensor) -> Cell:
        """For a Tensor that this call has not made."""
        if id(tensor) in self._call.outdated:
            self._call.flush()
        known = self.tensors.get(tensor)
        is_alone = known is None and not other_holders(tensor, "_data")
        array, node = visible_data(tensor), tensor._node
        is_same = known is not None and known.taken is array
        if known and is_same and (known.array is array or same_bytes(array, known.value())):
            return known
        if tensor._slot is not None and not tensor._is_pending:
            raise escaped_trace()
        is_safe = (is_alone and array.base is None) or not (
            node is None or node.borrowed is not False or id(owner_of(array)) in EXPOSED
        )
        cell = Cell(self._call, array.shape, array.dtype, array if is_safe else copy_of(array))
        cell.source, cell.taken, self.tensors[tensor] = tensor, array, cell
        self._earlier += [known] if known else []
        if node is not None and node.edges:
            self.has_outside_graph = True
        if (journal := self._call.journal) is not None:
            journal.tensor(cell, tensor)
        return cell

    def of_view(self, view: ParameterView) -> Pending:
        """A view such as a tied `w.T` is taken again, so that the plan reads only its base."""
        link = view._link
        base = self.of_view(link.base) if type(link.base) is ParameterView else None
        cell = self.of_tensor(link.base) if base is None else base._cell
        if (known := self._views.get(id(view))) is not None and known[1] is cell:
            return known[2]
        base = pending(Pending, cell, link.base._node) if base is None else base
        has_graph = view._node is not None
        with changed_mode(tracer=self._call, recording=has_graph, partition=None, watcher=None):
            taken: Pending = link.kind.take(base, link.argument)
        made_lasting(taken._node, base._node)
        self._views[id(view)] = view, cell, taken
        return taken

    def cells_in(self, owner: Array) -> list[Cell]:
        """The Cells that lie in this array's memory. Any thread may ask."""
        return [cell for cell in self._shared() if owner_of(cell.value()) is owner]

    def _shared(self) -> list[Cell]:
        return [*self._earlier, *self.tensors.copy().values()]

    def before_flush(self) -> None:
        """Clear the caches, or the plan would compute values that only they hold."""
        self._views.clear()
        self.arrays.clear()

    def after_effect(self) -> None:
        """Forget the Tensors read so far, since the effect may have changed any of them."""
        if not (self.tensors or self._earlier):
            return
        cells = self._shared()
        # A Cell that only this list and one of ours hold is no more use.
        self._earlier = list(compress(cells, are_held(cells, known=2)))
        self.tensors = {}

    def close(self, are_needed: bool) -> None:
        """If a graph outlives the call, it gets copies where eager mode would have made them."""
        for cell in self._shared() if are_needed else ():
            array = cell.value()
            if array.nbytes <= COPY_LIMIT_BYTES or id(owner_of(array)) in EXPOSED:
                cell.array = copy_of(array)
            cell.source = cell.taken = None
        self.tensors, self._earlier = {}, []
        self.before_flush()
