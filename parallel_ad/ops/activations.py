"""Activation functions."""

import math
from typing import Any

import numpy as np

from parallel_ad.arrays import Array, Value
from parallel_ad.graph.tensor import Tensor
from parallel_ad.kernels import elementwise as kernels
from parallel_ad.ops.elementwise import Elementwise, SavesInputs, SavesOutput, chain
from parallel_ad.ops.joining import as_value


def as_inexact(x: Value) -> Value:
    x = as_value(x)
    return x if x.dtype.kind in "fc" else x.astype(np.float64)


def as_real(x: Value, caller: str) -> Value:
    if (x := as_inexact(x)).dtype.kind == "c":
        raise TypeError(f"{caller} needs real numbers, not {x.dtype}.")
    return x


class Sigmoid(SavesOutput, ufunc=kernels.sigmoid):
    def backward(self, grad: Value, y: Value) -> Value:
        return chain(grad, y * (1.0 - y))


class Gelu(SavesInputs, ufunc=kernels.gelu):
    def backward(self, grad: Value, x: Value) -> Value:
        return chain(grad, GeluSlope.apply(x))


class GeluSlope(SavesInputs, ufunc=kernels.gelu_slope):
    def backward(self, grad: Value, x: Value) -> Value:
        density = np.exp(-0.5 * (x * x)) / math.sqrt(2 * math.pi)
        return chain(grad, chain(density, 2 - x * x))


class Gate(Elementwise, ufunc=kernels.gate):
    """`gate(x, x, slope)` is a leaky ReLU, and `gate(grad, x, slope)` is its gradient."""

    def forward(self, *inputs: Array) -> Any:
        self.save(*inputs[1:])
        return self.ufunc(*inputs)

    def backward(self, grad: Value, x: Value, slope: float) -> Value:
        return Gate.apply(grad, x, slope), None, None


class Rectifier(Elementwise):
    def forward(self, *inputs: Any) -> Any:
        x, slope = inputs
        y = kernels.gate(x, x, slope)
        # The next layer saves `y` anyway, so `x` can go. They have one sign unless slope < 0.
        self.save(y if slope >= 0 else x, slope)
        return y

    def backward(self, grad: Value, signed: Value, slope: float) -> Value:
        return Gate.apply(grad, signed, slope), None


def sigmoid(x: Value) -> Value:
    """`1 / (1 + exp(-x))`, without overflow."""
    return Sigmoid.apply(as_inexact(x))


def relu(x: Value) -> Value:
    """`max(x, 0)`, with gradient 0 at 0."""
    return Rectifier.apply(as_real(x, "relu"), 0.0)


def leaky_relu(x: Value, negative_slope: float = 0.01) -> Value:
    """`x` where it is positive, and `negative_slope * x` elsewhere."""
    x = as_real(x, "leaky_relu")
    if isinstance(negative_slope, Tensor):
        return np.where(x > 0, x, x * negative_slope)
    return Rectifier.apply(x, float(negative_slope))
