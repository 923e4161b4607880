"""The fully connected layer."""

import numpy as np
from numpy.typing import DTypeLike

from parallel_ad.arrays import Shape, Value
from parallel_ad.graph.tensor import Parameter
from parallel_ad.nn import init
from parallel_ad.nn.module import Module
from parallel_ad.nn.settings import whole
from parallel_ad.ops.matmul import linear


def fresh_parameter(shape: Shape, fan: int, dtype: DTypeLike) -> Parameter:
    """Uniform within `1 / sqrt(fan)` of zero, as most of PyTorch's layers begin."""
    return init.uniform_(Parameter(np.zeros(shape, dtype)), -(fan**-0.5), fan**-0.5)


class Linear(Module):
    """`alpha * (x @ weight) + bias`. The weight is (in_features, out_features)."""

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
