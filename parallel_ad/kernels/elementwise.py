"""Elementwise routines."""

from typing import Any

import numpy as np

from parallel_ad.arrays import Array
from parallel_ad.kernels.kernel import Kernel, kernel


@kernel()
def chain(grad: Array, slope: Array) -> Array:
    """`grad * slope`, where a zero gradient wins over an infinite or NaN slope."""
    product = np.zeros(np.broadcast(grad, slope).shape, np.result_type(grad, slope))
    return np.multiply(grad, slope, out=product, where=grad != 0)


@kernel()
def mutual_chain(a: Array, b: Array) -> Array:
    """`a * b`, where a zero on either side wins."""
    product = np.zeros(np.broadcast(a, b).shape, np.result_type(a, b))
    return np.multiply(a, b, out=product, where=(a != 0) & (b != 0))


@kernel()
def chain_divide(grad: Array, divisor: Array) -> Array:
    """`grad / divisor`, where a zero gradient wins over a zero or NaN divisor."""
    quotient = np.zeros(np.broadcast(grad, divisor).shape, np.result_type(grad, divisor, 1.0))
    return np.divide(grad, divisor, out=quotient, where=grad != 0)


@kernel()
def gate(value: Array, x: Array, slope: Array) -> Array:
    """`value`, times `slope` where `x <= 0`. A zero slope gives zero, even for infinity."""
    return np.where(x <= 0, chain.definition(slope, value), value)


@kernel()
def select(condition: Array, chosen: Array, otherwise: Array) -> Array:
    return np.where(condition, chosen, otherwise)


class _ConvertingKernel(Kernel):
    """Converts to the dtype of `out`. NumPy would choose a C loop by the input's dtype alone."""

    def __call__(self, *arrays: Any, out: Any = None) -> None:
        out[0][...] = arrays[0]


copy = _ConvertingKernel(np.copy, None, "copy")


@kernel()
def adam(
    weight: Array,
    grad: Array,
    mean: Array,
    square: Array,
    beta1_rest: float,
    beta2_rest: float,
    step_size: float,
    root_scale: float,
    eps: float,
    keep: float,
) -> tuple[Array, Array, Array]:
    """New weight and moments. `beta1_rest` is 1 - beta1, which float32 holds more exactly."""
    mean = mean + beta1_rest * (grad - mean)
    square = square + beta2_rest * (grad * grad - square)
    return keep * weight - step_size * (mean / (np.sqrt(square) * root_scale + eps)), mean, square
