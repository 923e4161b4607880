"""Distributions of vectors."""

import math

import numpy as np
from numpy.typing import ArrayLike

from parallel_ad.core.tensor import Value
from parallel_ad.ops.definite import solve_and_log_determinant
from parallel_ad.ops.densities import Factor, scaled
from parallel_ad.ops.joining import as_value
from parallel_ad.ops.logic import detached
from parallel_ad.ops.matrices import square_matrices
from parallel_ad.ops.numpy_types import moveaxis
from parallel_ad.ops.scipy_special import sp
from parallel_ad.stats.families import Distribution, finished, real_inputs


class MultivariateNormal(Distribution):
    name = "multivariate_normal"

    def logpdf(self, x: ArrayLike, mean: ArrayLike | None = None, cov: ArrayLike = 1) -> Value:
        """Components lie along the last axis, and leading axes broadcast.

        `cov` is a variance, a vector of them, or positive definite matrices.
        """
        given = [x, 0 if mean is None else mean, cov]
        (x, centre, cov), dtype = real_inputs(self.name, given, widen=False)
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
            columns = columns.astype(cov.dtype, copy=False)
            solved, volume = solve_and_log_determinant(0.5 * (cov + cov.mT), columns)
            solved = solved.T.reshape(offsets.shape) if cov.ndim == 2 else solved[..., 0]
            squares = offsets * solved
        return finished(-0.5 * (squares.sum(axis=-1) + volume + size * math.log(math.tau)), dtype)

    def pdf(self, x: ArrayLike, mean: ArrayLike | None = None, cov: ArrayLike = 1) -> Value:
        return np.exp(self.logpdf(x, mean, cov))


def _rounding(given: ArrayLike, count: int) -> float:
    """How far from 1 the sum of `count` probabilities may be, in the precision of `given`."""
    dtype = as_value(given).dtype
    eps = float(np.finfo(dtype if dtype.kind == "f" else float).eps)
    # The worst-case bound, count * eps, is capped: in float16 it would let anything pass.
    return 1e-9 + 4 * min(count * eps, max(eps, eps**0.5 / 4))


def _off_simplex(p: Value, rounding: float) -> Value:
    return ((p < 0).sum(axis=-1) > 0) | (abs(p.sum(axis=-1) - 1) > rounding)


def _with_powers(rest: Value, powers: Factor, impossible: Value, logarithm: bool) -> Value:
    """`exp(rest)` times the product of the powers along their last axis, or its logarithm."""
    if logarithm:
        return np.where(impossible, -math.inf, rest + powers.logarithm().sum(axis=-1))
    terms, multipliers = powers.split()
    multiplier = None if multipliers is None else multipliers.prod(axis=-1)
    return np.where(impossible, 0.0, scaled(np.exp(rest + terms.sum(axis=-1)), multiplier))


class Dirichlet(Distribution):
    name = "dirichlet"

    def logpdf(self, x: ArrayLike, alpha: ArrayLike) -> Value:
        """As in SciPy, components lie along the first axis, and `x` may leave out the last one."""
        return self._at(x, alpha, logarithm=True)

    def pdf(self, x: ArrayLike, alpha: ArrayLike) -> Value:
        return self._at(x, alpha, logarithm=False)

    def _at(self, given: ArrayLike, alpha: ArrayLike, logarithm: bool) -> Value:
        (x, alpha), dtype = real_inputs(self.name, [given, alpha], widen=True)
        if alpha.ndim != 1 or not x.ndim or len(alpha) - len(x) not in (0, 1):
            raise ValueError(
                f"dirichlet needs a vector alpha, and x with as many rows or one fewer, not "
                f"shapes {alpha.shape} and {x.shape}."
            )
        rounding = _rounding(given, len(alpha))
        if len(x) < len(alpha):
            last = 1 - x.sum(axis=0, keepdims=True)
            excess = np.where((-rounding <= last) & (last < 0), detached(last), 0.0)
            x = np.concatenate([x, last - excess])
        x = moveaxis(x, 0, -1)
        with np.errstate(all="ignore"):
            rest = sp.gammaln(alpha.sum()) - sp.gammaln(alpha).sum()
            y = _with_powers(rest, Factor(alpha - 1, x), _off_simplex(x, rounding), logarithm)
        return finished(np.where(alpha.min() > 0, y, math.nan), dtype)


class Multinomial(Distribution):
    name = "multinomial"

    def logpmf(self, x: ArrayLike, n: ArrayLike, p: ArrayLike) -> Value:
        """Categories lie along the last axis, over which `p` must add up to 1."""
        return self._at(x, n, p, logarithm=True)

    def pmf(self, x: ArrayLike, n: ArrayLike, p: ArrayLike) -> Value:
        return self._at(x, n, p, logarithm=False)

    def _at(self, x: ArrayLike, n: ArrayLike, given: ArrayLike, logarithm: bool) -> Value:
        (x, n, p), dtype = real_inputs(self.name, [x, n, given], widen=True)
        if not x.ndim or x.shape[-1:] != p.shape[-1:]:
            raise ValueError(f"multinomial: x {x.shape} and p {p.shape} differ in their last axis.")
        counts = np.floor(x)
        impossible = (((x < 0) | (counts < x)).sum(axis=-1) > 0) | (x.sum(axis=-1) != n)
        with np.errstate(all="ignore"):
            ways = sp.gammaln(np.floor(n) + 1) - sp.gammaln(counts + 1).sum(axis=-1)
            y = _with_powers(ways, Factor(counts, p), impossible, logarithm)
        invalid = _off_simplex(p, _rounding(given, p.shape[-1])) | (n < 0)
        return finished(np.where(invalid, math.nan, y), dtype)
