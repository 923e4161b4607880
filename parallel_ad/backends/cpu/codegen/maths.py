"""Elementary functions as inline vector code, which LLVM lacks.

Each reduces its argument to a short interval, and there sums a Taylor series. A lane's result never
depends on the other lanes. The tests hold each to a few units in the last place.
"""

import functools
import math
from collections.abc import Sequence
from decimal import Decimal
from fractions import Fraction
from importlib import resources

import numpy as np

from parallel_ad import native
from parallel_ad.backends.cpu.codegen.calls import by_numpy
from parallel_ad.backends.cpu.codegen.values import FLOAT64, INDEX, INT32, Scalar, forked, where

_LN2 = Fraction(Decimal(2).ln())
_HALF_PI = Fraction("1.57079632679489661923132169163975144209858469968755291")
# Up to here, a multiple of a 33-bit piece of pi/2 is exact.
_LARGEST_ANGLE = 1e6


def _is_double(x: Scalar) -> bool:
    return x.dtype.itemsize == 8


def _bits(x: Scalar) -> Scalar:
    return x.view(np.dtype(f"i{x.dtype.itemsize}"))


def _pieces(number: Fraction, bits: int, count: int) -> list[float]:
    """Floats that add up to `number`. All but the last are short, so their multiples are exact."""
    pieces = []
    for _ in range(count - 1):
        unit = Fraction(2) ** (math.frexp(number)[1] - bits)
        pieces.append(float(number // unit * unit))
        number %= unit
    return [*pieces, float(number)]


def _nearest_multiple(x: Scalar, pieces: Sequence[float]) -> tuple[Scalar, Scalar]:
    """`n` and `r`, where `x = n * sum(pieces) + r`. Only the low bits of `n` are right."""
    rounder = 1.5 * 2 ** np.finfo(x.dtype).nmant
    shifted = x.times_plus(1 / sum(pieces), rounder)
    for piece in pieces:
        x = (shifted - rounder).times_plus(-piece, x)
    return _bits(shifted), x


def _exponential(x: Scalar) -> tuple[Scalar, Scalar]:
    """`n` and `q`, where `exp(x) = 2**n * (1 + q)`."""
    n, r = _nearest_multiple(x, _pieces(_LN2, 32 if _is_double(x) else 12, 2))
    series = [1 / math.factorial(k) for k in range(2, 14 if _is_double(x) else 8)]
    return n, (r * r).times_plus(r.polynomial(series), r)


def _two_to_the(n: Scalar, like: Scalar) -> Scalar:
    limits = np.finfo(like.dtype)
    return ((n + (limits.maxexp - 1)) << limits.nmant).view(like.dtype)


def _clipped(x: Scalar, low: float, high: float) -> Scalar:
    return forked(x < low, low, forked(x > high, high, x))


def exp(x: Scalar) -> Scalar:
    low, high = (-746, 710) if _is_double(x) else (-104, 89)
    n, q = _exponential(_clipped(x, low, high))
    # In two halves, since 2**n itself may overflow or vanish where the result does not.
    half = n >> 1
    first = _two_to_the(half, x)
    # A product that underflows takes a hundred cycles, and one with zero does not.
    return q.times_plus(first, first) * where(x < low, 0, _two_to_the(n - half, x))


def _decayed(x: Scalar) -> tuple[Scalar, Scalar]:
    """For `x <= 0`: `s` and `q`, where `exp(x) = s * (1 + q)`, or 0 if that would be denormal."""
    lowest = -708.3 if _is_double(x) else -87.3
    n, q = _exponential(where(x < lowest, lowest, x))
    return where(x < lowest, 0, _two_to_the(n, x)), q


def decay(x: Scalar) -> Scalar:
    """`exp` for `x <= 0`. It is cheaper, and gives 0 in place of a denormal."""
    scale, q = _decayed(x)
    return q.times_plus(scale, scale)


@functools.cache
def _normal_tail() -> list[float]:
    text = (resources.files(native) / "kernels/simd/normal_tail.h").read_text("ascii")
    return [float(number) for number in text.splitlines()[-1].split(",")]


def normal_cdf(x: Scalar) -> Scalar:
    """For float32, by the same fit as in C."""
    stretch, *fit = _normal_tail()
    t = 1 / abs(x).times_plus(stretch, 1)
    tail = t.polynomial(fit[::-1]) * t * decay(x * x * -0.5)
    return where(x > 0, 1 - tail, tail)


def expm1(x: Scalar) -> Scalar:
    n, q = _exponential(_clipped(x, -40, 710 if _is_double(x) else 89))
    half = _two_to_the(n - 1, x)
    return where(x == 0, x, 2 * q.times_plus(half, half - 0.5))


def tanh(x: Scalar) -> Scalar:
    scale, q = _decayed(abs(x) * -2)
    less_one = q.times_plus(scale, scale - 1)
    return (less_one / (less_one + 2)).intrinsic("copysign", x)


def log(x: Scalar) -> Scalar:
    """With `x = 2**n * (1 + f)` and `s = f / (2 + f)`, the rest is `2 * artanh(s)`."""
    digits = np.finfo(x.dtype).nmant
    denormal = x < float(np.finfo(x.dtype).tiny)
    bits = _bits(forked(denormal, x * 2.0**digits, x))
    n = (bits - _bits(x.like(math.sqrt(0.5)))) >> digits
    f = (bits - (n << digits)).view(x.dtype) - 1
    power = n.astype(INT32).astype(x.dtype) - where(denormal, x.like(digits), 0)
    s, half_square = f / (f + 2), f * f * 0.5
    tail = (s * s).polynomial([2 / k for k in range(3, 23 if _is_double(x) else 11, 2)])
    high, low = _pieces(_LN2, 32 if _is_double(x) else 12, 2)
    small = s.times_plus((s * s).times_plus(tail, half_square), power * low)
    y = power.times_plus(high, f - (half_square - small))
    special = where(x == 0, -math.inf, where(x < 0, math.nan, x))
    return forked(~((x > 0) & (x < math.inf)), special, y)


def log1p(x: Scalar) -> Scalar:
    rounded = x + 1
    lost = where((rounded > 0) & (rounded < math.inf), (x - (rounded - 1)) / rounded, 0)
    return where(rounded == 1, x, log(rounded) + lost)


def log1p_of_fraction(x: Scalar) -> Scalar:
    """For `x` from 0 to 1, which needs no reduction."""
    f = forked(x < float(np.finfo(x.dtype).eps), 0, x)  # Or its powers would underflow, slowly.
    s, half_square = f / (f + 2), f * f * 0.5
    tail = (s * s).polynomial([2 / k for k in range(3, 35 if _is_double(x) else 17, 2)])
    return (s * s * s).times_plus(tail, s.times_plus(half_square, x - half_square))


def _sine(x: Scalar, quarter_turns: int, ufunc: np.ufunc) -> Scalar:
    n, r = _nearest_multiple(x.astype(FLOAT64), _pieces(_HALF_PI, 33, 3))
    n, r = n.astype(INDEX if _is_double(x) else INT32) + quarter_turns, r.astype(x.dtype)
    r = forked(abs(x) > math.pi / 4.1, r, x) if x.lanes == 1 else r  # A small one is its own rest.
    z, terms = r * r, range(1, 9 if _is_double(x) else 6)
    odd = z.polynomial([(-1) ** k / math.factorial(2 * k + 1) for k in terms])
    even = z.polynomial([(-1) ** k / math.factorial(2 * k) for k in terms])
    y = where((n & 1) == 0, (r * z).times_plus(odd, r), z.times_plus(even, 1))
    y = where((n & 2) == 0, y, -y)
    return by_numpy(ufunc, [x], x.dtype, only=abs(x) > _LARGEST_ANGLE, otherwise=y)


def sin(x: Scalar) -> Scalar:
    return where(x == 0, x, _sine(x, 0, np.sin))


def cos(x: Scalar) -> Scalar:
    return _sine(x, 1, np.cos)


def is_simple_exponent(exponent: float) -> bool:
    return abs(exponent) <= 16 and (2.0 * exponent).is_integer()


def simple_power(x: Scalar, exponent: float) -> Scalar:
    if exponent == 0.5:  # NumPy takes the root too, though it differs at -0.0 and -inf.
        return x.intrinsic("sqrt")
    return 1 / _multiplied_out(x, -exponent) if exponent < 0 else _multiplied_out(x, exponent)


def _multiplied_out(x: Scalar, exponent: float) -> Scalar:
    if exponent % 1:
        size = abs(x)  # Minus infinity has a power, though it has no root.
        root = where(x > -math.inf, x + 0, size).intrinsic("sqrt")
        return _multiplied_out(size, exponent // 1) * root
    if exponent < 2:
        return x if exponent else x.like(1)
    return _multiplied_out(x * x, exponent // 2) * _multiplied_out(x, exponent % 2)
