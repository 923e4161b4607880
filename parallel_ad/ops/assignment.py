"""`t[i] = v`, `t += v` and NumPy's other writes.

A write gives the Tensor a new array and a new node, so whatever the graph saved stays as it was.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from parallel_ad.arrays import Value
from parallel_ad.errors import GraphError, TraceError
from parallel_ad.graph.dispatch import implementation_of, implements
from parallel_ad.graph.mode import changed_mode, current_mode
from parallel_ad.graph.node import Leaf
from parallel_ad.graph.tensor import Tensor, alias
from parallel_ad.graph.views import Link, links_to
from parallel_ad.ops.indexing import ARRAY, SLICED, Assign, split_index
from parallel_ad.ops.joining import as_value
from parallel_ad.ops.selection import index_along_axis, within_bounds


def update(target: Tensor, change: Callable[[Value], Value]) -> None:
    """Give `target` the value `change(old)`, and bring its base and all their views in line."""
    owner, path = target, []
    while type(link := getattr(owner, "_link", None)) is Link:
        if link.kind.put is None:
            raise ValueError("This Tensor is a read-only view, as in NumPy. Assign to a `.copy()`.")
        path.append((link.kind.take, link.kind.put, link.argument))
        owner = link.base
    _check_writable(owner, link)

    values = [alias(owner)]
    for take, _, argument in reversed(path):
        values.append(take(values[-1], argument))
    new = change(values.pop())
    for _, put, argument in path:
        new = put(values.pop(), argument, new)

    if isinstance(owner._node, Leaf):
        owner.data = np.require(new._data, requirements=["C", "W"])
    else:
        _become(owner, new)
    _refresh_views(owner)


def _check_writable(owner: Tensor, refusal: str | None) -> None:
    mode = current_mode()
    if refusal is not None:
        raise TraceError(refusal)
    if mode.tracer is not None and (owner._slot is None or isinstance(owner._node, Leaf)):
        raise TraceError(
            "jit cannot replay an assignment to a Tensor from outside the function. Assign to a "
            "`.copy()` and return it, or update Parameters with an optimizer's `step()`."
        )
    if isinstance(owner._node, Leaf):
        if mode.recording:
            raise GraphError(
                "A Parameter, or a view of one, cannot change in place while a graph is recorded. "
                "Update it under `pad.no_grad()`, or assign to a `.copy()`."
            )
    elif owner._node is not None and not mode.recording:
        raise GraphError(
            "Assigning under no_grad would drop this Tensor's graph. Assign outside no_grad to "
            "keep the graph, or to `.detach()` to leave it."
        )


def _become(tensor: Tensor, value: Tensor) -> None:
    tensor._data, tensor._node, tensor._slot = value._data, value._node, value._slot


def _refresh_views(owner: Tensor) -> None:
    pending = links_to(owner)
    while pending:
        link = pending.pop()
        # Another thread may be half way through making this link.
        if hasattr(link, "view") and (view := link.view()) is not None:
            with changed_mode(recording=current_mode().recording or view._node is not None):
                _become(view, link.kind.take(link.base, link.argument))
            pending += links_to(view)


def writable(name: str, target: Any) -> Tensor:
    if not isinstance(target, Tensor):
        raise TypeError(
            f"{name} cannot write a Tensor into a plain array, which would drop its graph. Instead "
            "of `array += tensor`, write `array = array + tensor`; or make the array a Tensor with "
            "`np.zeros_like(tensor)`, `np.full_like(tensor, value)` or `pad.array`."
        )
    return target


def _as_assigned(value: Any, target: Tensor) -> Value:
    return np.asarray(value, target.dtype) if type(value) in (int, float) else as_value(value)


@implements("__setitem__")
def setitem(target: Tensor, index: Any, value: Any) -> None:
    template, arrays = split_index(index)
    link: Any = getattr(value, "_link", None)
    is_own_view = type(link) is Link and link.base is target and link.kind is SLICED
    if is_own_view and link.argument == template and not isinstance(target._node, Leaf):
        return  # The end of `t[i] += v`, which has written through the view already.
    value = _as_assigned(value, target)
    if template == (ARRAY,) and not value.ndim and _is_mask(arrays[0], target):
        # No shape depends on the mask this way, so jit can replay it.
        mask = arrays[0][(..., *[None] * (target.ndim - arrays[0].ndim))]
        copyto(target, value, "unsafe", mask)
    else:
        update(target, lambda old: Assign.apply(old, value, *arrays, template=template))


def _is_mask(index: Value, target: Tensor) -> bool:
    return bool(index.dtype.kind == "b" and index.shape == target.shape[: index.ndim])


def _fitted(name: str, result: Value, target: Tensor, casting: Any = "same_kind") -> Value:
    if result.shape != target.shape:
        raise ValueError(f"{name}: a result of shape {result.shape} does not fit {target.shape}.")
    return result.astype(target.dtype, casting=casting, copy=False)


@implements("in place")
def in_place(ufunc: np.ufunc, target: Tensor, other: Value) -> Value:
    compute = implementation_of(ufunc)
    if not target.ndim and not isinstance(target._node, Leaf) and not _is_view(target):
        return compute(target, other)  # Like NumPy's scalars, which never change.
    update(target, lambda old: _fitted(ufunc.__name__, compute(old, other), target))
    return target


def _is_view(scalar: Tensor) -> bool:
    """As `x[0, ...]` is, which NumPy makes a 0-d array."""
    link = getattr(scalar, "_link", None)
    return type(link) is Link and link.base.ndim > 0


@implements("out")
def store(name: str, out: Any, result: Value, casting: Any = "same_kind") -> Tensor:
    target = writable(name, out)
    setitem(target, ..., _fitted(name, result, target, casting))
    return target


@implements(np.copyto)
def copyto(dst: Value, src: Value, casting: Any = "same_kind", where: Value = True) -> None:
    target = writable("np.copyto or np.full", dst)
    source = _as_assigned(src, target).astype(target.dtype, casting=casting, copy=False)
    setitem(target, ..., source if where is True else np.where(where, source, target))


def _put_flat(name: str, a: Value, positions: Value, values: Value) -> None:
    target = writable(name, a)
    values = _as_assigned(values, target)
    if values.size:
        flat = target.flatten()
        flat[positions] = np.resize(values, positions.shape)
        target[...] = flat.reshape(target.shape)


@implements(np.put)
def put(a: Value, ind: Value, v: Value, mode: str = "raise") -> None:
    _put_flat("np.put", a, within_bounds(ind, a.size, mode), v)


@implements(np.place)
def place(arr: Value, mask: Value, vals: Value) -> None:
    _put_flat("np.place", arr, np.flatnonzero(np.reshape(mask, arr.shape)), vals)


@implements(np.putmask)
def putmask(a: Value, /, mask: Value, values: Value) -> None:
    cycled = np.resize(_as_assigned(values, writable("np.putmask", a)), a.shape)
    copyto(a, cycled, where=np.reshape(mask, a.shape))


@implements(np.put_along_axis)
def put_along_axis(arr: Value, indices: Value, values: Value, axis: int | None) -> None:
    target = writable("np.put_along_axis", arr)
    if axis is None:
        put(target, indices, np.broadcast_to(as_value(values), indices.shape))
    else:
        target[index_along_axis(target.shape, indices, axis)] = values


@implements(np.fill_diagonal)
def fill_diagonal(a: Value, val: Value, wrap: bool = False) -> None:
    on_diagonal = np.zeros(a.shape, bool)
    np.fill_diagonal(on_diagonal, True, wrap)
    _put_flat("np.fill_diagonal", a, np.flatnonzero(on_diagonal), val)
