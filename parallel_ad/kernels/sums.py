"""Sums that are as accurate as pairwise ones, over any axes of any layout.

NumPy sums pairwise only along memory. Across it, a million float32 rows lose four digits.
"""

from collections.abc import Callable

import numpy as np

from parallel_ad.arrays import Array
from parallel_ad.kernels.kernel import kernel
from parallel_ad.kernels.tiling import reduced

# For each narrow dtype, one in which rounding does not show.
WIDER = {"e": np.float64, "f": np.float64, "F": np.complex128}


def widened(x: Array) -> Array:
    """At least float32, since half precision is too narrow to hold partial sums."""
    return x.astype(np.promote_types(x.dtype, np.float32), copy=False)


@kernel("(n)->()")
def row_sum(x: Array) -> Array:
    along_memory = x.strides[-1] == x.itemsize and x.flags.c_contiguous
    if along_memory or x.dtype.char not in WIDER:
        return np.asarray(x.sum(axis=-1))
    return np.asarray(x.sum(axis=-1, dtype=WIDER[x.dtype.char]), x.dtype)


_row_sum_in_c: Callable[..., Array] | None = row_sum.ufunc
_add_up: Callable[..., Array] = np.add.reduce


def total(x: Array, axes: tuple[int, ...], keepdims: bool = False) -> Array:
    """`x.sum(axes)`, for axes that count from 0 and ascend."""
    if (shared := reduced(row_sum, x, axes, keepdims)) is not None:
        return shared[()]
    if (
        x.dtype.char not in WIDER
        or not axes
        or not x.size
        or (axes[0] == x.ndim - len(axes) and x.flags.c_contiguous)
    ):
        return _add_up(x, axes, keepdims=keepdims)
    if x.dtype.char != "f" or _row_sum_in_c is None:
        return _add_up(x, axes, WIDER[x.dtype.char], keepdims=keepdims).astype(x.dtype)
    if len(axes) == 1:
        return _row_sum_in_c(x, axis=axes[0], keepdims=keepdims)
    for axis in sorted(axes, key=lambda axis: -x.shape[axis]):
        x = _row_sum_in_c(x, axis=axis, keepdims=True)
    return x if keepdims else x.squeeze(axes)[()]
