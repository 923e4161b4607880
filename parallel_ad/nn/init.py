"""Initialisers. Each refills a Tensor or an ndarray, and returns it.

Numbers come from `generator`, or else from the one that `pad.seed` restarts. A matrix is
(inputs, outputs), and a convolution's weight is (outputs, inputs, *kernel). As in PyTorch, the
`fan_in` of an embedding's weight is the length of a row.
"""

import math
from typing import TypeVar

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike

from parallel_ad.core.node import Leaf
from parallel_ad.core.tensor import Tensor, Value, guard_of
from parallel_ad.core.views import ParameterView
from parallel_ad.nn.arguments import one_of
from parallel_ad.runtime import blas
from parallel_ad.state.randomness import default_generator

__all__ = [
    "calculate_gain",
    "constant_",
    "kaiming_normal_",
    "kaiming_uniform_",
    "normal_",
    "ones_",
    "orthogonal_",
    "trunc_normal_",
    "uniform_",
    "xavier_normal_",
    "xavier_uniform_",
    "zeros_",
]

T = TypeVar("T", bound=Value)


def constant_(tensor: T, val: ArrayLike) -> T:
    """Fill with `val`, which may be any array that broadcasts."""
    if not isinstance(tensor, Tensor):
        np.copyto(tensor, val)
    elif isinstance(tensor, ParameterView) or (tensor._node is None and guard_of(tensor) is None):
        # A view or a `detach()` of a weight is written through, so that the weight changes.
        np.copyto(tensor.data, val, casting="unsafe")
    else:
        tensor._replace_data(np.full(tensor.shape, val, tensor.dtype))
    return tensor


def zeros_(tensor: T) -> T:
    return constant_(tensor, 0)


def ones_(tensor: T) -> T:
    return constant_(tensor, 1)


def uniform_(tensor: T, a: float = 0.0, b: float = 1.0, generator: Generator | None = None) -> T:
    return constant_(tensor, default_generator(generator).uniform(a, b, tensor.shape))


def normal_(
    tensor: T, mean: float = 0.0, std: float = 1.0, generator: Generator | None = None
) -> T:
    return constant_(tensor, default_generator(generator).normal(mean, std, tensor.shape))


def trunc_normal_(
    tensor: T,
    mean: float = 0.0,
    std: float = 1.0,
    a: float = -2.0,
    b: float = 2.0,
    generator: Generator | None = None,
) -> T:
    """A normal distribution, given that the value lies between `a` and `b`."""
    from scipy.stats import truncnorm

    if not (a < b and std > 0):
        raise ValueError(f"trunc_normal_ needs a < b and std > 0, not {a}, {b} and {std}.")
    distribution = truncnorm((a - mean) / std, (b - mean) / std, mean, std)
    return constant_(tensor, distribution.rvs(tensor.shape, default_generator(generator)))


def xavier_uniform_(tensor: T, gain: float = 1.0, generator: Generator | None = None) -> T:
    """Uniform, with variance `2 * gain**2 / (fan_in + fan_out)`."""
    bound = gain * math.sqrt(6 / sum(_fans(tensor)))
    return uniform_(tensor, -bound, bound, generator)


def xavier_normal_(tensor: T, gain: float = 1.0, generator: Generator | None = None) -> T:
    """Normal, with variance `2 * gain**2 / (fan_in + fan_out)`."""
    return normal_(tensor, 0.0, gain * math.sqrt(2 / sum(_fans(tensor))), generator)


def kaiming_uniform_(
    tensor: T,
    a: float = 0.0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator | None = None,
) -> T:
    """Uniform, with variance `gain**2 / fan`. `a` is the leaky ReLU's negative slope."""
    bound = math.sqrt(3) * _kaiming_std(tensor, a, mode, nonlinearity)
    return uniform_(tensor, -bound, bound, generator)


def kaiming_normal_(
    tensor: T,
    a: float = 0.0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator | None = None,
) -> T:
    """Normal, with variance `gain**2 / fan`. `a` is the leaky ReLU's negative slope."""
    return normal_(tensor, 0.0, _kaiming_std(tensor, a, mode, nonlinearity), generator)


def orthogonal_(tensor: T, gain: float = 1.0, generator: Generator | None = None) -> T:
    """Orthonormal rows or columns, whichever are fewer. Axes after the first count as one."""
    _fans(tensor)
    rows, columns = tensor.shape[0], math.prod(tensor.shape[1:])
    tall = normal_(np.empty((max(rows, columns), min(rows, columns))), generator=generator)
    q, r = blas.single_threaded(lambda: np.linalg.qr(tall))
    q = q * np.sign(np.diagonal(r))  # LAPACK's choice of signs would bias the distribution.
    return constant_(tensor, gain * (q if rows >= columns else q.T).reshape(tensor.shape))


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The factor that makes up for what `nonlinearity` does to the standard deviation."""
    slope = 0.01 if param is None else param
    gains = dict.fromkeys(("linear", "conv1d", "conv2d", "sigmoid"), 1.0)
    gains |= {"tanh": 5 / 3, "relu": math.sqrt(2), "leaky_relu": math.sqrt(2 / (1 + slope**2))}
    return gains[one_of("calculate_gain", "nonlinearity", nonlinearity, gains)]


def _kaiming_std(tensor: Value, slope: float, mode: str, nonlinearity: str) -> float:
    fans = dict(zip(("fan_in", "fan_out"), _fans(tensor), strict=True))
    fan = fans[one_of("kaiming initialisation", "mode", mode, fans)]
    return calculate_gain(nonlinearity, slope) / math.sqrt(fan)


def _fans(tensor: Value) -> tuple[int, int]:
    shape, leaf = tensor.shape, tensor._node if isinstance(tensor, Tensor) else None
    if len(shape) < 2 or 0 in shape:
        raise ValueError(f"This initialiser needs a weight with two or more axes, not {shape}.")
    if len(shape) == 2 and not (isinstance(leaf, Leaf) and leaf.looked_up):
        return shape[0], shape[1]
    taps = math.prod(shape[2:])
    return shape[1] * taps, shape[0] * taps
