"""Logarithms of probabilities, accurate both where those underflow and where they are near 1."""

import math
from collections.abc import Callable

import numpy as np

from parallel_ad.core.tensor import Value
from parallel_ad.ops.incomplete import Tail, beta_tail, gamma_tail, student_tail
from parallel_ad.ops.special_ufuncs import registered_special

LOG_HALF = -math.log(2)
_TINY = 1e-100


def log1mexp(x: Value) -> Value:
    """The logarithm of the other probability: `log(1 - exp(x))`."""
    near = x > LOG_HALF
    close, far = np.where(near, x, -1.0), np.where(near, -1.0, x)
    return np.where(near, np.log(-np.expm1(close)), np.log1p(-np.exp(far)))


def log_of(p: Value, other: Value) -> Value:
    """For two probabilities that add up to 1, each of which is accurate where it is small."""
    small = p < 0.5
    return np.where(small, np.log(np.where(small, p, 1.0)), np.log1p(-np.where(small, 0.0, other)))


def _log_of_any(
    p: Value,
    other: Value,
    at_end: Value,
    tail: Callable[..., Tail],
    *stand_ins: tuple[Value, float],
) -> Value:
    """`stand_ins` pairs each of the tail's arguments with one that lies far out."""
    tiny = (p < _TINY) & ~at_end
    far = tail(registered_special(), *(np.where(tiny, x, safe) for x, safe in stand_ins))
    return np.where(tiny, far.log_of_tiny_mass(), log_of(np.where(tiny, 0.5, p), other))


def log_gammainc(a: Value, x: Value, upper: bool) -> Value:
    sp = registered_special()
    p, q = (sp.gammainc(a, x), sp.gammaincc(a, x))[:: -1 if upper else 1]
    return _log_of_any(p, q, (x == 0) | (x == math.inf), gamma_tail, (a, 1.0), (x, 300.0))


def log_betainc(a: Value, b: Value, x: Value, upper: bool) -> Value:
    sp = registered_special()
    p, q = (sp.betainc(a, b, x), sp.betaincc(a, b, x))[:: -1 if upper else 1]
    return _log_of_any(p, q, (x == 0) | (x == 1), beta_tail, (a, 1.0), (b, 400.0), (x, 0.5))


def log_stdtr(df: Value, t: Value) -> Value:
    sp = registered_special()
    p, q = sp.stdtr(df, t), sp.stdtr(df, -t)
    return _log_of_any(p, q, abs(t) == math.inf, student_tail, (df, 400.0), (t, 40.0))
