"""The arithmetic operators, and the parts of a complex number."""

from typing import Any

import numpy as np

from parallel_ad.arrays import Array, Value
from parallel_ad.graph.dispatch import implements
from parallel_ad.graph.operation import Builtin
from parallel_ad.ops.elementwise import Elementwise, SavesInputs, chain, chain_divide


class Add(Elementwise, ufunc=np.add):
    def backward(self, grad: Value) -> Value:
        return grad, grad


class Subtract(Elementwise, ufunc=np.subtract):
    def backward(self, grad: Value) -> Value:
        return grad, lambda: -grad


class Negative(Elementwise, ufunc=np.negative):
    def backward(self, grad: Value) -> Value:
        return -grad


class Positive(Elementwise, ufunc=np.positive):
    def backward(self, grad: Value) -> Value:
        return grad


class Multiply(SavesInputs, ufunc=np.multiply):
    def backward(self, grad: Value, a: Value, b: Value) -> Value:
        return lambda: chain(grad, b), lambda: chain(grad, a)


class Divide(Elementwise, ufunc=np.divide):
    def forward(self, *inputs: Array) -> Any:
        y = np.divide(*inputs)
        self.save(inputs[1], y)
        return y

    def backward(self, grad: Value, b: Value, y: Value) -> Value:
        scaled = chain_divide(grad, b)
        return scaled, lambda: -chain(scaled, y)  # Not a / b**2, which overflows sooner.


class Square(SavesInputs, ufunc=np.square):
    def backward(self, grad: Value, x: Value) -> Value:
        return chain(grad, 2 * x)


class Power(Elementwise, ufunc=np.power):
    def forward(self, *inputs: Array) -> Any:
        y = np.power(*inputs)
        self.save(*inputs, y)
        return y

    def backward(self, grad: Value, x: Value, p: Value, y: Value) -> Value:
        def in_base() -> Value:
            if isinstance(p, int | float | complex):
                return chain(grad, p * x ** (p - 1) if p else 0.0)
            exponent = p.astype(y.dtype)
            # 0**0 is constant in the base, though 0**-1 is infinite.
            base = np.where((exponent == 0) & (x == 0), y, x)
            return chain(grad, exponent * base ** (exponent - 1))

        def in_exponent() -> Value:
            # 0**p is constant for p > 0, though log(0) is infinite.
            base = np.where(x == 0, np.ones((), y.dtype), x)
            return chain(grad, chain(np.log(base), y))

        return in_base, in_exponent


@implements(np.power)
def power(x: Value, p: Value) -> Value:
    if type(p) is int and p in (1, 2) and x.dtype.kind in "fc":
        return Square.apply(x) if p == 2 else Positive.apply(x)
    return Power.apply(x, p)


class Absolute(Elementwise, ufunc=np.absolute):
    def forward(self, *inputs: Array) -> Any:
        y = np.absolute(*inputs)
        self.save(*inputs, y)
        return y

    def backward(self, grad: Value, x: Value, y: Value) -> Value:
        if x.dtype.kind == "c":
            return chain(grad, np.where(y == 0, 0, np.conjugate(x) / np.where(y == 0, 1, y)))
        return chain(grad, np.sign(x))


class Sign(Elementwise, ufunc=np.sign):
    def backward(self, grad: Value) -> Value:
        if grad.dtype.kind == "c":
            raise TypeError("np.sign of complex Tensors has no gradient here; write z / abs(z).")
        return None


class Conjugate(Elementwise, ufunc=np.conjugate):
    def backward(self, grad: Value) -> Value:
        return np.conjugate(grad)


@implements(np.real)
class Real(Builtin):
    def forward(self, x: Array) -> Array:
        return x.real

    def backward(self, grad: Value) -> Value:
        return grad


@implements(np.imag)
class Imag(Builtin):
    def forward(self, x: Array) -> Array:
        return x.imag

    def backward(self, grad: Value) -> Value:
        return -1j * grad
