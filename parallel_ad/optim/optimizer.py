"""What all optimizers share: groups, the atomic step, and state that can be saved."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from functools import partial
from operator import attrgetter
from typing import Any, SupportsFloat

import numpy as np

from parallel_ad.arrays import Array
from parallel_ad.core.node import Leaf, with_leaves_locked
from parallel_ad.core.sparse_gradient import Gradient, SparseGradient, no_rows
from parallel_ad.core.tensor import Tensor, not_replayed
from parallel_ad.kernels.memory import recycling
from parallel_ad.optim.groups import (
    Group,
    Guard,
    Params,
    Settings,
    Slot,
    buffer_dtype,
    checked,
    listed,
    number,
    transposed_state,
)
from parallel_ad.optim.rows import RowRule
from parallel_ad.optim.step import take_step
from parallel_ad.optim.tiles import Rule
from parallel_ad.runtime import sync
from parallel_ad.state.effects import effect
from parallel_ad.state.iterations import Assignment, StepHistory
from parallel_ad.state.row_store import finish
from parallel_ad.state.torch_layouts import Layout, as_array, converted, is_torch_layout

_leaf_of = attrgetter("parameter._node")
_NOT_COPIED = ("_guard", "_latest_step", "_undo_log")


class Optimizer(StepHistory, ABC):
    """The base of the library's optimizers. Any number of threads may share one.

    `params` holds Parameters, or dicts with Parameters under "params" and settings of their own.
    """

    _takes_dense = True
    _elements = 0

    def __init__(self, params: Params, **defaults: object) -> None:
        self.defaults = checked(defaults)
        self._grad_norm: float | None = None
        # Guards the replacement of _groups, their settings, the step history and schedules' state.
        self._guard = Guard()
        self._groups: tuple[Group, ...] = ()
        sync.assign_all(self._restarting(()))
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
    def _rule(self, settings: Settings, count: int) -> Rule:
        """Step number `count`, as `rule(grad, weight, *buffers, new_weight, *new_buffers)`.

        `new_weight` may be `grad` itself, and each new buffer its old one.
        """

    def _scaled_rule(self, settings: Settings, count: int, factor: float) -> Rule:
        """`_rule` for the gradient times `factor`."""
        rule = self._rule(settings, count)

        def scaled(grad: Array, *arrays: Array) -> None:
            # A small factor is zero in float16, whose rules compute in float32 anyway.
            rule(grad.astype(buffer_dtype(grad), copy=False) * factor, *arrays)

        return rule if factor == 1 else scaled

    def _native_rule(self, settings: Settings, count: int) -> tuple[object, ...] | None:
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

    def step(
        self, *, clip_norm: Tensor | float | None = None, clip_value: Tensor | float | None = None
    ) -> None:
        """Take the gradients, clear them and update the weights, all in one atomic act.

        Each element is first limited to `clip_value`, then the 2-norm of them all to `clip_norm`.
        A Parameter without a gradient is left alone. If this raises, nothing has changed.
        """
        effect(self._step, clip_norm, clip_value)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Discard the gradients, other threads' too. `step` has cleared the ones that it used."""
        effect(partial(self._zero_grad, set_to_none))

    def state_dict(self, *, layout: Layout = "native") -> dict[str, Any]:
        """The settings and running arrays of one instant, under PyTorch's keys.

        With `layout="torch"`, the arrays that belong to the matrices of layers are transposed.
        """
        not_replayed("calls `state_dict`")
        state = with_leaves_locked(self._locks(), self._state)
        return transposed_state(state, self._groups, layout) if is_torch_layout(layout) else state

    def load_state_dict(
        self, state_dict: Mapping[str, Any], *, layout: Layout | None = None
    ) -> None:
        """Restore all of what `state_dict` gave, or raise and restore nothing."""
        not_replayed("calls `load_state_dict`")
        is_torch_layout(layout)  # Raises for an unknown layout.
        swaps = self._restoring(transposed_state(state_dict, self._groups, layout))
        with_leaves_locked(self._locks(), partial(sync.assign_all, swaps))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({list(self._groups)})"

    def __getstate__(self) -> dict[str, Any]:
        # A copy has taken no step that a checkpoint could undo, and its groups bring their guard.
        return {k: x for k, x in vars(self).items() if k not in _NOT_COPIED}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        vars(self).update(state)
        pace = vars(self).pop("_pace", None)  # Commit a0170d9 kept its schedules' keys there.
        sync.assign_all(self._restarting(pace[3] if pace else self._intervals))
        self._guard = self._groups[0]._guard
        for group in self._groups:
            group._guard = self._guard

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

    def _step(self, clip_norm: SupportsFloat | None, clip_value: SupportsFloat | None) -> None:
        limits = _limit("clip_norm", clip_norm), _limit("clip_value", clip_value)
        step = partial(take_step, self, self._groups, *limits)
        with recycling():  # The locks are listed after the groups are read, so they cover those.
            accesses = with_leaves_locked(self._locks(), step)
        finish(accesses)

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
        swaps = self._restarting(self._intervals)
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
            buffers[name] = converted(array, buffer_dtype(weight))
        except ValueError as misfit:
            raise ValueError(f"The state's {name} for Parameter {index} {misfit}.") from None
    # PyTorch's SGD saves no count. Any count above 0 says that its momentum has begun.
    return int(number("step", saved.get("step", len(buffers)))), buffers


def _zeros_like(grad: Gradient) -> Gradient:
    make = no_rows if isinstance(grad, SparseGradient) else np.zeros
    return make(grad.shape, grad.dtype)


def _limit(name: str, value: SupportsFloat | None) -> float | None:
    if value is None:
        return None
    if not (limit := float(value)) > 0:
        raise ValueError(f"{name} must be above 0, or None for no clipping, not {value}.")
    return limit
