"""Activation functions."""

import math
from typing import Any, ClassVar

import numpy as np

from parallel_ad.arrays import Array
from parallel_ad.core.operation import Gradients
from parallel_ad.core.tensor import Tensor, Value
from parallel_ad.kernels import elementwise as kernels
from parallel_ad.kernels.kernel import on_workers
from parallel_ad.ops.elementwise import Chain, Elementwise, SavesInputs, chain, mutual_chain
from parallel_ad.ops.joining import as_value


def as_inexact(x: Value) -> Value:
    x = as_value(x)
    return x if x.dtype.kind in "fc" else x.astype(np.float64)


def as_real(x: Value, caller: str) -> Value:
    if isinstance(x, Tensor) and x.dtype.kind == "f" and not x._is_number:
        return x
    if (kind := (x := as_value(x)).dtype.kind) == "c":
        raise TypeError(f"{caller} needs real numbers, not {x.dtype}.")
    return x if kind == "f" else x.astype(np.float64)


def _sigmoid_slope(negative: Value) -> Value:
    small = negative.decay()
    return small / ((1 + small) * (1 + small))


def _normal_cdf(x: Value) -> Value:
    """For float32, by the fit of native/kernels/simd/elementwise.h."""
    fit = [0.111690562, 0.111936829, 0.101356843, 0.0903652038, 0.0573815608]
    fit += [0.0147489794, 0.0752066711, -0.0860348855, 0.0233482661]
    t = 1 / abs(x).times_plus(0.28, 1)
    tail = t.polynomial(fit) * t * (x * x * -0.5).decay()
    return np.where(x > 0, 1 - tail, tail)


class SigmoidGrad(SavesInputs, ufunc=kernels.sigmoid_grad):
    """A gradient times the slope at `x`. Far out, the function's value no longer tells that."""

    def bend(self, x: Value) -> Value:
        """The second derivative over the first."""
        return -np.tanh(0.5 * x)

    def backward(self, grad: Value, factor: Value, x: Value) -> Gradients:
        return (
            lambda: self.apply(grad, x),
            lambda: chain(self.apply(mutual_chain(grad, factor), x), self.bend(x)),
        )

    @staticmethod
    def scalar(grad: Value, x: Value) -> Value:
        return Chain.scalar(grad, _sigmoid_slope(-abs(x)))


class TanhGrad(SigmoidGrad, ufunc=kernels.tanh_grad):
    def bend(self, x: Value) -> Value:
        return -2 * np.tanh(x)

    @staticmethod
    def scalar(grad: Value, x: Value) -> Value:
        return Chain.scalar(grad, 4 * _sigmoid_slope(abs(x) * -2))


class Sigmoid(SavesInputs, ufunc=kernels.sigmoid):
    rule: ClassVar[type[SigmoidGrad]] = SigmoidGrad

    def backward(self, grad: Value, x: Value) -> Gradients:
        if type(grad) is type(x) is np.ndarray:
            return self.rule.ufunc(grad, x)
        return self.rule.apply(grad, x)

    @staticmethod
    def scalar(x: Value) -> Value:
        small = (-abs(x)).decay()
        return np.where(x > 0, 1, small) / (1 + small)


class Tanh(Sigmoid, ufunc=np.tanh):
    rule = TanhGrad


class SiluGrad(SavesInputs, ufunc=kernels.silu_grad):
    def backward(self, grad: Value, factor: Value, x: Value) -> Gradients:
        return (
            lambda: self.apply(grad, x),
            lambda: chain(
                SigmoidGrad.apply(mutual_chain(grad, factor), x), 2 - x * np.tanh(0.5 * x)
            ),
        )

    @staticmethod
    def scalar(grad: Value, x: Value) -> Value:
        return Chain.scalar(grad, Sigmoid.scalar(x) + Chain.scalar(_sigmoid_slope(-abs(x)), x))


class Silu(SavesInputs, ufunc=kernels.silu):
    def backward(self, grad: Value, x: Value) -> Gradients:
        return SiluGrad.apply(grad, x)

    @staticmethod
    def scalar(x: Value) -> Value:
        return Chain.scalar(Sigmoid.scalar(x), x)


class Gelu(SavesInputs, ufunc=kernels.gelu):
    scalar_dtypes = "f"

    def backward(self, grad: Value, x: Value) -> Gradients:
        return GeluGrad.apply(grad, x)

    @staticmethod
    def scalar(x: Value) -> Value:
        return Chain.scalar(_normal_cdf(x), x)


class GeluGrad(SavesInputs, ufunc=kernels.gelu_grad):
    scalar_dtypes = "f"

    def backward(self, grad: Value, factor: Value, x: Value) -> Gradients:
        def in_x() -> Value:
            density = np.exp(-0.5 * (x * x)) / math.sqrt(2 * math.pi)
            return chain(mutual_chain(grad, factor), chain(density, 2 - x * x))

        return lambda: self.apply(grad, x), in_x

    @staticmethod
    def scalar(grad: Value, x: Value) -> Value:
        density = (x * x * -0.5).decay() * (2 * math.pi) ** -0.5
        return Chain.scalar(grad, _normal_cdf(x) + Chain.scalar(density, x))


class Gate(Elementwise, ufunc=kernels.gate):
    """`gate(x, x, slope)` is a leaky ReLU, and `gate(grad, x, slope)` is its gradient."""

    def forward(self, *inputs: Array) -> Any:
        self.save(*inputs[1:])
        return on_workers(self.ufunc, *inputs)

    def backward(self, grad: Value, x: Value, slope: float) -> Gradients:
        return Gate.apply(grad, x, slope), None, None

    @staticmethod
    def scalar(value: Value, x: Value, slope: Value) -> Value:
        return np.where(x <= 0, Chain.scalar(slope, value), value)


class Rectifier(Elementwise):
    def forward(self, *inputs: Any) -> Any:
        x, slope = inputs
        y = kernels.gate(x, x, slope)
        # The next layer saves `y` anyway, so `x` can go. They have one sign unless slope < 0.
        self.save(y if slope >= 0 else x, slope)
        return y

    def backward(self, grad: Value, signed: Value, slope: float) -> Gradients:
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
