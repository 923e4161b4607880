"""What all optimizers share: groups, the atomic step, and state that can be saved."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np

from parallel_ad.arrays import Array, DType
from parallel_ad.core.node import Leaf, with_leaves_locked
from parallel_ad.core.sparse_gradient import Gradient, SparseGradient, no_rows
from parallel_ad.core.tensor import Tensor, Value, not_replayed
from parallel_ad.kernels.memory import recycling
from parallel_ad.native import IS_BUILT, extension
from parallel_ad.optim.clipping import clip_values, scale_for, total_norm
from parallel_ad.optim.groups import (
    Assignment,
    Group,
    Guard,
    Settings,
    Slot,
    checked,
    listed,
    number,
    transposed_state,
)
from parallel_ad.optim.iterations import Pace
from parallel_ad.optim.overwriting import (
    WORTH_OVERWRITING,
    may_run_to_the_end,
    spare_arrays,
    to_the_end,
    warn_of,
)
from parallel_ad.optim.rows import RowRule, RowUpdate, swap_and_queue
from parallel_ad.optim.tiles import Update, run_updates
from parallel_ad.runtime import sync
from parallel_ad.state.effects import effect
from parallel_ad.state.row_store import Queue, finish
from parallel_ad.state.torch_layouts import as_array, converted, is_torch_layout

_leaf_of = attrgetter("parameter._node")


class Optimizer(ABC):
    """The base of the library's optimizers. Any number of threads may share one.

    `params` holds Parameters, or dicts with Parameters under "params" and settings of their own.
    """

    _takes_dense = True
    _elements = 0

    def __init__(self, params: Iterable[Any], **defaults: Any) -> None:
        self.defaults = checked(defaults)
        self._grad_norm: float | None = None
        # Guards the replacement of _groups, their settings, _pace, and the state of schedules.
        self._guard = Guard()
        self._groups: tuple[Group, ...] = ()
        self._pace = Pace()
        entries = listed(params)
        if not entries:
            raise ValueError(
                f"{type(self).__name__} got no Parameters. An iterator is empty after one use."
            )
        grouped = all(isinstance(entry, Mapping) for entry in entries)
        for group in entries if grouped else [{"params": entries}]:
            self.add_param_group(group)

    @abstractmethod
    def _buffers(self, settings: Settings) -> tuple[str, ...]:
        """The names of the running arrays kept for each Parameter."""

    def _start(self, settings: Settings) -> float:
        """What the running arrays hold before the first step."""
        return 0.0

    @abstractmethod
    def _rule(self, settings: Settings, count: int) -> Callable[..., None]:
        """Step number `count`, as `rule(grad, weight, *buffers, new_weight, *new_buffers)`.

        `new_weight` may be `grad` itself, and each new buffer its old one.
        """

    def _native_rule(self, settings: Settings, count: int) -> tuple[Any, ...] | None:
        """`_rule` in the terms of native/python/updates.c, if that has it."""
        return None

    def _row_rule(self, settings: Settings, count: int) -> RowRule | None:
        """`_rule` for only the rows of a sparse gradient, or None if the step moves others too."""
        raise TypeError(
            f"{type(self).__name__} cannot take a sparse gradient. Give the table to SparseAdam, "
            "Adagrad or SGD, or make it with sparse=False."
        )

    @property
    def param_groups(self) -> tuple[Group, ...]:
        """One mapping for each group. A setting assigned in it holds from the next step."""
        return self._groups

    @property
    def grad_norm(self) -> float | None:
        """The gradients' 2-norm before scaling, at the latest step that was given `clip_norm`."""
        not_replayed("reads `grad_norm`")
        return self._grad_norm

    def add_param_group(self, param_group: Mapping[str, Any]) -> None:
        """Optimize `param_group["params"]` too, with its other entries in place of the defaults."""
        not_replayed("makes an optimizer or adds a group to one")
        settings = {**self.defaults, **param_group}
        if "params" not in settings:
            raise ValueError(f'A parameter group needs "params"; this has {list(param_group)}.')
        parameters = listed(settings.pop("params"))
        for parameter in parameters:
            if not (isinstance(parameter, Tensor) and isinstance(parameter._node, Leaf)):
                raise TypeError(
                    f"{type(self).__name__} updates Parameters, not this "
                    f"{type(parameter).__name__}. Wrap the array in pad.Parameter, and compute "
                    "the loss from that."
                )
        group = Group(parameters, settings, self._guard)
        with self._guard.lock:
            everything = [slot.parameter for slot in self._slots()] + parameters
            if len(set(map(id, everything))) < len(everything):
                raise ValueError("A Parameter is listed twice, so it would be updated twice.")
            self._groups += (group,)
            self._elements += sum(parameter.size for parameter in parameters)

    def step(self, *, clip_norm: Value | None = None, clip_value: Value | None = None) -> None:
        """Take the gradients, clear them and update the weights, all in one atomic act.

        Each element is first limited to `clip_value`, then the 2-norm of them all to `clip_norm`.
        A Parameter without a gradient is left alone. If this raises, nothing has changed.
        """
        effect(self._step, clip_norm, clip_value)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Discard the gradients, other threads' too. `step` has cleared the ones that it used."""
        effect(partial(self._zero_grad, set_to_none))

    def state_dict(self, *, layout: str = "native") -> dict[str, Any]:
        """The settings and running arrays of one instant, under PyTorch's keys.

        With `layout="torch"`, the arrays that belong to the matrices of layers are transposed.
        """
        not_replayed("calls `state_dict`")
        state = with_leaves_locked(self._locks(), self._state)
        return transposed_state(state, self._groups, layout) if is_torch_layout(layout) else state

    def load_state_dict(self, state_dict: Mapping[str, Any], *, layout: str | None = None) -> None:
        """Restore all of what `state_dict` gave, or raise and restore nothing."""
        not_replayed("calls `load_state_dict`")
        is_torch_layout(layout)  # Refuses any other word.
        swaps = self._restoring(transposed_state(state_dict, self._groups, layout))
        with_leaves_locked(self._locks(), partial(sync.assign_all, swaps))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({list(self._groups)})"

    def _slots(self) -> list[Slot]:
        return [slot for group in self._groups for slot in group._slots]

    def _locks(self) -> list[Leaf]:
        leaves: list[Leaf] = [self._guard]
        for group in self._groups:
            leaves += map(_leaf_of, group._slots)
        return leaves

    def _zero_grad(self, set_to_none: bool) -> None:
        leaves = self._locks()

        def clear() -> None:
            sync.assign_all(
                (leaf, "grad", None if set_to_none else _zeros_like(leaf.grad))
                for leaf in leaves
                if leaf.grad is not None
            )

        with_leaves_locked(leaves, clear)

    def _step(self, clip_norm: Any, clip_value: Any) -> None:
        limits = _limit("clip_norm", clip_norm), _limit("clip_value", clip_value)
        groups = self._groups  # Read before the locks are listed, so they cover all of these.
        with recycling():
            accesses = with_leaves_locked(self._locks(), lambda: self._step_locked(groups, *limits))
        finish(accesses)

    def _step_locked(
        self, groups: Sequence[Group], clip_norm: float | None, clip_value: float | None
    ) -> Queue:
        def step(in_c: Any, spare: Container[int]) -> Queue:
            swaps, rows = self._stepping(groups, in_c, spare, clip_norm, clip_value)
            return swap_and_queue(swaps, [in_c] if in_c else [], rows, self._row_details)

        keeps = self._pace.keeps_next_step()
        has_rule = IS_BUILT and clip_value is None and self._native_rule(groups[0]._settings, 1)
        if has_rule and may_run_to_the_end(modes := np.geterr()):
            accesses = step(in_c := extension.DenseStep(keeps), ())
            for mode, kind in in_c.troubles():
                if modes.get(mode) == "warn":
                    warn_of(kind)
            return accesses
        overwrites = self._elements >= WORTH_OVERWRITING and not keeps
        if overwrites and (spare := spare_arrays(x for group in groups for x in group._slots)):
            to_the_end(partial(step, None, spare))
            return ()
        return step(None, ())

    def _stepping(
        self,
        groups: Sequence[Group],
        in_c: Any,
        spare: Container[int],
        clip_norm: float | None,
        clip_value: float | None,
    ) -> tuple[list[Assignment], list[RowUpdate]]:
        """The swaps that install new arrays, and rows to update. `in_c` has yet to fill its own."""
        swaps: list[Assignment] = []
        scale = 1.0
        if clip_norm is not None and (norm := _norm(groups, clip_value)) is not None:
            scale = scale_for(norm, clip_norm)
            swaps.append((self, "_grad_norm", norm))

        due: list[tuple[Settings, Slot, Any]] = []
        for group in groups:
            settings: Settings = group._settings
            slots = group._slots
            if in_c:  # It takes the Parameters that it can.
                factor = -scale if settings["maximize"] else scale
                rule_at = partial(self._native_rule, settings)
                slots = in_c.take(slots, self._buffers(settings), rule_at, factor, swaps)
            if slots:
                due += [(settings, *pair) for pair in _gradients(slots, clip_value)]

        updates: list[Update] = []
        row_updates: list[RowUpdate] = []
        ruled_by, ruled_at = None, 0
        for settings, slot, grad in due:
            if isinstance(grad, SparseGradient):
                by_row = self._row_rule(settings, slot.history[0] + 1)
                own = self._buffers(settings)
                if by_row is not None and len(slot.history[1]) <= len(own):
                    signed = -scale if settings["maximize"] else scale
                    row_updates.append(RowUpdate(slot, grad, by_row, signed, own, settings))
                    continue
                grad = grad.to_dense()
            elif not self._takes_dense:
                raise TypeError(
                    f"{type(self).__name__} takes only sparse gradients, but one of shape "
                    f"{grad.shape} is dense. Give that Parameter to Adam, or use it only in "
                    "lookups with sparse=True, outside scan, vmap and the like."
                )
            parameter, (count, buffers) = slot.parameter, slot.history
            weight, count = parameter._data, count + 1
            shape, dtype = weight.shape, weight.dtype
            age = count if buffers else 1  # Momentum that is switched on late begins then.
            if settings is not ruled_by or age != ruled_at:  # Neighbours mostly share a rule.
                ruled_by, ruled_at, names = settings, age, self._buffers(settings)
                factor = -scale if settings["maximize"] else scale
                rule = self._scaled_rule(settings, age, factor)
            new_weight, new_buffers = grad if id(grad) in spare else np.empty(shape, dtype), {}
            arrays, kept = [grad, weight], _buffer_dtype(weight)
            for name in names:
                old = buffers.get(name)
                if old is None or old.shape != shape or old.dtype != kept:
                    old = _fitted(old, parameter, self._start(settings))
                arrays.append(old)
                new_buffers[name] = old if id(old) in spare else np.empty(shape, kept)
            arrays += (new_weight, *new_buffers.values())
            if dtype.kind == "c":  # As in PyTorch, the two parts are two real weights.
                arrays = [array.ravel().view(weight.real.dtype) for array in arrays]
            updates.append((rule, arrays))
            swaps += (
                (parameter, "_data", new_weight),
                (parameter._node, "grad", None),
                # An array whose setting has been switched off waits for it to come back.
                (slot, "history", (count, buffers | new_buffers)),
            )
        if updates:
            run_updates(updates)
        # Rows that are updated in place leave nothing to go back to.
        swaps.append((self, "_pace", self._pace.stepped(() if row_updates else swaps)))
        return swaps, row_updates

    def _scaled_rule(self, settings: Settings, count: int, factor: float) -> Callable[..., None]:
        rule = self._rule(settings, count)
        return rule if factor == 1 else partial(_scaled, rule, factor)

    def _row_details(self, update: RowUpdate) -> tuple[dict[str, Array], Callable[..., None]]:
        slot, table, buffers = update.slot, update.slot.parameter, {}
        count, old = slot.history
        for name in update.buffer_names:
            buffer = old.get(name)
            if (
                buffer is None
                or buffer.shape != table.shape
                or buffer.dtype != _buffer_dtype(table)
            ):
                buffer = _fitted(
                    slot.lent()[1].get(name), table, self._start(update.settings)
                ).view()
            buffers[name] = buffer
        return buffers, self._scaled_rule(update.settings, count + 1, update.factor)

    def _described(self, settings: Iterable[Settings]) -> list[dict[str, Any]]:
        """The groups with these settings, and their Parameters as numbers."""
        groups, start = [], 0
        for group, own in zip(self._groups, settings, strict=True):
            end = start + len(group._slots)
            groups.append({**own, "params": list(range(start, end))})
            start = end
        return groups

    def _state(self) -> dict[str, Any]:
        """Needs `_locks`. Copies nothing, since no step writes to an array that has been lent."""
        groups = self._described(group._settings for group in self._groups)
        state = {
            index: {"step": count, **buffers}
            for index, (count, buffers) in enumerate(slot.lent() for slot in self._slots())
            if count
        }
        return {"state": state, "param_groups": groups}

    def _restoring(self, state_dict: Mapping[str, Any]) -> list[Assignment]:
        """Check a state against this optimizer, and return the swaps that restore it."""
        if missing := {"state", "param_groups"} - state_dict.keys():
            raise ValueError(f"This is no optimizer's state: it lacks {sorted(missing)}.")
        saved_groups = state_dict["param_groups"]
        found = [len(saved["params"]) for saved in saved_groups]
        if found != (expected := [len(group._slots) for group in self._groups]):
            raise ValueError(
                f"The state has groups of {found} Parameters, but this optimizer has {expected}."
            )
        swaps: list[Assignment] = [(self, "_pace", self._pace.restarted())]
        for group, saved in zip(self._groups, saved_groups, strict=True):
            if missing := self.defaults.keys() - saved.keys():
                raise ValueError(
                    f"The state is not that of {type(self).__name__}: it lacks {sorted(missing)}."
                )
            settings = checked({key: saved[key] for key in saved if key != "params"})
            swaps.append((group, "_settings", settings))
            for slot, index in zip(group._slots, saved["params"], strict=True):
                history = _history(state_dict["state"].get(index, {}), slot, index)
                swaps.append((slot, "history", history))
        return swaps


