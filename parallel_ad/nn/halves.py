"""Layers compute float16 inputs in float32, since their sums and squares would overflow."""

from collections.abc import Callable

import numpy as np

from parallel_ad.core.tensor import Value


def in_float32_if_half(function: Callable[..., Value], x: Value, *others: Value | None) -> Value:
    """`function(x, *others)`, computed in float32 if `x` is float16."""
    inputs = x, *others
    if x.dtype != np.float16:
        return function(*inputs)
    dtype = np.result_type(*[x.dtype for x in inputs if x is not None])
    wide = [x if x is None or x.dtype != np.float16 else x.astype(np.float32) for x in inputs]
    return function(*wide).astype(dtype, copy=False)
