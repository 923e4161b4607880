"""The operators and ndarray methods of a Tensor, each a thin call into the registry."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, Self, SupportsIndex, TypeAlias, TypeVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from parallel_ad.arrays import DType, Shape
from parallel_ad.core.dispatch import IMPLEMENTATIONS, call_function, implementation_of

if TYPE_CHECKING:
    from parallel_ad.core.tensor import Tensor

T = TypeVar("T")
Axes: TypeAlias = SupportsIndex | Sequence[SupportsIndex]
# The registry, typed for the functions that return a Tensor.
_OPERATIONS: dict[object, Callable[..., Tensor]] = IMPLEMENTATIONS


class _ReducingMethod(Protocol):
    """`more` and `options` are NumPy's other arguments: `dtype`, `out`, `where`, `ddof`..."""

    def __call__(
        self, axis: Axes | None = None, *more: object, keepdims: bool = False, **options: object
    ) -> Tensor: ...


def _binary(ufunc: object) -> Callable[[Any, ArrayLike], Tensor]:
    def method(self: Tensor, other: ArrayLike) -> Tensor:
        try:
            return _OPERATIONS[ufunc](self, other)
        except TypeError:
            # NumPy's way for the right operand to claim an operator.
            if getattr(other, "__array_ufunc__", ufunc) is None and ufunc != "__getitem__":
                return NotImplemented  # type: ignore[no-any-return]
            raise

    return method


def _reflected(ufunc: np.ufunc) -> Callable[[Any, ArrayLike], Tensor]:
    return lambda self, other: _OPERATIONS[ufunc](other, self)


def _in_place(ufunc: np.ufunc) -> Callable[[T, ArrayLike], T]:
    return lambda self, other: IMPLEMENTATIONS["in place"](ufunc, self, other)


def _unary(function: object) -> Callable[[Any], Tensor]:
    return lambda self: IMPLEMENTATIONS[function](self)


