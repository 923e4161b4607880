"""Sums, means and extremes over any axes."""

import math
from collections.abc import Callable
from typing import ClassVar

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from parallel_ad.arrays import Array, Shape
from parallel_ad.core.dispatch import implements
from parallel_ad.core.operation import Builtin, Gradients
from parallel_ad.core.tensor import Operand, Tensor, Value
from parallel_ad.kernels import rows, sums
from parallel_ad.kernels.kernel import Kernel
from parallel_ad.kernels.tiling import reduced
from parallel_ad.ops.batching import Batched, shifted
from parallel_ad.ops.joining import as_value
from parallel_ad.ops.numpy_types import Axes, DTypeLike, Mask
from parallel_ad.ops.shapes import spread_to

_ALONG_ROWS: dict[np.ufunc, Kernel] = {np.maximum: rows.row_max, np.minimum: rows.row_min}


def axes_of(x: Value, axis: Axes) -> tuple[int, ...]:
    if axis is None:
        return tuple(range(x.ndim))
    if type(axis) is int:
        return () if not x.ndim and axis in (0, -1) else (normalize_axis_index(axis, x.ndim),)
    return tuple(sorted(normalize_axis_tuple(axis, x.ndim)))


def as_rows(x: Value, axes: tuple[int, ...]) -> Value:
    """`x` with these axes merged into one, which comes last."""
    kept = [k for k in range(x.ndim) if k not in axes]
    length = math.prod(x.shape[k] for k in axes)
    return x.transpose((*kept, *axes)).reshape((*(x.shape[k] for k in kept), length))


class Reduction(Builtin):
    input_shape: Shape

    def __init__(self, axes: tuple[int, ...], keepdims: bool) -> None:
        self.axes, self.keepdims = axes, keepdims

    def with_axes(self, reduced: Value) -> Value:
        """Put the reduced axes back, so that the value broadcasts against the input."""
        if self.keepdims or not reduced.ndim:
            return reduced
        return reduced.reshape([1 if k in self.axes else n for k, n in enumerate(self.input_shape)])

    def batch(self, batched: Batched, x: Value) -> Value:
        return self.again(x, axes=tuple(map(shifted, self.axes)))


class Sum(Reduction):
    def forward(self, x: Array) -> Array:
        self.input_shape = x.shape
        return sums.total(x, self.axes, self.keepdims)

    def backward(self, grad: Value) -> Gradients:
        return spread_to(self.with_axes(grad), self.input_shape)


def summed(x: Value, axes: tuple[int, ...], keepdims: bool = False) -> Value:
    """`x.sum(axes)` for rules. It uses our accurate summation on plain arrays too."""
    if type(x) is np.ndarray:
        return sums.total(x, axes, keepdims)
    return Sum.apply(x, axes=axes, keepdims=keepdims)


class Extreme(Reduction):
    ufunc: ClassVar[np.ufunc]

    def forward(self, x: Array) -> Array:
        self.input_shape = x.shape
        kernel = _ALONG_ROWS.get(self.ufunc)
        y = None if kernel is None else reduced(kernel, x, self.axes, self.keepdims)
        y = self.ufunc.reduce(x, self.axes, keepdims=self.keepdims) if y is None else y[()]
        self.save(x, y)
        return y

    def backward(self, grad: Value, x: Value, y: Value) -> Gradients:
        # Ties share the gradient evenly. A NaN is the extreme of any row that has one.
        chosen = (x == self.with_axes(y)) | (x != x)
        ties = summed(chosen.astype(grad.dtype), self.axes, keepdims=True)
        return np.where(chosen, self.with_axes(grad) / ties, 0.0)


class Max(Extreme):
    ufunc = np.maximum


class Min(Extreme):
    ufunc = np.minimum


class NanMax(Extreme):
    ufunc: ClassVar[np.ufunc] = np.fmax

    def backward(self, grad: Value, x: Value, y: Value) -> Gradients:
        chosen = x == self.with_axes(y)
        ties = summed(chosen.astype(grad.dtype), self.axes, keepdims=True)
        return np.where(chosen, self.with_axes(grad) / np.where(ties == 0, 1, ties), 0.0)


class NanMin(NanMax):
    ufunc = np.fmin


def in_dtype(a: Value, dtype: DTypeLike) -> Value:
    """For an operand, and again for the result, since sums and products widen narrow integers."""
    return a if dtype is None else a.astype(dtype, copy=False)


def masked(a: Value, where: Mask, fill: Operand) -> Value:
    """`a`, with `fill` in the places that a reduction is to leave out."""
    if where is True:
        return a
    fill = fill if isinstance(fill, Tensor) else np.asarray(fill).astype(a.dtype)
    return np.where(np.broadcast_to(where, a.shape), a, fill)


def count_of(a: Value, axis: Axes, keepdims: bool, where: Mask) -> Value | int:
    """The number of elements that a reduction includes, in a dtype that does not widen `a`."""
    axes = axes_of(a, axis)
    if where is True:
        return math.prod(a.shape[k] for k in axes)
    count: Value = np.broadcast_to(where, a.shape).sum(axes, keepdims=keepdims)
    return count.astype(np.finfo(np.result_type(a.dtype, 1.0)).dtype)


@implements(np.sum)
def sum_(
    a: Value,
    axis: Axes = None,
    dtype: DTypeLike = None,
    *,
    keepdims: bool = False,
    initial: Value | None = None,
    where: Mask = True,
) -> Value:
    if dtype is None and initial is None and where is True:
        return Sum.apply(a, axes=axes_of(a, axis), keepdims=keepdims)
    total = sum_(masked(in_dtype(a, dtype), where, 0), axis, keepdims=keepdims)
    total = in_dtype(total, dtype)
    return total if initial is None else total + as_value(initial).astype(total.dtype)


@implements(np.mean)
def mean(
    a: Value,
    axis: Axes = None,
    dtype: DTypeLike = None,
    *,
    keepdims: bool = False,
    where: Mask = True,
) -> Value:
    if dtype is None and a.dtype.char == "e":  # The sum would overflow float16.
        return mean(a, axis, np.float32, keepdims=keepdims, where=where).astype(a.dtype)
    if dtype is None and a.dtype.kind in "iu":  # The sum might wrap.
        dtype = np.float64
    total = sum_(a, axis, dtype, keepdims=keepdims, where=where)
    return in_dtype(total / count_of(a, axis, keepdims, where), dtype)


def _extreme(operation: type[Extreme], *functions: object) -> Callable[..., Value]:
    @implements(*functions)
    def extreme(
        a: Value,
        axis: Axes = None,
        *,
        keepdims: bool = False,
        initial: Value | None = None,
        where: Mask = True,
    ) -> Value:
        axes = axes_of(a, axis)
        if initial is None:
            if where is not True:
                raise ValueError("max and min have no identity, so `where` needs `initial` too.")
            return operation.apply(a, axes=axes, keepdims=keepdims)
        initial = as_value(initial).astype(a.dtype)
        rows = as_rows(masked(a, where, initial), axes)
        rows = np.concatenate([rows, np.broadcast_to(initial, (*rows.shape[:-1], 1))], -1)
        found = extreme(rows, -1)
        return np.expand_dims(found, axes) if keepdims else found

    return extreme


max_ = _extreme(Max, np.max, np.amax)
min_ = _extreme(Min, np.min, np.amin)
_extreme(NanMax, np.nanmax)
_extreme(NanMin, np.nanmin)


@implements(np.ptp)
def ptp(a: Value, axis: Axes = None, *, keepdims: bool = False) -> Value:
    return max_(a, axis, keepdims=keepdims) - min_(a, axis, keepdims=keepdims)
