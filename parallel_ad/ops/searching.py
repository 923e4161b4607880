"""Functions that find positions or count. Their results are Tensors with no gradient."""

import operator
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from parallel_ad.arrays import Array
from parallel_ad.core.dispatch import implements
from parallel_ad.core.tensor import Value, known, operand, outline
from parallel_ad.kernels.lookup import unless_invalid
from parallel_ad.ops.checks import UnlessFailed, UnlessUnlikePython
from parallel_ad.ops.indexing import ARRAY, Scatter
from parallel_ad.ops.joining import as_value
from parallel_ad.ops.logic import decided, detached, without_gradient
from parallel_ad.ops.numpy_types import Axes
from parallel_ad.ops.reductions import Reduction, as_rows, axes_of, sum_
from parallel_ad.ops.selection import flat_or_axis


class UnlessInvalid(UnlessFailed):
    """For int64 positions. It raises ValueError, as NumPy does where there is no such position."""

    kernel = unless_invalid


class Truth(Reduction):
    ufunc: ClassVar[np.ufunc]

    def forward(self, x: Array) -> Any:
        return self.ufunc.reduce(x, self.axes, bool, keepdims=self.keepdims)


class AnyTrue(Truth):
    ufunc = np.logical_or


class AllTrue(Truth):
    ufunc = np.logical_and


class Position(Reduction):
    """Where the first extreme is, counting through the axes in C order."""

    find: ClassVar[Callable[..., Any]]

    def forward(self, x: Array) -> Array:
        found = type(self).find(as_rows(x, self.axes), -1)
        return np.expand_dims(found, self.axes) if self.keepdims else found


class ArgMax(Position):
    find = np.argmax


class ArgMin(Position):
    find = np.argmin


class NanArgMax(Position):
    find = np.nanargmax


class NanArgMin(Position):
    find = np.nanargmin


def _reduction(operation: type[Reduction], function: Callable[..., Any]) -> None:
    @implements(function)
    def reduce(a: Value, axis: Axes = None, *, keepdims: bool = False) -> Value:
        if axis is not None and issubclass(operation, Position):
            axis = operator.index(axis)  # type: ignore[arg-type]
        return operation.apply(detached(a), axes=axes_of(a, axis), keepdims=keepdims)


_reduction(AnyTrue, np.any)
_reduction(AllTrue, np.all)
for _position in ArgMax, ArgMin, NanArgMax, NanArgMin:
    _reduction(_position, _position.find)


@implements(np.count_nonzero)
def count_nonzero(a: Value, axis: Axes = None, *, keepdims: bool = False) -> Value:
    return sum_(a != 0, axis, keepdims=keepdims)


def _order(function: Callable[..., Any], a: Value, axis: int | None, **options: Any) -> Value:
    a, axis = flat_or_axis(a, axis)
    order = without_gradient(function, a.swapaxes(axis, -1), cores=(1,), **options)
    return order.swapaxes(axis, -1)


@implements(np.argsort)
def argsort(
    a: Value, axis: int | None = -1, kind: str | None = None, order: None = None, **options: Any
) -> Value:
    return _order(np.argsort, a, axis, kind=kind, order=order, **options)


@implements(np.argpartition)
def argpartition(
    a: Value, kth: ArrayLike, axis: int | None = -1, *args: Any, **options: Any
) -> Value:
    options.update(zip(("kind", "order", "descending"), args, strict=False))
    return _order(np.argpartition, a, axis, kth=np.array(kth), **options)


@implements(np.searchsorted)
def searchsorted(a: Value, v: Value, side: str = "left", sorter: Value | None = None) -> Value:
    a, v = as_value(a), as_value(v)
    if sorter is None:
        return without_gradient(np.searchsorted, a, v, cores=(None, 0), side=side)
    return without_gradient(_search_by, a, v, as_value(sorter), cores=(None, 0, None), side=side)


def _search_by(a: Array, v: Array, sorter: Array, side: Any) -> Any:
    return np.searchsorted(a, v, side, sorter)


@implements(np.digitize)
def digitize(x: Value, bins: Value, right: bool = False) -> Value:
    return without_gradient(np.digitize, as_value(x), as_value(bins), cores=(0, None), right=right)


@implements(np.isin)
def isin(
    element: Value,
    test_elements: Value,
    assume_unique: bool = False,
    invert: bool = False,
    **options: Any,
) -> Value:
    options |= {"assume_unique": assume_unique, "invert": invert}
    arrays = as_value(element), as_value(test_elements)
    return without_gradient(np.isin, *arrays, cores=(0, None), **options)


@implements(np.unravel_index)
def unravel_index(indices: Value, shape: ArrayLike, order: str = "C") -> Value:
    shape = tuple(np.ravel(shape).tolist())
    return without_gradient(np.unravel_index, indices, cores=(0,), shape=shape, order=order)


def _of_true_entries(function: Callable[..., Any]) -> None:
    implements(function)(lambda a: without_gradient(function, a, cores=(None,)))


for _function in np.nonzero, np.flatnonzero, np.argwhere:
    _of_true_entries(_function)


def _of_shape(function: Callable[..., Any]) -> None:
    implements(function)(lambda arr, *args, **options: function(outline(arr), *args, **options))


for _query in (np.diag_indices_from, np.tril_indices_from, np.triu_indices_from):
    _of_shape(_query)


@implements(np.bincount)
def bincount(x: Value, /, weights: Value | None = None, minlength: int = 0) -> Value:
    x = as_value(x)
    is_traced = minlength > 0 and x.ndim == 1 and x.dtype.kind in "iu" and known(x) is None
    if is_traced and decided(as_value(np.any(outside := (x < 0) | (x >= minlength)))) is None:
        message = "bincount got a value that is negative, or changes the length of its result."
        x = UnlessUnlikePython.apply(x.astype(np.int64), outside, message=message)
        ones = np.broadcast_to(operand(np.ones((), np.intp)), x.shape)
        counts = Scatter.apply(ones, x, templates=[(ARRAY,)], shape=(minlength,), dtype=ones.dtype)
    else:
        counts = without_gradient(np.bincount, x, minlength=minlength)
    if weights is None:
        return counts
    weights = as_value(weights).astype(np.float64, casting="safe")
    if weights.shape != np.shape(x):
        raise ValueError("bincount needs one weight for each element.")
    return Scatter.apply(weights, x, templates=[(ARRAY,)], shape=counts.shape, dtype=weights.dtype)