def _call(function: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Tensor:
    has_work_array = any(map(_is_work_array, map(type, (*args, *options.values()))))
    result: Tensor = (
        function(*args, **options) if has_work_array else call_function(function, args, options)
    )
    return result


def _method(function: object) -> Callable[..., Tensor]:
    def method(self: Tensor, *args: object, **options: object) -> Any:
        if len(args) > 1 or "out" in options:
            return _call(function, (self, *args), options)
        return implementation_of(function)(self, *args, **options)

    return method


_reduction: Callable[[object], _ReducingMethod] = _method


def _part(function: object) -> Any:
    read = _unary(function)
    return property(read, lambda self, new: read(self).__setitem__(..., new))


def _sequence(arguments: tuple[object, ...]) -> object:
    """Both `reshape(2, 3)` and `reshape((2, 3))` are allowed."""
    return arguments[0] if len(arguments) == 1 else arguments


def _is_work_array(kind: type) -> bool:
    """One goes first, since it may have to become a Tensor (stand_ins/work_arrays.py)."""
    return hasattr(kind, "_is_work_array")


class NumPyMethods:
    __slots__ = ("__weakref__",)
    shape: Shape
    dtype: DType
    device = "cpu"
    # Above those of pandas' own classes, which then leave `series * tensor` to us.
    __pandas_priority__, __array_priority__ = 5000, 2000

    def to_device(self, device: str, /, *, stream: None = None) -> Self:
        if device != self.device:
            raise ValueError(f"A Tensor's only device is 'cpu', not {device!r}.")
        return self

    def __array_namespace__(self, /, *, api_version: str | None = None) -> Any:
        np.empty(0).__array_namespace__(api_version=api_version)  # type: ignore[arg-type]
        return IMPLEMENTATIONS["__array_namespace__"]()

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if options or method != "__call__":
            if any(map(_is_work_array, map(type, options.get("out", ())))):
                return NotImplemented
            return IMPLEMENTATIONS["ufunc"](ufunc, method, inputs, options)
        return implementation_of(ufunc)(*inputs)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        if len(types) > 1 and any(map(_is_work_array, types)):
            return NotImplemented
        return call_function(function, args, options)

    __add__, __radd__ = _binary(np.add), _reflected(np.add)
    __sub__, __rsub__ = _binary(np.subtract), _reflected(np.subtract)
    __mul__, __rmul__ = _binary(np.multiply), _reflected(np.multiply)
    __truediv__, __rtruediv__ = _binary(np.divide), _reflected(np.divide)
    __pow__, __rpow__ = _binary(np.power), _reflected(np.power)
    __mod__, __rmod__ = _binary(np.remainder), _reflected(np.remainder)
    __floordiv__, __rfloordiv__ = _binary(np.floor_divide), _reflected(np.floor_divide)
    __divmod__, __rdivmod__ = _binary(np.divmod), _reflected(np.divmod)
    __lshift__, __rlshift__ = _binary(np.left_shift), _reflected(np.left_shift)
    __rshift__, __rrshift__ = _binary(np.right_shift), _reflected(np.right_shift)
    __matmul__, __rmatmul__ = _binary(np.matmul), _reflected(np.matmul)
    __and__, __rand__ = _binary(np.bitwise_and), _reflected(np.bitwise_and)
    __or__, __ror__ = _binary(np.bitwise_or), _reflected(np.bitwise_or)
    __xor__, __rxor__ = _binary(np.bitwise_xor), _reflected(np.bitwise_xor)
    __lt__, __le__ = _binary(np.less), _binary(np.less_equal)
    __gt__, __ge__ = _binary(np.greater), _binary(np.greater_equal)
    __eq__, __ne__ = _binary(np.equal), _binary(np.not_equal)  # type: ignore[assignment]
    __hash__ = object.__hash__
    __neg__, __pos__ = _unary(np.negative), _unary(np.positive)
    __abs__, __invert__ = _unary(np.absolute), _unary(np.invert)
    __getitem__: ClassVar[Callable[[Any, Any], Tensor]] = _binary("__getitem__")

    __iadd__, __isub__ = _in_place(np.add), _in_place(np.subtract)
    __imul__, __itruediv__ = _in_place(np.multiply), _in_place(np.divide)
    __ipow__, __imatmul__ = _in_place(np.power), _in_place(np.matmul)
    __imod__, __ifloordiv__ = _in_place(np.remainder), _in_place(np.floor_divide)
    __iand__, __ior__ = _in_place(np.bitwise_and), _in_place(np.bitwise_or)
    __ixor__ = _in_place(np.bitwise_xor)
    __ilshift__, __irshift__ = _in_place(np.left_shift), _in_place(np.right_shift)

    sum, mean, prod, var, std = map(_reduction, (np.sum, np.mean, np.prod, np.var, np.std))
    max, min, argmax, argmin = map(_reduction, (np.max, np.min, np.argmax, np.argmin))
    any, all, cumsum, cumprod = map(_reduction, (np.any, np.all, np.cumsum, np.cumprod))
    nonzero: Callable[[], tuple[Tensor, ...]] = _method(np.nonzero)  # type: ignore[assignment]
    argsort, argpartition = _method(np.argsort), _method(np.argpartition)
    dot, round, trace = _method(np.dot), _method(np.round), _method(np.trace)
    swapaxes, squeeze, ravel = _method(np.swapaxes), _method(np.squeeze), _method(np.ravel)
    take, choose, searchsorted = _method(np.take), _method(np.choose), _method(np.searchsorted)
    repeat, diagonal, put = _method(np.repeat), _method(np.diagonal), _method(np.put)
    real: Tensor = _part(np.real)
    imag: Tensor = _part(np.imag)
    T: Tensor = _part(np.transpose)
    mT: Tensor = _part(np.matrix_transpose)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.itemsize * math.prod(self.shape)

    @property
    def flat(self: Any) -> Flat:
        return Flat(self)

    @flat.setter
    def flat(self: Any, values: ArrayLike) -> None:
        Flat(self)[:] = values

    def reshape(self, *shape: Axes, **options: str | bool | None) -> Tensor:
        return _OPERATIONS[np.reshape](self, _sequence(shape), **options)

    def transpose(self, *axes: Axes | None) -> Tensor:
        return _OPERATIONS[np.transpose](self, _sequence(axes) if axes else None)

    def flatten(self, order: str = "C") -> Tensor:
        return _OPERATIONS[np.reshape](self, -1, order, copy=True)

    def copy(self, order: str = "C") -> Tensor:
        return _OPERATIONS[np.copy](self, order)

    def astype(
        self, dtype: DTypeLike, order: str = "K", casting: Any = "unsafe", *, copy: bool = True
    ) -> Tensor:
        if casting != "unsafe" and not np.can_cast(self.dtype, dtype, casting):
            raise TypeError(
                f"Cannot cast {self.dtype} to {np.dtype(dtype)} by the rule {casting!r}."
            )
        converted = _OPERATIONS[np.astype](self, dtype, copy=copy)
        return converted if order in "KA" else converted.copy(order)

    def conjugate(self) -> Tensor:
        return _OPERATIONS[np.conjugate](self) if self.dtype.kind == "c" else self  # type: ignore[return-value]

    conj = conjugate

    def clip(
        self, min: ArrayLike | None = None, max: ArrayLike | None = None, out: Tensor | None = None
    ) -> Tensor:
        return _call(np.clip, (self, min, max), {"out": out})

    def compress(
        self, condition: ArrayLike, axis: int | None = None, out: Tensor | None = None
    ) -> Tensor:
        return _call(np.compress, (condition, self, axis), {"out": out})

    def fill(self, value: ArrayLike) -> None:
        self[...] = value

    def sort(self, axis: int = -1, *args: Any, **options: Any) -> None:
        self[...] = IMPLEMENTATIONS[np.sort](self, axis, *args, **options)

    def partition(self, kth: ArrayLike, axis: int = -1, *args: Any, **options: Any) -> None:
        self[...] = IMPLEMENTATIONS[np.partition](self, kth, axis, *args, **options)

    def __setitem__(self, index: Any, value: ArrayLike) -> None:
        IMPLEMENTATIONS["__setitem__"](self, index, value)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of a 0-d Tensor")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        if not self.shape:
            raise TypeError("iteration over a 0-d Tensor")
        return map(self.__getitem__, range(self.shape[0]))

    def __contains__(self, value: ArrayLike) -> bool:
        return bool((self == value).any())


class Flat:
    """`tensor.flat`: the elements in C order, to read, assign or iterate over."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor

    def __len__(self) -> int:
        return int(self._tensor.size)

    def __iter__(self) -> Iterator[Tensor]:
        return (self._tensor[index] for index in np.ndindex(self._tensor.shape))

    def __getitem__(self, index: Any) -> Tensor:
        return self._tensor.ravel()[index].copy()

    def __setitem__(self, index: Any, values: ArrayLike) -> None:
        self._tensor.put(np.arange(len(self))[index], values)
