"""Stand-ins for the ndarrays and NumPy scalars inside a compiled function.

To the library it is a Tensor, so that NumPy calls on it are compiled. To the function it is the
array: whatever a Tensor cannot do, or would do differently, NumPy does on the real values.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator
from contextvars import Context
from fractions import Fraction
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike

from parallel_ad.arrays import Array
from parallel_ad.core.introspection import is_shuffling, is_sparse_product
from parallel_ad.core.mode import current_mode
from parallel_ad.core.numpy_methods import NumPyMethods
from parallel_ad.core.pending import Backing, Cell, Pending, example_of, set_class
from parallel_ad.core.tensor import Tensor, settled
from parallel_ad.core.views import Link, base_of, has_visible_base, links_to
from parallel_ad.runtime.signals import raise_if_signalled
from parallel_ad.stand_ins.containers import VIEWS, plain

_BINARY = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift"
_OPERATORS = [*_BINARY.split(), "lt", "le", "gt", "ge", "eq", "ne"]
_UNARY = "neg pos abs invert contains getitem setitem"
_READS = "bool int float complex index repr str format hash round trunc"


class TracedFloat:
    """The base class of the stand-ins for float arguments, which compiler/replaying/ makes."""

    __slots__ = ()


# With any other operand, such as a Series or a masked array, the result is not a plain array.
_ORDINARY = (Tensor, TracedFloat, np.generic, int, float, complex, list, tuple, range)
# These must return a Python bool, so they are left to NumPy.
_PREDICATES = frozenset({np.allclose, np.array_equal, np.array_equiv})


def _take(link: Link, array: Array) -> Array:
    """The link's view of `array`, taken in an empty context so that it is not traced."""
    return Context().run(link.kind.take, array, link.argument)  # type: ignore[arg-type]


def share_backing(view: Pending) -> None:
    """Give a new view its part of its base's real memory, if the base has any."""
    link = view._link
    if (backing := link.base._backing) is not None:
        copy = view._cell.array if backing.copy is None else _take(link, backing.copy)
        view._backing = Backing(_take(link, backing.array), copy)


def _memory_of(x: StandIn) -> Array:
    """The real array. From now on it is the value, so the user may keep it and write to it."""
    if x._backing is None:
        x._cell.call.not_replayed("hands an array to code that is not compiled")
        if type(x._link) is Link and type(x._link.base) in STAND_INS:
            x._backing = Backing(_take(x._link, _memory_of(x._link.base)))  # type: ignore[arg-type]
        else:
            value = x._cell.value()
            x._backing = Backing(_laid_out(x._cell), value)
    if (backing := getattr(owner := base_of(x), "_backing", None)) and not backing.is_lent:
        backing.is_lent = True
        _give_memory_to_views(owner)
    return x._backing.array


def _laid_out(cell: Cell) -> Array:
    """A copy of the value, with its axes in the order in memory that eager mode would give them."""
    if cell.strides() is None:
        return np.array(cell.value(), order="K")
    array = np.empty_like(example_of(cell))
    array[...] = cell.value()
    return array


def _give_memory_to_views(base: Any) -> None:
    view: Any
    for link in links_to(base):
        if hasattr(link, "view") and type(view := link.view()) in STAND_INS:
            _memory_of(view)
            _give_memory_to_views(view)


def share_backing_if_lent(view: Pending) -> None:
    """`share_backing` for a view at a pending index, which is computed only if it must be."""
    backing = getattr(base_of(view), "_backing", None)
    if type(view) is PendingArray and backing and backing.is_lent:
        _memory_of(view)


def _is_scalar(x: StandIn) -> bool:
    return not x._cell.shape and x._backing is None and x._link is None


def _scalar_in(cell: Cell) -> Any:
    return cell.value().item() if cell.is_number else cell.value()[()]


def _real(x: StandIn) -> Any:
    """The ndarray, NumPy scalar or Python number that `x` stands for."""
    x._cell.call.not_replayed("hands an array to code that is not compiled")
    return _scalar_in(x._cell) if _is_scalar(x) else _memory_of(x)


