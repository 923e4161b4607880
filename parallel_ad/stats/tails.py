"""Logarithms of probabilities, accurate both where those underflow and where they are near 1."""

import math
from collections.abc import Callable

import numpy as np

from parallel_ad.core.tensor import Value
from parallel_ad.ops.scipy_special import sp
from parallel_ad.ops.tail_integrals import Tail, beta_tail, gamma_tail, student_tail

LOG_HALF = -math.log(2)
_TINY = 1e-100


def log1mexp(x: Value) -> Value:
    """The logarithm of the other probability: `log(1 - exp(x))`."""
    near = x > LOG_HALF
    close, far = np.where(near, x, -1.0), np.where(near, -1.0, x)
    return np.where(near, np.log(-np.expm1(close)), np.log1p(-np.exp(far)))


def log_of(p: Value, other: Value) -> Value:
    """`log(p)`, where `other` is `1 - p`, and each of the two is accurate where it is small."""
    small = p < 0.5
    return np.where(small, np.log(np.where(small, p, 1.0)), np.log1p(-np.where(small, 0.0, other)))


def _log_of_any(
    p: Value, q: Value, at_end: Value, tail: Callable[..., Tail], *arguments: tuple[Value, float]
) -> Value:
    """`log(p)`, even if `p` underflows. Each argument of `tail` comes with a safe placeholder."""
    tiny = (p < _TINY) & ~at_end
    far = tail(*(np.where(tiny, x, safe) for x, safe in arguments))
    return np.where(tiny, far.log_of_tiny_mass(), log_of(np.where(tiny, 0.5, p), q))


def log_gammainc(a: Value, x: Value, upper: bool) -> Value:
    p, q = (sp.gammainc(a, x), sp.gammaincc(a, x))[:: -1 if upper else 1]
    return _log_of_any(p, q, (x == 0) | (x == math.inf), gamma_tail, (a, 1.0), (x, 300.0))


def log_betainc(a: Value, b: Value, x: Value, upper: bool) -> Value:
    p, q = (sp.betainc(a, b, x), sp.betaincc(a, b, x))[:: -1 if upper else 1]
    return _log_of_any(p, q, (x == 0) | (x == 1), beta_tail, (a, 1.0), (b, 400.0), (x, 0.5))


def log_stdtr(df: Value, t: Value) -> Value:
    p, q = sp.stdtr(df, t), sp.stdtr(df, -t)
    return _log_of_any(p, q, np.abs(t) == math.inf, student_tail, (df, 400.0), (t, 40.0))
