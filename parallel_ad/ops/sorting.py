"""Sorting and order statistics. Equal values share their gradient, as in `max`."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import ArrayLike

from parallel_ad.arrays import Array
from parallel_ad.core.dispatch import implements
from parallel_ad.core.operation import Builtin, Gradients
from parallel_ad.core.tensor import Tensor, Value, known, outline
from parallel_ad.errors import GraphError
from parallel_ad.kernels.sequences import match_by_value
from parallel_ad.ops.batching import Batched, Broadcasting, all_batched
from parallel_ad.ops.elementwise import chain
from parallel_ad.ops.joining import as_value
from parallel_ad.ops.kinks import Kinked, UnknownSlope
from parallel_ad.ops.logic import without_gradient
from parallel_ad.ops.numpy_types import Axes, moveaxis
from parallel_ad.ops.reductions import as_rows, axes_of, mean
from parallel_ad.ops.selection import flat_or_axis

# The methods whose result is a step function of `q`.
_STEPWISE = (
    *("inverted_cdf", "averaged_inverted_cdf", "closest_observation"),
    *("lower", "higher", "midpoint", "nearest"),
)
#: `np.quantile`, `np.percentile`, or one of their forms that skip NaN.
Quantile = Callable[..., Array]


class Rearrange(Broadcasting, Kinked):
    """A function that reorders each row by its values."""

    cost = 30.0

    def __init__(self, function: Callable[[Array], Array]) -> None:
        self.function = function

    def forward(self, x: Array) -> Array:
        y = self.function(x)
        self.save(x, y)
        return y

    def may_be_singular(self, *saved: Value) -> bool:
        if (values := known(saved[1])) is None:
            return True
        values = np.sort(values)
        return bool((values[..., 1:] == values[..., :-1]).any())

    def backward(self, grad: Value, x: Value, y: Value) -> Gradients:
        in_x = MatchByValue.apply(grad, y, x)
        if self.reach is None or self.reach is False:
            return in_x
        at = self.hides_curvature(np.ones(y.shape, bool), grad) & self.reach
        moved: Value = MatchByValue.apply(at.astype(y.dtype), y, x)
        return UnknownAtTies.apply(moved != 0, x, in_x)


class UnknownAtTies(UnknownSlope):
    """Ties share a gradient, so the curvature is unknown in directions that separate them."""

    def across(self, direction: Value, *arguments: Value) -> Value:
        direction, x = np.broadcast_arrays(direction, *arguments)
        for _ in range(2):  # The second pass removes the rounding error of the first mean.
            direction = direction - MatchByValue.apply(direction, x, x)
        return direction


class MatchByValue(Builtin):
    """Moves each entry from its value's place in `source` to that value's place in `target`."""

    cost = 30.0

    def forward(self, entries: Array, source: Array, target: Array) -> Any:
        self.save(source, target)
        return match_by_value.definition(entries, source, target)

    def backward(self, grad: Value, source: Value, target: Value) -> Gradients:
        return MatchByValue.apply(grad, target, source), None, None

    def batch(self, batched: Batched, *inputs: Value) -> Value:
        return self.again(*all_batched(batched, inputs))


def _rearranged(a: Value, axis: int | None, function: Callable[[Array], Array]) -> Value:
    a, axis = flat_or_axis(a, axis)
    return Rearrange.apply(a.swapaxes(axis, -1), function=function).swapaxes(axis, -1)


@implements(np.sort)
def sort(a: Value, axis: int | None = -1, *args: Any, **options: Any) -> Value:
    if not args and not options:
        return _rearranged(a, axis, np.sort)
    return _rearranged(a, axis, lambda rows: np.sort(rows, -1, *args, **options))


@implements(np.partition)
def partition(a: Value, kth: ArrayLike, axis: int | None = -1, *args: Any, **options: Any) -> Value:
    kth = np.array(kth)
    return _rearranged(a, axis, lambda rows: np.partition(rows, kth, -1, *args, **options))


def top_k(
    a: Value, k: int, /, *, axis: int | None = -1, mode: str = "largest", sorted: bool = True
) -> tuple[Value, Value]:
    if mode not in ("largest", "smallest"):
        raise ValueError(f"top_k: mode must be 'largest' or 'smallest', not {mode!r}.")
    a, axis = flat_or_axis(a, axis)
    rows, k = a.swapaxes(axis, -1), operator.index(k)
    if not 0 <= k <= rows.shape[-1]:
        raise ValueError(f"top_k: k must be from 0 to the axis's {rows.shape[-1]}, not {k}.")
    # Unlike a flip, these reverse the order and still leave NaN last.
    reverse = np.invert if a.dtype.kind in "biu" else np.negative
    keys = reverse(rows) if mode == "largest" else rows
    values, places = sort(keys)[..., :k], np.argsort(keys, stable=True)[..., :k]
    values = reverse(values) if mode == "largest" else values
    return values.swapaxes(axis, -1), places.swapaxes(axis, -1)


def minmax(
    a: Value, axis: Axes = None, *, initial: Any = None, **options: Any
) -> tuple[Value, Value]:
    low, high = initial if isinstance(initial, tuple) else (initial, initial)
    return np.min(a, axis, initial=low, **options), np.max(a, axis, initial=high, **options)


for _function in top_k, minmax:
    if hasattr(np, _function.__name__):  # NumPy 2.6
        implements(getattr(np, _function.__name__))(_function)


@implements(np.sort_complex)
def sort_complex(a: Value) -> Value:
    return sort(a).astype(np.sort_complex(np.zeros(1, a.dtype)).dtype, copy=False)


@implements(np.unique)
def unique(
    ar: Value,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    **options: Any,
) -> Value | tuple[Value, ...]:
    options |= dict.fromkeys(("return_index", "return_inverse", "return_counts"), True)
    _, *extras = without_gradient(np.unique, ar, axis=axis, **options)
    # Looking up in the sorted array shares each value's gradient among its occurrences.
    values: Value = np.take(ar, extras[0], axis)
    if axis is None or ar.ndim == 1:
        values = sort(ar, None)[np.cumsum(extras[2]) - extras[2]]
    flags = return_index, return_inverse, return_counts
    chosen = [extra for extra, flag in zip(extras, flags, strict=True) if flag]
    return (values, *chosen) if chosen else values


def _unique_with(function: Callable[[Array], object], *flags: bool) -> None:
    @implements(function)
    def named(x: Value, /) -> object:
        return type(function(np.empty(0)))(*unique(x, *flags, equal_nan=False))


_unique_with(np.unique_all, True, True, True)
_unique_with(np.unique_inverse, False, True, False)
_unique_with(np.unique_counts, False, False, True)
implements(np.unique_values)(lambda x: unique(x, equal_nan=False))


def positions(
    ordered: Array, q: Array, weights: Array | None = None, *, find: Quantile, method: str
) -> tuple[Array, Array, Array, Array]:
    """The places between which each quantile lies, the upper one's share, and the last place.

    They come from NumPy's own quantile of the ranks, so every method is covered. The axes of `q`
    come last.
    """
    if weights is not None:
        ordered, weights = np.broadcast_arrays(ordered, weights)
    length, missing = ordered.shape[-1], np.isnan(ordered)
    ranks = np.where(missing, np.nan, np.arange(length))
    place = np.nan_to_num(find(ranks, q, -1, method=method, weights=weights), nan=length - 1)
    place = np.moveaxis(place, range(q.ndim), range(-q.ndim, 0))
    lower = np.floor(place)
    last = np.asarray((~missing).sum(-1) - 1)
    return lower.astype(np.intp), np.ceil(place).astype(np.intp), place - lower, last


def _quantile(
    find: Quantile,
    whole: int,
    a: Value,
    q: Any,
    axis: Axes = None,
    *,
    overwrite_input: bool = False,
    method: str = "linear",
    keepdims: bool = False,
    weights: Value | None = None,
) -> Value:
    """`whole` is the `q` of the largest value: 1 for quantiles, and 100 for percentiles."""
    a = as_value(a)
    q = as_value(q) if isinstance(q, list | tuple) else q
    # A float that jit traces is a Tensor, which must not widen float32 any more than a float does.
    is_float = isinstance(q, Tensor) and not q.ndim and (q * np.float32(1)).dtype == np.float32
    example = outline(q).item() if is_float else outline(q)
    dtype = find(np.zeros(1, a.dtype), example, method=method).dtype
    q, axes = as_value(q), axes_of(a, axis)
    rows = as_rows(a, axes)
    if not rows.shape[-1]:
        raise ValueError("A quantile needs at least one element along the axis.")
    ordered, extra = sort(rows), []
    if weights is not None:
        weights = as_rows(np.broadcast_to(aligned_weights(a, weights, axis), a.shape), axes)
        extra = [np.take_along_axis(weights, np.argsort(rows), -1)]
    cores = (1, None, *[1] * len(extra))
    *found, last = without_gradient(
        positions, ordered, q, *extra, cores=cores, find=find, method=method
    )
    lower, upper, share = (moveaxis(x, range(-q.ndim, 0), range(q.ndim)) for x in found)

    def at(place: Value) -> Value:
        return ordered[(*np.indices(rows.shape[:-1], sparse=True), place)].astype(dtype, copy=False)

    result = at(lower)
    if dtype.kind == "f":
        # With `chain`, a neighbour of share zero does not count even if it is infinite.
        share = share.astype(dtype)
        result = chain(1 - share, result) + chain(share, at(upper))
    if getattr(q, "requires_grad", False) and method not in _STEPWISE:
        slope = Displacement.apply(q, method=method).reshape(q.shape + (1,) * last.ndim)
        left = np.maximum(np.minimum(lower, last - 1), 0)
        rise = at(np.minimum(left + 1, np.maximum(last, 0))) - at(left)
        result = result + chain((slope * last / whole).astype(dtype), rise)
    return np.expand_dims(result, [q.ndim + k for k in axes]) if keepdims else result


class Displacement(Broadcasting):
    """`q - q.detach()`: zero, with derivative one. It carries a quantile's gradient in `q`."""

    def __init__(self, method: str) -> None:
        self.method = method

    def forward(self, q: Array) -> Array:
        return np.zeros_like(q)

    def backward(self, grad: Value) -> Gradients:
        if self.method != "linear":
            raise GraphError(
                f"A quantile has no gradient in `q` with the method {self.method!r}. Use the "
                "method 'linear', or pass `q.detach()`."
            )
        return grad


