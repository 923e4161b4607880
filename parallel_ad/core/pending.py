"""Tensors whose values `jit` has yet to compute.

Whatever asks one for its array gets it, after the operations that lead to it have run. So code that
knows nothing of them still works, and only pays for computing early.
"""

import copy
import math
import weakref
from collections.abc import Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import numpy as np

from parallel_ad.arrays import Array, DType, Shape
from parallel_ad.core.mode import current_mode
from parallel_ad.core.node import Node
from parallel_ad.core.tensor import Tensor, Value, visible_data, wrap
from parallel_ad.native import extension, twin

P = TypeVar("P", bound="Pending")
set_class = vars(object)["__class__"].__set__
_ZEROS = bytes(32)


class OwningCall(Protocol):
    """The call of a compiled function that a Cell belongs to."""

    is_open: bool
    #: Whether any of its Cells is a Python number.
    has_numbers: bool
    #: Its Tensors, so that it can tell at its end which have been kept.
    tensors: "list[weakref.ref[Pending]]"

    def is_following(self) -> bool:
        """Whether this thread's operations go to it now."""

    def compute(self, cell: "Cell") -> Array: ...

    def not_replayed(self, why: str) -> None: ...

    def note_view(self, view: "Pending") -> None: ...


class Cell:
    """One value of a call. It never changes, once it has been computed."""

    __slots__ = (
        *("__weakref__", "array", "call", "dtype", "entry", "index", "number", "output", "shape"),
        *("is_number", "ndim", "source", "stretch", "taken"),
    )

    def __init__(self, call: OwningCall, shape: Shape, dtype: DType, array: Array | None) -> None:
        self.call, self.shape, self.dtype, self.array = call, shape, dtype, array
        self.ndim = len(shape)
        #: The stretch of operations that makes or reads it, and its place there.
        self.stretch: Any = None
        self.index = 0
        #: What recorded the operation that makes it, and which of that one's outputs it is.
        self.entry: Any = None
        self.output = 0
        #: Its place among the values of a replay.
        self.number = -1
        #: The Tensor or the NumPy scalar that it was taken from.
        self.source: Value | None = None
        #: Whether eager mode has a Python number here, as for the count that a loop gives.
        self.is_number = False
        #: The array that `source` had at the time. `array` may be a copy of it.
        self.taken: Array | None = None

    def value(self) -> Array:
        return self.call.compute(self) if self.array is None else self.array

    def strides(self) -> tuple[int, ...] | None:
        """The strides that eager mode would give it, or None for C order."""
        return None if self.entry is None else self.entry.strides_of(self)


class Backing:
    """Memory that the user can write to, and the copy of it that the Tensor's Cell stands for."""

    __slots__ = ("array", "copy", "is_lent")

    def __init__(self, array: Array, copy: Array | None = None) -> None:
        self.array, self.copy = array, copy
        #: Whether a stand-in has handed it out. From then on all its views have memory too.
        self.is_lent = False


def outline_of(shape: Shape, dtype: DType) -> Array:
    return np.ndarray(shape, dtype, _ZEROS, 0, (0,) * len(shape))


def example_of(cell: Cell) -> Array:
    """An array with the value's shape, dtype and strides. It may hold zeros in its place."""
    if (strides := cell.strides()) is None or not math.prod(cell.shape):
        return np.zeros(cell.shape, cell.dtype) if cell.array is None else cell.array
    spans = [(n - 1) * stride for n, stride in zip(cell.shape, strides, strict=True)]
    memory = np.zeros(sum(map(abs, spans)) + cell.dtype.itemsize, np.uint8)
    example = np.ndarray(cell.shape, cell.dtype, memory, -sum(x for x in spans if x < 0), strides)
    if cell.array is not None and cell.dtype.kind in "biu":
        example[...] = cell.array
    return example


def _from_cell(name: str) -> property:
    """A property that runs no Python, since layers read it many times a call."""
    return property(getattr(extension, f"{name}_of", attrgetter(f"_cell.{name}")))


