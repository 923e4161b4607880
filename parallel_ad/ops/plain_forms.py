"""Operations that eager mode leaves to NumPy, written again in operations that plans have in C.

A form takes an operation's inputs and settings, or for a function without a gradient its options.
It returns None to decline. compiler/passes/expand.py puts it in the operation's place.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import numpy as np

from parallel_ad.arrays import Shape
from parallel_ad.core.operation import Builtin
from parallel_ad.core.tensor import Value
from parallel_ad.ops import decompositions, reductions, scans, searching, sorting
from parallel_ad.ops.indexing import along
from parallel_ad.ops.matrices import adjoint
from parallel_ad.ops.piecewise import RoundDecimals
from parallel_ad.ops.sparse_products import EntryDots, SparseProduct
from parallel_ad.ops.svd_qr import Pinv
from parallel_ad.ops.trigonometric import Sinc, Unwrap

F = TypeVar("F", bound=Callable[..., Any])
# Larger powers of ten are not exact.
_MOST_DECIMALS = 22
# Among more candidates than this, `isin` does a binary search.
_MOST_COMPARED = 32

#: By Operation, or by function. The first few functions take Tensors as they are.
PLAIN_FORMS: dict[object, Callable[..., Any]] = {
    decompositions.closed_gaps: decompositions.closed_gaps,
    decompositions.depends_on_basis: decompositions.depends_on_basis,
    decompositions.in_null_spaces: decompositions.in_null_spaces,
    scans.running_ties: scans.running_ties,
    sorting.Displacement: lambda q, method: np.zeros((), q.dtype),
    np.isposinf: lambda x: x == np.inf,
    np.isneginf: lambda x: x == -np.inf,
    np.isreal: lambda x: np.imag(x) == 0,
    np.iscomplex: lambda x: np.imag(x) != 0,
}


def _form_of(key: object) -> Callable[[F], F]:
    def register(form: F) -> F:
        PLAIN_FORMS[key] = form
        return form

    return register


def _checked(positions: Value, failed: Value, message: str) -> Value:
    return searching.UnlessInvalid.apply(positions.astype(np.int64), failed, message=message)


@_form_of(RoundDecimals)
def _round(x: Value, decimals: int) -> Value | None:
    if x.dtype.kind in "iu":
        return x if decimals >= 0 else None
    if not decimals:
        return np.rint(x)
    if x.dtype.char not in "fd" or abs(decimals) > _MOST_DECIMALS:
        return None
    scale = 10.0 ** abs(int(decimals))
    return np.rint(x * scale) / scale if decimals > 0 else np.rint(x / scale) * scale


@_form_of(np.isclose)
def _isclose(a: Value, b: Value, rtol: Value, atol: Value, equal_nan: bool) -> Value:
    b = b.astype(np.result_type(b.dtype, 1.0), copy=False)
    close: Value = (np.abs(a - b) <= atol + rtol * np.abs(b)) & np.isfinite(b) | (a == b)
    return close | np.isnan(a) & np.isnan(b) if equal_nan else close


@_form_of(Sinc)
def _sinc(x: Value, order: int = 0) -> Value:
    if order:
        return Sinc(order).forward(x)  # type: ignore[arg-type]
    angle = math.pi * x
    return np.where(angle == 0, 1.0, np.sin(angle) / angle)


@_form_of(Unwrap)
def _unwrap(
    p: Value, discont: Value | float | None, period: Value | float, axis: int
) -> Value | None:
    if p.dtype.kind != "f":
        return None
    axis, half = axis % p.ndim, period / 2
    steps = np.diff(p, axis=axis)
    wrapped = (steps + half) % period - half
    wrapped = np.where((wrapped == -half) & (steps > 0), half, wrapped)
    jumps = np.where(abs(steps) < (half if discont is None else discont), 0.0, wrapped - steps)
    later = p[along(axis, slice(1, None))] + np.cumsum(jumps, axis)
    return np.concatenate([p[along(axis, slice(1))], later], axis)


def _past_nans(
    reduce: type[Builtin], worst: float, x: Value, axes: Shape, keepdims: bool
) -> Value | None:
    if x.dtype.kind == "c":
        return None
    reduced = partial(reduce.apply, axes=axes, keepdims=keepdims)
    if x.dtype.kind != "f":
        return reduced(x)
    found = reduced(np.where(missing := np.isnan(x), worst, x))
    none = np.all(missing, axes, keepdims=keepdims)
    if issubclass(reduce, searching.Position):
        return _checked(found, none, "All-NaN slice encountered")
    return np.where(none, np.nan, found)


PLAIN_FORMS[reductions.NanMax] = partial(_past_nans, reductions.Max, -math.inf)
PLAIN_FORMS[reductions.NanMin] = partial(_past_nans, reductions.Min, math.inf)
PLAIN_FORMS[searching.NanArgMax] = partial(_past_nans, searching.ArgMax, -math.inf)
PLAIN_FORMS[searching.NanArgMin] = partial(_past_nans, searching.ArgMin, math.inf)


@_form_of(np.choose)
def _choose(a: Value, choices: Value, mode: str) -> Value:
    a, count = a.astype(np.int64), len(choices)
    if mode == "raise":
        return choices[_checked(a, (a < 0) | (a >= count), "invalid entry in choice array")]
    return choices[a % count if mode == "wrap" else np.clip(a, 0, count - 1)]


@_form_of(np.digitize)
def _digitize(x: Value, bins: Value, right: bool) -> Value:
    side: Any = "left" if right else "right"
    if len(bins) < 2:
        return np.searchsorted(bins, x, side)
    rises, falls = bins[1:] > bins[:-1], bins[1:] < bins[:-1]
    # As in NumPy, the first two that differ give the direction.
    differs = bins[1:] != bins[:-1]
    descends = np.any(differs) & ~rises[np.argmax(differs)]
    found = np.searchsorted(np.where(descends, bins[::-1], bins), x, side)
    turns = np.where(descends, np.any(rises), np.any(falls))
    message = "bins must be monotonically increasing or decreasing"
    return _checked(np.where(descends, len(bins) - found, found), turns, message)


@_form_of(np.isin)
def _isin(element: Value, candidates: Value, invert: bool, **_: object) -> Value | None:
    candidates = candidates.reshape(-1)
    if candidates.size <= _MOST_COMPARED:
        found: Value = np.any(element[..., None] == candidates, -1)
    elif element.dtype == candidates.dtype:
        ordered = np.sort(candidates)
        found = ordered[np.searchsorted(ordered[:-1], element)] == element
    else:
        return None
    return ~found if invert else found


@_form_of(np.unravel_index)
def _unravel_index(indices: Value, shape: Shape, order: str) -> list[Value] | None:
    rest, size = indices.astype(np.int64), math.prod(shape)
    message = f"unravel_index: an index is out of bounds for an array of size {size}."
    rest, found = _checked(rest, (rest < 0) | (rest >= size), message), []
    for length in shape[:: -1 if order == "C" else 1]:
        found.append(rest % length)
        rest = rest // length
    return found[:: -1 if order == "C" else 1] if order in "CF" else None


@_form_of(sorting.positions)
def _positions(
    ordered: Value, q: Value, *weights: Value, find: sorting.Quantile, method: str
) -> list[Value] | None:
    if weights or method != "linear" or (q.dtype.kind not in "iu" and q.dtype != np.float64):
        return None
    whole = 100 if find in (np.percentile, np.nanpercentile) else 1
    length, last = ordered.shape[-1], np.sum(ordered == ordered, -1) - 1
    rows = last.reshape(last.shape + (1,) * q.ndim)
    # NaNs come last, and one of them is the result if they count, or if there is nothing else.
    is_nan = rows < (0 if find in (np.nanquantile, np.nanpercentile) else length - 1)
    place = np.where(is_nan, length - 1.0, rows * (q / whole))
    message = f"{'Quantiles' if whole == 1 else 'Percentiles'} must be in the range [0, {whole}]"
    outside = np.broadcast_to(~((q >= 0) & (q <= whole)), place.shape)
    lower, upper = (_checked(x, outside, message) for x in (np.floor(place), np.ceil(place)))
    return [lower, upper, place - np.floor(place), last]


def _by_parts(kind: type[Builtin], a: Value, b: Value, **settings: object) -> Value | None:
    """A complex product, as four real ones."""
    if a.dtype.kind != "c":
        return None
    times = partial(kind.apply, **settings)
    real = times(a.real, b.real) - times(a.imag, b.imag)
    return real + 1j * (times(a.real, b.imag) + times(a.imag, b.real))


PLAIN_FORMS.update({kind: partial(_by_parts, kind) for kind in (SparseProduct, EntryDots)})


@_form_of(Pinv)
def _pinv(a: Value, cutoff: Value) -> Value:
    u, s, vh = np.linalg.svd(a, full_matrices=False)
    inverted = np.where(s > cutoff[..., None] * s[..., :1], 1 / s, 0.0)
    return adjoint(vh) @ (inverted[..., None] * adjoint(u))
