"""The keywords of a ufunc's call, and its methods: reduce, accumulate, reduceat, outer and at."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.typing import ArrayLike

from parallel_ad.core.dispatch import implementation_of, implements, name_of, unsupported
from parallel_ad.core.tensor import Value, outline
from parallel_ad.ops.assignment import store, update, writable
from parallel_ad.ops.indexing import Scatter, along, join_index, split_index
from parallel_ad.ops.joining import as_value
from parallel_ad.ops.reductions import as_rows, axes_of, in_dtype
from parallel_ad.ops.scans import running_extreme

_REDUCTIONS: dict[object, Callable[..., Value]] = {
    np.add: np.sum,
    np.multiply: np.prod,
    np.maximum: np.max,
    np.minimum: np.min,
    np.fmax: np.nanmax,
    np.fmin: np.nanmin,
    np.logical_and: np.all,
    np.logical_or: np.any,
}
_ACCUMULATIONS: dict[object, Callable[..., Value]] = {np.add: np.cumsum, np.multiply: np.cumprod}
# From NumPy 2.6, a Python number in `ufunc.outer` takes the other operand's dtype, as in a call.
_OUTER_KEEPS_NUMBERS_WEAK = np.add.outer(1.0, np.float32(1)).dtype == np.float32


@implements("ufunc")
def call_ufunc(
    ufunc: np.ufunc, method: str, inputs: Sequence[object], options: dict[str, Any]
) -> object:
    name = name_of(ufunc) if method == "__call__" else f"{name_of(ufunc)}.{method}"
    implementation_of(ufunc)  # Raises if the ufunc is not supported.
    outs = [out if out is None else writable(name, out) for out in options.pop("out", ())]
    casting = options.pop("casting", "same_kind")
    where = options.pop("where", True) if method == "__call__" else True
    if where is not True and (not outs or any(out is None for out in outs)):
        raise TypeError(f"{name}: `where` needs a Tensor as `out`. Or use np.where.")
    if (dtype := options.pop("dtype", None)) is not None:
        inputs = tuple(
            x if method == "reduceat" and k else as_value(x).astype(dtype, copy=False)
            for k, x in enumerate(inputs)
        )
    result = _METHODS[method](ufunc, *inputs, **options)
    if method in ("reduce", "accumulate", "reduceat"):
        result = in_dtype(result, dtype)
    if not outs:
        return result
    results = list(result) if isinstance(result, tuple) else [result]
    for k, out in enumerate(outs):
        if out is not None:
            new = results[k] if where is True else np.where(where, results[k], out)
            results[k] = store(name, out, np.broadcast_to(new, out.shape), casting)
    return tuple(results) if isinstance(result, tuple) else results[0]


def _call(
    ufunc: np.ufunc, *inputs: Value, order: str = "K", subok: bool = True, **rest: Any
) -> Any:
    if rest and (ufunc.__name__ != "vecdot" or rest.keys() != {"axis"}):
        raise TypeError(f"{name_of(ufunc)} on Tensors does not take {', '.join(rest)}.")
    return implementation_of(ufunc)(*inputs, **rest)


def _outer(ufunc: Callable[..., Value], a: Value, b: Value) -> Value:
    if _OUTER_KEEPS_NUMBERS_WEAK and any(isinstance(x, int | float | complex) for x in (a, b)):
        return ufunc(a, b)
    a, b = as_value(a), as_value(b)
    return ufunc(a.reshape(a.shape + (1,) * b.ndim), b)


def _reduce(ufunc: Any, a: Value, axis: Any = 0, keepdims: bool = False, **options: Any) -> Value:
    if ufunc in _REDUCTIONS:
        return _REDUCTIONS[ufunc](a, axis, keepdims=keepdims, **options)
    if options.get("where", True) is not True:
        raise unsupported(f"{name_of(ufunc)}.reduce with `where`")
    axes = axes_of(a, axis)
    rows = as_rows(a, axes)
    initial = options.get("initial", None if rows.shape[-1] else ufunc.identity)
    if initial is not None:
        dtype = ufunc.resolve_dtypes((None, rows.dtype, None), reduction=True)[-1]
        rows = np.insert(rows.astype(dtype, copy=False), 0, initial, -1)
    total = _accumulate(ufunc, rows, -1)[..., -1]
    return np.expand_dims(total, axes) if keepdims else total


def _accumulate(ufunc: Any, a: Value, axis: int = 0) -> Value:
    axis = normalize_axis_index(axis, a.ndim)
    if ufunc in _ACCUMULATIONS:
        return _ACCUMULATIONS[ufunc](a, axis)
    if ufunc in (np.maximum, np.minimum):
        return running_extreme(ufunc, a, axis)
    if ufunc in (np.logaddexp, np.logaddexp2):  # Associative, so use recursive doubling.
        a, step = a.copy(), 1
        while step < a.shape[axis]:
            joined = ufunc(a[along(axis, slice(-step))], a[along(axis, slice(step, None))])
            a, step = np.concatenate([a[along(axis, slice(step))], joined], axis), 2 * step
        return a
    parts = (a[along(axis, k)] for k in range(a.shape[axis]))
    return np.stack(list(itertools.accumulate(parts, ufunc)), axis) if a.size else a.copy()


def _reduceat(ufunc: Any, a: Value, indices: ArrayLike, axis: int = 0) -> Value:
    axis, starts = normalize_axis_index(axis, a.ndim), np.asarray(indices).tolist()
    if not all(0 <= start < a.shape[axis] for start in starts):
        raise IndexError(f"reduceat: the indices must lie in [0, {a.shape[axis]}).")
    ranges = itertools.pairwise([*starts, a.shape[axis]])
    parts = [a[along(axis, slice(start, max(stop, start + 1)))] for start, stop in ranges]
    return np.stack([_reduce(ufunc, part, axis) for part in parts], axis)


def _at(ufunc: np.ufunc, a: Value, index: Any, values: ArrayLike | None = None) -> None:
    if ufunc not in (np.add, np.subtract):
        raise unsupported(f"{name_of(ufunc)}.at")
    target = writable(f"{name_of(ufunc)}.at", a)
    template, arrays = split_index(index, a.shape)
    if isinstance(values, int):  # It takes the target's dtype, and raises if it does not fit.
        values = np.zeros((), a.dtype) + values
    values = as_value(values).astype(a.dtype, casting="same_kind")
    if all(x.dtype.kind in "iu" for x in arrays):  # Only the shape is needed, so record no lookup.
        picked = outline(a)[join_index(template, (np.zeros(x.shape, np.intp) for x in arrays))]
    else:
        picked = target.detach()[index]
    values = np.broadcast_to(values if ufunc is np.add else -values, picked.shape)
    sums = Scatter.apply(values, *arrays, templates=[template], shape=a.shape, dtype=a.dtype)
    update(target, lambda old: old + sums)


_METHODS: dict[str, Callable[..., Any]] = {
    "__call__": _call,
    "outer": _outer,
    "reduce": _reduce,
    "accumulate": _accumulate,
    "reduceat": _reduceat,
    "at": _at,
}