def _gradients(slots: Iterable[Slot], clip_value: float | None) -> list[tuple[Slot, Gradient]]:
    return [
        (slot, grad if clip_value is None else clip_values(grad, clip_value))
        for slot in slots
        if (grad := slot.parameter._node.grad) is not None
    ]


def _norm(groups: Iterable[Group], clip_value: float | None) -> float | None:
    grads = [grad for group in groups for _, grad in _gradients(group._slots, clip_value)]
    return total_norm(grads) if grads else None


def _history(saved: Mapping[str, Any], slot: Slot, index: int) -> tuple[int, dict[str, Array]]:
    weight, buffers = slot.parameter._data, {}
    for name in (name for name in saved if name != "step"):
        array = as_array(saved[name])
        if array.shape != weight.shape or not np.can_cast(array.dtype, weight.dtype, "same_kind"):
            raise ValueError(
                f"The state's {name} for Parameter {index} is {array.dtype} of shape "
                f"{array.shape}, but that Parameter is {weight.dtype} of shape {weight.shape}."
            )
        try:
            buffers[name] = converted(array, _buffer_dtype(weight))
        except ValueError as misfit:
            raise ValueError(f"The state's {name} for Parameter {index} {misfit}.") from None
    # PyTorch's SGD keeps no count, and needs only to know that it has begun.
    return int(number("step", saved.get("step", len(buffers)))), buffers


