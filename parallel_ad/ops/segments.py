"""Sums and extremes of the rows that share an id, as in a graph network."""

import math
import operator
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike

from parallel_ad.arrays import Array, broadcast
from parallel_ad.core.operation import Builtin, Gradients
from parallel_ad.core.tensor import Value
from parallel_ad.kernels import lookup
from parallel_ad.kernels.kernel import Kernel
from parallel_ad.ops.activations import as_inexact, as_real
from parallel_ad.ops.batching import Batched, all_batched, as_more_columns
from parallel_ad.ops.indexing import Lookup
from parallel_ad.ops.joining import as_value
from parallel_ad.ops.logic import detached


class Segments(Builtin):
    """Reduces row `i` of a matrix into row `ids[i]` of the result."""

    kernel: ClassVar[Kernel]
    empty: ClassVar[float]

    def __init__(self, count: int) -> None:
        self.count = count

    def _fold(self, rows: Array, ids: Array) -> Array:
        total = np.empty((self.count, rows.shape[1]), rows.dtype)
        places = lookup.placed(ids, 0, self.count)
        empty = broadcast(np.array(self.empty, total.dtype), total.shape)
        lookup.fold_rows(self.kernel, rows, places, empty, total)
        return total

    def batch(self, batched: Batched, rows: Value, ids: Value) -> Value:
        if not batched[1]:
            return as_more_columns(lambda wide: self.again(wide, ids), rows)
        rows, ids = all_batched(batched, [rows, ids])
        size, length, width = rows.shape
        # An id that is out of range must stay so, and not fall into another member's segments.
        starts = self.count * np.arange(size)[:, None]
        ids = np.where((ids >= 0) & (ids < self.count), ids + starts, -1).reshape(size * length)
        totals = self.again(rows.reshape(size * length, width), ids, count=size * self.count)
        return totals.reshape(size, self.count, width)


class SegmentSum(Segments):
    kernel, empty = lookup.add_rows, 0

    def forward(self, rows: Array, ids: Array) -> Array:
        self.save(ids)
        return self._fold(rows, ids)

    def backward(self, grad: Value, ids: Value) -> Gradients:
        return _at(grad, ids), None


class SegmentMax(Segments):
    kernel, empty = lookup.max_rows, -math.inf

    def forward(self, rows: Array, ids: Array) -> Array:
        y = self._fold(rows, ids)
        self.save(rows, ids, y)
        return y

    def backward(self, grad: Value, rows: Value, ids: Value, y: Value) -> Gradients:
        wins = (rows == _at(detached(y), ids)) | np.isnan(rows)
        ties = SegmentSum.apply(wins.astype(y.dtype), ids, count=self.count)
        return np.where(wins, _at(grad / np.maximum(ties, 1), ids), 0.0), None


def _at(table: Value, ids: Value) -> Value:
    return Lookup.apply(table, ids, frozen=None)


def _as_rows(
    data: Value, ids: ArrayLike, count: int | None, caller: str
) -> tuple[Value, Value, int]:
    ids = as_value(ids)
    if ids.size and ids.dtype.kind not in "iu":
        raise TypeError(f"{caller}: segment_ids must be integers, not {ids.dtype}.")
    if ids.ndim != 1 or ids.shape != data.shape[:1]:
        raise ValueError(
            f"{caller} needs one id for each row of the data, but the shapes are {data.shape} "
            f"and {ids.shape}."
        )
    if count is None:
        count = int(ids.max()) + 1 if ids.size else 0
    if (count := operator.index(count)) < 0:
        raise ValueError(f"{caller}: num_segments must not be negative, as {count} is.")
    rows = data.reshape(len(data), math.prod(data.shape[1:]))
    return rows, ids.astype(np.int64, copy=False), count


def segment_sum(data: ArrayLike, segment_ids: ArrayLike, num_segments: int | None = None) -> Value:
    """Row `k` is the sum of the rows of `data` whose id is `k`.

    The ids run from 0 to `num_segments - 1`, in any order. `jit` needs `num_segments`.
    """
    data = as_value(data)
    rows, ids, count = _as_rows(data, segment_ids, num_segments, "segment_sum")
    rows = rows.astype(np.int64) if rows.dtype.kind == "b" else rows
    return SegmentSum.apply(rows, ids, count=count).reshape(count, *data.shape[1:])


def segment_mean(data: ArrayLike, segment_ids: ArrayLike, num_segments: int | None = None) -> Value:
    """Like `segment_sum`. An empty segment gives 0."""
    data = as_inexact(data)
    rows, ids, count = _as_rows(data, segment_ids, num_segments, "segment_mean")
    sizes = SegmentSum.apply(np.ones((len(ids), 1)), ids, count=count)
    means = SegmentSum.apply(rows, ids, count=count) / np.maximum(sizes, 1).astype(rows.dtype)
    return means.reshape(count, *data.shape[1:])


def segment_max(data: ArrayLike, segment_ids: ArrayLike, num_segments: int | None = None) -> Value:
    """Like `segment_sum`. An empty segment gives -inf, and ties share the gradient."""
    data = as_real(data, "segment_max")
    rows, ids, count = _as_rows(data, segment_ids, num_segments, "segment_max")
    return SegmentMax.apply(rows, ids, count=count).reshape(count, *data.shape[1:])


def segment_min(data: ArrayLike, segment_ids: ArrayLike, num_segments: int | None = None) -> Value:
    """Like `segment_sum`. An empty segment gives inf, and ties share the gradient."""
    return -segment_max(-as_real(data, "segment_min"), segment_ids, num_segments)


def segment_softmax(
    data: ArrayLike, segment_ids: ArrayLike, num_segments: int | None = None
) -> Value:
    """The softmax over the rows that share an id, shaped like `data`: attention over edges."""
    data = as_real(data, "segment_softmax")
    rows, ids, count = _as_rows(data, segment_ids, num_segments, "segment_softmax")
    # A segment that is all -inf gets zeros.
    peaks = np.maximum(SegmentMax.apply(detached(rows), ids, count=count), np.finfo(rows.dtype).min)
    terms = np.exp(rows - _at(peaks, ids))
    totals = SegmentSum.apply(terms, ids, count=count)
    return (terms / _at(np.where(totals == 0, 1.0, totals), ids)).reshape(data.shape)
