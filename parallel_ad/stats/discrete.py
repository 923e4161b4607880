"""Distributions on whole numbers."""

import math

import numpy as np

from parallel_ad.arrays import Value
from parallel_ad.ops.special_ufuncs import registered_special as special
from parallel_ad.stats.families import Discrete
from parallel_ad.stats.tails import log1mexp, log_betainc, log_gammainc


class Bernoulli(Discrete):
    _support = (0.0, 1.0)

    def _valid(self, *shapes: Value) -> Value:
        return (shapes[0] >= 0) & (shapes[0] <= 1)

    def _logpmf(self, k: Value, p: Value) -> Value:
        return special().xlogy(k, p) + special().xlog1py(1 - k, -p)

    def _logcdf(self, k: Value, p: Value) -> Value:
        return self._logpmf(k, p)

    def _logsf(self, k: Value, p: Value) -> Value:
        return self._logpmf(k + 1, p)


class Binomial(Discrete):
    def _valid(self, *shapes: Value) -> Value:
        n, p = shapes
        return (n >= 0) & (n == np.floor(n)) & (p >= 0) & (p <= 1)

    def _ends(self, *shapes: Value) -> tuple[Value, Value]:
        return 0.0, shapes[0]

    def _logpmf(self, k: Value, n: Value, p: Value) -> Value:
        sp, n = special(), np.floor(n)
        ways = -sp.betaln(k + 1, n - k + 1) - np.log1p(n)
        return ways + sp.xlogy(k, p) + sp.xlog1py(n - k, -p)

    def _logcdf(self, k: Value, n: Value, p: Value) -> Value:
        return log_betainc(k + 1, np.maximum(np.floor(n) - k, 1), p, upper=True)

    def _logsf(self, k: Value, n: Value, p: Value) -> Value:
        return log_betainc(k + 1, np.maximum(np.floor(n) - k, 1), p, upper=False)


class NegativeBinomial(Discrete):
    def _valid(self, *shapes: Value) -> Value:
        n, p = shapes
        return (n > 0) & (p > 0) & (p <= 1)

    def _logpmf(self, k: Value, n: Value, p: Value) -> Value:
        ways = -special().betaln(n, k + 1) - np.log(n + k)
        return ways + n * np.log(p) + special().xlog1py(k, -p)

    def _logcdf(self, k: Value, n: Value, p: Value) -> Value:
        return log_betainc(n, k + 1, p, upper=False)

    def _logsf(self, k: Value, n: Value, p: Value) -> Value:
        return log_betainc(n, k + 1, p, upper=True)


class Geometric(Discrete):
    _support, _inside = (1.0, math.inf), 1.0

    def _valid(self, *shapes: Value) -> Value:
        return (shapes[0] > 0) & (shapes[0] <= 1)

    def _logpmf(self, k: Value, p: Value) -> Value:
        return special().xlog1py(k - 1, -p) + np.log(p)

    def _logcdf(self, k: Value, p: Value) -> Value:
        return log1mexp(self._logsf(k, p))

    def _logsf(self, k: Value, p: Value) -> Value:
        return k * np.log1p(-p)


class Poisson(Discrete):
    def _valid(self, *shapes: Value) -> Value:
        return shapes[0] >= 0

    def _logpmf(self, k: Value, mu: Value) -> Value:
        return special().xlogy(k, mu) - special().gammaln(k + 1) - mu

    def _logcdf(self, k: Value, mu: Value) -> Value:
        return log_gammainc(k + 1, mu, upper=True)

    def _logsf(self, k: Value, mu: Value) -> Value:
        return log_gammainc(k + 1, mu, upper=False)