def _value(x: StandIn, how: str) -> Any:
    """`_real` without a copy, for a caller that keeps no reference to the result."""
    x._cell.call.not_replayed(f"reads a value ({how})")
    return _scalar_in(x._cell) if _is_scalar(x) else x._data


def all_real(value: Any) -> Any:
    value = plain(value) if type(value) in VIEWS else value
    if type(value) in (tuple, list):
        return type(value)(map(all_real, value))
    return {k: all_real(x) for k, x in value.items()} if type(value) is dict else settled(value)


def _on_real(
    function: Callable[..., object], x: StandIn, *args: object, **options: object
) -> object:
    result = function(real := _real(x), *all_real(args), **all_real(options))
    return x if result is real and x._backing is not None and type(x) is PendingArray else result


class StandIn:
    """What a stand-in does both during its call and after it."""

    if not TYPE_CHECKING:  # The checker would refuse assignments to the subclasses' slots.
        __slots__ = ()
    _backing: Backing | None
    _cell: Cell
    _data: Array
    _item: Callable[[Any], Tensor]  # `__getitem__`, without the test for `shuffle`.
    _link: Any
    _settled = _real

    def __new__(cls, value: object) -> Any:
        """For code that converts a number with `type(x)(number)`, as `statistics` does."""
        return np.float64(value) if isinstance(value, Fraction) else np.asarray(value)[()]

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """Makes `isinstance` hold, except in SciPy's product, which would pass it to C."""
        if type(self) is PendingArray and is_sparse_product():
            return PendingArray
        if self._cell.is_number:
            return type(self._outline().item() if type(self) is PendingArray else _real(self))
        return self._cell.dtype.type if _is_scalar(self) else np.ndarray

    def __getattr__(self, name: str) -> Any:
        # Code that only probes for a protocol must not have the value computed.
        if name.startswith("_") or not hasattr(self.__class__, name):
            raise AttributeError(f"{self.__class__.__name__!r} object has no attribute {name!r}")
        return getattr(_real(self), name)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        if self._cell.call.is_following() and is_sparse_product():
            return np.empty((), object)  # SciPy then leaves the product to `__rmatmul__`.
        if copy or _is_scalar(self):
            return np.array(_value(self, "`np.array`"), dtype)
        return np.array(_real(self), dtype, copy=copy)

    def __buffer__(self, flags: int) -> memoryview:
        return memoryview(_real(self))

    def __dlpack__(self, **options: Any) -> Any:
        return np.asarray(_real(self)).__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return np.empty(0).__dlpack_device__()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _value(self, "Pickling").__reduce_ex__(protocol)

    def item(self, *index: int) -> Any:
        return np.asarray(_value(self, "`.item()`")).item(*index)

    def tolist(self) -> Any:
        return _value(self, "`.tolist()`").tolist()

    def resize(self, *shape: Any, refcheck: bool = True) -> None:
        # Recorded work may still read the memory, so NumPy must always check who holds it.
        _reinterpret(self, lambda x: x.resize(*all_real(shape)))


def _reinterpret(x: StandIn, change: Callable[[Array], object]) -> None:
    """Change the shape or the dtype of the real array in place."""
    change(array := _real(x))
    if x._backing is not None:
        x._cell, x._backing.copy = Cell(x._cell.call, array.shape, array.dtype, array), None


def _reader(name: str) -> Callable[..., object]:
    function = {"index": operator.index, "trunc": lambda x: x.__trunc__()}.get(name)
    function = function or __builtins__[name]  # type: ignore[index]
    return lambda self, *args: function(_value(self, f"`{name}`"), *args)


for _name in _READS.split():
    setattr(StandIn, f"__{_name}__", _reader(_name))


