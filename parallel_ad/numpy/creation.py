"""NumPy's routines that make arrays, taking Tensors and giving arrays that can hold a graph."""

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from parallel_ad.core.mode import current_mode
from parallel_ad.core.tensor import Tensor, has_graph
from parallel_ad.ops import creation
from parallel_ad.ops.joining import as_value
from parallel_ad.ops.numpy_types import DTypeLike
from parallel_ad.stand_ins.pieces import first_part
from parallel_ad.stand_ins.work_arrays import (
    WorkArray,
    as_array,
    call_on_arrays,
    found_in,
    is_differentiating,
)

Function = Callable[..., Any]
#: What `parallel_ad.numpy` has in place of NumPy's objects of these names.
REPLACEMENTS: dict[str, Any] = {}


def _replaces(original: Function) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        functools.update_wrapper(function, original)
        function.__module__ = __package__  # Where `pickle` looks for it.
        REPLACEMENTS[original.__name__] = function
        return function

    return register


def _needs_a_tensor(*values: object) -> bool:
    """Whether an ndarray of these values would drop a graph, or end a trace."""
    tensors = found_in(values, Tensor)
    if current_mode().tracer is not None:
        return bool(tensors)
    return any(has_graph(first_part(x)) for x in tensors)


def _joined(value: Any) -> Any:
    """A list with Tensors as one Tensor. Integers stay as they are, since they may be a shape."""
    is_list = issubclass(type(value), (list, tuple))
    has_floats = is_list and any(x.dtype.kind in "fc" for x in found_in(value, Tensor))
    return as_value(value) if has_floats and _needs_a_tensor(value) else value


def _make(function: Function, /, *args: Any, **options: Any) -> Any:
    options = {name: _joined(x) for name, x in options.items()}
    return call_on_arrays(function, list(map(_joined, args)), options)


def _maker(function: Function) -> Function:
    return lambda *args, **options: _make(function, *args, **options)


_function: Function
for _function in (
    *(np.zeros, np.ones, np.eye, np.identity, np.tri, np.indices, np.zeros_like, np.ones_like),
    *(np.copy, np.linspace, np.logspace, np.geomspace, np.tile, np.repeat),
    *(np.diagflat, np.tril, np.triu, np.vander, np.diag),
):
    _replaces(_function)(_maker(_function))


def _cleared(array: Any) -> Any:
    """A recording holds what was in new memory, which must then be the same at every call."""
    if type(array) is WorkArray:
        array._data.fill(0)
    return array


_replaces(np.empty)(lambda *args, **options: _cleared(_make(np.empty, *args, **options)))
_replaces(np.empty_like)(lambda *args, **options: _cleared(_make(np.empty_like, *args, **options)))


@_replaces(np.meshgrid)
def meshgrid(*xi: Any, **options: Any) -> Any:
    if options.get("copy", True) or not any(type(x) is WorkArray for x in xi):
        return _make(np.meshgrid, *xi, **options)
    return np.meshgrid(*map(_joined, xi), **options)  # A WorkArray then keeps track of its views.


@_replaces(np.full)
def full(shape: Any, fill_value: Any, *args: Any, **options: Any) -> Any:
    if _needs_a_tensor(fill_value):
        filled: Any = creation.full(shape, fill_value, *args, **options)
        return as_array(filled)
    return _make(np.full, shape, fill_value, *args, **options)


@_replaces(np.full_like)
def full_like(a: Any, fill_value: Any, *args: Any, **options: Any) -> Any:
    if _needs_a_tensor(fill_value):  # NumPy dispatches on `a` alone.
        return creation.full_like(as_value(a), fill_value, *args, **options)
    return _make(np.full_like, a, fill_value, *args, **options)


@_replaces(np.arange)
def arange(*args: Any, **options: Any) -> Any:
    ends = [*args[:3], *(options[x] for x in ("start", "stop", "step") if x in options)]
    if not any(has_graph(x) for x in found_in(ends, Tensor)):
        return _make(np.arange, *args, **options)

    def read(x: Any) -> Any:
        return x.item() if isinstance(x, Tensor) else x

    values = np.arange(*map(read, args), **{name: read(x) for name, x in options.items()})
    start = options.get("start", args[0] if len(args) + ("stop" in options) > 1 else 0)
    step = args[2] if len(args) > 2 else options.get("step")
    samples = start + np.arange(len(values)) * (1 if step is None else step)
    return _make(np.copy, samples.astype(values.dtype))


def _converted(
    value: Any, dtype: DTypeLike, copy: bool | None, order: Any, ndmin: int = 0, **_: object
) -> Any:
    """`np.array` for a Tensor, or for lists with Tensors."""
    tensor: Any = as_value(value)
    is_new, flags = not issubclass(type(value), Tensor), tensor._memory().flags
    fits = {"C": flags.c_contiguous, "F": flags.f_contiguous}.get(order, True)
    fits = fits and (dtype is None or tensor.dtype == dtype)
    if copy is False and (is_new or not fits):
        raise ValueError("This array cannot be made without a copy, as copy=False asks.")
    if not fits or (copy and not is_new):
        tensor = as_array(tensor.astype(tensor.dtype if dtype is None else dtype, order or "K"))
    return tensor[(None,) * (ndmin - tensor.ndim)] if ndmin > tensor.ndim else tensor


