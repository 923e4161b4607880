"""Functions of neural networks that are composed from the operations."""

from typing import Any

import numpy as np

from parallel_ad.core.tensor import Tensor, Value, typed_as_tensor
from parallel_ad.kernels.sequences import dropout_scale
from parallel_ad.nn.arguments import in_float32_if_half
from parallel_ad.ops.activations import as_inexact
from parallel_ad.ops.attention import attended
from parallel_ad.ops.elementwise import chain
from parallel_ad.ops.joining import as_value
from parallel_ad.ops.logic import without_gradient
from parallel_ad.state.randomness import next_key


@typed_as_tensor
def attention(
    q: Value, k: Value, v: Value, mask: Value | None = None, causal: bool = False
) -> Value:
    """`softmax(q @ k.T / sqrt(depth)) @ v` over the last two axes.

    A boolean `mask` is True where a query may attend, and a floating-point one is added to the
    scores. With `causal`, query i sees keys 0 to i. A query that sees no key gives zeros.
    A key or value that a query may not see has no effect on it, even if it is NaN.
    """
    q, k, v = map(as_value, (q, k, v))
    if min(q.ndim, k.ndim, v.ndim) < 2 or q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        raise ValueError(
            f"attention: shapes {q.shape}, {k.shape} and {v.shape} do not match "
            "(..., queries, depth), (..., keys, depth) and (..., keys, width)."
        )
    masks = [] if mask is None else [mask]
    return in_float32_if_half(lambda q, k, v: attended(q, k, v, masks, causal), q, k, v)


@typed_as_tensor
def dropout(
    x: Value, p: float = 0.5, training: bool = True, rng: np.random.Generator | None = None
) -> Value:
    """Zero each element with probability `p`, and scale the rest by `1 / (1 - p)`.

    The mask comes from `rng`, or from the generator that `pad.seed` restarts.
    """
    if not training:
        return x
    x = as_inexact(x)
    real = np.finfo(x.dtype).dtype
    # Given a `start`, data_parallel may make it in pieces, and so a Tensor.
    options: dict[str, Any] = {"start": 0} if isinstance(x, Tensor) else {}
    scale = without_gradient(dropout_scale, next_key(rng), p, shape=x.shape, dtype=real, **options)
    return chain(scale, x)
