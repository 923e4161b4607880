"""PyTorch's layers store a matrix as (outputs, inputs), and ours as (inputs, outputs).

A shape gives away a matrix in the wrong layout, unless it is square. So where a value came from
decides how it is loaded, and a square one whose origin is in doubt is refused.
"""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.lib.npyio import NpzFile

from parallel_ad.arrays import Array, DType, Shape
from parallel_ad.core.node import Leaf
from parallel_ad.core.tensor import Tensor

Layout: TypeAlias = Literal["native", "torch"]


class ForeignState(dict[str, Array]):
    """Arrays by name that another program wrote."""

    #: Further names that some of the arrays may have had, for a model that asks for them.
    aliases: Mapping[str, str] = MappingProxyType({})


class TorchState(ForeignState):
    """Arrays by name that are known to be in PyTorch's layout."""


class ForeignSquare(np.ndarray[Any, DType]):
    """A square matrix that may be in PyTorch's layout.

    The type follows the matrix into other dicts, and through copies, casts and arithmetic. Its
    transpose is a plain array, since a user who transposes it has chosen the layout.
    """

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        if array.shape == self.shape and array.ndim == 2:
            return array if isinstance(array, ForeignSquare) else array.view(ForeignSquare)
        return array[()] if return_scalar else np.asarray(array)

    @property
    def T(self) -> Any:
        return np.asarray(self).T

    @property
    def mT(self) -> Any:
        return np.asarray(self).mT

    def transpose(self, *axes: Any) -> Any:
        return np.asarray(self).transpose(*axes)

    def swapaxes(self, axis1: Any, axis2: Any) -> Any:
        return np.asarray(self).swapaxes(axis1, axis2)


def as_foreign(array: Array) -> Array:
    if not (_is_square(array) and array.dtype.kind in "fcV"):
        return array
    # It owns its memory, so that it is the `base` of a plain view, such as `np.asarray` makes.
    return array.view(ForeignSquare).copy(order="K")


def layout_of(value: Any, state: Mapping[str, Any]) -> Layout | Literal["unknown"]:
    """The layout of one value of `state`, assuming that it is the matrix of a layer."""
    if is_torch_tensor(value):
        if value.ndim != 2 or value.is_contiguous() or value.stride(0) >= value.stride(1):
            return "torch"
        # Either the user has transposed it to our layout, or the weight is stored column-major.
        return "unknown" if _is_square(value) else "native"
    if not _is_square(value):
        return "torch" if isinstance(state, TorchState) else "native"
    if isinstance(state, TorchState):  # A plain square was put there later.
        return "torch" if isinstance(value, ForeignSquare) else "unknown"
    # An .npz file does not say who wrote it.
    return "unknown" if isinstance(state, NpzFile) or _is_foreign(value) else "native"


def _is_foreign(square: Any) -> bool:
    """Whether it is a ForeignSquare or PyTorch's memory, or an untransposed view of either."""
    owner = array = square._data if isinstance(square, Tensor) else square
    while isinstance(owner, np.ndarray) and owner.strides == array.strides:
        if isinstance(owner, ForeignSquare) or is_torch_tensor(owner.base):
            return True
        owner = owner.base
    return False


def _is_square(value: object) -> bool:
    shape: Shape = getattr(value, "shape", ())
    return len(shape) == 2 and shape[0] == shape[1] > 1


def needs_transposing(
    name: str, value: Any, state: Mapping[str, Any], target: Tensor, layout: Layout | None
) -> bool:
    """Whether `value` must be transposed to be loaded for `target`, given the user's `layout`."""
    if not is_transposed_in_torch(target):
        return False
    if (found := layout or layout_of(value, state)) == "unknown":
        raise ValueError(
            f"Nothing was loaded: {name} is a square matrix from another program, and nothing says "
            'which way round it is. Pass layout="torch" if it is (outputs, inputs), as in '
            'PyTorch, or layout="native" if it is (inputs, outputs).'
        )
    return found == "torch"


def is_torch_layout(layout: Layout | None) -> bool:
    if layout not in (None, "native", "torch"):
        raise ValueError(f'layout must be "torch" or "native", not {layout!r}.')
    return layout == "torch"


def is_transposed_in_torch(tensor: Tensor) -> bool:
    return isinstance(tensor._node, Leaf) and tensor._node.transposed_in_torch


def is_torch_tensor(value: object) -> bool:
    return any(kind.__module__ == "torch" for kind in type(value).__mro__)


def as_array(value: Any) -> Array:
    """A stored value in a dtype that NumPy computes in. float32 holds bfloat16 exactly."""
    if is_torch_tensor(value):
        value = (value.float() if str(value.dtype) == "torch.bfloat16" else value).numpy(force=True)
    array = value.data if isinstance(value, Tensor) else np.asarray(value)
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array


def converted(array: Array, dtype: DType) -> Array:
    """A copy in C order. Values may be rounded, but a ValueError says how they do not fit."""
    if not np.can_cast(array.dtype, dtype, "same_kind"):
        raise ValueError(f"has dtype {array.dtype}, not {dtype}")
    with np.errstate(over="ignore", under="ignore"):
        result = array.astype(dtype, order="C", subok=False)
    if not np.can_cast(array.dtype, dtype):
        lost = result != array if dtype.kind in "iu" else np.isinf(result) & np.isfinite(array)
        if lost.any():
            raise ValueError(f"holds {array[lost].flat[0]}, which does not fit {dtype}")
    return result
