"""Operations that rearrange or convert an array without computing."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from parallel_ad.arrays import Array, DType, Shape, Value
from parallel_ad.graph.dispatch import implements
from parallel_ad.graph.operation import Builtin
from parallel_ad.graph.tensor import Tensor, unwrap


class Reshape(Builtin):
    cost = 0.0

    def __init__(self, shape: Any) -> None:
        self.shape = shape

    def forward(self, x: Array) -> Array:
        self.input_shape = x.shape
        return x.reshape(self.shape)

    def backward(self, grad: Value) -> Value:
        return grad.reshape(self.input_shape)


class Transpose(Builtin):
    cost = 0.0

    def __init__(self, axes: Sequence[int]) -> None:
        self.axes = axes

    def forward(self, x: Array) -> Array:
        return x.transpose(self.axes)

    def backward(self, grad: Value) -> Value:
        return grad.transpose(sorted(range(len(self.axes)), key=self.axes.__getitem__))


class BroadcastTo(Builtin):
    def __init__(self, shape: Any) -> None:
        self.shape = shape

    def forward(self, x: Array) -> Array:
        return np.broadcast_to(x, self.shape)

    def backward(self, grad: Value) -> Value:
        return grad


class Cast(Builtin):
    def __init__(self, dtype: DType) -> None:
        self.dtype = dtype

    def forward(self, x: Array) -> Array:
        return x.astype(self.dtype)

    def backward(self, grad: Value) -> Value:
        return grad


@implements(np.reshape)
def reshape(x: Value, /, shape: Any, order: str = "C") -> Value:
    if order == "F":
        return Reshape.apply(x.T, shape=tuple(np.atleast_1d(shape))[::-1]).T
    if order != "C":
        raise ValueError(f"reshape: Tensors support the orders 'C' and 'F', not {order!r}.")
    return Reshape.apply(x, shape=shape)


@implements(np.ravel)
def ravel(a: Value, order: str = "C") -> Value:
    return reshape(a, -1, order)


@implements(np.squeeze)
def squeeze(a: Value, axis: Any = None) -> Value:
    return Reshape.apply(a, shape=unwrap(a).squeeze(axis).shape)


@implements(np.expand_dims)
def expand_dims(a: Value, axis: Any) -> Value:
    return Reshape.apply(a, shape=np.expand_dims(unwrap(a), axis).shape)


@implements(np.transpose)
def transpose(a: Value, axes: Sequence[int] | None = None) -> Value:
    order = range(a.ndim - 1, -1, -1) if axes is None else normalize_axis_tuple(axes, a.ndim)
    return Transpose.apply(a, axes=tuple(order))


@implements(np.swapaxes)
def swapaxes(a: Value, axis1: int, axis2: int) -> Value:
    first, second = normalize_axis_index(axis1, a.ndim), normalize_axis_index(axis2, a.ndim)
    axes = list(range(a.ndim))
    axes[first], axes[second] = second, first
    return Transpose.apply(a, axes=tuple(axes))


@implements(np.matrix_transpose, np.linalg.matrix_transpose)
def matrix_transpose(x: Value, /) -> Value:
    return swapaxes(x, -1, -2)


@implements(np.broadcast_to)
def broadcast_to(array: Value, shape: Any) -> Value:
    return BroadcastTo.apply(array, shape=shape)


def spread_to(value: Value, shape: Shape) -> Value:
    """`np.broadcast_to` for rules: filling a small array is several times faster."""
    if isinstance(value, Tensor) or math.prod(shape) > 4096:
        return np.broadcast_to(value, shape)
    filled = np.empty(shape, value.dtype)
    filled[...] = value
    return filled


@implements(np.astype)
def astype(x: Value, dtype: Any, /, *, copy: bool = True) -> Value:
    dtype = np.dtype(dtype)
    return Cast.apply(x, dtype=dtype) if copy or dtype != x.dtype else x


@implements(np.copy)
def copy(a: Value, order: str = "K") -> Value:
    return Cast.apply(a, dtype=a.dtype)
