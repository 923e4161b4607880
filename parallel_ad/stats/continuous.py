"""Continuous distributions of one variable, each in its standard form."""

import math
from collections.abc import Callable

import numpy as np

from parallel_ad.core.tensor import Value
from parallel_ad.ops.densities import Density, Factor, nowhere
from parallel_ad.ops.scipy_special import sp
from parallel_ad.stats.families import Continuous
from parallel_ad.stats.tails import LOG_HALF, log1mexp, log_betainc, log_gammainc, log_of, log_stdtr

_LOG_ROOT_TAU, _ROOT_HALF = math.log(math.tau) / 2, math.sqrt(0.5)
# Replaces infinity in formulas. Its square is still finite.
_HUGE = 1e100


def _log1p_square(x: Value) -> Value:
    far = np.abs(x) > 1e8
    large, small = np.where(far, x, 1.0), np.where(far, 0.0, x)
    return np.where(far, 2 * np.log(np.abs(large)), np.log1p(small**2))


def _log_of_hazard(log_total: Value) -> Value:
    """`log(1 - exp(-exp(log_total)))`, also where `exp(log_total)` underflows."""
    far = log_total < -200
    return np.where(far, log_total, log1mexp(-np.exp(np.clip(log_total, -300, 10))))


class Symmetric(Continuous):
    _logcdf: Callable[..., Value]

    def _log_tail(self, upper: bool, z: Value, *shapes: Value) -> Value:
        return self._logcdf(-z if upper else z, *shapes)


class OnHalfLine(Continuous):
    _support = (0.0, math.inf)


class Normal(Symmetric):
    def _logpdf(self, z: Value) -> Value:
        return -0.5 * (z * z) - _LOG_ROOT_TAU

    def _logcdf(self, z: Value) -> Value:
        return sp.log_ndtr(z)


class Student(Symmetric):
    def _logpdf(self, z: Value, df: Value) -> Value:
        df = np.minimum(df, _HUGE)
        decay: Value = -(df + 1) / 2 * _log1p_square(z / np.sqrt(df))
        return decay - (sp.betaln(df / 2, 0.5) + np.log(df) / 2)

    def _logcdf(self, z: Value, df: Value) -> Value:
        return log_stdtr(np.minimum(df, _HUGE), z)


class Cauchy(Symmetric):
    def _logpdf(self, z: Value) -> Value:
        return -_log1p_square(z) - math.log(math.pi)

    def _logcdf(self, z: Value) -> Value:
        return log_of(np.arctan2(1.0, -z) / math.pi, np.arctan2(1.0, z) / math.pi)


class Laplace(Symmetric):
    def _logpdf(self, z: Value) -> Value:
        return LOG_HALF - np.abs(z)

    def _logcdf(self, z: Value) -> Value:
        return np.where(z < 0, LOG_HALF + z, np.log1p(-0.5 * np.exp(-np.where(z < 0, 0.0, z))))


class Logistic(Symmetric):
    def _logpdf(self, z: Value) -> Value:
        return self._logcdf(z) + self._logcdf(-z)

    def _logcdf(self, z: Value) -> Value:
        return sp.log_expit(z)


class Gumbel(Continuous):
    def _logpdf(self, z: Value) -> Value:
        return -np.where(z == -math.inf, 0.0, z) - np.exp(-z)

    def _log_tail(self, upper: bool, z: Value) -> Value:
        return _log_of_hazard(-z) if upper else -np.exp(-z)


class Exponential(OnHalfLine):
    def _logpdf(self, z: Value) -> Value:
        return -z

    def _log_tail(self, upper: bool, z: Value) -> Value:
        return -z if upper else log1mexp(-z)


class HalfNormal(OnHalfLine):
    def _logpdf(self, z: Value) -> Value:
        return -0.5 * (z * z) - (_LOG_ROOT_TAU + LOG_HALF)

    def _log_tail(self, upper: bool, z: Value) -> Value:
        if not upper:
            return log_of(sp.erf(z * _ROOT_HALF), sp.erfc(z * _ROOT_HALF))
        close = np.log1p(-sp.erf(np.where(z < 1, z, 0.0) * _ROOT_HALF))
        return np.where(z < 1, close, sp.log_ndtr(-z) - LOG_HALF)


class HalfCauchy(OnHalfLine):
    def _logpdf(self, z: Value) -> Value:
        return -_log1p_square(z) - math.log(math.pi / 2)

    def _log_tail(self, upper: bool, z: Value) -> Value:
        below, above = np.arctan(z) / (math.pi / 2), np.arctan2(1.0, z) / (math.pi / 2)
        return log_of(above, below) if upper else log_of(below, above)


