"""Continuous distributions of one variable, each in its standard form."""

import math

import numpy as np

from parallel_ad.core.tensor import Value
from parallel_ad.ops.densities import Density, Factor, nowhere
from parallel_ad.ops.special_ufuncs import registered_special as special
from parallel_ad.stats.families import Continuous
from parallel_ad.stats.tails import LOG_HALF, log1mexp, log_betainc, log_gammainc, log_of, log_stdtr

_LOG_ROOT_TAU, _ROOT_HALF = math.log(math.tau) / 2, math.sqrt(0.5)
# Stands for infinity in formulas, and has a square.
_HUGE = 1e100


def _log1p_square(x: Value) -> Value:
    far = abs(x) > 1e8
    return np.where(
        far, 2 * np.log(abs(np.where(far, x, 1.0))), np.log1p(np.where(far, 0.0, x) ** 2)
    )


def _log_of_hazard(log_total: Value) -> Value:
    """`log(1 - exp(-exp(log_total)))`, also where `exp(log_total)` underflows."""
    far = log_total < -200
    return np.where(far, log_total, log1mexp(-np.exp(np.clip(log_total, -300, 10))))


class Symmetric(Continuous):
    def _logsf(self, z: Value, *shapes: Value) -> Value:
        return self._logcdf(-z, *shapes)


class Positive(Continuous):
    _support = (0.0, math.inf)


class Normal(Symmetric):
    def _logpdf(self, z: Value) -> Value:
        return -0.5 * (z * z) - _LOG_ROOT_TAU

    def _logcdf(self, z: Value) -> Value:
        return special().log_ndtr(z)


class Student(Symmetric):
    def _logpdf(self, z: Value, df: Value) -> Value:
        df = np.minimum(df, _HUGE)
        height = special().betaln(df / 2, 0.5) + np.log(df) / 2
        return -(df + 1) / 2 * _log1p_square(z / np.sqrt(df)) - height

    def _logcdf(self, z: Value, df: Value) -> Value:
        return log_stdtr(np.minimum(df, _HUGE), z)


class Cauchy(Symmetric):
    def _logpdf(self, z: Value) -> Value:
        return -_log1p_square(z) - math.log(math.pi)

    def _logcdf(self, z: Value) -> Value:
        return log_of(np.arctan2(1.0, -z) / math.pi, np.arctan2(1.0, z) / math.pi)


class Laplace(Symmetric):
    def _logpdf(self, z: Value) -> Value:
        return LOG_HALF - abs(z)

    def _logcdf(self, z: Value) -> Value:
        return np.where(z < 0, LOG_HALF + z, np.log1p(-0.5 * np.exp(-np.where(z < 0, 0.0, z))))


class Logistic(Symmetric):
    def _logpdf(self, z: Value) -> Value:
        return self._logcdf(z) + self._logcdf(-z)

    def _logcdf(self, z: Value) -> Value:
        return special().log_expit(z)


class Gumbel(Continuous):
    def _logpdf(self, z: Value) -> Value:
        return -np.where(z == -math.inf, 0.0, z) - np.exp(-z)

    def _logcdf(self, z: Value) -> Value:
        return -np.exp(-z)

    def _logsf(self, z: Value) -> Value:
        return _log_of_hazard(-z)


class Exponential(Positive):
    def _logpdf(self, z: Value) -> Value:
        return -z

    _logsf = _logpdf

    def _logcdf(self, z: Value) -> Value:
        return log1mexp(-z)


class HalfNormal(Positive):
    def _logpdf(self, z: Value) -> Value:
        return -0.5 * (z * z) - (_LOG_ROOT_TAU + LOG_HALF)

    def _logcdf(self, z: Value) -> Value:
        return log_of(special().erf(z * _ROOT_HALF), special().erfc(z * _ROOT_HALF))

    def _logsf(self, z: Value) -> Value:
        close = np.log1p(-special().erf(np.where(z < 1, z, 0.0) * _ROOT_HALF))
        return np.where(z < 1, close, special().log_ndtr(-z) - LOG_HALF)


class HalfCauchy(Positive):
    def _logpdf(self, z: Value) -> Value:
        return -_log1p_square(z) - math.log(math.pi / 2)

    def _logcdf(self, z: Value) -> Value:
        return log_of(np.arctan(z) / (math.pi / 2), np.arctan2(1.0, z) / (math.pi / 2))

    def _logsf(self, z: Value) -> Value:
        return log_of(np.arctan2(1.0, z) / (math.pi / 2), np.arctan(z) / (math.pi / 2))