def _buffer_dtype(weight: Array | Tensor) -> DType:
    """float16 cannot hold the squares of ordinary gradients."""
    return weight.dtype if weight.dtype.itemsize > 2 else np.dtype(np.float32)


def _zeros_like(grad: Gradient) -> Gradient:
    make = no_rows if isinstance(grad, SparseGradient) else np.zeros
    return make(grad.shape, grad.dtype)


def _fitted(buffer: Array | None, weight: Tensor, start: float) -> Array:
    if buffer is None:
        both_parts = 1 + 1j if weight.dtype.kind == "c" else 1
        return np.full(weight.shape, start * both_parts, _buffer_dtype(weight))
    if buffer.shape != weight.shape:
        raise ValueError(
            f"A Parameter changed shape from {buffer.shape} to {weight.shape} since the last "
            "step. Make a new optimizer for it."
        )
    return buffer.astype(_buffer_dtype(weight))


def _scaled(rule: Callable[..., None], factor: float, grad: Array, *arrays: Array) -> None:
    # A small factor is zero in float16. The rules compute that in float32 anyway.
    rule(grad.astype(_buffer_dtype(grad), copy=False) * factor, *arrays)


def _limit(name: str, value: Any) -> float | None:
    if value is None:
        return None
    if not (limit := float(value)) > 0:
        raise ValueError(f"{name} must be above 0, or None for no clipping, not {value}.")
    return limit
