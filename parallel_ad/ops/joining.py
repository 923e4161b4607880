"""Joining and splitting arrays."""

import itertools
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from parallel_ad.arrays import Array, unmasked
from parallel_ad.core.dispatch import implements
from parallel_ad.core.operation import Gradients
from parallel_ad.core.tensor import Tensor, Value, alias, operand, outline
from parallel_ad.ops.batching import AlongAxis
from parallel_ad.ops.indexing import along
from parallel_ad.ops.numpy_types import Casting, DTypeLike

MAX_DIMENSIONS = 64  # As in NumPy.


def _part(grad: Value, axis: int, position: int | slice) -> Value:
    return grad[along(axis, position)]


class Concatenate(AlongAxis):
    def forward(self, *arrays: Array) -> Array:
        joined = np.concatenate(arrays, self.axis)
        self.axis = normalize_axis_index(self.axis, joined.ndim)
        self.bounds = [0, *itertools.accumulate(array.shape[self.axis] for array in arrays)]
        return joined

    def backward(self, grad: Value) -> Gradients:
        ranges = itertools.pairwise(self.bounds)
        return [partial(_part, grad, self.axis, slice(*bounds)) for bounds in ranges]


class Stack(AlongAxis):
    def forward(self, *arrays: Array) -> Array:
        joined = np.stack(arrays, self.axis)
        self.axis = normalize_axis_index(self.axis, joined.ndim)
        return joined

    def backward(self, grad: Value) -> Gradients:
        return [partial(_part, grad, self.axis, k) for k in range(grad.shape[self.axis])]


def as_value(nested: object, depth: int = MAX_DIMENSIONS) -> Value:
    """`np.asarray`, except that Tensors stay Tensors, even inside lists."""
    if isinstance(nested, Tensor):
        # As np.asarray does to a Python number, this gives a traced one a fixed dtype.
        return alias(nested) if nested._is_number else nested
    if isinstance(nested, np.ndarray):
        return operand(nested)
    if hasattr(nested, "toarray"):
        raise TypeError(
            f"A sparse matrix such as {type(nested).__name__} works only in `@` with a dense "
            "operand, and in pad.sparse. Elsewhere use `.toarray()`."
        )
    if not isinstance(nested, list | tuple) or {float, int}.issuperset(map(type, nested)):
        return np.asarray(nested)
    if not depth:
        raise ValueError(f"Lists nest more than {MAX_DIMENSIONS} deep, or contain themselves.")
    items = [as_value(item, depth - 1) for item in nested]
    if any(isinstance(item, Tensor) for item in items):
        return Stack.apply(*items, axis=0)
    return np.asarray([unmasked(item, "A list of arrays") for item in items])


def _converted(arrays: Sequence[Value], dtype: DTypeLike, casting: Casting) -> Iterable[Value]:
    if dtype is None:
        return map(as_value, arrays)
    return [as_value(x).astype(dtype, casting=casting, copy=False) for x in arrays]


@implements(np.concatenate)
def concatenate(
    arrays: Sequence[Value],
    /,
    axis: int | None = 0,
    *,
    dtype: DTypeLike = None,
    casting: Casting = "same_kind",
) -> Value:
    values = _converted(arrays, dtype, casting)
    if axis is None:
        return Concatenate.apply(*(x.ravel() for x in values), axis=0)
    return Concatenate.apply(*values, axis=axis)


@implements(np.stack)
def stack(
    arrays: Sequence[Value],
    axis: int = 0,
    *,
    dtype: DTypeLike = None,
    casting: Casting = "same_kind",
) -> Value:
    return Stack.apply(*_converted(arrays, dtype, casting), axis=axis)


@implements(np.vstack)  # np.row_stack calls it.
def vstack(tup: Sequence[Value], **options: Any) -> Value:
    return concatenate([np.atleast_2d(as_value(x)) for x in tup], 0, **options)


@implements(np.hstack)
def hstack(tup: Sequence[Value], **options: Any) -> Value:
    arrays = [np.atleast_1d(as_value(x)) for x in tup]
    return concatenate(arrays, 0 if arrays[0].ndim == 1 else 1, **options)


@implements(np.dstack)
def dstack(tup: Sequence[Value]) -> Value:
    return concatenate([np.atleast_3d(as_value(x)) for x in tup], 2)


@implements(np.column_stack)
def column_stack(tup: Sequence[Value]) -> Value:
    return concatenate([x.reshape(-1, 1) if x.ndim < 2 else x for x in map(as_value, tup)], 1)


@implements(np.block)
def block(arrays: object) -> Value:
    def examples(nested: Any) -> Any:
        return [examples(item) for item in nested] if isinstance(nested, list) else outline(nested)

    def join(nested: object) -> tuple[Value, int]:
        """The joined blocks, and how deep their lists nest."""
        if not isinstance(nested, list):
            value = as_value(nested)
            return value[(None,) * (ndim - value.ndim)], 0
        parts, depths = zip(*map(join, nested), strict=True)
        return concatenate(parts, -1 - depths[0]), depths[0] + 1

    ndim = np.block(examples(arrays)).ndim  # NumPy checks the arrangement.
    return alias(join(arrays)[0])


@implements(np.append)
def append(arr: Value, values: Value, axis: int | None = None) -> Value:
    return concatenate([arr, values], axis)


@implements(np.array_split)
def array_split(ary: Value, indices_or_sections: Any, axis: int = 0) -> list[Value]:
    axis = normalize_axis_index(axis, ary.ndim)
    cuts = indices_or_sections
    if not np.ndim(cuts):
        sizes = map(len, np.array_split(np.empty((ary.shape[axis], 0)), int(cuts)))
        cuts = list(itertools.accumulate(sizes))[:-1]
    return [ary[along(axis, slice(*ends))] for ends in itertools.pairwise([0, *cuts, None])]


@implements(np.split)
def split(ary: Value, indices_or_sections: Any, axis: int = 0) -> list[Value]:
    if not np.ndim(indices_or_sections) and ary.shape[axis] % indices_or_sections:
        raise ValueError(
            f"split: an axis of length {ary.shape[axis]} has no equal division into "
            f"{indices_or_sections} parts. np.array_split allows unequal ones."
        )
    return array_split(ary, indices_or_sections, axis)


@implements(np.hsplit)
def hsplit(ary: Value, indices_or_sections: Any) -> list[Value]:
    return split(ary, indices_or_sections, 1 if ary.ndim > 1 else 0)


def _split_on(axis: int, name: str, ary: Value, indices_or_sections: Any) -> list[Value]:
    if ary.ndim <= max(axis, 1):
        raise ValueError(f"{name} only works on arrays of {max(axis, 1) + 1} or more dimensions.")
    return split(ary, indices_or_sections, axis)


implements(np.vsplit)(partial(_split_on, 0, "vsplit"))
implements(np.dsplit)(partial(_split_on, 2, "dsplit"))


def unstack(x: Value, /, *, axis: int = 0) -> tuple[Value, ...]:
    axis = normalize_axis_index(axis, x.ndim)
    return tuple(x[along(axis, k)] for k in range(x.shape[axis]))


if hasattr(np, "unstack"):  # NumPy 2.1
    implements(np.unstack)(unstack)