class Pending(Tensor):
    """It adds no slot, so that an assignment can change its class to Tensor."""

    if not TYPE_CHECKING:  # The checker would refuse assignments to the renamed slots.
        __slots__ = ()
    _is_pending = True
    _cell: Cell = vars(Tensor)["_slot"]
    _backing: Backing | None = vars(Tensor)["_data"]

    @property
    def _slot(self) -> Cell | None:
        """Outside a recording, and after its call, it is a Tensor like any other."""
        return self._cell if self._cell.call.is_open and current_mode().tracer else None

    @property
    def _data(self) -> Array:
        cell = self._cell
        cell.call.not_replayed("needs the value of an array")
        return cell.value() if self._backing is None else self._backing.array

    @_data.setter
    def _data(self, array: Array) -> None:
        set_class(self, Tensor)
        self._data, self._slot = array, None  # type: ignore[misc]

    shape: Shape = _from_cell("shape")  # type: ignore[assignment]
    dtype: DType = _from_cell("dtype")  # type: ignore[assignment]
    ndim: int = _from_cell("ndim")  # type: ignore[assignment]
    size: int = property(lambda self: math.prod(self._cell.shape))  # type: ignore[assignment]

    def _outline(self) -> Array:
        cell = self._cell
        return outline_of(cell.shape, cell.dtype) if cell.array is None else cell.array

    def _memory(self) -> Array:
        if (cell := self._cell).strides():
            return example_of(cell)
        return np.empty([min(n, 2) for n in cell.shape], cell.dtype)

    def _shares_memory_with(self, operand: Tensor) -> bool:
        entry = self._cell.entry
        return entry is not None and bool(entry.is_view)

    def _with_node(self, node: Node | None) -> Tensor:
        if not (self._cell.call.is_open and current_mode().tracer):
            return wrap(self._data, node)
        return pending(type(self) if node is None else Pending, self._cell, node)

    def _read(self, how: str) -> Array:
        self._cell.call.not_replayed(f"reads a value ({how})")
        return visible_data(self)

    def _lend(self, array: Array) -> Array:
        if self._backing is None:
            array = np.array(array, order="K")  # What has been recorded still needs the Cell's.
            self._backing = Backing(array, self._cell.array)
        return super()._lend(self._backing.array)

    def __reduce__(self) -> Any:
        return wrap(self._data, self._node).__reduce__()

    def __repr__(self) -> str:
        return repr(wrap(self._data, self._node))


Pending.__name__ = "Tensor"  # As users' messages should call it.


def pending(kind: type[P], cell: Cell, node: Node | None) -> P:
    tensor = object.__new__(kind)
    tensor._cell, tensor._node, tensor._backing, tensor._link = cell, node, None, None
    cell.call.tensors.append(weakref.ref(tensor))
    return tensor


@twin
def pending_tensors(cells: Sequence[Cell]) -> list[Pending]:
    """A Tensor with no graph for each Cell of a call that is under way."""
    return [pending(Pending, cell, None) for cell in cells]


def with_saved_values(operation: Any, values: Sequence[Value] | None = None) -> Any:
    """A copy of an operation that `jit` recorded, in the state that `forward` would have left.

    The original holds Cells in place of what it saves. The copy has `values` there, which default
    to Tensors during a recording, and to arrays outside one.
    """
    entry, cells = operation._entry, operation._cells
    if values is None and current_mode().tracer is not None:
        values = [pending(Pending, cell, None) for cell in cells]
    elif values is None:
        for cell in cells:
            cell.call.not_replayed("differentiates eagerly")
        if entry.has_run:
            return operation if operation._builtin else cells[-1].value()[()]
        values = [cell.value() for cell in cells]
    ready = copy.copy(operation)
    vars(ready).update(entry.state, _entry=None, _fingerprints=())
    saved = list(ready._saved)
    for place, value in zip(entry.places, values, strict=False):
        saved[place] = value
    ready._saved = tuple(saved)
    if not operation._builtin:
        ready._handle = values[-1]
    return ready