class LogNormal(OnHalfLine):
    _open = True

    def _logpdf(self, z: Value, s: Value) -> Value:
        return -0.5 * (np.log(z) / s) ** 2 - np.log(z) - (np.log(s) + _LOG_ROOT_TAU)

    def _log_tail(self, upper: bool, z: Value, s: Value) -> Value:
        return sp.log_ndtr((-np.log(z) if upper else np.log(z)) / s)


class Gamma(OnHalfLine):
    def _logpdf(self, z: Value, a: Value) -> Density:
        return Density(-z - sp.gammaln(a), Factor(a - 1, z))

    def _log_tail(self, upper: bool, z: Value, a: Value) -> Value:
        return log_gammainc(a, z, upper)


class ChiSquared(OnHalfLine):
    def _logpdf(self, z: Value, a: Value) -> Density:
        return Density(LOG_HALF - z / 2 - sp.gammaln(a / 2), Factor(a / 2 - 1, z / 2))

    def _log_tail(self, upper: bool, z: Value, a: Value) -> Value:
        return log_gammainc(a / 2, z / 2, upper)


class InverseGamma(OnHalfLine):
    _open = True

    def _logpdf(self, z: Value, a: Value) -> Value:
        return -(a + 1) * np.log(z) - 1 / z - sp.gammaln(a)

    def _log_tail(self, upper: bool, z: Value, a: Value) -> Value:
        return log_gammainc(a, 1 / z, not upper)


class Weibull(OnHalfLine):
    def _logpdf(self, z: Value, c: Value) -> Density:
        return Density(np.log(c) - z**c, Factor(c - 1, z))

    def _log_tail(self, upper: bool, z: Value, c: Value) -> Value:
        return -(z**c) if upper else _log_of_hazard(c * np.log(z))


class Pareto(Continuous):
    _support, _inside = (1.0, math.inf), 2.0

    def _logpdf(self, z: Value, b: Value) -> Value:
        return np.log(b) - (b + 1) * np.log(z)

    def _log_tail(self, upper: bool, z: Value, b: Value) -> Value:
        return -b * np.log(z) if upper else log1mexp(-b * np.log(z))


class Uniform(Continuous):
    _support, _inside = (0.0, 1.0), 0.5

    def _logpdf(self, z: Value) -> Value:
        return 0 * z

    def _log_tail(self, upper: bool, z: Value) -> Value:
        return np.log1p(-z) if upper else np.log(z)


class Beta(Continuous):
    _support, _inside = (0.0, 1.0), 0.5

    def _logpdf(self, z: Value, a: Value, b: Value) -> Density:
        return Density(-sp.betaln(a, b), Factor(a - 1, z), Factor(b - 1, z, True))

    def _log_tail(self, upper: bool, z: Value, a: Value, b: Value) -> Value:
        return log_betainc(a, b, z, upper)


def _log_normal_mass(a: Value, b: Value) -> Value:
    """The log probability of [a, b], mirrored into the left tail, where `log_ndtr` is accurate."""
    a, b = np.clip(a, -_HUGE, _HUGE), np.clip(b, -_HUGE, _HUGE)
    mirrored = a + b > 0
    low, high = (sp.log_ndtr(np.where(mirrored, -y, x)) for x, y in ((a, b), (b, a)))
    return high + log1mexp(low - high)


class TruncatedNormal(Continuous):
    def _valid(self, *shapes: Value) -> Value:
        return shapes[0] < shapes[1]

    def _ends(self, *shapes: Value) -> tuple[Value, Value]:
        return shapes[0], shapes[1]

    def _point_inside(self, *shapes: Value) -> Value:
        a, b = shapes
        margin = np.minimum((b - a) / 2, 1)
        return np.clip(0.0 * margin, a + margin, b - margin)

    def _logpdf(self, z: Value, a: Value, b: Value) -> Value:
        return -0.5 * (z * z) - (_LOG_ROOT_TAU + _log_normal_mass(a, b))

    def _log_tail(self, upper: bool, z: Value, a: Value, b: Value) -> Value:
        z, a, b = (-z, -b, -a) if upper else (z, a, b)
        below, above = _log_normal_mass(a, z), _log_normal_mass(z, b)
        y = -np.logaddexp(0.0, above - below)
        # On the upper bound `above` is log(0), which has no finite derivative.
        return y if nowhere(z == b) else np.where(z == b, below - _log_normal_mass(a, b), y)
