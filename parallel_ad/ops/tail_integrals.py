"""The tails of the gamma, beta and t distributions, as integrals of differentiable operations.

They give what has no closed form: derivatives in the shape parameters, and logarithms of tails that
underflow. In a suitable variable v each density is log-concave on the whole line, so from any point
it decreases monotonically on one side, the *falling side*. One fixed set of quadrature nodes then
fits all parameters.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from parallel_ad.arrays import Array
from parallel_ad.core.tensor import Value, operand
from parallel_ad.ops.logic import detached
from parallel_ad.ops.scipy_special import sp
from parallel_ad.ops.special_slopes import betaln_slope, double

# Double-exponential quadrature: the trapezoidal rule, on nodes that crowd towards zero.
_SPACING = 0.125
_GRID = np.arange(-6.5, 10, _SPACING)
_NODES = np.exp(_GRID - np.exp(-3 - _GRID))
_WEIGHTS = _NODES * (1 + np.exp(-3 - _GRID))
# Far out the density falls almost exponentially, and Gauss-Laguerre quadrature needs few nodes.
_FAR_NODES, _FAR_WEIGHTS = np.polynomial.laguerre.laggauss(8)
_LARGEST_EXPONENT = 600.0


class Tail(NamedTuple):
    """The log density of v at a point, its slope, and minus its second derivative."""

    height: Value
    slope: Value
    bend: Value
    #: How the log density changes over steps in v, which lie along a new last axis.
    change: Callable[[Value], Value]

    @property
    def is_upper(self) -> Value:
        """Whether the side on which the density falls is that of larger values."""
        return self.slope <= 0

    def mean(self, of_steps: Callable[[Value], Value]) -> Value:
        """The mean of a function of the step, over the falling side."""
        _, steps, weights = self._quadrature()
        return (weights * of_steps(steps)).sum(axis=-1) / weights.sum(axis=-1)

    def integral(self, of_steps: Callable[[Value], Value]) -> Value:
        """Of that function times the density, from the point outwards, over the density there."""
        reach, steps, weights = self._quadrature()
        return (weights * of_steps(steps)).sum(axis=-1) * reach * _SPACING

    def _quadrature(self) -> tuple[Value, Value, Value]:
        reach = 1 / (np.abs(detached(self.slope)) + np.sqrt(detached(self.bend)))
        steps = _along(reach := np.where(self.is_upper, reach, -reach), _NODES)
        return reach, steps, np.exp(self.change(steps)) * _WEIGHTS

    def log_of_tiny_mass(self) -> Value:
        """The log probability of the falling side, accurate only if it is below 1e-100."""
        terms = np.exp(self.change(_along(-1 / self.slope, _FAR_NODES)) + _FAR_NODES)
        log_integral: Value = np.log((terms * _FAR_WEIGHTS).sum(axis=-1))
        return self.height + log_integral - np.log(np.abs(self.slope))


def _along(scale: Value, nodes: Array) -> Value:
    return scale[..., None] * operand(nodes)


def gamma_tail(a: Value, x: Value) -> Tail:
    """v is log(x)."""

    def change(step: Value) -> Value:
        step = np.minimum(step, _LARGEST_EXPONENT)
        return a[..., None] * step - x[..., None] * np.expm1(step)

    return Tail(a * np.log(x) - x - sp.gammaln(a), a - x, x, change)


def _log_growth(x: Value, step: Value) -> Value:
    """How much log(1 - x) falls when logit(x) rises by `step`."""
    growth: Value = np.logaddexp(np.log1p(-x)[..., None], np.log(x)[..., None] + step)
    return growth


def beta_tail(a: Value, b: Value, x: Value) -> Tail:
    """v is logit(x)."""
    return Tail(
        a * np.log(x) + b * np.log1p(-x) - sp.betaln(a, b),
        a * (1 - x) - b * x,
        (a + b) * x * (1 - x),
        lambda step: a[..., None] * step - (a + b)[..., None] * _log_growth(x, step),
    )


def _log_cosh(v: Value) -> Value:
    near = np.abs(v) < 1
    close = np.log1p(2 * np.sinh(np.where(near, v, 0.0) / 2) ** 2)
    return np.where(near, close, np.logaddexp(v, -v) - math.log(2))


def student_tail(df: Value, t: Value) -> Tail:
    """v is arcsinh(t / sqrt(df))."""
    v = np.arcsinh(t / np.sqrt(df))
    here = _log_cosh(v)
    return Tail(
        -df * here - sp.betaln(df / 2, 0.5),
        -df * np.tanh(v),
        df * np.exp(-2 * here),
        lambda step: df[..., None] * (here[..., None] - _log_cosh(v[..., None] + step)),
    )


def _of_lower(tail: Tail, at_end: Value, lower: Value, upper: Value, relative: Value) -> Value:
    """The derivative of the lower probability, given that of the falling side's log probability."""
    return np.where(at_end, 0.0, np.where(tail.is_upper, -upper, lower) * relative)


def gammainc_slope(a: Value, x: Value) -> Value:
    """The derivative of `gammainc` in `a`, by differentiating under the integral sign."""
    at_end = (x == 0) | (x == math.inf)
    a, x = double(a), np.where(at_end, 1.0, double(x))
    tail = gamma_tail(a, x)
    relative = np.log(x) - sp.psi(a) + tail.mean(lambda step: step)
    return _of_lower(tail, at_end, sp.gammainc(a, x), sp.gammaincc(a, x), relative)


def gamma_quantile_slope(a: Value, x: Value) -> Value:
    """How fast the quantile `x` of the gamma distribution moves with `a`."""
    at_end = x == 0
    a, x = np.where(at_end, 1.0, double(a)), np.where(at_end, 1.0, x)
    here = (np.log(x) - sp.psi(a))[..., None]
    return np.where(at_end, 0.0, x * gamma_tail(a, x).integral(lambda step: here + step))


def betainc_slope(a: Value, b: Value, x: Value, in_a: bool) -> Value:
    at_end = (x == 0) | (x == 1)
    a, b, x = double(a), double(b), np.where(at_end, 0.5, double(x))
    tail = beta_tail(a, b, x)
    here = np.log(x) - betaln_slope(a, b) if in_a else np.log1p(-x) - betaln_slope(b, a)
    relative = here + tail.mean(lambda step: (step if in_a else 0) - _log_growth(x, step))
    return _of_lower(tail, at_end, sp.betainc(a, b, x), sp.betaincc(a, b, x), relative)


def stdtr_slope(df: Value, t: Value) -> Value:
    """The derivative of `stdtr` in `df`. By Leibniz's rule it has a term for the moving limit v."""
    at_end = np.abs(t) == math.inf
    df, t = double(df), np.where(at_end, 0.0, double(t))
    tail, v = student_tail(df, t), np.arcsinh(t / np.sqrt(df))
    relative = -betaln_slope(df / 2, 0.5) / 2 - tail.mean(lambda x: _log_cosh(v[..., None] + x))
    moved: Value = np.exp(tail.height) * np.tanh(v) / (2 * df)
    return _of_lower(tail, at_end, sp.stdtr(df, t), sp.stdtr(df, -t), relative) - moved
