"""Derivatives of special functions whose usual formulas cancel catastrophically far from zero.

Each uses that formula near the origin, in double precision, and an asymptotic series beyond. Both
are made of differentiable operations, so higher derivatives are accurate there too.
"""

import math
from collections.abc import Callable

import numpy as np

from parallel_ad.core.tensor import Operand, Value
from parallel_ad.ops.joining import as_value
from parallel_ad.ops.scipy_special import sp

ERF_SCALE = 2 / math.sqrt(math.pi)
_ERF_FAR, _ERF_TERMS = 12.0, 10
_GAUSSIAN_UNDERFLOWS = 28.0  # From here exp(-x * x) is zero.
_FAR, _BESSEL_TERMS = 1000.0, 5

Formula = Callable[[Value], Value]


def double(x: Operand) -> Value:
    x = as_value(x)
    return x.astype(np.result_type(x.dtype, np.float64), copy=False)


def _joined(x: Value, far: Value, formula: Formula, series: Formula) -> Value:
    """`series(x)` where `far`, else `formula(x)`. Each gets only values at which it is finite."""
    return np.where(far, series(np.where(far, x, _FAR)), formula(np.where(far, 1.0, x)))


def _odd_factorials(x: Value, sign: int) -> Value:
    """erfc's asymptotic series: the sum of (2n - 1)!! u**n from n = 1, for u = sign / (2 x**2)."""
    u: Value = np.square(1 / x) * (sign / 2)
    total = (2 * _ERF_TERMS - 1) * u
    for n in range(_ERF_TERMS - 1, 0, -1):
        total = (2 * n - 1) * u * (1 + total)
    return total


def erfcx_slope(x: Value, start: float = _ERF_FAR) -> Value:
    x = double(x)
    # The series leaves out a term in exp(x * x), which matters only on the left.
    beyond = (np.abs(x) > start) & ((x.real >= 0) | (np.abs(x.imag) > start - x.real))

    def series(x: Value) -> Value:
        return ERF_SCALE * _odd_factorials(x, -1)

    return _joined(x, beyond, lambda x: 2 * x * sp.erfcx(x) - ERF_SCALE, series)


def wofz_slope(z: Value) -> Value:
    # On the real axis, the real part is the very term that the series leaves out.
    return -1j * erfcx_slope(-1j * double(z), _GAUSSIAN_UNDERFLOWS)


def dawsn_slope(x: Value) -> Value:
    x = double(x)
    beyond = np.abs(x.real) > _ERF_FAR + np.abs(x.imag)
    return _joined(x, beyond, lambda x: 1 - 2 * x * sp.dawsn(x), lambda x: -_odd_factorials(x, 1))


def scaled_bessel_slope(order: Operand, x: Value, y: Value, sign: int, formula: Formula) -> Value:
    """The derivative of `y = kve(order, x)` if `sign` is 1, or of `y = ive(order, x)` if -1."""
    order, x = double(order), double(x)

    def series(x: Value) -> Value:
        # Hankel's expansion: y is a constant times the sum of the terms, over sqrt(x).
        step = sign * np.sign(x.real) / x / 8
        term, total, weighted = 1.0, 1.0, 0.5
        for k in range(1, _BESSEL_TERMS):
            term = term * step * ((4 * order * order - (2 * k - 1) ** 2) / k)
            total, weighted = total + term, weighted + (k + 0.5) * term
        return -y / x * (weighted / total)

    beyond = (np.abs(x.real) if sign < 0 else x.real) > _FAR * (1 + order * order)
    return _joined(x, beyond, formula, series)


def betaln_slope(a: Value, b: Operand) -> Value:
    """`psi(a) - psi(a + b)`, which for large `a` comes from the asymptotic series of `psi`."""
    a, b = double(a), double(b)
    beyond = (a > _FAR) & (a + b > _FAR)
    shift = np.where(beyond, b, 0.0)

    def series(a: Value) -> Value:
        first, last = 1 / a, 1 / (a + shift)
        leading: Value = -np.log1p(shift * first)
        return leading - shift * first * last * (0.5 + (first + last) / 12)

    return _joined(a, beyond, lambda a: sp.psi(a) - sp.psi(a + b), series)
