"""Differences, numerical derivatives and integrals, and interpolation of sampled values."""

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from parallel_ad.core.dispatch import implements
from parallel_ad.core.tensor import Operand, Value
from parallel_ad.ops.elementwise import chain
from parallel_ad.ops.indexing import along, getitem
from parallel_ad.ops.joining import as_value
from parallel_ad.ops.logic import without_gradient
from parallel_ad.ops.numpy_types import Axes


@implements(np.diff)
def diff(
    a: Value, n: int = 1, axis: int = -1, prepend: Value | None = None, append: Value | None = None
) -> Value:
    if n < 0:
        raise ValueError(f"diff: the order must not be negative, but is {n}.")
    if not n:
        return a
    a = as_value(a)
    axis = normalize_axis_index(axis, a.ndim)
    if prepend is not None or append is not None:
        edge = (*a.shape[:axis], 1, *a.shape[axis + 1 :])
        parts = [as_value(x) for x in (prepend, a, append) if x is not None]
        a = np.concatenate([x if x.ndim else np.broadcast_to(x, edge) for x in parts], axis)
    for _ in range(n):
        later, earlier = a[along(axis, slice(1, None))], a[along(axis, slice(-1))]
        a = later != earlier if a.dtype.kind == "b" else later - earlier
    return a


@implements(np.ediff1d)
def ediff1d(ary: Value, to_end: Value | None = None, to_begin: Value | None = None) -> Value:
    steps = diff(np.ravel(ary))
    parts = [x for x in (to_begin, steps, to_end) if x is not None]
    return np.concatenate(parts, axis=None, dtype=steps.dtype)


@implements(np.gradient)
def gradient(
    f: Value, *varargs: Value, axis: Axes = None, edge_order: int = 1
) -> Value | tuple[Value, ...]:
    f = as_value(f)
    dtype = np.result_type(f.dtype, 1.0)
    f = f.astype(np.result_type(dtype, np.float32), copy=False)  # Differences overflow float16.
    axes = range(f.ndim) if axis is None else normalize_axis_tuple(axis, f.ndim)
    spacings = [as_value(x) for x in varargs or (1.0,)]
    if len(spacings) == 1 and not spacings[0].ndim:
        spacings *= len(axes)
    if len(spacings) != len(axes):
        raise TypeError("gradient needs one scalar spacing, or one spacing for each axis.")
    if edge_order not in (1, 2):
        raise ValueError("gradient: `edge_order` must be 1 or 2.")
    slopes = tuple(
        _derivative(f.swapaxes(k, -1), spacing, edge_order).swapaxes(k, -1).astype(dtype)
        for k, spacing in zip(axes, spacings, strict=True)
    )
    return slopes[0] if len(slopes) == 1 else slopes


def _derivative(f: Value, spacing: Value, edge_order: int) -> Value:
    """Along the last axis: the slope of the parabola through each point and its neighbours."""
    length = f.shape[-1]
    if length <= edge_order:
        raise ValueError(f"gradient needs at least {edge_order + 1} elements along each axis.")
    if spacing.shape not in ((), (length,)):
        raise ValueError(f"gradient: coordinates must have shape ({length},), not {spacing.shape}.")
    h = diff(spacing * 1.0) if spacing.ndim else spacing * np.ones(length - 1)
    slopes = diff(f) / h
    first, last, span = slopes[..., :1], slopes[..., -1:], h[:-1] + h[1:]
    if spacing.ndim:
        inner = (h[1:] * slopes[..., :-1] + h[:-1] * slopes[..., 1:]) / span
    else:
        inner = (f[..., 2:] - f[..., :-2]) / span
    if edge_order == 2:
        first, last = 2 * first - inner[..., :1], 2 * last - inner[..., -1:]
    return np.concatenate([first, inner, last], -1)


@implements(np.trapezoid)
def trapezoid(y: Value, x: Value | None = None, dx: Operand = 1.0, axis: int = -1) -> Value:
    y = as_value(y)
    axis = normalize_axis_index(axis, y.ndim) - y.ndim
    if x is not None:
        x = as_value(x)
        dx = diff(x).reshape(-1, *[1] * (-1 - axis)) if x.ndim == 1 else diff(x, axis=axis)
    later, earlier = (y[along(axis + y.ndim, part)] for part in (slice(1, None), slice(-1)))
    return (dx * (later + earlier) / 2.0).sum(axis)


@implements(np.interp)
def interp(
    x: Value,
    xp: Value,
    fp: Value,
    left: Operand | None = None,
    right: Operand | None = None,
    period: Value | None = None,
) -> Value:
    x, xp, fp = (v.astype(np.result_type(v.dtype, np.float64)) for v in map(as_value, (x, xp, fp)))
    if xp.ndim != 1 or xp.shape != fp.shape or not xp.size:
        raise ValueError("interp: `xp` and `fp` must be vectors of one length, and not empty.")
    if period is not None:
        period, left, right = np.abs(period), None, None
        x, xp = x % period, xp % period
        order = np.argsort(xp)
        xp, fp = getitem(xp, order), getitem(fp, order)
        xp = np.concatenate([xp[-1:] - period, xp, xp[:1] + period])
        fp = np.concatenate([fp[-1:], fp, fp[:1]])
    # At a knot the slope is that of the segment to its right, and at the last, to its left.
    lower = without_gradient(np.searchsorted, xp[1:-1], x, cores=(None, 0), side="right")
    upper = np.minimum(lower + 1, len(xp) - 1)
    start, stop = getitem(xp, lower), getitem(xp, upper)
    below, above, jump = x < xp[0], x > xp[-1], start == stop
    share = (np.where(below | above, start, x) - start) / np.where(jump, 1.0, stop - start)
    share = np.where(jump, 1.0, share)
    inside = chain(1 - share, getitem(fp, lower)) + chain(share, getitem(fp, upper))
    inside = np.where(above, fp[-1] if right is None else right, inside)
    return np.where(below, fp[0] if left is None else left, inside)
