"""Distributions of vectors."""

import math

import numpy as np

from parallel_ad.arrays import DType, Value
from parallel_ad.ops.definite import solve_and_log_determinant
from parallel_ad.ops.matrices import square_matrices
from parallel_ad.ops.special_ufuncs import registered_special as special
from parallel_ad.stats.families import Distribution, finished, real_inputs


class MultivariateNormal(Distribution):
    def logpdf(self, x: Value, mean: Value = None, cov: Value = 1) -> Value:
        """Components lie along the last axis, and leading axes broadcast.

        `cov` is a variance, a vector of them, or positive definite matrices.
        """
        given = [x, 0 if mean is None else mean, cov]
        (x, centre, cov), dtype = real_inputs("multivariate_normal", given, widen=False)
        size = (centre.shape or cov.shape or (1,))[-1]
        if size == 1 and x.shape[-1:] != (1,):
            x = x[..., None]
        if x.shape[-1:] != (size,) or any(length != size for length in cov.shape[-2:]):
            raise ValueError(
                f"multivariate_normal: x {x.shape}, mean {centre.shape} and cov {cov.shape} do "
                "not have the same number of components."
            )
        offsets = x - centre
        if cov.ndim < 2:
            squares = offsets * offsets / cov
            volume = np.broadcast_to(np.log(cov), (size,)).sum()
        else:
            cov = square_matrices(cov, "multivariate_normal")
            columns = offsets.reshape(-1, size).T if cov.ndim == 2 else offsets[..., None]
            solved, volume = solve_and_log_determinant(
                0.5 * (cov + cov.mT), columns.astype(cov.dtype, copy=False)
            )
            squares = offsets * (
                solved.T.reshape(offsets.shape) if cov.ndim == 2 else solved[..., 0]
            )
        return finished(-0.5 * (squares.sum(axis=-1) + volume + size * math.log(math.tau)), dtype)

    def pdf(self, x: Value, mean: Value = None, cov: Value = 1) -> Value:
        return np.exp(self.logpdf(x, mean, cov))


def _off_simplex(p: Value, dtype: DType) -> Value:
    rounding = 1e-9 + 4 * p.shape[-1] * float(np.finfo(dtype).eps)
    return ((p < 0).sum(axis=-1) > 0) | (abs(p.sum(axis=-1) - 1) > rounding)


class Dirichlet(Distribution):
    def logpdf(self, x: Value, alpha: Value) -> Value:
        """As in SciPy, components lie along the first axis, and `x` may leave out the last one."""
        (x, alpha), dtype = real_inputs("dirichlet", [x, alpha], widen=True)
        if alpha.ndim != 1 or not x.ndim or len(alpha) - len(x) not in (0, 1):
            raise ValueError(
                f"dirichlet needs a vector alpha, and x with as many rows or one fewer, not "
                f"shapes {alpha.shape} and {x.shape}."
            )
        if len(x) < len(alpha):
            x = np.concatenate([x, 1 - x.sum(axis=0, keepdims=True)])
        sp, x = special(), np.moveaxis(x, 0, -1)
        y = sp.xlogy(alpha - 1, x).sum(axis=-1) + sp.gammaln(alpha.sum()) - sp.gammaln(alpha).sum()
        y = np.where(_off_simplex(x, dtype), -math.inf, y)
        return finished(np.where(alpha.min() > 0, y, math.nan), dtype)

    def pdf(self, x: Value, alpha: Value) -> Value:
        return np.exp(self.logpdf(x, alpha))


class Multinomial(Distribution):
    def logpmf(self, x: Value, n: Value, p: Value) -> Value:
        """Categories lie along the last axis, over which `p` must add up to 1."""
        (x, n, p), dtype = real_inputs("multinomial", [x, n, p], widen=True)
        if not x.ndim or x.shape[-1:] != p.shape[-1:]:
            raise ValueError(f"multinomial: x {x.shape} and p {p.shape} differ in their last axis.")
        sp, counts = special(), np.floor(x)
        y = sp.gammaln(np.floor(n) + 1) + (sp.xlogy(counts, p) - sp.gammaln(counts + 1)).sum(
            axis=-1
        )
        impossible = (((x < 0) | (counts < x)).sum(axis=-1) > 0) | (x.sum(axis=-1) != n)
        y = np.where(impossible, -math.inf, y)
        return finished(np.where(_off_simplex(p, dtype) | (n < 0), math.nan, y), dtype)

    def pmf(self, x: Value, n: Value, p: Value) -> Value:
        return np.exp(self.logpmf(x, n, p))
