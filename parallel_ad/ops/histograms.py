"""Histograms. The gradient goes to the weights, and through the edges to whatever sets those."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from parallel_ad.arrays import Array
from parallel_ad.core.dispatch import implements
from parallel_ad.core.tensor import Tensor, Value
from parallel_ad.ops.checks import Checked
from parallel_ad.ops.indexing import ARRAY, Scatter
from parallel_ad.ops.joining import as_value


def _check_edges(edges: Array) -> None:
    if np.any(edges[..., :-1] > edges[..., 1:]):
        raise ValueError("A histogram's bins must increase monotonically.")


def _check_range(ends: Array) -> None:
    if not np.isfinite(ends).all() or np.any(ends[..., 0] > ends[..., 1]):
        raise ValueError("A histogram's range must be finite, and must not end before it begins.")


def _edges(x: Value, bins: Any, ends: Any) -> Value:
    if isinstance(bins, str):  # The rule decides a shape, so it needs the values.
        limits = None if ends is None else as_value(ends).tolist()
        values = x._read("Choosing the number of bins") if isinstance(x, Tensor) else x
        bins = len(np.histogram_bin_edges(values, bins, limits)) - 1
    if (edges := as_value(bins)).ndim > 1:
        raise ValueError("A histogram's bins must be a count, a name or a vector of edges.")
    if edges.ndim:
        return Checked.apply(edges, check=_check_edges, name="histogram")
    if (count := operator.index(bins)) < 1:
        raise ValueError(f"A histogram needs at least one bin, not {count}.")
    if ends is None:
        ends = (x.min(), x.max()) if x.size else (0, 1)
    ends = as_value(ends)
    ends = ends if ends.dtype.kind == "f" else ends.astype(float)
    first, last = Checked.apply(ends, check=_check_range, name="histogram")
    margin = (first == last).astype(ends.dtype) / 2
    first, last = first - margin, last + margin
    # NumPy's own arithmetic, so that a value on an edge falls in the same bin.
    starts = np.arange(count, dtype=ends.dtype) * ((last - first) / count) + first
    return np.concatenate([starts, last[None]], dtype=x.dtype if x.dtype.kind == "f" else float)


def _counts(
    columns: Sequence[Value], edges: Sequence[Value], weights: Value | None, density: bool | None
) -> Value:
    shape = tuple(len(each) - 1 for each in edges)
    size = math.prod(shape)
    places: Any = 0
    is_inside: Any = True
    for x, each, count in zip(columns, edges, shape, strict=True):
        # The last bin has both of its edges.
        place = np.minimum(np.searchsorted(each, x, side="right"), count) - 1
        places, is_inside = places * count + place, is_inside & (x >= each[0]) & (x <= each[-1])
    weights = as_value(np.ones(columns[0].shape, np.intp) if weights is None else weights)
    if weights.shape != columns[0].shape:
        raise ValueError("A histogram needs one weight for each sample.")
    places = np.where(is_inside, places, size)  # One more bin takes what lies outside.
    # As in NumPy, floats are added in double precision.
    wide = np.result_type(weights.dtype, float) if weights.dtype.kind in "fc" else weights.dtype
    values = weights.astype(wide, copy=False)
    sums = Scatter.apply(values, places, templates=[(ARRAY,)], shape=(size + 1,), dtype=wide)
    counts: Value = sums[:size].reshape(shape).astype(weights.dtype)
    if not density:
        return counts
    total: Value = counts.sum()
    for axis, each in enumerate(edges):
        counts = counts / np.diff(each).astype(float).reshape(-1, *[1] * (len(shape) - axis - 1))
    return counts / total


@implements(np.histogram_bin_edges)
def histogram_bin_edges(
    a: Value, bins: Any = 10, range: Any = None, weights: Value | None = None
) -> Value:
    if isinstance(bins, str) and weights is not None:
        raise TypeError("A rule that chooses the number of bins does not take weights.")
    return _edges(as_value(a), bins, range)


@implements(np.histogram)
def histogram(
    a: Value,
    bins: Any = 10,
    range: Any = None,
    density: bool | None = None,
    weights: Value | None = None,
) -> tuple[Value, Value]:
    edges = histogram_bin_edges(a := as_value(a), bins, range, weights)
    return _counts([a], [edges], weights, density), edges


@implements(np.histogramdd)
def histogramdd(
    sample: Any,
    bins: Any = 10,
    range: Any = None,
    density: bool | None = None,
    weights: Value | None = None,
) -> tuple[Value, list[Value]]:
    # An array has a row for each sample, and a list has an item for each dimension.
    is_table = getattr(sample, "ndim", 0) == 2
    columns = list(as_value(sample).T if is_table else np.atleast_2d(as_value(sample)))
    bins = bins if isinstance(bins, list | tuple) or np.ndim(bins) else [bins] * len(columns)
    ranges = [None] * len(columns) if range is None else range
    if not len(bins) == len(ranges) == len(columns):
        raise ValueError("A histogram needs bins, and a range if any, for each dimension.")
    edges = list(map(_edges, columns, bins, ranges))
    weights = as_value(np.ones(len(columns[0])) if weights is None else weights).astype(float)
    return _counts(columns, edges, weights, density), edges


@implements(np.histogram2d)
def histogram2d(
    x: Value,
    y: Value,
    bins: Any = 10,
    range: Any = None,
    density: bool | None = None,
    weights: Value | None = None,
) -> tuple[Value, ...]:
    if (isinstance(bins, list | tuple) or np.ndim(bins)) and len(bins) > 2:
        bins = [bins, bins]
    counts, edges = histogramdd([x, y], bins, range, density, weights)
    return counts, *edges
