"""Slopes of special functions whose usual formulas are differences that cancel far out.

Near the origin each uses that formula, in double precision, and beyond it an asymptotic series.
Both are made of differentiable operations, so higher derivatives hold far out too.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from parallel_ad.core.tensor import Value
from parallel_ad.ops.joining import as_value

ERF_SCALE = 2 / math.sqrt(math.pi)
_ERF_FAR, _ERF_TERMS = 12.0, 10
_GAUSSIAN_GONE = 28.0  # From here exp(-x * x) is zero.
_FAR, _BESSEL_TERMS = 1000.0, 5

Formula = Callable[[Value], Value]


def double(x: Value) -> Value:
    x = as_value(x)
    return x.astype(np.result_type(x.dtype, np.float64), copy=False)


def _joined(x: Value, far: Value, formula: Formula, series: Formula) -> Value:
    """Each side sees only values at which it is finite."""
    return np.where(far, series(np.where(far, x, _FAR)), formula(np.where(far, 1.0, x)))


def _odd_factorials(x: Value, sign: int) -> Value:
    """The sum of (2n - 1)!! u**n from n = 1, where u = sign / (2 x**2)."""
    u = np.square(1 / x) * (sign / 2)
    total = 0.0
    for n in range(_ERF_TERMS, 0, -1):
        total = (2 * n - 1) * u * (1 + total)
    return total


def erfcx_slope(sp: Any, x: Value, start: float = _ERF_FAR) -> Value:
    x = double(x)
    # The series leaves out a term in exp(x * x), which matters only on the left.
    beyond = (abs(x) > start) & ((x.real >= 0) | (abs(x.imag) > start - x.real))
    return _joined(
        x,
        beyond,
        lambda x: 2 * x * sp.erfcx(x) - ERF_SCALE,
        lambda x: ERF_SCALE * _odd_factorials(x, -1),
    )


def wofz_slope(sp: Any, z: Value) -> Value:
    # On the real axis, the real part is the very term that the series leaves out.
    return -1j * erfcx_slope(sp, -1j * double(z), _GAUSSIAN_GONE)


def dawsn_slope(sp: Any, x: Value) -> Value:
    x = double(x)
    beyond = abs(x.real) > _ERF_FAR + abs(x.imag)
    return _joined(x, beyond, lambda x: 1 - 2 * x * sp.dawsn(x), lambda x: -_odd_factorials(x, 1))


def scaled_bessel_slope(order: Value, x: Value, y: Value, sign: int, formula: Formula) -> Value:
    """For `y = kve(order, x)` with `sign` 1, and for `y = ive(order, x)` with -1."""
    order, x = double(order), double(x)

    def series(x: Value) -> Value:
        # Hankel's expansion: y is a constant times the sum of the terms, over sqrt(x).
        step = sign * np.sign(x.real) / x / 8
        term, total, weighted = 1.0, 1.0, 0.5
        for k in range(1, _BESSEL_TERMS):
            term = term * step * ((4 * order * order - (2 * k - 1) ** 2) / k)
            total, weighted = total + term, weighted + (k + 0.5) * term
        return -y / x * (weighted / total)

    beyond = (abs(x.real) if sign < 0 else x.real) > _FAR * (1 + order * order)
    return _joined(x, beyond, formula, series)


def betaln_slope(sp: Any, a: Value, b: Value) -> Value:
    """`psi(a) - psi(a + b)`."""
    a, b = double(a), double(b)
    beyond = (a > _FAR) & (a + b > _FAR)
    shift = np.where(beyond, b, 0.0)

    def series(a: Value) -> Value:
        first, last = 1 / a, 1 / (a + shift)
        return -np.log1p(shift * first) - shift * first * last * (0.5 + (first + last) / 12)

    return _joined(a, beyond, lambda a: sp.psi(a) - sp.psi(a + b), series)
