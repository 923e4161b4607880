"""Picking elements by position or by condition, and the diagonals and triangles of matrices."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.typing import ArrayLike

from parallel_ad.arrays import Shape
from parallel_ad.core.dispatch import implements
from parallel_ad.core.tensor import Operand, Tensor, Value, alias, constant
from parallel_ad.core.views import read_only_view
from parallel_ad.ops.indexing import Scatter, along, getitem
from parallel_ad.ops.joining import as_value
from parallel_ad.ops.logic import without_gradient
from parallel_ad.ops.numpy_types import ShapeLike, moveaxis


def flat_or_axis(a: Value, axis: int | None) -> tuple[Value, int]:
    """NumPy's convention that `axis=None` means the flattened array."""
    a = as_value(a)
    if axis is None or not a.ndim:
        return a.ravel(), normalize_axis_index(axis or 0, 1)
    return a, normalize_axis_index(axis, a.ndim)


def within_bounds(indices: Value, length: int, mode: str) -> Value:
    indices = as_value(indices)
    if indices.dtype.kind == "b" or not indices.size:
        indices = indices.astype(np.intp)
    if mode == "wrap":
        return without_gradient(np.mod, indices, length, cores=(0, 0))
    if mode == "clip":
        return without_gradient(np.clip, indices, 0, length - 1, cores=(0, 0, 0))
    if mode != "raise":
        raise ValueError(f"mode must be 'raise', 'wrap' or 'clip', not {mode!r}.")
    return indices


@implements(np.take)
def take(a: Value, indices: Value, axis: int | None = None, *, mode: str = "raise") -> Value:
    a, axis = flat_or_axis(a, axis)
    return alias(getitem(a, along(axis, within_bounds(indices, a.shape[axis], mode))))


def index_along_axis(shape: Shape, indices: Value, axis: int) -> tuple[Value, ...]:
    if indices.ndim != len(shape):
        raise ValueError(f"The indices need {len(shape)} dimensions, not {indices.ndim}.")
    if indices.dtype.kind not in "iu":
        raise IndexError(f"The indices must be integers, not {indices.dtype}.")
    index: list[Value] = list(np.indices(shape, sparse=True))
    index[normalize_axis_index(axis, len(shape))] = indices
    return tuple(index)


@implements(np.take_along_axis)
def take_along_axis(arr: Value, indices: Value, axis: int | None = -1) -> Value:
    arr, axis = flat_or_axis(arr, axis)
    return getitem(arr, index_along_axis(arr.shape, indices, axis))


@implements(np.compress)
def compress(condition: Value, a: Value, axis: int | None = None) -> Value:
    if np.ndim(condition) != 1:
        raise ValueError("compress: the condition must be a 1-d array.")
    return take(a, without_gradient(np.flatnonzero, condition), axis)


@implements(np.extract)
def extract(condition: Value, arr: Value) -> Value:
    return compress(np.ravel(condition), arr)


@implements(np.choose)
def choose(a: Value, choices: Sequence[Value], *, mode: str = "raise") -> Value:
    a, *options = np.broadcast_arrays(as_value(a), *map(as_value, choices))
    chosen = without_gradient(np.choose, a, np.arange(len(options)), cores=(0, None), mode=mode)
    return take_along_axis(np.stack(options), chosen[None], 0)[0]


@implements(np.select)
def select(condlist: Sequence[Value], choicelist: Sequence[Value], default: Operand = 0) -> Operand:
    if len(condlist) != len(choicelist) or not len(condlist):
        raise ValueError("select needs one choice for each condition, and at least one of them.")
    result = default
    for condition, choice in reversed(list(zip(condlist, choicelist, strict=True))):
        if as_value(condition).dtype.kind != "b":
            raise TypeError("select: each condition must be a boolean array.")
        result = np.where(condition, choice, result)
    return result


@implements(np.piecewise)
def piecewise(
    x: Value, condlist: ArrayLike, funclist: Sequence[Any], *args: Any, **kw: Any
) -> Value:
    conditions = as_value(condlist).astype(bool)
    x = as_value(x)
    masks = list(conditions if conditions.ndim > x.ndim else conditions[None])
    if len(funclist) == len(masks) + 1:
        masks.append(~np.stack(masks).any(0))
    if len(funclist) != len(masks):
        raise ValueError("piecewise needs one function for each condition, or one more.")
    y = constant(np.zeros(x.shape, x.dtype), x)
    for mask, piece in zip(masks, funclist, strict=True):
        y[mask] = piece(getitem(x, mask), *args, **kw) if callable(piece) else piece
    return y


@implements(np.diagonal)
def diagonal(a: Value, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Value:
    def of(value: Value) -> Value:
        matrices = moveaxis(value, (axis1, axis2), (-2, -1))
        *batch, rows, columns = matrices.shape
        flat = matrices.reshape((*batch, rows * columns))
        return flat[..., _diagonal_slice(rows, columns, offset)]

    return read_only_view(a, of)


def _diagonal_slice(rows: int, columns: int, offset: int) -> slice:
    """Where a diagonal lies in the flattened matrix. Slices compile to native code."""
    length = max(0, min(rows + min(offset, 0), columns - max(offset, 0)))
    start = offset if offset >= 0 else -offset * columns
    return slice(start, start + length * (columns + 1), columns + 1)


@implements(np.diag)
def diag(v: Value, k: int = 0) -> Value:
    if v.ndim not in (1, 2):
        raise ValueError(f"diag needs a vector or a matrix, not shape {v.shape}.")
    return diagonal(v, k) if v.ndim == 2 else diagflat(v, k)


@implements(np.diagflat)
def diagflat(v: Value, k: int = 0) -> Value:
    n = v.size + abs(k)
    place = (_diagonal_slice(n, n, k),)
    return Scatter.apply(v.ravel(), templates=[place], shape=(n * n,), dtype=v.dtype).reshape(n, n)


def _lower(m: Value, k: int) -> Value:
    return np.tri(m.shape[-2:][0], m.shape[-1], k, bool)


@implements(np.tril)
def tril(m: Value, k: int = 0) -> Value:
    return np.where(_lower(m, k), m, np.zeros((), m.dtype))


@implements(np.triu)
def triu(m: Value, k: int = 0) -> Value:
    return np.where(_lower(m, k - 1), np.zeros((), m.dtype), m)


@implements(np.apply_along_axis)
def apply_along_axis(
    func1d: Callable[..., Value], axis: int, arr: Tensor, *args: Any, **kwargs: Any
) -> Value:
    axis = normalize_axis_index(axis, arr.ndim)
    rows = moveaxis(as_value(arr), axis, -1)
    outer = rows.shape[:-1]
    results = np.stack([as_value(func1d(rows[k], *args, **kwargs)) for k in np.ndindex(outer)])
    results = results.reshape((*outer, *results.shape[1:]))
    inner = range(len(outer), results.ndim)
    return moveaxis(results, inner, range(axis, axis + len(inner)))


@implements(np.apply_over_axes)
def apply_over_axes(func: Callable[[Value, int], Value], a: Value, axes: ShapeLike) -> Value:
    for axis in np.atleast_1d(axes).tolist():
        axis = normalize_axis_index(axis, a.ndim)
        result = func(a, axis)
        if result.ndim not in (a.ndim, a.ndim - 1):
            raise ValueError("apply_over_axes: the function must keep or remove just that axis.")
        a = result if result.ndim == a.ndim else np.expand_dims(result, axis)
    return a
