"""Elementwise functions with kinks and steps: extremes, clipping, rounding and remainders."""

from typing import ClassVar

import numpy as np

from parallel_ad.arrays import Array, DType
from parallel_ad.core.dispatch import implements
from parallel_ad.core.operation import Gradients
from parallel_ad.core.tensor import Operand, Tensor, Value
from parallel_ad.ops.batching import Broadcasting
from parallel_ad.ops.elementwise import Elementwise, SavesBoth, SavesInputs, chain
from parallel_ad.ops.joining import as_value


class Choice(SavesBoth):
    """The result is one of two inputs, which share the gradient evenly if they tie."""

    def is_chosen(self, x: Value, y: Value) -> Value:
        return x == y

    def backward(self, grad: Value, a: Value, b: Value, y: Value) -> Gradients:
        first, second = self.is_chosen(a, y), self.is_chosen(b, y)
        share = np.where(first & second, grad * 0.5, grad)
        return lambda: np.where(first, share, 0.0), lambda: np.where(second, share, 0.0)


class FMax(Choice, ufunc=np.fmax):
    @staticmethod
    def scalar(a: Array, b: Array) -> Array:
        return np.where((a >= b) | (b != b), a, b)


class FMin(Choice, ufunc=np.fmin):
    @staticmethod
    def scalar(a: Array, b: Array) -> Array:
        return np.where((a <= b) | (b != b), a, b)


class Maximum(Choice, ufunc=np.maximum):
    scalar_dtypes = "biufd"

    def is_chosen(self, x: Value, y: Value) -> Value:
        return (x == y) | (x != x)

    @staticmethod
    def scalar(a: Array, b: Array) -> Array:
        return np.where((a < b) | (b != b), b, a)


class Minimum(Maximum, ufunc=np.minimum):
    @staticmethod
    def scalar(a: Array, b: Array) -> Array:
        return np.where((a > b) | (b != b), b, a)


class ClipBelow(SavesBoth):
    """Unlike `maximum`, gives the whole gradient to `x` at the bound."""

    ufunc: ClassVar[np.ufunc] = np.maximum

    def backward(self, grad: Value, x: Value, _: Value, y: Value) -> Gradients:
        kept = (x == y) | (x != x)
        return lambda: np.where(kept, grad, 0.0), lambda: np.where(kept, 0.0, grad)


class ClipAbove(ClipBelow):
    ufunc = np.minimum


@implements(np.clip)
def clip(
    a: Value,
    a_min: Value | None = None,
    a_max: Value | None = None,
    *,
    min: Value | None = None,
    max: Value | None = None,
) -> Value:
    if (a_min is not None and min is not None) or (a_max is not None and max is not None):
        raise ValueError("clip: give each bound once, as a_min and a_max or as min and max.")
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    if low is None and high is None:
        return np.copy(a)
    dtype = (a := as_value(a)).dtype
    a = a if low is None else ClipBelow.apply(a, _within_dtype(low, dtype, "min"))
    return a if high is None else ClipAbove.apply(a, _within_dtype(high, dtype, "max"))


def _within_dtype(bound: Operand, dtype: DType, side: str) -> Operand:
    """Limit a Python int to the dtype's range, so that as in NumPy a wider bound is no error."""
    if dtype.kind not in "iu" or not isinstance(bound, int):
        return bound
    end = int(getattr(np.iinfo(dtype), side))
    if not isinstance(bound, Tensor):
        return max(bound, end) if side == "min" else min(bound, end)
    end = min(end, np.iinfo(np.int64).max)  # A traced int has 64 bits, and cannot be branched on.
    within = bound > end if side == "min" else bound < end
    return within * bound + (1 - within) * end


class CapAbove(Elementwise):
    """`minimum(x, bound)`, which passes the whole gradient to `x`, even beyond the bound."""

    ufunc: ClassVar[np.ufunc] = np.minimum

    def backward(self, grad: Value) -> Gradients:
        return grad, None


class CapBelow(CapAbove):
    ufunc = np.maximum


def capped(x: Value) -> Value:
    """`x`, with each infinity made the largest finite number of its sign."""
    largest: np.floating = np.finfo(x.dtype).max
    return CapBelow.apply(CapAbove.apply(x, largest), -largest)


@implements(np.nan_to_num)
def nan_to_num(
    x: Value,
    copy: bool = True,
    nan: Operand = 0.0,
    posinf: Value | None = None,
    neginf: Value | None = None,
) -> Value:
    if not copy:
        raise TypeError("nan_to_num cannot change a Tensor in place. Write `x = nan_to_num(x)`.")
    if x.dtype.kind == "c":
        real, imag = (nan_to_num(part, True, nan, posinf, neginf) for part in (x.real, x.imag))
        return real + 1j * imag
    if x.dtype.kind != "f":
        return x.copy()
    largest = np.finfo(x.dtype).max
    y = np.where(x == np.inf, largest if posinf is None else posinf, x)
    y = np.where(x == -np.inf, -largest if neginf is None else neginf, y)
    return np.where(np.isnan(x), nan, y).astype(x.dtype, copy=False)


class PiecewiseConstant(Elementwise):
    """Constant between its jumps, so the gradient is zero."""

    def backward(self, grad: Value) -> Gradients:
        return [None] * self.ufunc.nin  # type: ignore[attr-defined]


for _ufunc in (np.floor, np.ceil, np.trunc, np.rint, np.floor_divide, np.spacing):
    type(_ufunc.__name__, (PiecewiseConstant,), {}, ufunc=_ufunc)
implements(np.fix)(lambda x: np.trunc(x))


class RoundDecimals(Broadcasting):
    def __init__(self, decimals: int) -> None:
        self.decimals = decimals

    def forward(self, x: Array) -> Array:
        return np.round(x, self.decimals)

    def backward(self, grad: Value) -> None:
        return None


@implements(np.round, np.around)
def round_(a: Value, decimals: int = 0) -> Value:
    return RoundDecimals.apply(a, decimals=decimals)


class Heaviside(SavesInputs, ufunc=np.heaviside):
    def backward(self, grad: Value, x: Value, _: Value) -> Gradients:
        return None, lambda: np.where(x == 0, grad, 0.0)

    @staticmethod
    def scalar(x: Array, at_zero: Array) -> Array:
        return np.where(x == 0, at_zero, np.where(x < 0, 0, np.where(x > 0, 1, x)))


class Remainder(SavesBoth, ufunc=np.remainder):
    def backward(self, grad: Value, a: Value, b: Value, y: Value) -> Gradients:
        # The quotient that the result really used: `a / b` may round across a whole number.
        return grad, lambda: chain(grad, np.rint((y - a) / b))


class FMod(Remainder, ufunc=np.fmod):
    pass


@implements(np.divmod)
def divmod_(a: Value, b: Value) -> tuple[Value, Value]:
    return np.floor_divide(a, b), np.remainder(a, b)


@implements(np.modf)
def modf(x: Value) -> tuple[Value, Value]:
    x = as_value(x)
    x = x.astype(np.result_type(x.dtype, np.float16), copy=False)
    return np.fmod(np.where(np.isinf(x), 0.0, x), 1.0), np.trunc(x)
