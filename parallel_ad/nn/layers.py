"""The fully connected layer, dropout, and two layers that only reshape."""

import math

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.typing import DTypeLike

from parallel_ad.arrays import Shape
from parallel_ad.core.tensor import Parameter, Value
from parallel_ad.nn import init
from parallel_ad.nn.arguments import fraction, whole
from parallel_ad.nn.functional import dropout
from parallel_ad.nn.module import Module
from parallel_ad.ops.joining import as_value
from parallel_ad.ops.matmul import linear


def fresh_parameter(shape: Shape, fan: int, dtype: DTypeLike) -> Parameter:
    """Uniform within `1 / sqrt(fan)` of zero, as most of PyTorch's layers begin."""
    return init.uniform_(Parameter(np.zeros(shape, dtype)), -(fan**-0.5), fan**-0.5)


class Linear(Module):
    """`alpha * (x @ weight) + bias`. The weight is (in_features, out_features)."""

    _matrices = ("weight",)

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        alpha: float = 1.0,
        dtype: DTypeLike = np.float32,
    ) -> None:
        self.in_features = inputs = whole("Linear", "in_features", in_features)
        self.out_features = outputs = whole("Linear", "out_features", out_features)
        self.alpha = alpha
        self.weight = fresh_parameter((inputs, outputs), inputs, dtype)
        self.bias = fresh_parameter((outputs,), inputs, dtype) if bias else None

    def forward(self, x: Value) -> Value:
        return linear(x, self.weight, self.bias, self.alpha)


class Dropout(Module):
    """`dropout` in training mode, and nothing after `eval()`."""

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        self.p = fraction("Dropout", "p", p)

    def forward(self, x: Value) -> Value:
        return dropout(x, self.p, self.p > 0 and self.training)


class Flatten(Module):
    """Merges the axes from `start_dim` to `end_dim`: by default, all but the batch."""

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        self.start_dim, self.end_dim = start_dim, end_dim

    def forward(self, x: Value) -> Value:
        shape = (x := as_value(x)).shape
        start = normalize_axis_index(self.start_dim, x.ndim, "Flatten")
        stop = normalize_axis_index(self.end_dim, x.ndim, "Flatten") + 1
        if start >= stop:
            raise ValueError(f"Flatten: start_dim comes after end_dim for the shape {shape}.")
        return x.reshape(*shape[:start], math.prod(shape[start:stop]), *shape[stop:])


class Identity(Module):
    """Returns its input: a placeholder for a layer that is left out."""

    def forward(self, x: Value) -> Value:
        return x
