"""Variances, weighted averages and covariances, and the reductions that leave NaNs out."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from parallel_ad.core.dispatch import implements
from parallel_ad.core.tensor import Tensor, Value
from parallel_ad.ops import reductions, scans
from parallel_ad.ops.joining import as_value
from parallel_ad.ops.kinks import Length
from parallel_ad.ops.logic import detached
from parallel_ad.ops.numpy_types import Axes, DTypeLike, Mask
from parallel_ad.ops.reductions import axes_of, count_of, masked
from parallel_ad.ops.sorting import aligned_weights


def _centred(a: Value, mean_of: Callable[[Value], Value]) -> Value:
    """`a` minus its mean, by the corrected two-pass method, so equal values give exact zeros."""
    shifted = a - mean_of(detached(a))
    return shifted - mean_of(shifted)


def _spread(
    root: bool,
    a: Value,
    axis: Axes = None,
    dtype: DTypeLike = None,
    *,
    ddof: Value | float = 0,
    keepdims: bool = False,
    where: Mask = True,
    mean: Value | None = None,
    correction: Value | None = None,
) -> Value:
    """The variance, or with `root` the standard deviation."""
    if correction is not None:
        if ddof != 0:
            raise ValueError("Give either `ddof` or `correction`, not both.")
        ddof = correction
    a = as_value(a)
    result_dtype = np.finfo(np.result_type(a.dtype if dtype is None else dtype, 1.0)).dtype
    a = masked(a.astype(np.result_type(a.dtype, result_dtype, np.float32), copy=False), where, 0)
    if mean is None:
        deviation = _centred(a, lambda x: np.mean(x, axis, keepdims=True, where=where))
    else:
        deviation = a - mean
        if dtype is None and deviation.dtype != a.dtype:  # A wider mean widens the result.
            result_dtype = np.finfo(deviation.dtype).dtype
    plain, keep = detached(deviation) if root else deviation, keepdims or root
    squares = plain.real**2 + plain.imag**2 if a.dtype.kind == "c" else plain**2
    total = np.sum(squares, axis, keepdims=keep, where=where)
    freedom = count_of(a, axis, keep, where) - ddof
    freedom = max(freedom, 0) if isinstance(freedom, int | float) else np.maximum(freedom, 0)
    result: Value = total / freedom
    if root:
        result = Length.apply(masked(deviation, where, 0), freedom, np.sqrt(detached(result)))
        result = result if keepdims else result.squeeze(axes_of(a, axis))
    return result.astype(result_dtype, copy=False)


implements(np.var)(partial(_spread, False))
implements(np.std)(partial(_spread, True))


@implements(np.average)
def average(
    a: Value,
    axis: Axes = None,
    weights: Value | None = None,
    returned: bool = False,
    *,
    keepdims: bool = False,
) -> Value | tuple[Value, Value]:
    a = as_value(a)
    if weights is None:
        mean = np.mean(a, axis, keepdims=keepdims)
        total: Value = np.asarray(count_of(a, axis, keepdims, True), mean.dtype)
    else:
        weights = aligned_weights(a, weights, axis)
        weights = weights.astype(np.result_type(a.dtype, weights.dtype, 1.0), copy=False)
        total = reductions.sum_(weights, axis, keepdims=keepdims)
        if not isinstance(total, Tensor) and not total.all():
            raise ZeroDivisionError("average: the weights sum to zero.")
        mean = (a * weights).sum(axis, keepdims=keepdims) / total
    return (mean, np.broadcast_to(total, mean.shape).copy()) if returned else mean


@implements(np.cov)
def cov(
    m: Value,
    y: Value | None = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
    fweights: Value | None = None,
    aweights: Value | None = None,
    *,
    dtype: DTypeLike = None,
) -> Value:
    parts = [as_value(x) for x in (m, y) if x is not None]
    if any(part.ndim > 2 for part in parts):
        raise ValueError("cov takes vectors or matrices.")
    if not rowvar:
        parts = [x if k and len(np.atleast_2d(x)) == 1 else x.T for k, x in enumerate(parts)]
    x = np.vstack(parts)
    x = x.astype(np.result_type(x.dtype, np.float64) if dtype is None else dtype, copy=False)
    ddof = int(not bias) if ddof is None else ddof
    weights: Value | None = None
    for given in (fweights, aweights):
        if given is not None:
            given = as_value(given).astype(np.float64)
            if given.shape != x.shape[1:] or (not isinstance(given, Tensor) and (given < 0).any()):
                raise ValueError("cov needs one weight, not negative, for each observation.")
            weights = given if weights is None else weights * given
    deviation = _centred(x, lambda rows: np.average(rows, 1, weights, keepdims=True))
    if weights is None:
        weighted, freedom = deviation, max(x.shape[1] - ddof, 0)
    else:
        weighted, total = deviation * weights, weights.sum()
        lost = ddof if aweights is None else ddof * (weights * aweights).sum() / total
        freedom = np.maximum(total - lost, 0)
    return (deviation @ weighted.T.conj() / freedom).squeeze()


@implements(np.corrcoef)
def corrcoef(
    x: Value, y: Value | None = None, rowvar: bool = True, *, dtype: DTypeLike = None
) -> Value:
    covariance = cov(x, y, rowvar, dtype=dtype)
    if not covariance.ndim:
        return covariance / covariance
    spread = np.sqrt(np.diagonal(covariance).real)
    correlation: Value = covariance / spread[:, None] / spread
    if correlation.dtype.kind == "c":
        return correlation
    # Rounding can carry a value past 1. Clip that away, but leave the gradient as it is.
    fixed = detached(correlation)
    return correlation + (fixed.clip(-1, 1) - fixed)


def _skipping_nans(function: object, reduce: Callable[..., Value]) -> None:
    @implements(function)
    def skipping(a: Value, *args: Any, where: Mask = True, **options: Any) -> Value:
        present = ~np.isnan(a)
        return reduce(a, *args, where=present if where is True else present & where, **options)


def _nan_spread(
    root: bool, a: Value, axis: Axes = None, dtype: DTypeLike = None, **options: Any
) -> Value:
    spread = _spread(root, a, axis, dtype, **options)
    count = count_of(a, axis, options.get("keepdims", False), options["where"])
    return np.where(count > options.get("correction", options.get("ddof", 0)), spread, np.nan)


_skipping_nans(np.nansum, reductions.sum_)
_skipping_nans(np.nanprod, scans.prod)
_skipping_nans(np.nanmean, reductions.mean)
_skipping_nans(np.nanvar, partial(_nan_spread, False))
_skipping_nans(np.nanstd, partial(_nan_spread, True))


@implements(np.nancumsum)
def nancumsum(a: Value, axis: int | None = None, dtype: DTypeLike = None) -> Value:
    return scans.cumsum(masked(a, ~np.isnan(a), 0), axis, dtype)


@implements(np.nancumprod)
def nancumprod(a: Value, axis: int | None = None, dtype: DTypeLike = None) -> Value:
    return scans.cumprod(masked(a, ~np.isnan(a), 1), axis, dtype)
