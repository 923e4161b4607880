"""A complex number in generated code: two real Scalars, with NumPy's formulas as its operators."""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from parallel_ad.arrays import DType
from parallel_ad.backends.cpu.codegen.code import Code
from parallel_ad.backends.cpu.codegen.values import Operand, Scalar, aligned, where


def _binary(formula: Callable[[Scalar, Scalar, Scalar, Scalar], Scalar], swap: bool = False) -> Any:
    """The operator for `a + ib` and `c + id`."""

    def apply(self: "Complex", other: Operand) -> Scalar:
        other = other if isinstance(other, Scalar) else self.like(other)
        first, second = (other, self) if swap else (self, other)
        return formula(*parts_of(first), *parts_of(second))

    return apply


def _quotient(a: Scalar, b: Scalar, c: Scalar, d: Scalar) -> Scalar:
    """By Smith's method, which squares nothing and so does not overflow early."""
    is_wide, is_zero = abs(c) >= abs(d), (c == 0) & (d == 0)
    large, small = where(is_wide, c, d), where(is_wide, d, c)
    ratio = small / large
    scale = 1 / where(is_zero, 0, large + small * ratio)
    real = where(is_wide, a + b * ratio, a * ratio + b)
    imag = where(is_wide, b - a * ratio, b * ratio - a)
    return Complex(where(is_zero, a, real) * scale, where(is_zero, b, imag) * scale)


class Complex(Scalar):
    """It has no line of its own. Only what is defined here, and `where` and `folded`, take one."""

    __slots__ = ("imag", "real")

    def __init__(self, real: Scalar, imag: Scalar) -> None:
        self.real, self.imag = aligned(real, imag)
        self.code, self.lanes, self.known = real.code, self.real.lanes, None
        self.dtype = np.promote_types(real.dtype, np.complex64)

    def _mapped(self, change: Callable[[Scalar], Scalar]) -> "Complex":
        return Complex(change(self.real), change(self.imag))

    def like(self, value: complex) -> Scalar:
        return Complex(self.real.like(value.real), self.real.like(value.imag))

    def spread(self, lanes: int) -> Scalar:
        return self._mapped(lambda x: x.spread(lanes))

    def part(self, start: int, stop: int) -> Scalar:
        return self._mapped(lambda x: x.part(start, stop))

    def chosen(self, flag: Scalar, otherwise: Scalar) -> Scalar:
        real, imag = parts_of(otherwise)
        return Complex(where(flag, self.real, real), where(flag, self.imag, imag))

    def times_plus(self, factor: Operand, addend: Operand) -> Scalar:
        (c, d), (real, imag) = map(parts_of, aligned(self, factor, addend)[1:])
        real = self.real.times_plus(c, (-self.imag).times_plus(d, real))
        return Complex(real, self.real.times_plus(d, self.imag.times_plus(c, imag)))

    def astype(self, dtype: DType) -> Scalar:
        if dtype.kind == "c":
            return self._mapped(lambda x: x.astype(np.finfo(dtype).dtype))
        nonzero: Scalar = self != 0
        return nonzero if dtype.kind == "b" else self.real.astype(dtype)

    def conjugate(self) -> Scalar:
        return Complex(self.real, -self.imag)

    def __neg__(self) -> Scalar:
        return self._mapped(Scalar.__neg__)

    def __abs__(self) -> Scalar:
        """It overflows only if its result does, and an infinite part wins over NaN."""
        a, b = abs(self.real), abs(self.imag)
        large, small = where(a < b, b, a), where(a < b, a, b)
        ratio = small / where(large == 0, 1, large)
        length = large * ratio.times_plus(ratio, 1).intrinsic("sqrt")
        return where((a == math.inf) | (b == math.inf), math.inf, length)

    __add__: ClassVar[Any] = _binary(lambda a, b, c, d: Complex(a + c, b + d))
    __radd__: ClassVar[Any] = __add__
    __sub__: ClassVar[Any] = _binary(lambda a, b, c, d: Complex(a - c, b - d))
    __rsub__: ClassVar[Any] = _binary(lambda a, b, c, d: Complex(a - c, b - d), swap=True)
    __mul__: ClassVar[Any] = _binary(lambda a, b, c, d: Complex(a * c - b * d, a * d + b * c))
    __rmul__: ClassVar[Any] = __mul__
    __truediv__: ClassVar[Any] = _binary(_quotient)
    __rtruediv__: ClassVar[Any] = _binary(_quotient, swap=True)
    __eq__: ClassVar[Any] = _binary(lambda a, b, c, d: (a == c) & (b == d))
    __ne__: ClassVar[Any] = _binary(lambda a, b, c, d: (a != c) | (b != d))


def parts_of(x: Scalar) -> tuple[Scalar, Scalar]:
    return (x.real, x.imag) if isinstance(x, Complex) else (x, x.like(0))


def placeholder(code: Code, name: str, dtype: DType) -> Scalar:
    """An operand on which a form's instructions can be counted."""
    if dtype.kind == "c":
        return Complex(*[placeholder(code, name + k, np.finfo(dtype).dtype) for k in "ri"])
    return Scalar(code, code.literal(name), dtype, 1)


def in_memory_order(x: Scalar) -> Scalar:
    """One real vector, in which real and imaginary parts take turns."""
    if not isinstance(x, Complex):
        return x
    width = max(x.lanes, 2)  # Only vectors can be shuffled.
    picks = [k + part * width for k in range(x.lanes) for part in (0, 1)]
    return x.real.spread(width).shuffled(x.imag.spread(width), picks)


def from_memory_order(x: Scalar, dtype: DType) -> Scalar:
    if dtype.kind != "c":
        return x
    if x.lanes == 2:
        return Complex(x.part(0, 1), x.part(1, 2))
    return Complex(*[x.shuffled(x, range(k, x.lanes, 2)) for k in (0, 1)])
