"""`t[i] = v`, `t += v` and NumPy's other writes.

A write gives the Tensor a new node, and a new array unless nothing else holds the old one. So
whatever the graph saved stays as it was.
On a Parameter or a Buffer, reading the old value and storing the new one are atomic together.
"""

import threading
from collections.abc import Callable, Sequence
from contextvars import copy_context
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from parallel_ad.core.dispatch import implementation_of, implements
from parallel_ad.core.mode import changed_mode, current_mode
from parallel_ad.core.node import Leaf, with_leaves_locked
from parallel_ad.core.statements import StatementPart, callers_part
from parallel_ad.core.tensor import Operand, Tensor, Value, guard_of
from parallel_ad.core.views import Link, base_of, has_visible_base, links_to, old_value
from parallel_ad.errors import GraphError
from parallel_ad.ops.indexing import ARRAY, SLICED, Assign, assigned, split_index
from parallel_ad.ops.joining import as_value
from parallel_ad.ops.numpy_types import Casting, Mask
from parallel_ad.ops.selection import index_along_axis, within_bounds
from parallel_ad.stand_ins.pieces import become, first_part
from parallel_ad.state.effects import eagerly, is_from_outside

T = TypeVar("T")
Change = Callable[[Tensor], Any]
_OUTSIDE = "assigns to a Tensor from outside"


class _ItemUpdate(threading.local):
    #: Python runs `t[indices] += v` as a get, an in-place add and a set. Between the last two, this
    #: holds the changed copy and the change.
    update: tuple[Tensor, Change] | None = None


_item_update = _ItemUpdate()


def update(target: Tensor, change: Change) -> None:
    """Give `target` the value `change(old)`, and update its base and every view of that base."""
    if is_from_outside(first_part(base_of(target))):
        with eagerly(_OUTSIDE):
            return update(target, change)
    owner, path = _owner_of(target)

    def write() -> None:
        values = [old_value(owner)]
        for take, _, argument in reversed(path):
            values.append(take(values[-1], argument))
        new = change(values.pop())
        for _, put, argument in path:
            new = put(values.pop(), argument, new)

        if isinstance(first_part(owner)._node, Leaf):
            owner._replace_data(np.require(new._data, requirements=["C", "W"]))
        else:
            become(owner, new)
        _refresh_views(owner)

    _exclusively([owner] if guard_of(owner) else [], write)


@implements("updating")
def updating(targets: Sequence[Any], work: Callable[[], T]) -> T:
    """Run `work`, which may read `targets` and then assigns to them, atomically."""
    targets = [target for target in targets if isinstance(target, Tensor)]
    if any(is_from_outside(first_part(base_of(target))) for target in targets):
        with eagerly(_OUTSIDE):
            return updating(targets, work)
    owners = [_owner_of(target)[0] for target in targets]
    shared = [owner for owner in owners if guard_of(owner)]

    def on_current_values() -> T:
        for owner in shared:
            _refresh_views(owner)  # An optimizer step does not refresh views.
        return work()

    return _exclusively(shared, on_current_values)


def _exclusively(shared: Sequence[Tensor], work: Callable[[], T]) -> T:
    """Run `work` under the Tensors' locks, on live values: a snapshot's would undo later steps."""

    def locked() -> T:
        pinned, live = current_mode().pinned or {}, set(map(id, shared))
        with changed_mode(pinned={key: pinned[key] for key in pinned.keys() - live}):
            return with_leaves_locked([*filter(None, map(guard_of, shared))], work)

    # In a copy of the context, since an interrupt can skip an `__exit__`.
    return copy_context().run(locked) if shared else work()


def _owner_of(target: Tensor) -> tuple[Tensor, list[tuple[Any, Any, Any]]]:
    """The Tensor that owns `target`'s memory, and the views between them. Raises if read-only."""
    owner, path = target, []
    while type(link := getattr(owner, "_link", None)) is Link:
        if link.kind.put is None:
            raise ValueError("This Tensor is a read-only view, as in NumPy. Assign to a `.copy()`.")
        path.append((link.kind.take, link.kind.put, link.argument))
        owner = link.base
    _check_writable(first_part(owner))
    return owner, path


def _check_writable(owner: Tensor) -> None:
    mode = current_mode()
    if hasattr(owner, "_settled") and (owner._backing or owner._slot is None):  # type: ignore[attr-defined]
        raise TypeError("Only NumPy can write to this array, since it has real memory.")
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


def _refresh_views(owner: Tensor) -> None:
    pending = links_to(owner)
    while pending:
        link = pending.pop()
        # Another thread may be half way through making this link.
        if hasattr(link, "view") and (view := link.view()) is not None:
            copy_context().run(_take_again, view, link)
            pending += links_to(view)


def _take_again(view: Tensor, link: Link) -> None:
    with changed_mode(recording=current_mode().recording or first_part(view)._node is not None):
        become(view, link.kind.take(link.base, link.argument))  # type: ignore[arg-type]


