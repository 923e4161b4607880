"""Flipping, rolling, repeating, inserting and deleting.

The more intricate ones run NumPy's own function on the elements' positions, and then look those up.
"""

import math
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.lib.stride_tricks import sliding_window_view

from parallel_ad.core.dispatch import implements
from parallel_ad.core.tensor import Tensor, Value, alias, known
from parallel_ad.core.views import read_only_view
from parallel_ad.ops.indexing import along, getitem
from parallel_ad.ops.joining import as_value
from parallel_ad.ops.logic import without_gradient
from parallel_ad.ops.numpy_types import Axes, ShapeLike
from parallel_ad.ops.selection import flat_or_axis, take


@implements(np.flip)
def flip(m: Value, axis: Axes = None) -> Value:
    axes = range(m.ndim) if axis is None else normalize_axis_tuple(axis, m.ndim)
    return m[tuple(slice(None, None, -1 if k in axes else None) for k in range(m.ndim))]


implements(np.flipud)(partial(flip, axis=0))
implements(np.fliplr)(partial(flip, axis=1))


@implements(np.rot90)
def rot90(m: Value, k: int = 1, axes: tuple[int, int] = (0, 1)) -> Value:
    first, second = normalize_axis_tuple(axes, m.ndim)
    flipped = flip(m, ((), (second,), (first, second), (first,))[k % 4])
    return flipped.swapaxes(first, second) if k % 2 else flipped


@implements(np.roll)
def roll(a: Value, shift: ShapeLike, axis: Axes = None) -> Value:
    if axis is None:
        return roll(a.ravel(), shift, 0).reshape(a.shape)
    shifts: Any = [shift] if not np.iterable(shift) else list(shift)
    for place, each in np.broadcast(range(len(shifts)), axis):
        k, step = normalize_axis_index(each, a.ndim), shifts[place]
        if isinstance(step, Tensor) and step.dtype.kind in "iu" and known(step) is None:
            length = a.shape[k]
            sources = np.arange(length) - step.astype(np.int64) % (length or 1)
            a = getitem(a, along(k, sources))
        elif cut := -int(step) % (a.shape[k] or 1):
            a = np.concatenate([a[along(k, slice(cut, None))], a[along(k, slice(cut))]], k)
    return alias(a)


def _stretched(a: Value, spaced: list[int], full: list[int], shape: list[int]) -> Value:
    """Repeat by broadcasting, whose gradient is a plain sum."""
    return alias(np.broadcast_to(a.reshape(spaced), full).reshape(shape).copy())


@implements(np.tile)
def tile(A: Value, reps: ShapeLike) -> Value:
    counts = np.atleast_1d(reps).tolist()
    counts = [1] * (A.ndim - len(counts)) + counts
    pairs = list(zip(counts, (1,) * (len(counts) - A.ndim) + A.shape, strict=True))
    spaced = [n for _, length in pairs for n in (1, length)]
    return _stretched(A, spaced, [n for pair in pairs for n in pair], list(map(math.prod, pairs)))


@implements(np.repeat)
def repeat(a: Value, repeats: Value | int, axis: int | None = None) -> Value:
    a, axis = flat_or_axis(a, axis)
    before, n, after = a.shape[:axis], a.shape[axis], a.shape[axis + 1 :]
    if isinstance(repeats, int):
        spaced, full = [*before, n, 1, *after], [*before, n, repeats, *after]
        return _stretched(a, spaced, full, [*before, n * repeats, *after])
    return take(a, without_gradient(np.repeat, np.arange(n), repeats), axis)


@implements(np.resize)
def resize(a: Value, new_shape: ShapeLike) -> Value:
    if not a.size:
        return np.zeros_like(a, shape=new_shape)
    return take(a, np.resize(np.arange(a.size), new_shape))


@implements(np.delete)
def delete(arr: Value, obj: Any, axis: int | None = None) -> Value:
    arr, axis = flat_or_axis(arr, axis)
    positions = np.arange(arr.shape[axis])
    if isinstance(obj, Tensor):
        return take(arr, without_gradient(np.delete, positions, obj), axis)
    return take(arr, np.delete(positions, obj), axis)


@implements(np.insert)
def insert(arr: Value, obj: Any, values: Value, axis: int | None = None) -> Value:
    arr, values = as_value(arr), values if isinstance(values, Tensor) else as_value(values)
    old = np.arange(arr.size).reshape(arr.shape)
    new = np.arange(arr.size, arr.size + values.size).reshape(values.shape)
    positions = np.insert(old, np.asarray(obj) if isinstance(obj, Tensor) else obj, new, axis)
    return take(np.append(arr, values.astype(arr.dtype)), positions)


@implements(np.trim_zeros)
def trim_zeros(filt: Value, trim: str = "fb", axis: int | None = None) -> Value:
    if filt.ndim != 1 or axis not in (None, 0, -1):
        raise ValueError("trim_zeros takes a 1-d Tensor.")
    kept = np.flatnonzero(filt.data)  # The result's shape depends on the values.
    if not kept.size:
        return filt[:0]
    trim = trim.lower()
    return filt[kept[0] if "f" in trim else None : kept[-1] + 1 if "b" in trim else None]


@implements(sliding_window_view)
def sliding_windows(x: Value, window_shape: ShapeLike, axis: Any = None, **options: bool) -> Value:
    if options.get("writeable"):
        raise ValueError("Sliding windows of a Tensor overlap, so they cannot be writeable.")
    positions = sliding_window_view(np.arange(x.size).reshape(x.shape), window_shape, axis)
    return read_only_view(x, lambda value: take(value, positions))
