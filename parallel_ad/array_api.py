"""The Array API standard's namespace for Tensors, which `tensor.__array_namespace__()` returns.

NumPy follows the standard and dispatches on Tensors, so any name that is not here is NumPy's.
Functions that make arrays make Tensors, into which other Tensors can be assigned.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from parallel_ad.core.tensor import Tensor, Value, constant
from parallel_ad.ops.creation import array, from_dlpack  # noqa: F401
from parallel_ad.ops.joining import as_value
from parallel_ad.ops.special_ufuncs import registered_special


def __getattr__(name: str) -> Any:
    if name == "special":  # SciPy looks here for differentiable forms of its own ufuncs.
        return registered_special()
    if name.startswith("_") and not name.startswith("__array_"):
        raise AttributeError(name)
    return getattr(np, name)


def _as_tensor(x: Value) -> Tensor:
    return x if isinstance(x, Tensor) else constant(np.asarray(x))


def asarray(
    obj: Any, /, *, dtype: Any = None, device: Any = None, copy: bool | None = None
) -> Value:
    """A Tensor keeps its graph, also inside lists."""
    value = obj if isinstance(obj, np.ndarray) else as_value(obj)
    if not isinstance(value, Tensor):
        return constant(np.asarray(obj, dtype, device=device, copy=copy))
    value = value.to_device(device or value.device)
    converts = dtype is not None and value.dtype != dtype
    if copy is False and (converts or value is not obj):
        raise ValueError("asarray cannot avoid a copy here, as copy=False asks.")
    return array(value, dtype) if converts or copy else value


def _making_tensors(function: Any) -> Callable[..., Tensor]:
    @functools.wraps(function)
    def make(*args: Any, **options: Any) -> Tensor:
        return _as_tensor(function(*args, **options))

    return make


arange, linspace = _making_tensors(np.arange), _making_tensors(np.linspace)
eye, ones = _making_tensors(np.eye), _making_tensors(np.ones)
empty = zeros = _making_tensors(np.zeros)


def full(shape: Any, fill_value: Value, *, dtype: Any = None, device: str | None = None) -> Value:
    return np.broadcast_to(asarray(fill_value, dtype=dtype, device=device), shape).copy()


def _dtype_of(x: Any) -> Any:
    return x.dtype if isinstance(x, Tensor | np.ndarray) else x


def can_cast(from_: Any, to: Any, /) -> bool:
    return np.can_cast(_dtype_of(from_), to)


def finfo(type: Any, /) -> Any:
    return np.finfo(_dtype_of(type))


def iinfo(type: Any, /) -> Any:
    return np.iinfo(_dtype_of(type))


def sort(x: Value, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Value:
    ascending = np.sort(x, axis, stable=stable)
    return np.flip(ascending, axis) if descending else ascending


def argsort(x: Value, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Value:
    if not descending:
        return np.argsort(x, axis, stable=stable)
    # Flipped twice, so that equal values keep their order.
    return x.shape[axis] - 1 - np.flip(np.argsort(np.flip(x, axis), axis, stable=stable), axis)


def clip(x: Value, /, min: Value | None = None, max: Value | None = None) -> Value:
    return np.clip(x, min, max).astype(x.dtype, copy=False)


class _Fourier:
    def fftfreq(self, n: int, /, *, d: float = 1.0, dtype: Any = None, device: Any = None) -> Value:
        return asarray(np.fft.fftfreq(n, d), dtype=dtype, device=device)

    def rfftfreq(
        self, n: int, /, *, d: float = 1.0, dtype: Any = None, device: Any = None
    ) -> Value:
        return asarray(np.fft.rfftfreq(n, d), dtype=dtype, device=device)

    def __getattr__(self, name: str) -> Any:
        return getattr(np.fft, name)


fft = _Fourier()