def writable(name: str, target: object) -> Tensor:
    if not isinstance(target, Tensor):
        raise TypeError(
            f"{name} cannot write a Tensor into a plain array, which would drop its graph. Instead "
            "of `array += tensor`, write `array = array + tensor`; or make the array a Tensor with "
            "`np.zeros_like(tensor)`, `np.full_like(tensor, value)` or `pad.array`."
        )
    return target


def _as_assigned(value: ArrayLike, target: Tensor) -> Value:
    if type(value) in (int, float):
        return np.asarray(value, target.dtype)
    # A traced Python int checks that it fits as it is converted.
    if isinstance(value, Tensor) and isinstance(value, int):
        value = value.astype(target.dtype)
    return as_value(value)


@implements("__setitem__")
def setitem(target: Tensor, index: Any, value: Any) -> None:
    template, arrays = split_index(index, target.shape)
    link: Any = getattr(value, "_link", None)
    is_own_view = type(link) is Link and link.base is target and link.kind is SLICED
    if redo := _change_to_redo(value, target):
        update(target, lambda x: Assign.apply(x, redo(x[index]), *arrays, template=template))
        return
    if is_own_view and link.argument == template and not guard_of(target):
        return  # The end of `t[i] += v`, which has written through the view already.
    if guard_of(owner := base_of(target)) and base_of(value) is owner and callers_part():
        return  # The same for a shared Tensor, where storing it could undo an optimizer step.
    value = _as_assigned(value, target)
    if template == (ARRAY,) and not value.ndim and _is_mask(arrays[0], target):
        # With `where`, no shape depends on the mask's values, so jit can replay it.
        mask = arrays[0][(..., *[None] * (target.ndim - arrays[0].ndim))]
        copyto(target, value, "unsafe", mask)
    else:
        update(target, lambda old: assigned(old, value, *arrays, template=template))


def _change_to_redo(value: object, target: Tensor) -> Change | None:
    """If this assignment ends `shared[indices] += v`, the change to make again under the lock.

    It was first made to a copy of the elements, which another thread may have changed since.
    """
    pending = _item_update.update
    if pending is None or pending[0] is not value:
        return None
    _item_update.update = None
    is_end = guard_of(base_of(target)) and callers_part() is StatementPart.ITEM_UPDATE
    return pending[1] if is_end else None


def _is_mask(index: Value, target: Tensor) -> bool:
    return bool(index.dtype.kind == "b" and index.shape == target.shape[: index.ndim])


def _fitted(name: str, result: Tensor, target: Tensor, casting: Casting = "same_kind") -> Tensor:
    if result.shape != target.shape:
        raise ValueError(f"{name}: a result of shape {result.shape} does not fit {target.shape}.")
    return result.astype(target.dtype, casting=casting, copy=False)


@implements("in place")
def in_place(ufunc: np.ufunc, target: Tensor, other: Operand) -> Tensor:
    compute = implementation_of(ufunc)

    def change(old: Tensor) -> Tensor:
        return _fitted(ufunc.__name__, compute(old, other), target)

    is_view = _is_view(target)
    if target.ndim or is_view or isinstance(target._node, Leaf):
        update(target, change)
        result = target
    else:
        result = compute(target, other)  # Like NumPy's scalars, which never change.
    is_plain_copy = not is_view and (own := first_part(result))._node is None
    is_plain_copy = is_plain_copy and (own._is_pending or own._slot is None)
    if is_plain_copy and callers_part() is StatementPart.ITEM_UPDATE:
        _item_update.update = result, change
    return result


def _is_view(scalar: Tensor) -> bool:
    """Whether NumPy would give a 0-d view here, as for `x[0, ...]`, and not a scalar."""
    link = getattr(scalar, "_link", None)
    return type(link) is Link and link.base.ndim > 0 and has_visible_base(scalar)


@implements("out")
def store(name: str, out: object, result: Any, casting: Casting = "same_kind") -> Tensor:
    target = writable(name, out)
    setitem(target, ..., _fitted(name, result, target, casting))
    return target


@implements(np.copyto)
def copyto(dst: Value, src: Value, casting: Casting = "same_kind", where: Mask = True) -> None:
    target = writable("np.copyto or np.full", dst)
    source = _as_assigned(src, target).astype(target.dtype, casting=casting, copy=False)

    def assign() -> None:
        setitem(target, ..., source if where is True else np.where(where, source, target))

    updating([target], assign)


def _put_flat(name: str, a: Value, positions: Value, values: Value) -> None:
    target = writable(name, a)
    redo, values = _change_to_redo(values, target), _as_assigned(values, target)

    def assign() -> None:
        flat = target.flatten()
        flat[positions] = redo(flat[positions]) if redo else np.resize(values, positions.shape)
        target[...] = flat.reshape(target.shape)

    if values.size:
        updating([target], assign)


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
