"""Reductions, scans, statistics, sorting, and calculus on samples."""

import numpy as np
from ops.records import call, over_axes, positive, real, record

X, V, CUBE = real(3, 4), real(5), real(2, 3, 2)
MASK = np.array([True, False, True, True])
EMPTY = real(2, 0)


def with_nans(x):
    return np.where(np.arange(x.size).reshape(x.shape) % 5 == 1, np.nan, x)


GAPPY = real(3, 4, then=with_nans)
AXES = [call(CUBE, (0, -1), keepdims=True), call(X)]
INITIAL = call(X, 1, None, None, True, 0.5, MASK)

for total in (np.sum, np.prod):
    record(
        total,
        *AXES,
        INITIAL,
        call(EMPTY, 1),
        call(real()),
        complex=True,
        varied=over_axes(min_side=0),
    )
record(np.mean, *AXES, call(X, 1, where=MASK), complex=True, varied=over_axes())
for extreme, alias in ((np.max, np.amax), (np.min, np.amin)):
    initial = call(X, 1, None, True, 0.5, MASK), call(EMPTY, 1, initial=0.0)
    record(extreme, *AXES, *initial, aliases=[alias], varied=over_axes())
record(np.ptp, *AXES)
for spread in (np.var, np.std):
    record(
        spread,
        *AXES,
        call(X, 0, None, None, 1),
        call(X, 1, where=MASK, correction=1),
        call(X, 1, mean=real(3, 1)),
        complex=True,
        varied=over_axes(min_side=2),
    )
record(
    np.average,
    call(X, 1, positive(4), True),
    call(X, weights=positive(3, 4), keepdims=True),
    call(CUBE, (1, 0), positive(3, 2)),
    call(X, 0, returned=True),
    complex=True,
)
record(
    np.cov,
    call(X),
    call(V, V, bias=True),
    call(X, real(3, 2), rowvar=False, ddof=0),
    call(real(3, 1), rowvar=False),
    call(X, fweights=[1, 2, 0, 3], aweights=positive(4, stays_real=True)),
    call(V),
    complex=True,
)
record(np.corrcoef, call(X), call(V, V), call(X, rowvar=False), complex=True)

for scan in (np.cumsum, np.cumprod):
    varied = over_axes(tuples=False, keepdims=False, min_side=0)
    record(scan, call(X, 0), call(CUBE), call(EMPTY, 1), call(real()), complex=True, varied=varied)
if hasattr(np, "cumulative_sum"):
    for scan in (np.cumulative_sum, np.cumulative_prod):
        record(scan, call(X, axis=1, include_initial=True), call(V), complex=True)

for reduce in (
    np.nansum,
    np.nanprod,
    np.nanmean,
    np.nanvar,
    np.nanstd,
    np.nancumsum,
    np.nancumprod,
):
    record(reduce, call(GAPPY, 1), call(GAPPY), complex=True)
for reduce in (np.nanmax, np.nanmin, np.nanmedian):
    record(reduce, call(GAPPY, 1, keepdims=True), call(GAPPY))

record(
    np.sort,
    call(X, 0),
    call(X, None),
    call(EMPTY),
    varied=over_axes(tuples=False, keepdims=False),
    complex=True,
)
record(np.partition, call(X, 1), call(real(20), (3, 11)), call(X, 1, 0))
if hasattr(np, "top_k"):
    record(np.top_k, call(X, 2), call(X, 1, axis=0, mode="smallest"), call(X, 4, axis=None))
    record(np.minmax, call(X), call(X, 1, keepdims=True), call(X, 0, initial=(0.0, 1.0)))
record(np.sort_complex, call(V), complex=True)
record(np.unique, call(X), call(V, True, True, True), call(X, axis=0), jit=False)
for function in (np.unique_all, np.unique_inverse, np.unique_counts):
    record(function, call(V), jit=False)
record(np.unique_values, call(V), then=np.sort, jit=False)
record(np.median, *AXES, call(V), call(X, 1), varied=over_axes())
METHODS = ["lower", "midpoint", "nearest", "hazen", "median_unbiased", "averaged_inverted_cdf"]
record(
    np.quantile,
    call(X, real(2, low=0.05, high=0.95), 1),
    call(CUBE, [0, 0.3, 1], (0, 1), keepdims=True),
    *(call(V, 0.4, method=method) for method in METHODS),
    call(X, 0.6, 1, method="inverted_cdf", weights=[1, 2, 0, 3]),
    varied=over_axes(q=0.3),
)
record(np.percentile, call(X, real(low=5, high=95), 0), call(X, [25, 75]))
record(np.nanquantile, call(GAPPY, real(2, low=0.05, high=0.95), 1), call(GAPPY, 0.3))
record(np.nanpercentile, call(GAPPY, 30, 0, keepdims=True))

record(
    np.diff,
    call(X),
    call(X, 2, 0),
    call(X, prepend=real(), append=real(3, 2)),
    call(V, 7),
    complex=True,
)
record(np.ediff1d, call(X), call(V, real(2), real()), complex=True)
GRID = real(4, low=0.3, high=1, then=np.cumsum, stays_real=True)
record(
    np.gradient,
    call(X),
    call(X, positive(stays_real=True), GRID, edge_order=2),
    call(X, GRID, axis=-1),
    call(V, 0.5, edge_order=2),
    call(real(2)),
    complex=True,
)
record(np.trapezoid, call(X, GRID), call(X, dx=real(), axis=0), call(X, X, axis=0), complex=True)
POINTS = real(2, 4, low=-0.5, high=3.5, stays_real=True)
record(
    np.interp,
    call(POINTS, GRID, real(4)),
    call(POINTS, GRID, real(4), -3.0, 5.0),
    call(POINTS, GRID, real(4), period=1.7),
    call(0.5, [1.0], real(1)),
    complex=True,
)

for ufunc in (np.add, np.multiply, np.maximum, np.minimum, np.logaddexp, np.logaddexp2, np.hypot):
    name = f"numpy.{ufunc.__name__}"
    if ufunc not in (np.add, np.multiply):
        record(f"{name}.accumulate", call(X, -1), call(V), run=ufunc.accumulate)
    if ufunc not in (np.add, np.multiply, np.maximum, np.minimum):
        record(
            f"{name}.reduce",
            call(X),
            call(CUBE, (0, 2), keepdims=True, initial=0.5),
            run=ufunc.reduce,
        )
for ufunc in (np.add, np.multiply, np.maximum, np.minimum):
    record(f"numpy.{ufunc.__name__}.reduceat", call(X, [0, 2, 1], 1), run=ufunc.reduceat)
for ufunc in (np.add, np.subtract):
    record(f"numpy.{ufunc.__name__}.outer", call(X, real(2)), run=ufunc.outer, complex=True)
