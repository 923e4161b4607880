"""Shares one eager elementwise call on large arrays among the engine's threads.

Its tiles are Python tasks, since NumPy must report their floating-point errors. A kernel that has
none to report is a `SharedOut`, and takes the quicker way.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from parallel_ad.arrays import Array, Shape
from parallel_ad.kernels.kernel import Kernel
from parallel_ad.kernels.tiling import MAX_TILES, SharedOut, even_slices
from parallel_ad.runtime.scheduler import spread

#: Bytes. native/eager.c has the same number.
WORTH_SHARING = 1 << 20
_TILE_BYTES = 1 << 19


@functools.cache
def _keeps_dtype(function: Any, code: str) -> bool:
    """Not SciPy's, whose way of reporting errors belongs to the calling thread."""
    if isinstance(function, SharedOut):
        return False
    if isinstance(function, Kernel):
        function = function.ufunc
    elif getattr(np, getattr(function, "__name__", ""), None) is not function:
        return False
    return isinstance(function, np.ufunc) and f"{code * function.nin}->{code}" in function.types


def shared(function: Any, *inputs: Any) -> Any:
    """`function(*inputs)`, for a ufunc or an elementwise Kernel."""
    largest = max(inputs, key=lambda x: getattr(x, "nbytes", 0))
    if _can_cut(largest, inputs) and _keeps_dtype(function, largest.dtype.char):
        return _in_tiles(function, largest, inputs)
    return function(*inputs)


def _can_cut(largest: Any, inputs: tuple[Any, ...]) -> bool:
    if type(largest) is not np.ndarray or largest.nbytes < WORTH_SHARING:
        return False
    arrays = [x for x in inputs if type(x) not in (float, int)]
    return (
        largest.dtype in (np.float32, np.float64)
        and all(type(x) is np.ndarray and x.dtype == largest.dtype for x in arrays)
        and all(x.shape == largest.shape or _broadcasts(x.shape, largest.shape) for x in arrays)
    )


def _broadcasts(shape: Shape, into: Shape) -> bool:
    pairs = zip(shape[::-1], into[::-1], strict=False)
    return len(shape) <= len(into) and all(m in (1, n) for m, n in pairs)


def _in_tiles(function: Callable[..., Any], largest: Array, inputs: tuple[Any, ...]) -> Array:
    # A broadcast array has no layout worth following.
    whole = (x for x in inputs if np.shape(x) == largest.shape and all(x.strides))
    out = np.empty_like(next(whole, largest))
    axis = max(range(-out.ndim, 0), key=lambda k: out.strides[k] * (out.shape[k] > 1))
    is_cut = [np.ndim(x) >= -axis and x.shape[axis] > 1 for x in inputs]

    def run(part: slice) -> None:
        index: Any = (..., part, *[slice(None)] * (-axis - 1))
        tiles = [x[index] if cut else x for x, cut in zip(inputs, is_cut, strict=True)]
        function(*tiles, out=(out[index],))

    count = min(out.nbytes // _TILE_BYTES // 2 * 2, MAX_TILES)
    spread([functools.partial(run, part) for part in even_slices(out.shape[axis], count)])
    return out
