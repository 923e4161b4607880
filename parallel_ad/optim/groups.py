"""Parameter groups: the Parameters that share settings, and what is remembered about each."""

import math
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from parallel_ad.arrays import Array, DType, read_only
from parallel_ad.core.node import Leaf, with_leaves_locked
from parallel_ad.core.tensor import Parameter, Tensor, with_shared_dtype
from parallel_ad.state.effects import effect, guard
from parallel_ad.state.tables import Table
from parallel_ad.state.torch_layouts import Layout, as_array, as_foreign, needs_transposing

Settings: TypeAlias = Mapping[str, Any]
#: Parameters, by themselves or by name, or else groups of them with their settings.
Params: TypeAlias = Tensor | Iterable[Tensor] | Mapping[str, Tensor] | Iterable[Settings]
History: TypeAlias = tuple[int, dict[str, Array]]  # The count of steps, and running arrays by name.

# Each of these is a number from zero up to, and not including, its limit.
_LIMITS = {
    "alpha": math.nextafter(1.0, 2.0),
    "dampening": math.inf,
    "eps": math.inf,
    "initial_accumulator_value": math.inf,
    "initial_lr": math.inf,
    "lr": math.inf,
    "lr_decay": math.inf,
    "momentum": math.inf,
    "weight_decay": math.inf,
}


class Guard(Leaf):
    """A lock with a place in the Parameters' lock order, so it can be taken along with theirs."""

    __slots__ = ()

    def __init__(self) -> None:
        super().__init__((), np.dtype(object))

    def __reduce__(self) -> tuple[type["Guard"], tuple[()]]:
        return Guard, ()


class Slot:
    """A Parameter and its history, which its lock guards and a step replaces whole."""

    __slots__ = ("history", "parameter")

    def __init__(self, parameter: Parameter, history: History | None = None) -> None:
        self.parameter, self.history = parameter, history or (0, {})

    def lent(self) -> History:
        """Needs the Parameter's lock. The history, in views that no later step writes through."""
        count, buffers = self.history
        if isinstance(self.parameter, Table):
            self.parameter._lent()  # Updates under way must end first.
        return count, {name: read_only(array) for name, array in buffers.items()}


class Group(MutableMapping[str, Any]):
    """An entry of `param_groups`. A setting holds from the next step."""

    def __init__(self, parameters: Sequence[Parameter], settings: Settings, guard: Guard) -> None:
        self._slots = tuple(map(Slot, parameters))
        self._guard = guard
        # Replaced under the guard and never changed, so a step can read it without a lock.
        self._settings = checked(settings)

    def __getitem__(self, key: str) -> Any:
        if key == "params":
            return tuple(slot.parameter for slot in self._slots)
        return guard(lambda: self._settings[key])

    def __setitem__(self, key: str, value: object) -> None:
        if key == "params":
            raise TypeError("A group's Parameters are fixed; use add_param_group for more.")
        if key == "betas" and isinstance(value, Sequence):
            effect(lambda *betas: self._set(key, betas), *value)
        elif isinstance(value, Tensor):
            effect(lambda array: self._set(key, array.item()), value)
        else:
            effect(partial(self._set, key, value))

    def _set(self, key: str, value: object) -> None:
        with self._guard.lock:
            self._settings = {**self._settings, **checked({key: value})}

    def __delitem__(self, key: str) -> None:
        raise TypeError(f"A group's settings can be changed but not removed, as {key!r} was.")

    def __iter__(self) -> Iterator[str]:
        return iter(("params", *self._settings))

    def __len__(self) -> int:
        return 1 + len(self._settings)

    def __repr__(self) -> str:
        return repr({"params": f"<{len(self._slots)} Parameters>", **self._settings})

    def __getstate__(self) -> dict[str, Any]:
        slots = [
            (x.parameter, with_leaves_locked([x.parameter._node], x.lent)) for x in self._slots
        ]
        return {"_slots": slots, "_settings": self._settings}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        # Commit a0170d9 stored the Slots themselves. The optimizer gives its groups one guard.
        self._slots = tuple(x if isinstance(x, Slot) else Slot(*x) for x in state["_slots"])
        for slot in self._slots:
            count, buffers = slot.history
            slot.history = count, {name: with_shared_dtype(x) for name, x in buffers.items()}
        self._guard, self._settings = Guard(), state["_settings"]


def buffer_dtype(weight: Array | Tensor) -> DType:
    """The dtype of its running arrays. float16 cannot hold the squares of ordinary gradients."""
    return weight.dtype if weight.dtype.itemsize > 2 else np.dtype(np.float32)


def fitted_buffer(buffer: Array | None, weight: Tensor, start: float) -> Array:
    """A running array in the dtype that the weight needs, or a new one."""
    if buffer is None:
        both_parts = 1 + 1j if weight.dtype.kind == "c" else 1
        return np.full(weight.shape, start * both_parts, buffer_dtype(weight))
    if buffer.shape != weight.shape:
        raise ValueError(
            f"A Parameter changed shape from {buffer.shape} to {weight.shape} since the last "
            "step. Make a new optimizer for it."
        )
    return buffer.astype(buffer_dtype(weight))


def transposed_state(
    state_dict: Mapping[str, Any], groups: Sequence[Group], layout: Layout | None
) -> dict[str, Any]:
    """An optimizer's state, from our layout to PyTorch's or back. It is validated later.

    Without a `layout`, only what is known to be PyTorch's is transposed.
    """
    state = dict(state_dict.get("state", {}))
    for group, saved in zip(groups, state_dict.get("param_groups", ()), strict=False):
        for slot, index in zip(group._slots, saved["params"], strict=False):
            for key, x in (arrays := state.get(index, {})).items():
                name = f"the {key} of Parameter {index}"
                if np.ndim(x) == 2 and needs_transposing(name, x, arrays, slot.parameter, layout):
                    state[index] = {**state[index], key: as_foreign(as_array(x).T)}
    return {key: state if key == "state" else value for key, value in state_dict.items()}


def checked(settings: Settings) -> dict[str, Any]:
    """A copy whose numbers are in range and are Python floats, so that float32 stays float32."""
    result = dict(settings)
    for key in _LIMITS.keys() & result.keys():
        result[key] = number(key, result[key], _LIMITS[key])
    if "betas" in result:
        if np.shape(betas := result["betas"]) != (2,):
            raise ValueError(f"betas must be two numbers, not {betas!r}.")
        result["betas"] = tuple(number("each of betas", beta, 1.0) for beta in betas)
    return result


def number(name: str, value: Any, limit: float = math.inf) -> float:
    if type(value) is not float and (np.ndim(value) or np.asarray(value).dtype.kind not in "iuf"):
        raise TypeError(f"{name} must be a real number, not {value!r}.")
    if not 0 <= value < limit:
        bound = "finite" if limit == math.inf else f"below {limit:g}"
        raise ValueError(f"{name} must be at least 0 and {bound}, not {value}.")
    return float(value)


def listed(params: Params) -> list[Any]:
    """One Parameter, an iterable of them or a dict of them, as a list."""
    if isinstance(params, Tensor | np.ndarray):
        return [params]
    if hasattr(params, "parameters") or callable(params):
        raise TypeError("Pass `model.parameters()`, not the model or its method.")
    if isinstance(params, set | frozenset):
        raise TypeError("Pass Parameters in a list: a set's order changes from run to run.")
    return list(params.values() if isinstance(params, Mapping) else params)
