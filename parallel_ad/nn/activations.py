"""Activation functions that are composed from the operations, and all of them as layers."""

import math

import numpy as np

from parallel_ad.core.operation import Gradients
from parallel_ad.core.tensor import Value, typed_as_tensor
from parallel_ad.nn.arguments import one_of
from parallel_ad.nn.module import Module
from parallel_ad.ops.activations import Gelu, Silu, as_real, leaky_relu, relu, sigmoid
from parallel_ad.ops.elementwise import Elementwise
from parallel_ad.ops.normalization import log_softmax, softmax

_STRETCH = math.log(math.pi - 2)
_GELU_FORMS = ("none", "tanh")


@typed_as_tensor
def gelu(x: Value, approximate: str = "none") -> Value:
    """`x` times the normal distribution function at `x`, or its "tanh" approximation."""
    x = as_real(x, "gelu")
    if approximate == "none":
        return Gelu.apply(x)
    one_of("gelu", "approximate", approximate, _GELU_FORMS)
    # (1 + tanh(u)) / 2 is sigmoid(2u), which takes fewer passes.
    scale = math.sqrt(8 / math.pi)
    return x * sigmoid(x * (scale + scale * 0.044715 * (x * x)))


@typed_as_tensor
def silu(x: Value) -> Value:
    """`x * sigmoid(x)`."""
    return Silu.apply(as_real(x, "silu"))


@typed_as_tensor
def softplus(x: Value, beta: float = 1.0, threshold: float = 20.0) -> Value:
    """`log(1 + exp(beta * x)) / beta` without overflow, and `x` where `beta * x > threshold`."""
    x = as_real(x, "softplus")
    scaled = x * beta
    # Both terms take the same side at 0, so every derivative is right there. With `abs` none is.
    large, positive = scaled > threshold, scaled > 0
    curve = np.where(positive, scaled, 0.0) + np.log1p(np.exp(np.where(positive, -scaled, scaled)))
    return np.where(large, x, curve / beta)


@typed_as_tensor
def stretched_sigmoid(x: Value) -> Value:
    """`1 / (1 + (pi - 2)**-x)`: a sigmoid about 7.55 times as wide."""
    return sigmoid(as_real(x, "stretched_sigmoid") * _STRETCH)


@typed_as_tensor
def amplified_sigmoid(x: Value) -> Value:
    """The values of `stretched_sigmoid`, with the gradient `y * (1 - y)`.

    That is about 7.55 times the true derivative, on purpose, to keep gradients from vanishing.
    """
    return sigmoid(ForwardOnlyScale.apply(as_real(x, "amplified_sigmoid"), _STRETCH))


class ForwardOnlyScale(Elementwise):
    """A product with a constant that the gradient passes through unscaled."""

    ufunc = np.multiply  # Set here, since the class keyword would take over `np.multiply`.

    def backward(self, grad: Value) -> Gradients:
        return grad, None


class ReLU(Module):
    """`relu` as a layer. `inplace` is accepted for PyTorch's sake, and changes nothing."""

    def __init__(self, inplace: bool = False) -> None:
        pass

    def forward(self, x: Value) -> Value:
        return relu(x)


class LeakyReLU(Module):
    """`leaky_relu` as a layer."""

    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        self.negative_slope = negative_slope

    def forward(self, x: Value) -> Value:
        return leaky_relu(x, self.negative_slope)


class GELU(Module):
    """`gelu` as a layer."""

    def __init__(self, approximate: str = "none") -> None:
        self.approximate = one_of("GELU", "approximate", approximate, _GELU_FORMS)

    def forward(self, x: Value) -> Value:
        return gelu(x, self.approximate)


class SiLU(Module):
    """`silu` as a layer."""

    def forward(self, x: Value) -> Value:
        return silu(x)


class Softplus(Module):
    """`softplus` as a layer."""

    def __init__(self, beta: float = 1.0, threshold: float = 20.0) -> None:
        self.beta, self.threshold = beta, threshold

    def forward(self, x: Value) -> Value:
        return softplus(x, self.beta, self.threshold)


class Sigmoid(Module):
    """`sigmoid` as a layer."""

    def forward(self, x: Value) -> Value:
        return sigmoid(x)


class Tanh(Module):
    """`np.tanh` as a layer."""

    def forward(self, x: Value) -> Value:
        return np.tanh(x)


class Softmax(Module):
    """`softmax` as a layer."""

    def __init__(self, dim: int = -1) -> None:
        self.dim = dim

    def forward(self, x: Value) -> Value:
        return softmax(x, self.dim)


class LogSoftmax(Module):
    """`log_softmax` as a layer."""

    def __init__(self, dim: int = -1) -> None:
        self.dim = dim

    def forward(self, x: Value) -> Value:
        return log_softmax(x, self.dim)
