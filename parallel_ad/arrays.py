"""Type aliases for arrays, and small helpers on plain ndarrays."""

from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

T = TypeVar("T")
Array: TypeAlias = NDArray[Any]
Shape: TypeAlias = tuple[int, ...]
DType: TypeAlias = np.dtype[Any]


def read_only(array: Array) -> Array:
    view = np.asarray(array).view()
    view.setflags(write=False)
    return view


def packed(array: Array) -> Array:
    """`array` as one aligned block in C order."""
    flags = array.flags
    if flags.c_contiguous and flags.aligned and array.dtype.isnative:
        return array
    return np.array(array, array.dtype.newbyteorder("="), order="C")


def unmasked(value: T, user: str) -> T | Array:
    """The value, unless converting it would bring back elements that a mask hides."""
    if not (hasattr(value, "mask") and isinstance(value, np.ma.MaskedArray)):
        return value
    if np.ma.is_masked(value):
        raise TypeError(
            f"{user} would ignore a masked array's mask. Pass `array.filled(0)`, and leave those "
            "elements out of the result with `np.where(array.mask, 0, result)`."
        )
    return value.data


def broadcast(x: Array, shape: Shape) -> Array:
    """`np.broadcast_to` at a fifth of the cost, for a shape that fits. Only read the view."""
    if x.shape == shape:
        return x
    if not (x.size and x.flags.c_contiguous):
        return np.broadcast_to(x, shape)
    strides = x.strides
    if 1 in x.shape:
        strides = tuple([0 if n == 1 else step for n, step in zip(x.shape, strides, strict=True)])
    return np.ndarray(shape, x.dtype, x.data, 0, (0,) * (len(shape) - x.ndim) + strides)