def _converter(function: Function, **defaults: Any) -> Function:
    """`function` is `np.array` with these defaults."""

    def on_values(value: Any, dtype: DTypeLike = None, *args: Any, **options: Any) -> Any:
        settings = defaults | dict(zip(["order"], args, strict=False)) | options
        is_numeric = dtype is None or np.dtype(dtype).kind in "biufc"
        # In a transform, a Tensor that has no graph yet may be given one through the result.
        is_alias = isinstance(value, Tensor) and current_mode().in_transform
        if is_numeric and (is_alias or _needs_a_tensor(value)):
            return _converted(value, dtype, **settings)
        return function(value, dtype, *args, **options)

    def convert(*args: Any, **options: Any) -> Any:
        if not args and (name := next(iter(options.keys() & {"a", "object"}), None)):
            args = (options.pop(name),)
        if not args:
            return function(**options)
        # Any other object may hand NumPy memory that it keeps.
        if options.get("copy", defaults["copy"]) or issubclass(type(args[0]), _KNOWN):
            return call_on_arrays(on_values, args, options, takes_tensors=False)
        return on_values(*args, **options)

    return convert


_KNOWN = (list, tuple, range, int, float, complex, np.generic, np.ndarray, WorkArray)
array = _replaces(np.array)(_converter(np.array, copy=True, order="K"))
for _function in (np.asarray, np.asanyarray):
    _replaces(_function)(_converter(_function, copy=None, order="K"))
for _function, _order in ((np.ascontiguousarray, "C"), (np.asfortranarray, "F")):
    _replaces(_function)(_converter(_function, copy=None, order=_order, ndmin=1))


@_replaces(np.fromfunction)
def fromfunction(
    function: Function, shape: Any, *, dtype: DTypeLike = float, like: Any = None, **options: Any
) -> Any:
    return function(*_make(np.indices, shape, dtype), **options)


@_replaces(np.fromiter)
def fromiter(iter: Iterable[Any], dtype: DTypeLike, count: int = -1, **options: Any) -> Any:
    if is_differentiating():
        iter = list(itertools.islice(iter, count if count >= 0 else None))
        if len(iter) >= count and _needs_a_tensor(iter):
            return array(iter, np.dtype(dtype).base)
    return call_on_arrays(np.fromiter, (iter, dtype, count), options)


class _Grid:
    """`np.mgrid` or `np.ogrid`."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getitem__(self, key: Any) -> Any:
        return call_on_arrays(getattr(np, self._name).__getitem__, (key,), {})


class _Concatenator(_Grid):
    """`np.r_` or `np.c_`."""

    def __getitem__(self, key: Any) -> Any:
        items = key if isinstance(key, tuple) else (key,)
        if not _needs_a_tensor(items) or isinstance(items[0], str):
            return super().__getitem__(key)
        parts = [np.r_[x] if type(x) is slice else x for x in items]
        parts = [x if isinstance(x, int | float | complex) else as_value(x) for x in parts]
        dtype = np.result_type(*parts)  # Python's numbers take the dtype of the arrays.
        parts = [np.atleast_1d(as_value(x)).astype(dtype) for x in parts]
        if self._name == "c_":
            return np.concatenate([x[:, None] if x.ndim == 1 else x for x in parts], -1)
        return np.concatenate(parts)


class _ArrayType(type):
    def __new__(cls, name: str, bases: tuple[type, ...], scope: Any, **options: Any) -> Any:
        """A user's subclass is one of NumPy's own class."""
        if not any(type(base) is cls for base in bases):
            return super().__new__(cls, name, bases, scope)
        return type(
            name, tuple(np.ndarray if type(x) is cls else x for x in bases), scope, **options
        )

    def __call__(cls, *args: Any, **options: Any) -> Any:
        if len(args) > 2 or "buffer" in options or "strides" in options:
            return np.ndarray(*args, **options)
        return _cleared(_make(np.ndarray, *args, **options))

    def __instancecheck__(cls, value: object) -> bool:
        """Code must take the same path when it is differentiated. A 0-d Tensor is a scalar."""
        return isinstance(value, np.ndarray) or (isinstance(value, Tensor) and value.ndim > 0)

    def __subclasscheck__(cls, kind: type) -> bool:
        return issubclass(kind, (np.ndarray, WorkArray))

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is np.ndarray or other is WorkArray

    def __hash__(cls) -> int:
        return hash(np.ndarray)


class ndarray(np.ndarray[Any, Any], metaclass=_ArrayType):
    """Calling it makes an array that can hold a graph. For `isinstance`, such an array is one."""

    __slots__ = ()
    __module__ = __package__


REPLACEMENTS |= {"ndarray": ndarray, "mgrid": _Grid("mgrid"), "ogrid": _Grid("ogrid")}
REPLACEMENTS |= {"r_": _Concatenator("r_"), "c_": _Concatenator("c_")}
