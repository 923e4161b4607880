"""PyTorch's layers store a matrix as (outputs, inputs), and ours as (inputs, outputs)."""

import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np

from parallel_ad.arrays import Array
from parallel_ad.graph.node import Leaf
from parallel_ad.graph.tensor import Tensor


class TorchState(dict[str, Array]):
    """Arrays by name that are known to be in PyTorch's layout."""


def is_torch_layout(layout: str | None) -> bool:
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


def warn_of_squares(tensors: Iterable[Tensor]) -> None:
    """For PyTorch's state that was loaded as ours. Any other matrix would not have fitted."""
    if any(is_transposed_in_torch(x) and x.size > 1 and x.shape[0] == x.shape[1] for x in tensors):
        warnings.warn(
            "This state is PyTorch's, whose matrices are the transposes of ours, and a square one "
            'was loaded as it is. Pass layout="torch", or layout="native" if that was meant.',
            stacklevel=3,
        )
