"""Distributions on whole numbers."""

import math

import numpy as np

from parallel_ad.core.tensor import Value
from parallel_ad.ops.densities import Density, Factor
from parallel_ad.ops.scipy_special import sp
from parallel_ad.stats.families import Discrete
from parallel_ad.stats.tails import log_betainc, log_gammainc, log_of


class Bernoulli(Discrete):
    _support = (0.0, 1.0)

    def _valid(self, *shapes: Value) -> Value:
        return (shapes[0] >= 0) & (shapes[0] <= 1)

    def _logpmf(self, k: Value, p: Value) -> Density:
        return Density(0.0, Factor(k, p), Factor(1 - k, p, True))

    def _log_tail(self, upper: bool, k: Value, p: Value) -> Value:
        return (np.log(p) if upper else np.log1p(-p)) + 0 * k


class Binomial(Discrete):
    def _valid(self, *shapes: Value) -> Value:
        n, p = shapes
        return (n >= 0) & (n == np.floor(n)) & (p >= 0) & (p <= 1)

    def _ends(self, *shapes: Value) -> tuple[float, Value]:
        return 0.0, shapes[0]

    def _logpmf(self, k: Value, n: Value, p: Value) -> Density:
        n = np.floor(n)
        ways = -sp.betaln(k + 1, n - k + 1) - np.log1p(n)
        return Density(ways, Factor(k, p), Factor(n - k, p, True))

    def _log_tail(self, upper: bool, k: Value, n: Value, p: Value) -> Value:
        return log_betainc(k + 1, np.maximum(np.floor(n) - k, 1), p, not upper)


class NegativeBinomial(Discrete):
    def _valid(self, *shapes: Value) -> Value:
        n, p = shapes
        return (n > 0) & (p > 0) & (p <= 1)

    def _logpmf(self, k: Value, n: Value, p: Value) -> Density:
        ways = -sp.betaln(n, k + 1) - np.log(n + k)
        return Density(ways + n * np.log(p), Factor(k, p, True))

    def _log_tail(self, upper: bool, k: Value, n: Value, p: Value) -> Value:
        return log_betainc(n, k + 1, p, upper)


class Geometric(Discrete):
    _support, _inside = (1.0, math.inf), 1.0

    def _valid(self, *shapes: Value) -> Value:
        return (shapes[0] > 0) & (shapes[0] <= 1)

    def _logpmf(self, k: Value, p: Value) -> Density:
        return Density(np.log(p), Factor(k - 1, p, True))

    def _log_tail(self, upper: bool, k: Value, p: Value) -> Value:
        above = k * np.log1p(-p)
        if upper:
            return above
        return log_of(-np.expm1(above), Density(0.0, Factor(k, p, True)).value())


class Poisson(Discrete):
    def _valid(self, *shapes: Value) -> Value:
        return shapes[0] >= 0

    def _logpmf(self, k: Value, mu: Value) -> Density:
        return Density(-sp.gammaln(k + 1) - mu, Factor(k, mu))

    def _log_tail(self, upper: bool, k: Value, mu: Value) -> Value:
        return log_gammainc(k + 1, mu, not upper)