def aligned_weights(a: Value, weights: Value, axis: Axes) -> Value:
    """Weights of `a`'s shape, or of its shape along `axis`, so that they broadcast against it."""
    weights = as_value(weights)
    if weights.shape == a.shape:
        return weights
    axes = () if axis is None else normalize_axis_tuple(axis, a.ndim)
    if not axes or weights.shape != tuple(a.shape[k] for k in axes):
        raise ValueError(
            f"Weights of shape {weights.shape} fit neither the shape {a.shape} nor its axis {axis}."
        )
    shape = [n if k in axes else 1 for k, n in enumerate(a.shape)]
    return weights.transpose(np.argsort(axes).tolist()).reshape(shape)


def _median(
    find: Quantile, a: Value, axis: Axes = None, *, keepdims: bool = False, **_: object
) -> Value:
    if a.dtype.kind == "c":
        raise TypeError("Complex numbers have no median; take it of `.real` and `.imag`.")
    if not a.size:
        return mean(a, axis, keepdims=keepdims)
    return _quantile(find, 1, a, 0.5, axis, keepdims=keepdims)


for _find in (np.quantile, np.nanquantile):
    implements(_find)(partial(_quantile, _find, 1))
for _find in (np.percentile, np.nanpercentile):
    implements(_find)(partial(_quantile, _find, 100))
implements(np.median)(partial(_median, np.quantile))
implements(np.nanmedian)(partial(_median, np.nanquantile))
