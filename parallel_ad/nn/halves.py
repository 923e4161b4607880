"""float16 holds a layer's inputs and results, but not its sums and squares."""

from collections.abc import Callable

import numpy as np

from parallel_ad.core.tensor import Value


def without_halves(function: Callable[..., Value], *inputs: Value) -> Value:
    """`function(*inputs)`, computed in float32 if the result is float16. An input may be None."""
    if inputs[0].dtype != np.float16:
        return function(*inputs)
    dtype = np.result_type(*[x.dtype for x in inputs if x is not None])
    wide = [x if x is None or x.dtype != np.float16 else x.astype(np.float32) for x in inputs]
    return function(*wide).astype(dtype, copy=False)
