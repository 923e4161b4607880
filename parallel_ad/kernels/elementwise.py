"""Elementwise routines."""

import math

import numpy as np

from parallel_ad.arrays import Array
from parallel_ad.kernels.kernel import kernel


@kernel()
def chain(grad: Array, slope: Array) -> Array:
    """`grad * slope`, where a zero gradient wins over an infinite or NaN slope."""
    product = np.zeros(np.broadcast(grad, slope).shape, np.result_type(grad, slope))
    return np.multiply(grad, slope, out=product, where=grad != 0)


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


@kernel()
def copy(x: Array) -> Array:
    """Only for use with `out`, whose dtype it converts to."""
    return x


@kernel()
def sigmoid(x: Array) -> Array:
    if np.iscomplexobj(x):
        return np.asarray(1 / (1 + np.exp(-x)))
    small = np.exp(-np.abs(x))
    return np.asarray(np.where(x >= 0, 1, small) / (1 + small))


@kernel()
def normal_cdf(x: Array) -> Array:
    from scipy.special import erfc

    return np.asarray(0.5 * erfc(x * -math.sqrt(0.5)), np.result_type(x, 1.0))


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
