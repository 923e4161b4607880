"""Activation functions."""

import functools
import math
from collections.abc import Callable
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike

from parallel_ad.arrays import Array
from parallel_ad.core.operation import Gradients
from parallel_ad.core.tensor import Tensor, Value, typed_as_tensor
from parallel_ad.kernels import channels
from parallel_ad.kernels import elementwise as kernels
from parallel_ad.kernels.blocks import BlockKernel
from parallel_ad.kernels.kernel import Kernel, on_workers
from parallel_ad.ops.elementwise import Elementwise, SavesInputs, chain, mutual_chain, weighted
from parallel_ad.ops.joining import as_value


def as_inexact(given: ArrayLike) -> Value:
    x = as_value(given)
    return x if x.dtype.kind in "fc" else x.astype(np.float64)


def as_real(x: ArrayLike, caller: str) -> Value:
    if isinstance(x, Tensor) and x.dtype.kind == "f" and not x._is_number:
        return x
    if (kind := (x := as_value(x)).dtype.kind) == "c":
        raise TypeError(f"{caller} needs real numbers, not {x.dtype}.")
    return x if kind == "f" else x.astype(np.float64)


class Activation(SavesInputs):
    """A smooth function of one element. A subclass gives three static methods:

    - `value(x)` and `slope(x)`, written as a `scalar` form is (see Elementwise). They serve as the
      NumPy definitions, and as generated code.
    - `second_order(grad, x)`: `grad` times the second derivative, in differentiable operations.

    All else follows from those. The class `Silu` runs the C loops `silu` and `silu_grad`, and fuses
    with a normalisation by `channel_silu` and `channel_silu_grad`, wherever those exist
    (native/kernels/simd/activations.h).
    """

    value: Callable[..., Array]
    slope: Callable[..., Array]
    second_order: Callable[..., Value]
    gradient: ClassVar[type["ActivationGrad"]]
    #: The kernel for this operation on the result of a normalisation (ops/channels.py).
    channel_kernel: ClassVar[BlockKernel | None]

    def __init_subclass__(cls, ufunc: np.ufunc | None = None) -> None:
        def times_slope(grad: Array, x: Array) -> Array:
            return weighted(grad, cls.slope(x))

        name = cls.__name__.lower()
        forward, backward = _kernel(name, cls.value), _kernel(f"{name}_grad", times_slope)
        cls.scalar, cls.channel_kernel = cls.value, channels.after_affine(forward, arrays=1)
        super().__init_subclass__(ufunc or forward)
        members = {
            "__module__": cls.__module__,
            "__qualname__": f"{cls.__qualname__}.gradient",
            "activation": cls,
            "scalar": times_slope,
            "scalar_dtypes": cls.scalar_dtypes,
            "channel_kernel": channels.after_affine(backward, arrays=2),
        }
        cls.gradient = type(f"{cls.__name__}Grad", (ActivationGrad,), members, ufunc=backward)

    def backward(self, grad: Value, x: Value) -> Gradients:
        if type(grad) is type(x) is np.ndarray:
            return self.gradient.ufunc(grad, x)
        return self.gradient.apply(grad, x)


class ActivationGrad(SavesInputs):
    """A gradient times the slope at `x`, which a result that has saturated could not give."""

    activation: ClassVar[type[Activation]]

    def backward(self, grad: Value, factor: Value, x: Value) -> Gradients:
        return (
            lambda: self.apply(grad, x),
            lambda: self.activation.second_order(mutual_chain(grad, factor), x),
        )


def _kernel(name: str, formula: Callable[..., Array]) -> Kernel:
    def definition(*inputs: Array) -> Array:
        with np.errstate(all="ignore"):  # As in C.
            return np.asarray(formula(*inputs[:-1], np.asarray(inputs[-1])))

    kernel = Kernel(definition, None, name)
    kernel.ns_per_byte = 0.08
    return kernel


@functools.singledispatch
def log1p_of_fraction(x: Array) -> Array:
    """For `x` from 0 to 1. The code generator registers cheaper forms of this and the next two."""
    return np.asarray(np.log1p(x))


@functools.singledispatch
def decay(x: Array) -> Array:
    """`exp(x)` for `x <= 0`."""
    return np.asarray(np.exp(x))


@functools.singledispatch
def normal_cdf(x: Array) -> Array:
    from scipy.special import erfc

    return np.asarray(0.5 * erfc(x * -math.sqrt(0.5)), np.result_type(x, 1.0))


