"""Group normalisation."""

import math
from functools import partial

import numpy as np
from numpy.typing import DTypeLike

from parallel_ad.core.tensor import Parameter, Value, typed_as_tensor
from parallel_ad.nn.arguments import in_float32_if_half, whole
from parallel_ad.nn.module import Module
from parallel_ad.ops.activations import as_real
from parallel_ad.ops.channels import Moments, pooled, standardized
from parallel_ad.ops.joining import as_value


@typed_as_tensor
def group_norm(
    input: Value,
    num_groups: int,
    weight: Value | None = None,
    bias: Value | None = None,
    eps: float = 1e-5,
) -> Value:
    """Normalise each group of channels in each sample of (batch, channels, ...)."""
    x, groups = as_real(input, "group_norm"), whole("group_norm", "num_groups", num_groups)
    if x.ndim < 2 or x.shape[1] % groups:
        raise ValueError(
            f"group_norm needs (batch, channels, ...), with channels that {groups} groups divide, "
            f"not {x.shape}."
        )
    channels = x.shape[1]
    weight, bias = (y if y is None else as_value(y) for y in (weight, bias))
    for y in (weight, bias):
        if y is not None and y.shape != (channels,):
            raise ValueError(
                f"group_norm: a weight or bias of shape {y.shape} does not fit an input of shape "
                f"{x.shape}, which has {channels} channels."
            )
    return in_float32_if_half(partial(_normalized, groups=groups, eps=eps), x, weight, bias)


def _normalized(
    x: Value, weight: Value | None, bias: Value | None, groups: int, eps: float
) -> Value:
    samples, channels = x.shape[:2]
    blocks = x.reshape(samples, channels, math.prod(x.shape[2:]))
    split = samples, groups, channels // groups
    moments = pooled([y.reshape(split) for y in Moments.apply(blocks)], axis=2)
    mean, variance = (np.broadcast_to(y[..., None], split).reshape(x.shape[:2]) for y in moments)
    return standardized(blocks, mean, variance, weight, bias, eps).reshape(x.shape)


class GroupNorm(Module):
    """`group_norm` with its own weight and bias."""

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        *,
        dtype: DTypeLike = np.float32,
    ) -> None:
        self.num_groups = whole("GroupNorm", "num_groups", num_groups)
        self.num_channels = whole("GroupNorm", "num_channels", num_channels)
        if num_channels % num_groups:
            raise ValueError(
                f"GroupNorm: num_groups ({num_groups}) must divide num_channels ({num_channels})."
            )
        self.eps = eps
        self.weight = Parameter(np.ones(num_channels, dtype)) if affine else None
        self.bias = Parameter(np.zeros(num_channels, dtype)) if affine else None

    def forward(self, x: Value) -> Value:
        return group_norm(x, self.num_groups, self.weight, self.bias, self.eps)
