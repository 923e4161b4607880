"""Operations that rearrange or convert an array without computing."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from parallel_ad.arrays import Array, DType, Shape
from parallel_ad.core.dispatch import implements
from parallel_ad.core.operation import Builtin, Gradients
from parallel_ad.core.tensor import Tensor, Value, alias, not_replayed, outline
from parallel_ad.core.views import ViewKind, as_view
from parallel_ad.ops.batching import Batched, Broadcasting, shifted, with_rank
from parallel_ad.ops.numpy_types import DTypeLike, ShapeLike
from parallel_ad.stand_ins.pieces import first_part


class Reshape(Builtin):
    cost = 0.0

    def __init__(self, shape: ShapeLike) -> None:
        self.shape = shape

    def forward(self, x: Array) -> Array:
        self.input_shape = x.shape
        return x.reshape(self.shape)

    def backward(self, grad: Value) -> Gradients:
        return grad.reshape(self.input_shape)

    def batch(self, batched: Batched, x: Value) -> Value:
        member = np.broadcast_to(0, x.shape[1:]).reshape(self.shape)
        return self.again(x, shape=(len(x), *member.shape))


class Transpose(Builtin):
    cost = 0.0

    def __init__(self, axes: Sequence[int]) -> None:
        self.axes = axes

    def forward(self, x: Array) -> Array:
        return x.transpose(self.axes)

    def backward(self, grad: Value) -> Gradients:
        return grad.transpose(sorted(range(len(self.axes)), key=self.axes.__getitem__))

    def batch(self, batched: Batched, x: Value) -> Value:
        return self.again(x, axes=(0, *map(shifted, self.axes)))


class BroadcastTo(Builtin):
    def __init__(self, shape: ShapeLike) -> None:
        self.shape = shape

    def forward(self, x: Array) -> Array:
        return np.broadcast_to(x, self.shape)

    def backward(self, grad: Value) -> Gradients:
        return grad

    def batch(self, batched: Batched, x: Value) -> Value:
        shape = np.broadcast_shapes(self.shape)
        return self.again(with_rank(x, len(shape)), shape=(len(x), *shape))


class Cast(Broadcasting):
    def __init__(self, dtype: DType) -> None:
        self.dtype = dtype

    def forward(self, x: Array) -> Array:
        return x.astype(self.dtype)

    def backward(self, grad: Value) -> Gradients:
        return grad


class Copy(Broadcasting):
    """A copy in C order. The layout decides whether a later reshape is a view."""

    def forward(self, x: Array) -> Array:
        return x.copy()

    def backward(self, grad: Value) -> Gradients:
        return grad


_RESHAPED = ViewKind(
    lambda base, shape: Reshape.apply(base, shape=shape),
    lambda base, _, new: Reshape.apply(new, shape=base.shape),
)
_TRANSPOSED = ViewKind(
    lambda base, axes: Transpose.apply(base, axes=axes),
    lambda _, axes, new: Transpose.apply(new, axes=tuple(np.argsort(axes).tolist())),
)
_BROADCAST = ViewKind(lambda base, shape: BroadcastTo.apply(base, shape=shape), None)


def _refuse_assignment(*_: Value) -> Value:
    raise ValueError(
        "distributed.data_parallel: a rank has one sample, so it cannot tell whether a reshape "
        "that merges the batch axis is a view, and an assignment depends on that. Take a `.copy()` "
        "of the reshaped Tensor, or give each rank two samples."
    )


_VIEW_OR_COPY = ViewKind(_refuse_assignment, _refuse_assignment)


def _real_memory(x: Tensor) -> Array:
    """An array with the memory layout that the caller gave, which `jit`'s copy does not keep."""
    backing = x._is_pending and getattr(x, "_backing", None)
    return backing.array if backing else x._memory()


def _is_fortran(x: Tensor, order: str | None) -> bool:
    if order not in ("C", "F", "A", "K", None):
        raise ValueError(f"order must be 'C', 'F', 'A' or 'K', not {order!r}.")
    if order in ("A", "K") and x.ndim > 1:
        not_replayed(f"reshapes in the order {order!r}, which depends on the layout of memory")
    flags = _real_memory(x).flags
    return order == "F" or (order == "A" and flags.f_contiguous and not flags.c_contiguous)


@implements(np.reshape)
def reshape(
    x: Tensor,
    /,
    shape: Any = None,
    order: str = "C",
    *,
    newshape: Any = None,
    copy: bool | None = None,
) -> Tensor:
    if shape is None:
        shape = newshape
    if copy:
        return alias(reshape(x, shape, order))
    if order != "C":
        if _is_fortran(x, order):
            return reshape(x.T, tuple(np.atleast_1d(shape).tolist())[::-1], copy=copy).T
        if order == "K":  # The order of the elements in memory.
            x = transpose(x, sorted(range(x.ndim), key=lambda k: -abs(_real_memory(x).strides[k])))
    y = Reshape.apply(x, shape=shape)
    if x._in_pieces and y._in_pieces and y.pieces.may_be_a_copy_of(x.pieces):  # type: ignore[attr-defined]
        return as_view(y, x, _VIEW_OR_COPY)
    if x._memory().flags.c_contiguous or first_part(y)._shares_memory_with(first_part(x)):
        return as_view(y, x, _RESHAPED, y.shape)
    if copy is False:
        raise ValueError("reshape cannot avoid a copy of this Tensor, but copy is False.")
    return y


