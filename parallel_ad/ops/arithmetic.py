"""The arithmetic operators."""

import numpy as np

from parallel_ad.arrays import Array
from parallel_ad.core.dispatch import implements
from parallel_ad.core.operation import Gradients
from parallel_ad.core.tensor import Operand, Value
from parallel_ad.ops.batching import Broadcasting
from parallel_ad.ops.elementwise import (
    Elementwise,
    SavesBoth,
    SavesInputs,
    SavesOutput,
    chain,
    chain_divide,
)
from parallel_ad.ops.joining import as_value
from parallel_ad.ops.kinks import Kinked


class Add(Elementwise, ufunc=np.add):
    def backward(self, grad: Value) -> Gradients:
        return grad, grad


class Subtract(Elementwise, ufunc=np.subtract):
    def backward(self, grad: Value) -> Gradients:
        return grad, lambda: -grad


class Negative(Elementwise, ufunc=np.negative):
    def backward(self, grad: Value) -> Gradients:
        return -grad


class Positive(Elementwise, ufunc=np.positive):
    scalar_dtypes = "iufd"

    def backward(self, grad: Value) -> Gradients:
        return grad

    @staticmethod
    def scalar(x: Array) -> Array:
        return x


class Multiply(SavesInputs, ufunc=np.multiply):
    def backward(self, grad: Value, a: Value, b: Value) -> Gradients:
        return lambda: chain(grad, b), lambda: chain(grad, a)


class Divide(SavesBoth, ufunc=np.divide):
    first_saved = 1

    def backward(self, grad: Value, b: Value, y: Value) -> Gradients:
        scaled = chain_divide(grad, b)
        return scaled, lambda: -chain(scaled, y)  # a / b**2 would overflow sooner.


class Square(SavesInputs, ufunc=np.square):
    scalar_dtypes = "iufd"

    def backward(self, grad: Value, x: Value) -> Gradients:
        return chain(grad, 2 * x)

    @staticmethod
    def scalar(x: Array) -> Array:
        return x * x


class Power(SavesBoth, Kinked, ufunc=np.power):
    """Its kink is at x = 0 with 0 < p <= 1, where the mixed second derivative is infinite."""

    def may_be_singular(self, *saved: Value) -> bool:
        if any(isinstance(x, int | float | complex) for x in saved[:2]):
            return False
        return saved[2].dtype.kind == "f" and super().may_be_singular(saved[0])

    def backward(self, grad: Value, x: Value, p: Value, y: Value) -> Gradients:
        def marked(gradient: Value, other: Value) -> Value:
            if self.reach is None:
                return gradient
            return self.marked(gradient, (x == 0) & (p > 0) & (p <= 1), other)

        def in_base() -> Value:
            if isinstance(p, int | float | complex):
                return chain(grad, p * x ** (p - 1) if p else 0.0)
            exponent = p.astype(y.dtype)
            # 0**0 is constant in the base, though 0**-1 is infinite.
            base = np.where((exponent == 0) & (x == 0), y, x)
            return marked(chain(grad, chain(exponent, base ** (exponent - 1))), p)

        def in_exponent() -> Value:
            # 0**p and inf**-p are constant for p > 0, though the logarithm is infinite.
            base = np.where((x == 0) | (y == 0), np.ones((), y.dtype), x)
            return marked(chain(grad, chain(np.log(base), y)), x)

        return in_base, in_exponent


@implements(np.power)
def power(x: Value, p: Operand) -> Value:
    if type(p) is int and p in (1, 2) and x.dtype.kind in "fc":
        return Square.apply(x) if p == 2 else Positive.apply(x)
    return Power.apply(x, p)


@implements(np.float_power)
def float_power(x: Value, p: Value) -> Value:
    x, p = as_value(x), as_value(p)
    return Power.apply(x.astype(np.result_type(x.dtype, p.dtype, np.float64)), p)


class Reciprocal(SavesOutput, ufunc=np.reciprocal):
    def backward(self, grad: Value, y: Value) -> Gradients:
        return -chain(chain(grad, y), y)

    @staticmethod
    def scalar(x: Array) -> Array:
        return 1 / x


class CopySign(SavesBoth, Kinked, ufunc=np.copysign):
    def backward(self, grad: Value, x: Value, _: Value, y: Value) -> Gradients:
        def in_x() -> Value:
            slope = chain(grad, np.sign(x) * np.sign(y))
            if self.reach is None:
                return slope
            return self.marked(slope, self.hides_curvature(x == 0, grad), x)

        return in_x, None


class Ldexp(SavesInputs, ufunc=np.ldexp):
    def backward(self, grad: Value, _: Value, exponent: Value) -> Gradients:
        return np.ldexp(grad, exponent), None


@implements(np.frexp)
class Frexp(Broadcasting):
    def forward(self, x: Array) -> tuple[Array, Array]:
        mantissa, exponent = np.frexp(x)
        self.save(exponent)
        return mantissa, exponent

    def backward(self, grads: tuple[Value, None], exponent: Value) -> Gradients:
        return np.ldexp(grads[0], -exponent)


class NextAfter(Elementwise, ufunc=np.nextafter):
    def backward(self, grad: Value) -> Gradients:
        return grad, None