class PendingArray(StandIn, Pending):
    """A stand-in during its call."""

    __slots__ = ()

    def __iter__(self) -> Iterator[Tensor]:
        if not (self._cell.call.is_following() and self._cell.shape):
            items: Iterator[Tensor] = iter(_real(self))
            return items
        return map(self._item, range(len(self)))

    def _lend(self, array: Array) -> Array:
        return _memory_of(self)

    def __copy__(self, _: object = None) -> Tensor:
        return self.copy("K")

    __deepcopy__ = __copy__  # type: ignore[assignment]

    def keep(self) -> None:
        """Stop being a Tensor, because the call has ended and the function has stored this."""
        set_class(self, KeptArray)


class _Slots(NumPyMethods):
    __slots__ = Tensor.__slots__


class KeptArray(StandIn, _Slots):
    """A stand-in that the function has stored. It passes everything on to the real array."""

    __slots__ = ()
    _cell: Cell = vars(_Slots)["_slot"]
    _backing: Backing | None = vars(_Slots)["_data"]
    # Another thread may be in the middle of using it as a Tensor.
    _data, _slot, _is_pending, _in_pieces = property(vars(Pending)["_data"].fget), None, True, False
    ndim, size = property(attrgetter("_cell.ndim")), vars(Pending)["size"]

    def __copy__(self, _: object = None) -> object:
        return _real(self).copy("K")

    __deepcopy__ = __copy__


STAND_INS = (PendingArray, KeptArray)


def as_plain(tensor: Tensor) -> Tensor:
    """Make a new Tensor without a graph look like the array that eager mode would give."""
    if type(tensor) is Pending:
        set_class(tensor, PendingArray)
    return tensor


def _install(
    name: str,
    on_array: Callable[..., object],
    compiles: Callable[[Any, StandIn], bool] | None = None,
) -> None:
    """Give the stand-ins a method: the Tensor's where that works, and otherwise `on_array`.

    `compiles` gets the first argument and the stand-in, and returns False to choose `on_array`.
    """
    on_tensor: Any = getattr(Tensor, name)
    on_tensor = on_tensor.fget if isinstance(on_tensor, property) else on_tensor

    is_operator = name.startswith("__") and not name.startswith("__array")

    def kept(self: StandIn, *args: object, **options: object) -> object:
        return _on_real(on_array, self, *args, **options)

    def during(self: StandIn, *args: object, **options: object) -> object:
        if self._cell.is_number and is_operator:
            if self._cell.call.is_following() and _is_float_arithmetic(name, self, *args):
                result = on_tensor(self, *args)
                result._cell.is_number = True
                return result
            if all(map(_is_python_number, args)):
                return _on_real(on_array, self, *args)  # Python's ints do not overflow.
            if hasattr(args[0], "bounds"):  # A traced Number (ir/numbers.py) has its own operator.
                return NotImplemented
        if self._cell.call.is_following() and (compiles is None or compiles(args[0], self)):
            try:
                result = on_tensor(self, *args, **options)
                if type(result) is PendingArray and result._link is not None:
                    _check_view(result, self)
                return result
            except Exception as error:
                # NumPy can do it, or else raises the error that eager mode would.
                raise_if_signalled(error)
                if _is_in_body():
                    raise
        return _on_real(on_array, self, *args, **options)

    for kind, method in (KeptArray, kept), (PendingArray, during):
        if isinstance(getattr(Tensor, name), property):
            setattr(kind, name, property(method, lambda x, new: setattr(_real(x), name, new)))
        elif name not in vars(kind):
            setattr(kind, name, method)


def _check_view(view: PendingArray, x: Any) -> None:
    """Unlink a result of a method of `x` from its base, if NumPy would not give a view."""
    if view._link.base is x or base_of(view) is base_of(x):
        is_view = not _is_scalar(x)
    else:
        is_view = bool(view._cell.shape) or has_visible_base(view)
    if not is_view:
        view._link = view._backing = None


def _is_in_body() -> bool:
    return not getattr(current_mode().tracer, "is_real", True)


def _is_python_number(x: Any) -> bool:
    return x._cell.is_number if type(x) in STAND_INS else type(x) in (bool, int, float, complex)


