"""Vector and matrix norms. Each has gradient zero at zero."""

import math

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from parallel_ad.core.dispatch import implements
from parallel_ad.core.tensor import Value
from parallel_ad.ops.activations import as_inexact
from parallel_ad.ops.elementwise import chain
from parallel_ad.ops.kinks import Length
from parallel_ad.ops.logic import detached
from parallel_ad.ops.matrices import matrices
from parallel_ad.ops.numpy_types import Axes, moveaxis
from parallel_ad.ops.piecewise import capped
from parallel_ad.ops.reductions import axes_of
from parallel_ad.ops.svd_qr import svdvals

#: NumPy's `ord`.
Order = float | str | None


def _extreme(x: Value, axes: tuple[int, ...], largest: bool) -> Value:
    if largest and not x.size:
        return x.sum(axes, keepdims=True)
    return x.max(axes, keepdims=True) if largest else x.min(axes, keepdims=True)


def _power_norm(x: Value, p: float, axes: tuple[int, ...]) -> Value:
    peak = _extreme(np.abs(detached(x)), axes, p > 0)
    # Scale only where the powers would leave the dtype's range, so the rest rounds as in NumPy.
    limit = float(np.finfo(peak.dtype).max) ** (0.5 / max(abs(p), 1))
    vanishes = peak == 0
    scale = np.where(vanishes | ((1 / limit < peak) & (peak < limit)), 1.0, capped(peak))
    finite = capped(x) if x.dtype.kind != "c" else capped(x.real) + 1j * capped(x.imag)
    plain = detached(scaled := finite / scale)
    if p == 2:
        powers = np.square(plain.real)
        powers = powers + np.square(plain.imag) if x.dtype.kind == "c" else powers
    else:
        zero = plain == 0
        powers = np.where(zero, 0.0, np.where(zero, 1.0, np.abs(plain)) ** p)
    total = np.where(vanishes, 1.0, powers.sum(axes, keepdims=True))
    root = np.where(vanishes, 0.0, np.sqrt(total) if p == 2 else total ** (1 / p))
    return Length.apply(scaled, 1, root, order=p) * scale + np.where(np.isinf(peak), peak, 0.0)


def _vector_norm(x: Value, order: Order, axes: tuple[int, ...]) -> Value:
    if isinstance(order, str):
        raise ValueError(f"norm: {order!r} is not an order for vectors.")
    if order == 0:
        return (x != 0).astype(np.finfo(x.dtype).dtype).sum(axes, keepdims=True)
    if order == 1:
        magnitudes: Value = np.abs(x)
        return magnitudes.sum(axes, keepdims=True)
    if order in (math.inf, -math.inf):
        return _extreme(np.abs(x), axes, order == math.inf)
    return _power_norm(x, 2.0 if order is None else float(order), axes)


def _matrix_norm(x: Value, order: Order, axes: tuple[int, ...]) -> Value:
    if order in (None, "fro", "f"):
        return _power_norm(x, 2.0, axes)
    if order in (1, -1, math.inf, -math.inf):
        summed, compared = axes if order in (1, -1) else axes[::-1]
        return _extreme(np.abs(x).sum(summed, keepdims=True), (compared,), order in (1, math.inf))
    if order not in (2, -2, "nuc"):
        raise ValueError(f"norm: {order!r} is not an order for matrices.")
    values = svdvals(moveaxis(x, axes, (-2, -1)))
    order = 1 if order == "nuc" else math.inf if order == 2 else -math.inf
    result = _vector_norm(values, order, (values.ndim - 1,))
    return result.reshape([1 if axis in axes else n for axis, n in enumerate(x.shape)])


@implements(np.linalg.norm)
def norm(x: Value, ord: Order = None, axis: Axes = None, keepdims: bool = False) -> Value:
    x = as_inexact(x)
    axes = tuple(range(x.ndim)) if axis is None else normalize_axis_tuple(axis, x.ndim)
    if len(axes) == 1 or (ord is None and axis is None):
        result = _vector_norm(x, ord, axes)
    elif len(axes) == 2:
        result = _matrix_norm(x, ord, axes)
    else:
        raise ValueError(f"norm works over one axis or two, not {len(axes)}. Use vector_norm.")
    return result if keepdims else result.squeeze(axes)


@implements(np.linalg.vector_norm)
def vector_norm(x: Value, /, *, axis: Axes = None, keepdims: bool = False, ord: Order = 2) -> Value:
    axes = axes_of(x, axis)
    result = _vector_norm(as_inexact(x), ord, axes)
    return result if keepdims else result.squeeze(axes)


@implements(np.linalg.matrix_norm)
def matrix_norm(x: Value, /, *, keepdims: bool = False, ord: Order = "fro") -> Value:
    return norm(x, ord, (-2, -1), keepdims)


@implements(np.linalg.cond)
def cond(x: Value, p: Order = None) -> Value:
    x = matrices(x, "cond")
    if not x.shape[-1] * x.shape[-2]:
        raise np.linalg.LinAlgError("cond is not defined for empty matrices.")
    if p in (None, 2, -2):
        values = svdvals(x)
        top, bottom = values.max(axis=-1), values.min(axis=-1)
        top, bottom = (bottom, top) if p == -2 else (top, bottom)
        return _unless_singular(bottom == 0, x, top / np.where(bottom == 0, 1.0, bottom))
    singular = np.linalg.slogdet(detached(x)).sign == 0
    regular = np.where(singular[..., None, None], np.eye(x.shape[-1], dtype=x.dtype), x)
    product = matrix_norm(regular, ord=p) * matrix_norm(np.linalg.inv(regular), ord=p)
    return _unless_singular(singular, x, product)


def _unless_singular(singular: Value, x: Value, condition: Value) -> Value:
    """Infinity for a singular matrix, with a gradient of NaN."""
    zero = (x - detached(x)).real.sum(axis=(-2, -1))
    return np.where(singular, math.inf + chain(zero, math.nan), condition)
