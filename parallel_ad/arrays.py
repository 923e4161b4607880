"""Names for the kinds of array that the library passes around."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Shape: TypeAlias = tuple[int, ...]
DType: TypeAlias = np.dtype[Any]
# An ndarray, a scalar or a Tensor. NumPy's stubs cannot say that its functions return Tensors.
Value: TypeAlias = Any


def read_only(array: Array) -> Array:
    view = np.asarray(array).view()
    view.setflags(write=False)
    return view


def conjugated(gradient: Value) -> Value:
    """Rules are written as for reals, which is right for the conjugates of the gradients."""
    return np.conjugate(gradient) if gradient.dtype.kind == "c" else gradient
