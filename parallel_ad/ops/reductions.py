"""Sums, means and extremes over any axes."""

import math
from typing import Any, ClassVar

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from parallel_ad.arrays import Array, Value
from parallel_ad.graph.dispatch import implements
from parallel_ad.graph.operation import Builtin
from parallel_ad.ops.shapes import spread_to


def axes_of(x: Value, axis: Any) -> tuple[int, ...]:
    if axis is None:
        return tuple(range(x.ndim))
    return tuple(sorted(normalize_axis_tuple(axis, x.ndim)))


class Reduction(Builtin):
    ufunc: ClassVar[np.ufunc]

    def __init__(self, axes: tuple[int, ...], keepdims: bool) -> None:
        self.axes, self.keepdims = axes, keepdims

    def forward(self, x: Array) -> Any:
        self.input_shape = x.shape
        return self.ufunc.reduce(x, self.axes, keepdims=self.keepdims)

    def with_axes(self, reduced: Value) -> Value:
        """Put the reduced axes back, so that the value broadcasts against the input."""
        if self.keepdims or not reduced.ndim:
            return reduced
        return reduced.reshape([1 if k in self.axes else n for k, n in enumerate(self.input_shape)])


class Sum(Reduction):
    ufunc = np.add

    def backward(self, grad: Value) -> Value:
        return spread_to(self.with_axes(grad), self.input_shape)


class Extreme(Reduction):
    def forward(self, x: Array) -> Any:
        y = super().forward(x)
        self.save(x, y)
        return y

    def backward(self, grad: Value, x: Value, y: Value) -> Value:
        # Ties share the gradient evenly. A NaN is the extreme of any row that has one.
        chosen = (x == self.with_axes(y)) | (x != x)
        ties = chosen.astype(grad.dtype).sum(self.axes, keepdims=True)
        return np.where(chosen, self.with_axes(grad) / ties, 0.0)


class Max(Extreme):
    ufunc = np.maximum


class Min(Extreme):
    ufunc = np.minimum


@implements(np.sum)
def sum_(a: Value, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Value:
    a = a if dtype is None else a.astype(dtype, copy=False)
    return Sum.apply(a, axes=axes_of(a, axis), keepdims=keepdims)


@implements(np.mean)
def mean(a: Value, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Value:
    count = math.prod(a.shape[k] for k in axes_of(a, axis))
    return sum_(a, axis, dtype, keepdims=keepdims) / count


@implements(np.max, np.amax)
def max_(a: Value, axis: Any = None, *, keepdims: bool = False) -> Value:
    return Max.apply(a, axes=axes_of(a, axis), keepdims=keepdims)


@implements(np.min, np.amin)
def min_(a: Value, axis: Any = None, *, keepdims: bool = False) -> Value:
    return Min.apply(a, axes=axes_of(a, axis), keepdims=keepdims)