@implements(np.ravel)
def ravel(a: Tensor, order: str = "C") -> Tensor:
    flat = reshape(a, -1, order)
    return flat if flat._memory().flags.c_contiguous else alias(flat)  # Here NumPy would copy.


@implements(np.squeeze)
def squeeze(a: Tensor, axis: int | Shape | None = None) -> Tensor:
    return reshape(a, outline(a).squeeze(axis).shape)


@implements(np.expand_dims)
def expand_dims(a: Tensor, axis: ShapeLike) -> Tensor:
    return reshape(a, np.expand_dims(outline(a), axis).shape)


def _at_least(function: Callable[..., Any]) -> None:
    def one(x: Value) -> Value:
        shaped: Array = function(outline(x))
        if not isinstance(x, Tensor):
            return shaped
        if not x.ndim:  # A NumPy scalar has no views, so the result is not one.
            return Reshape.apply(x, shape=shaped.shape)
        return x if shaped.ndim == x.ndim else reshape(x, shaped.shape)

    @implements(function)
    def each(*arrays: Value) -> Value | tuple[Value, ...]:
        return one(arrays[0]) if len(arrays) == 1 else tuple(map(one, arrays))


for _function in (np.atleast_1d, np.atleast_2d, np.atleast_3d):
    _at_least(_function)


@implements(np.transpose)
def transpose(a: Tensor, axes: Sequence[int] | None = None) -> Tensor:
    order = tuple(range(a.ndim - 1, -1, -1) if axes is None else normalize_axis_tuple(axes, a.ndim))
    return as_view(Transpose.apply(a, axes=order), a, _TRANSPOSED, order)


@implements(np.swapaxes)
def swapaxes(a: Tensor, axis1: int, axis2: int) -> Tensor:
    first, second = normalize_axis_index(axis1, a.ndim), normalize_axis_index(axis2, a.ndim)
    axes = list(range(a.ndim))
    axes[first], axes[second] = second, first
    return as_view(Transpose.apply(a, axes=tuple(axes)), a, _TRANSPOSED, tuple(axes))


@implements(np.matrix_transpose, np.linalg.matrix_transpose)
def matrix_transpose(x: Tensor, /) -> Tensor:
    return swapaxes(x, -1, -2)


def _numbered_axes(ndim: int) -> Array:
    """An empty array whose shape shows where a NumPy function moves each axis."""
    return np.empty(range(ndim))


@implements(np.moveaxis)
def moveaxis(a: Tensor, source: ShapeLike, destination: ShapeLike) -> Tensor:
    return transpose(a, np.moveaxis(_numbered_axes(a.ndim), source, destination).shape)


@implements(np.rollaxis)
def rollaxis(a: Tensor, axis: int, start: int = 0) -> Tensor:
    return transpose(a, np.rollaxis(_numbered_axes(a.ndim), axis, start).shape)


@implements(np.broadcast_to)
def broadcast_to(array: Value, shape: ShapeLike, subok: bool = False) -> Value:
    return as_view(BroadcastTo.apply(array, shape=shape), array, _BROADCAST, shape)


@implements(np.broadcast_arrays)
def broadcast_arrays(*args: Value, subok: bool = False) -> tuple[Value, ...]:
    arrays = [x if isinstance(x, Tensor) else np.asarray(x) for x in args]
    shape = np.broadcast_shapes(*(x.shape for x in arrays))
    return tuple(x if x.shape == shape else np.broadcast_to(x, shape) for x in arrays)


def spread_to(value: Value, shape: Shape) -> Value:
    """`np.broadcast_to` for rules: filling a small array is several times faster."""
    if isinstance(value, Tensor) or math.prod(shape) > 4096:
        return np.broadcast_to(value, shape)
    filled = np.empty(shape, value.dtype)
    filled[...] = value
    return filled


def zeros_if_none(grad: Value | None, like: Value) -> Value:
    """For the rule of an operation with several results, of which some may be unused."""
    return np.zeros(like.shape, like.dtype) if grad is None else grad


@implements(np.astype)
def astype(x: Value, dtype: DTypeLike, /, *, copy: bool = True, device: str | None = None) -> Value:
    dtype = np.dtype(dtype)
    if dtype.kind not in "biufc":
        raise TypeError(f"A Tensor holds numbers, not {dtype}. Convert its `.data` instead.")
    return Cast.apply(x, dtype=dtype) if copy or dtype != x.dtype else x


@implements(np.copy)
def copy(a: Tensor, order: str = "K", subok: bool = False) -> Tensor:
    if order == "F":
        return alias(copy(a.T, "C").T)
    if order == "C" and not a._memory().flags.c_contiguous:
        return Copy.apply(a)
    return Cast.apply(a, dtype=a.dtype)
