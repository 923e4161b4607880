"""Exponentials, logarithms and roots."""

import math
from typing import ClassVar

import numpy as np

from parallel_ad.arrays import Array
from parallel_ad.core.operation import Gradients
from parallel_ad.core.tensor import Value
from parallel_ad.ops.activations import Sigmoid, log1p_of_fraction
from parallel_ad.ops.elementwise import SavesInputs, SavesOutput, chain, chain_divide

_LN2, _LN10 = math.log(2), math.log(10)


class Exp(SavesOutput, ufunc=np.exp):
    def backward(self, grad: Value, y: Value) -> Gradients:
        return chain(grad, y)


class Exp2(SavesOutput, ufunc=np.exp2):
    def backward(self, grad: Value, y: Value) -> Gradients:
        return chain(grad, _LN2 * y)


class Expm1(SavesInputs, ufunc=np.expm1):
    def backward(self, grad: Value, x: Value) -> Gradients:
        return chain(grad, np.exp(x))  # Not y + 1, which rounds to 0 for very negative x.


class Log(SavesInputs, ufunc=np.log):
    def backward(self, grad: Value, x: Value) -> Gradients:
        return chain_divide(grad, x)


class Log2(SavesInputs, ufunc=np.log2):
    def backward(self, grad: Value, x: Value) -> Gradients:
        return chain_divide(grad, _LN2 * x)


class Log10(SavesInputs, ufunc=np.log10):
    def backward(self, grad: Value, x: Value) -> Gradients:
        return chain_divide(grad / _LN10, x)


class Log1p(SavesInputs, ufunc=np.log1p):
    def backward(self, grad: Value, x: Value) -> Gradients:
        return chain_divide(grad, 1 + x)


class LogAddExp(SavesInputs, ufunc=np.logaddexp):
    log_of_base: ClassVar[float] = 1.0

    def backward(self, grad: Value, a: Value, b: Value) -> Gradients:
        # inf - inf is NaN, so take ties apart. Two of +inf share the gradient, and -inf gets none.
        tied = np.isinf(a) & (a == b)
        zero = np.zeros((), grad.dtype)
        lead = (np.where(tied, zero, a) - np.where(tied, zero, b)) * self.log_of_base
        grad = np.where(tied & (a < 0), 0.0, grad)
        return lambda: chain(grad, Sigmoid.apply(lead)), lambda: chain(grad, Sigmoid.apply(-lead))

    @staticmethod
    def scalar(a: Array, b: Array) -> Array:
        gap = np.where(a == b, 0, a - b)  # inf - inf would be NaN.
        return np.where(gap > 0, a, b) + log1p_of_fraction(np.exp(-abs(gap)))


class LogAddExp2(LogAddExp, ufunc=np.logaddexp2):
    log_of_base = _LN2


class Sqrt(SavesOutput, ufunc=np.sqrt):
    def backward(self, grad: Value, y: Value) -> Gradients:
        return chain_divide(grad, 2 * y)


class Cbrt(SavesOutput, ufunc=np.cbrt):
    def backward(self, grad: Value, y: Value) -> Gradients:
        return chain_divide(grad, 3 * y * y)


class Sinh(SavesInputs, ufunc=np.sinh):
    def backward(self, grad: Value, x: Value) -> Gradients:
        return chain(grad, np.cosh(x))


class Cosh(SavesInputs, ufunc=np.cosh):
    def backward(self, grad: Value, x: Value) -> Gradients:
        return chain(grad, np.sinh(x))


class ArcSinh(SavesInputs, ufunc=np.arcsinh):
    def backward(self, grad: Value, x: Value) -> Gradients:
        return chain_divide(grad, np.sqrt(1 + x * x) if x.dtype.kind == "c" else np.hypot(x, 1.0))


class ArcCosh(SavesInputs, ufunc=np.arccosh):
    def backward(self, grad: Value, x: Value) -> Gradients:
        # Unlike sqrt(x * x - 1), this has the right branch for complex x and does not overflow.
        return chain_divide(grad, np.sqrt(x - 1) * np.sqrt(x + 1))


class ArcTanh(SavesInputs, ufunc=np.arctanh):
    def backward(self, grad: Value, x: Value) -> Gradients:
        return chain_divide(grad, (1 - x) * (1 + x))