def _sigmoid_slope(x: Array, rate: int = 1) -> Array:
    """At `rate * x`."""
    if x.dtype.kind == "c":
        small: Array = np.exp(np.where(x.real > 0, -x, x)) ** rate
    else:
        small = decay(abs(x) * -rate)
    return small / ((1 + small) * (1 + small))  # type: ignore[no-any-return]


class Sigmoid(Activation):
    @staticmethod
    def value(x: Array) -> Array:
        if x.dtype.kind == "c":
            small = np.exp(np.where(x.real > 0, -x, x))
            return np.asarray(np.where(x.real > 0, 1, small) / (1 + small))
        small = decay(abs(x) * -1)
        return np.where(x > 0, 1, small) / (1 + small)  # type: ignore[no-any-return]

    slope = staticmethod(_sigmoid_slope)

    @staticmethod
    def second_order(grad: Value, x: Value) -> Value:
        return chain(Sigmoid.gradient.apply(grad, x), -np.tanh(0.5 * x))


class Tanh(Activation, ufunc=np.tanh):
    value = np.tanh

    @staticmethod
    def slope(x: Array) -> Array:
        return 4 * _sigmoid_slope(x, 2)

    @staticmethod
    def second_order(grad: Value, x: Value) -> Value:
        return chain(Tanh.gradient.apply(grad, x), -2 * np.tanh(x))


class Silu(Activation):
    @staticmethod
    def value(x: Array) -> Array:
        return weighted(Sigmoid.value(x), x)

    @staticmethod
    def slope(x: Array) -> Array:
        return Sigmoid.value(x) + weighted(_sigmoid_slope(x), x)

    @staticmethod
    def second_order(grad: Value, x: Value) -> Value:
        return chain(Sigmoid.gradient.apply(grad, x), 2 - x * np.tanh(0.5 * x))


class Gelu(Activation):
    scalar_dtypes = "f"  # The generated form of `normal_cdf` is only that accurate.

    @staticmethod
    def value(x: Array) -> Array:
        return weighted(normal_cdf(x), x)

    @staticmethod
    def slope(x: Array) -> Array:
        density = decay(x * x * -0.5) * (2 * math.pi) ** -0.5
        return normal_cdf(x) + weighted(density, x)

    @staticmethod
    def second_order(grad: Value, x: Value) -> Value:
        density = np.exp(-0.5 * (x * x)) / math.sqrt(2 * math.pi)
        return chain(grad, chain(density, 2 - x * x))


class Gate(Elementwise, ufunc=kernels.gate):
    """`gate(x, x, slope)` is a leaky ReLU, and `gate(grad, x, slope)` is its gradient."""

    channel_kernel = channels.channel_rectifier_grad

    def forward(self, *inputs: Array) -> Array:
        self.save(*inputs[1:])
        return on_workers(self.ufunc, *inputs)

    def backward(self, grad: Value, x: Value, slope: float) -> Gradients:
        return Gate.apply(grad, x, slope), None, None

    @staticmethod
    def scalar(value: Array, x: Array, slope: Array) -> Array:
        return np.where(x <= 0, weighted(slope, value), value)


class Rectifier(Elementwise):
    channel_kernel = channels.channel_rectifier

    def forward(self, *inputs: Array) -> Array:
        x, slope = inputs
        y: Array = kernels.gate(x, x, slope)
        # The next layer saves `y` anyway, so `x` can go. They have one sign unless slope < 0.
        self.save(y if slope >= 0 else x, slope)
        return y

    def backward(self, grad: Value, signed: Value, slope: float) -> Gradients:
        return Gate.apply(grad, signed, slope), None


@typed_as_tensor
def sigmoid(x: Value) -> Value:
    """`1 / (1 + exp(-x))`, without overflow."""
    return Sigmoid.apply(as_inexact(x))


@typed_as_tensor
def relu(x: Value) -> Value:
    """`max(x, 0)`, with gradient 0 at 0."""
    return Rectifier.apply(as_real(x, "relu"), 0.0)


@typed_as_tensor
def leaky_relu(x: Value, negative_slope: float = 0.01) -> Value:
    """`x` where it is positive, and `negative_slope * x` elsewhere."""
    x = as_real(x, "leaky_relu")
    if isinstance(negative_slope, Tensor):
        return np.where(x > 0, x, x * negative_slope)
    return Rectifier.apply(x, float(negative_slope))