def _is_float_arithmetic(name: str, x: StandIn, other: Any = None, *_: object) -> bool:
    """For a Python number `x`: whether this operator gives a float that NumPy's would give too."""
    is_pending = type(other) is PendingArray and other._cell.is_number
    kinds = {x.__class__, other.__class__}
    if not kinds <= {int, float} or (type(other) in STAND_INS and not is_pending):
        return False
    if hasattr(other, "bounds") or (type(other) is int and abs(other) > 2**53):
        return False
    if name == "__truediv__":
        return not is_pending and bool(other != 0)
    return float in kinds and name.strip("_").removeprefix("r") in ("add", "sub", "mul")


def _is_ordinary(x: object, beside: StandIn) -> bool:
    if x.__class__ in (list, tuple):  # A scalar times a list repeats the list.
        return not _is_scalar(beside) or _is_in_body()
    is_array = type(x) is np.ndarray or hasattr(type(x), "_settled")
    return is_array or issubclass(type(x), _ORDINARY) or hasattr(x, "nnz")


def _in_place(name: str) -> None:
    _install(name, getattr(operator, name), _is_ordinary)
    during = getattr(PendingArray, name)

    def method(self: StandIn, other: object) -> object:
        if self._backing is None:
            return during(self, other)
        return _on_real(getattr(operator, name), self, other)

    setattr(PendingArray, name, method)


def _ufunc(_: object, ufunc: np.ufunc, method: str, *inputs: object, **options: object) -> object:
    return getattr(ufunc, method)(*inputs, **options)


def _function(_: object, function: Any, types: Iterable[type], args: Any, options: Any) -> object:
    if any(issubclass(kind, Tensor) and kind is not PendingArray for kind in types):
        return function(*args, **options)
    # Without dispatch, or a stand-in inside an unknown container would bring the call back here.
    return getattr(function, "_implementation", function)(*args, **options)


def _reflected(function: Callable[..., object]) -> Callable[[object, object], object]:
    return lambda x, other: function(other, x)


def _method(name: str) -> Callable[..., object]:
    if isinstance(vars(NumPyMethods)[name], property):
        return operator.attrgetter(name)
    return lambda x, *args, **options: getattr(x, name)(*args, **options)


for _name in _OPERATORS:
    _install(f"__{_name}__", getattr(operator, f"__{_name}__"), _is_ordinary)
for _name in _BINARY.split():
    _install(f"__r{_name}__", _reflected(getattr(operator, f"__{_name}__")), _is_ordinary)
    _in_place(f"__i{_name}__")
for _name in _UNARY.split():
    _install(f"__{_name}__", getattr(operator, f"__{_name}__"))
_install("__iter__", iter)
_install("__divmod__", divmod, _is_ordinary)
_install("__rdivmod__", _reflected(divmod), _is_ordinary)
_install("__array_ufunc__", _ufunc)
_install("__array_function__", _function, lambda f, _: f not in _PREDICATES or _is_in_body())
for _name, _member in vars(NumPyMethods).items():
    if not _name.startswith("_") and _name not in ("device", "itemsize", "nbytes"):
        _install(_name, _method(_name))
PendingArray.__len__ = KeptArray.__len__ = NumPyMethods.__len__  # type: ignore[method-assign]


def _getitem(self: Any, index: object) -> object:
    """NumPy's `shuffle` does `x[i], x[j] = x[j], x[i]` on a stand-in. Views would lose a row."""
    item = self._item(index)
    return item.copy() if type(index) is int and is_shuffling() else item


def _settable(kind: type, name: str) -> property:
    is_pending = kind is PendingArray
    read: property = vars(Pending)[name] if is_pending else property(attrgetter(f"_cell.{name}"))
    return read.setter(
        lambda x, new: _reinterpret(x, lambda array: setattr(array, name, all_real(new)))
    )


for _kind in STAND_INS:
    _kind._item, _kind.__getitem__ = _kind.__getitem__, _getitem  # type: ignore[assignment]
    for _name in "shape", "dtype":
        setattr(_kind, _name, _settable(_kind, _name))
