"""The Array API standard's namespace for Tensors, which `tensor.__array_namespace__()` returns.

NumPy follows the standard and dispatches on Tensors, so any name that is not here is NumPy's.
Functions that make arrays make Tensors, into which other Tensors can be assigned.
"""

import functools
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from parallel_ad.arrays import DType
from parallel_ad.core.tensor import Operand, Tensor, Value, constant
from parallel_ad.ops.creation import array, from_dlpack  # noqa: F401
from parallel_ad.ops.joining import as_value
from parallel_ad.ops.numpy_types import DTypeLike, ShapeLike
from parallel_ad.ops.scipy_special import sp

Device = Literal["cpu"] | None


def __getattr__(name: str) -> Any:
    if name == "special":  # SciPy looks here for differentiable forms of its own ufuncs.
        return sp
    if name.startswith("_") and not name.startswith("__array_"):
        raise AttributeError(name)
    return getattr(np, name)


def asarray(
    obj: ArrayLike, /, *, dtype: DTypeLike = None, device: Device = None, copy: bool | None = None
) -> Tensor:
    """A Tensor keeps its graph, also inside lists."""
    value = obj if isinstance(obj, np.ndarray) else as_value(obj)
    if not isinstance(value, Tensor):
        return constant(np.asarray(obj, dtype, device=device, copy=copy))
    value = value.to_device(device or value.device)
    converts = dtype is not None and value.dtype != dtype
    if copy is False and (converts or value is not obj):
        raise ValueError("asarray cannot avoid a copy here, as copy=False asks.")
    return array(value, dtype) if converts or copy else value


def _making_tensors(function: Callable[..., Any]) -> Callable[..., Tensor]:
    @functools.wraps(function)
    def make(*args: Any, **options: Any) -> Tensor:
        x = function(*args, **options)
        return x if isinstance(x, Tensor) else constant(np.asarray(x))

    return make


arange, linspace = _making_tensors(np.arange), _making_tensors(np.linspace)
eye, ones = _making_tensors(np.eye), _making_tensors(np.ones)
empty = zeros = _making_tensors(np.zeros)


def full(
    shape: ShapeLike, fill_value: Operand, *, dtype: DTypeLike = None, device: Device = None
) -> Value:
    return np.broadcast_to(asarray(fill_value, dtype=dtype, device=device), shape).copy()


def _dtype_of(x: Value | DTypeLike) -> Any:
    return x.dtype if isinstance(x, Tensor | np.ndarray) else x


def can_cast(from_: Value | DTypeLike, to: DType | type, /) -> bool:
    return np.can_cast(_dtype_of(from_), to)


def finfo(type: Value | DTypeLike, /) -> "np.finfo[Any]":
    return np.finfo(_dtype_of(type))


def iinfo(type: Value | DTypeLike, /) -> "np.iinfo[Any]":
    return np.iinfo(_dtype_of(type))


def sort(x: Value, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Value:
    ascending = np.sort(x, axis, stable=stable)
    return np.flip(ascending, axis) if descending else ascending


def argsort(x: Value, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Value:
    if not descending:
        return np.argsort(x, axis, stable=stable)
    # Flipped twice, so that equal values keep their order.
    return x.shape[axis] - 1 - np.flip(np.argsort(np.flip(x, axis), axis, stable=stable), axis)


def clip(x: Value, /, min: Operand | None = None, max: Operand | None = None) -> Value:
    return np.clip(x, min, max).astype(x.dtype, copy=False)


class _FftNamespace:
    def fftfreq(self, n: int, /, *, d: float = 1.0, **options: Any) -> Tensor:
        return asarray(np.fft.fftfreq(n, d), **options)

    def rfftfreq(self, n: int, /, *, d: float = 1.0, **options: Any) -> Tensor:
        return asarray(np.fft.rfftfreq(n, d), **options)

    def __getattr__(self, name: str) -> Any:
        return getattr(np.fft, name)


fft = _FftNamespace()