class LogNormal(Positive):
    _open = True

    def _logpdf(self, z: Value, s: Value) -> Value:
        return -0.5 * (np.log(z) / s) ** 2 - np.log(z) - (np.log(s) + _LOG_ROOT_TAU)

    def _logcdf(self, z: Value, s: Value) -> Value:
        return special().log_ndtr(np.log(z) / s)

    def _logsf(self, z: Value, s: Value) -> Value:
        return special().log_ndtr(-np.log(z) / s)


class Gamma(Positive):
    def _logpdf(self, z: Value, a: Value) -> Value:
        return Density(-z - special().gammaln(a), Factor(a - 1, z))

    def _logcdf(self, z: Value, a: Value) -> Value:
        return log_gammainc(a, z, upper=False)

    def _logsf(self, z: Value, a: Value) -> Value:
        return log_gammainc(a, z, upper=True)


class ChiSquared(Gamma):
    def _logpdf(self, z: Value, a: Value) -> Value:
        return Density(LOG_HALF - z / 2 - special().gammaln(a / 2), Factor(a / 2 - 1, z / 2))

    def _logcdf(self, z: Value, a: Value) -> Value:
        return super()._logcdf(z / 2, a / 2)

    def _logsf(self, z: Value, a: Value) -> Value:
        return super()._logsf(z / 2, a / 2)


class InverseGamma(Positive):
    _open = True

    def _logpdf(self, z: Value, a: Value) -> Value:
        return -(a + 1) * np.log(z) - 1 / z - special().gammaln(a)

    def _logcdf(self, z: Value, a: Value) -> Value:
        return log_gammainc(a, 1 / z, upper=True)

    def _logsf(self, z: Value, a: Value) -> Value:
        return log_gammainc(a, 1 / z, upper=False)


class Weibull(Positive):
    def _logpdf(self, z: Value, c: Value) -> Value:
        return Density(np.log(c) - z**c, Factor(c - 1, z))

    def _logcdf(self, z: Value, c: Value) -> Value:
        return _log_of_hazard(c * np.log(z))

    def _logsf(self, z: Value, c: Value) -> Value:
        return -(z**c)


class Pareto(Continuous):
    _support, _inside = (1.0, math.inf), 2.0

    def _logpdf(self, z: Value, b: Value) -> Value:
        return np.log(b) - (b + 1) * np.log(z)

    def _logcdf(self, z: Value, b: Value) -> Value:
        return log1mexp(self._logsf(z, b))

    def _logsf(self, z: Value, b: Value) -> Value:
        return -b * np.log(z)


class Uniform(Continuous):
    _support, _inside = (0.0, 1.0), 0.5

    def _logpdf(self, z: Value) -> Value:
        return 0 * z

    def _logcdf(self, z: Value) -> Value:
        return np.log(z)

    def _logsf(self, z: Value) -> Value:
        return np.log1p(-z)


class Beta(Continuous):
    _support, _inside = (0.0, 1.0), 0.5

    def _logpdf(self, z: Value, a: Value, b: Value) -> Value:
        return Density(-special().betaln(a, b), Factor(a - 1, z), Factor(b - 1, z, True))

    def _logcdf(self, z: Value, a: Value, b: Value) -> Value:
        return log_betainc(a, b, z, upper=False)

    def _logsf(self, z: Value, a: Value, b: Value) -> Value:
        return log_betainc(a, b, z, upper=True)


def _log_normal_mass(a: Value, b: Value) -> Value:
    """Between two points. It works on the left, where the logarithm keeps a small mass."""
    a, b = np.clip(a, -_HUGE, _HUGE), np.clip(b, -_HUGE, _HUGE)
    mirrored = a + b > 0
    low, high = (special().log_ndtr(np.where(mirrored, -y, x)) for x, y in ((a, b), (b, a)))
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

    def _logcdf(self, z: Value, a: Value, b: Value) -> Value:
        below, above = _log_normal_mass(a, z), _log_normal_mass(z, b)
        y = -np.logaddexp(0.0, above - below)
        # On the upper bound `above` is the logarithm of 0, which has lost its slope.
        return y if nowhere(z == b) else np.where(z == b, below - _log_normal_mass(a, b), y)

    def _logsf(self, z: Value, a: Value, b: Value) -> Value:
        return self._logcdf(-z, -b, -a)
