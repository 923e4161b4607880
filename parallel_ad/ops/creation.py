"""New Tensors: from nested lists, shaped like another Tensor, or spaced between two ends."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from parallel_ad.arrays import Array, unmasked
from parallel_ad.core.dispatch import implements
from parallel_ad.core.tensor import Operand, Tensor, Value, alias, constant, outline
from parallel_ad.ops.elementwise import chain
from parallel_ad.ops.joining import as_value
from parallel_ad.ops.numpy_types import DTypeLike, ShapeLike, moveaxis
from parallel_ad.stand_ins.traced_arrays import as_tensor


def array(values: ArrayLike, dtype: DTypeLike = None) -> Tensor:
    """`np.array` for nested lists that hold Tensors. The result is a new Tensor in their graph."""
    value = as_value(values)
    if not isinstance(value, Tensor):
        return Tensor(np.array(unmasked(value, "pad.array"), dtype))
    new: Tensor = value.astype(value.dtype if dtype is None else dtype)
    return Tensor(new) if hasattr(new, "_settled") else as_tensor(new)


def from_dlpack(x: Any, /, *, device: str | None = None, copy: bool | None = None) -> Tensor:
    """A Tensor, with no graph, on the memory of an array from PyTorch, JAX or another library."""
    # NumPy 2.0 has neither option.
    options: Any = {k: v for k, v in {"device": device, "copy": copy}.items() if v is not None}
    return constant(np.from_dlpack(x, **options))


def _like(fill: Callable[..., Array], a: Value, *args: Any, **options: Any) -> Tensor:
    return constant(fill(outline(a), *args, **options), a)


implements(np.zeros_like, np.empty_like)(partial(_like, np.zeros_like))
implements(np.ones_like)(partial(_like, np.ones_like))


@implements(np.full_like)
def full_like(a: Value, fill_value: Value, *args: Any, **options: Any) -> Value:
    fill_value = fill_value if isinstance(fill_value, Tensor) else as_value(fill_value)
    if not isinstance(fill_value, Tensor):
        return constant(np.full_like(outline(a), fill_value, *args, **options), a)
    model = np.empty_like(outline(a), *args, **options)
    return np.broadcast_to(fill_value.astype(model.dtype), model.shape).copy()


def _made_like(function: Callable[..., Any], make: Callable[..., Any]) -> None:
    """With `like=tensor`, `function` makes a Tensor."""
    implements(function)(lambda *args, **options: constant(make(*args, **options)))


for _maker in (np.zeros, np.ones, np.eye, np.identity, np.arange):
    _made_like(_maker, _maker)
_made_like(np.empty, np.zeros)
implements(np.array, np.asarray)(array)


@implements(np.full)
def full(
    shape: ShapeLike, fill_value: Value, dtype: DTypeLike = None, order: Any = "C", **_: object
) -> Value:
    """Reached through `like=tensor` only."""
    return np.broadcast_to(as_value(array(fill_value, dtype)), shape).copy(order)


def _ends(start: Operand, stop: Operand) -> tuple[Value, Value]:
    start, stop = (
        x if isinstance(x, int | float | complex) else as_value(x) for x in (start, stop)
    )
    dtype = np.result_type(start * 1.0 + stop)  # Arithmetic keeps traced Python floats weak.
    start, stop = np.broadcast_arrays(*(as_value(x).astype(dtype) for x in (start, stop)))
    return start, stop


def _spaced(start: Value, stop: Value, num: int, endpoint: bool) -> Value:
    """Evenly spaced samples along a new first axis, between ends of one dtype."""
    share = np.linspace(0, 1, num, endpoint).reshape(num, *[1] * start.ndim)
    real = np.finfo(start.dtype).dtype
    # Weighting both ends makes the first and the last sample exact, even an infinite one.
    samples = chain((1 - share).astype(real), start) + chain(share.astype(real), stop)
    return samples.astype(start.dtype, copy=False)


@implements(np.linspace)
def linspace(
    start: Value,
    stop: Value,
    num: int = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: DTypeLike = None,
    axis: int = 0,
    device: str | None = None,
) -> Value | tuple[Value, Operand]:
    start, stop = _ends(start, stop)
    samples = moveaxis(_spaced(start, stop, num, endpoint), 0, axis)
    if dtype is not None:
        samples = (np.floor(samples) if np.dtype(dtype).kind in "iu" else samples).astype(dtype)
    if not retstep:
        return samples
    intervals = operator.index(num) - bool(endpoint)
    return samples, (stop - start) / intervals if intervals > 0 else np.nan


@implements(np.logspace)
def logspace(
    start: Value,
    stop: Value,
    num: int = 50,
    endpoint: bool = True,
    base: Operand = 10.0,
    dtype: DTypeLike = None,
    axis: int = 0,
) -> Value:
    start, stop = _ends(start, stop)
    start = np.broadcast_to(start, np.broadcast_shapes(start.shape, np.shape(base)))
    samples = moveaxis(np.power(base, _spaced(start, stop, num, endpoint)), 0, axis)
    return samples if dtype is None else samples.astype(dtype)


@implements(np.geomspace)
def geomspace(
    start: Value,
    stop: Value,
    num: int = 50,
    endpoint: bool = True,
    dtype: DTypeLike = None,
    axis: int = 0,
) -> Value:
    start, stop = (x.astype(np.result_type(x.dtype, np.float64)) for x in _ends(start, stop))
    direction = start / np.abs(start)
    logarithms = _spaced(*_ends(np.log(np.abs(start)), np.log(stop / direction)), num, endpoint)
    # Make the ends exact, or an integer `dtype` could round them down.
    place = np.arange(num).reshape(num, *[1] * start.ndim)
    samples: Value = np.where((place == num - 1) & endpoint, stop, direction * np.exp(logarithms))
    samples = moveaxis(np.where(place == 0, start, samples), 0, axis)
    return samples if dtype is None else samples.astype(dtype)


@implements(np.meshgrid)
def meshgrid(
    *xi: Value, copy: bool = True, sparse: bool = False, indexing: str = "xy"
) -> tuple[Value, ...]:
    vectors = [as_value(x) for x in xi]
    models = np.meshgrid(*map(outline, vectors), copy=False, sparse=True, indexing=indexing)  # type: ignore[call-overload]
    grids = tuple(x.reshape(model.shape) for x, model in zip(vectors, models, strict=True))
    if not sparse:
        grids = np.broadcast_arrays(*grids)
    return tuple(alias(grid.copy()) for grid in grids) if copy else grids
