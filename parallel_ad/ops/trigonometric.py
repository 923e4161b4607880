"""Circular functions, angles and the sides of right triangles."""

import math

import numpy as np

from parallel_ad.arrays import Array
from parallel_ad.core.dispatch import implements
from parallel_ad.core.operation import Gradients
from parallel_ad.core.tensor import Operand, Value
from parallel_ad.ops.activations import Tanh
from parallel_ad.ops.batching import AlongAxis, Batched, Broadcasting, aligned, all_batched, shifted
from parallel_ad.ops.elementwise import Elementwise, SavesBoth, SavesInputs, chain, chain_divide
from parallel_ad.ops.kinks import Kinked

_SERIES_TERMS = 12


class Sin(SavesInputs, ufunc=np.sin):
    def backward(self, grad: Value, x: Value) -> Gradients:
        return chain(grad, np.cos(x))


class Cos(SavesInputs, ufunc=np.cos):
    def backward(self, grad: Value, x: Value) -> Gradients:
        return chain(grad, -np.sin(x))


class Tan(SavesBoth, ufunc=np.tan):
    def backward(self, grad: Value, x: Value, y: Value) -> Gradients:
        # Far from the real axis, 1 + y * y cancels, so use tan'(x) = tanh'(ix).
        return Tanh.gradient.apply(grad, 1j * x) if x.dtype.kind == "c" else chain(grad, 1 + y * y)

    @staticmethod
    def scalar(x: Array) -> Array:
        return np.sin(x) / np.cos(x)


class ArcSin(SavesInputs, ufunc=np.arcsin):
    def backward(self, grad: Value, x: Value) -> Value:
        return chain_divide(grad, np.sqrt(1 - x) * np.sqrt(1 + x))


class ArcCos(ArcSin, ufunc=np.arccos):
    def backward(self, grad: Value, x: Value) -> Value:
        return -super().backward(grad, x)


class ArcTan(SavesInputs, ufunc=np.arctan):
    def backward(self, grad: Value, x: Value) -> Gradients:
        if x.dtype.kind == "c":
            return chain_divide(grad, 1 + x * x)
        root = np.hypot(x, 1.0)  # 1 + x * x would overflow.
        return chain_divide(chain_divide(grad, root), root)


def _cosine(side: Value, hypotenuse: Value) -> Value:
    """`side / hypotenuse`, which is 0 at the origin and takes its limit at infinity."""
    regular = (hypotenuse != 0) & ~np.isinf(hypotenuse)
    limit = np.where(np.isinf(side), np.sign(side), 0).astype(hypotenuse.dtype)
    return np.where(regular, side / np.where(regular, hypotenuse, 1.0), limit)


class Hypot(SavesBoth, Kinked, ufunc=np.hypot):
    def backward(self, grad: Value, a: Value, b: Value, y: Value) -> Gradients:
        grad = np.where(y == 0, 0.0, grad)

        def entry(side: Value) -> Value:
            slope = chain(grad, _cosine(side, y))
            return slope if self.reach is None else self.marked(slope, y == 0, side)

        return lambda: entry(a), lambda: entry(b)


class ArcTan2(SavesInputs, Kinked, ufunc=np.arctan2):
    def backward(self, grad: Value, rise: Value, run: Value) -> Gradients:
        radius = np.hypot(rise, run)
        scaled = chain_divide(grad, np.where(radius == 0, math.inf, radius))

        def entry(side: Value) -> Value:
            slope = chain(scaled, _cosine(side, radius))
            return slope if self.reach is None else self.marked(slope, radius == 0, rise, run)

        return lambda: entry(run), lambda: -entry(rise)


class Radians(Elementwise, ufunc=np.radians):
    def backward(self, grad: Value) -> Gradients:
        return np.radians(grad)

    @staticmethod
    def scalar(x: Array) -> Array:
        return x * (np.pi / 180)


class Degrees(Elementwise, ufunc=np.degrees):
    def backward(self, grad: Value) -> Gradients:
        return np.degrees(grad)

    @staticmethod
    def scalar(x: Array) -> Array:
        return x * (180 / np.pi)


implements(np.deg2rad)(Radians)
implements(np.rad2deg)(Degrees)


@implements(np.sinc)
class Sinc(Broadcasting):
    """A derivative of `sinc`, of any order. Near 0 the quotient cancels, so use Taylor's series."""

    cost = 30.0

    def __init__(self, order: int = 0) -> None:
        self.order = order

    def forward(self, x: Array) -> Array:
        self.save(x)
        if not self.order:
            return np.sinc(x)
        t = math.pi * x
        small = np.abs(t) < 1
        near, far = np.where(small, t, 0), np.where(small, 1, t)
        powers = range(self.order % 2, 2 * _SERIES_TERMS, 2)
        series = sum(
            (-1) ** ((k + self.order) // 2) / math.factorial(k) / (k + self.order + 1) * near**k
            for k in powers
        )
        # Leibniz's rule on `t * f(t) = sin(t)`.
        sine, cosine = np.sin(far), np.cos(far)
        value = sine / far
        for n in range(1, self.order + 1):
            value = ((sine, cosine, -sine, -cosine)[n % 4] - n * value) / far
        return np.where(small, series, value) * math.pi**self.order

    def backward(self, grad: Value, x: Value) -> Gradients:
        return chain(grad, Sinc.apply(x, order=self.order + 1))


class Unwrap(AlongAxis):
    _takes_scalars = True

    def forward(self, p: Array, discont: float | None, period: float) -> Array:
        y = np.unwrap(p, discont, self.axis, period=period)
        self.save(p, period, y)
        return y

    def backward(self, grad: Value, p: Value, period: Value, y: Value) -> Gradients:
        return grad, None, lambda: chain(grad, np.rint((y - p) / period))

    def batch(self, batched: Batched, *inputs: Value) -> Value:
        p = all_batched(batched, inputs)[0]
        return self.again(*aligned((True, *batched[1:]), (p, *inputs[1:])), axis=shifted(self.axis))


@implements(np.unwrap)
def unwrap(
    p: Value, discont: Value | None = None, axis: int = -1, *, period: Operand = math.tau
) -> Value:
    return Unwrap.apply(p, discont, period, axis=axis)
