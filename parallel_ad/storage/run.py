"""Everything that a training run carries from step to step, read or replaced at one instant."""

import threading
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from operator import call
from time import monotonic, sleep
from typing import Any, TypeAlias, TypeVar

import numpy as np

from parallel_ad import trees
from parallel_ad.arrays import Array
from parallel_ad.core.node import Leaf, with_leaves_locked
from parallel_ad.core.tensor import not_replayed
from parallel_ad.nn.attributes import SCALARS, items_of
from parallel_ad.nn.module import Module
from parallel_ad.nn.state import Buffer, State, as_buffer, checked_state, guards_of
from parallel_ad.optim.optimizer import Optimizer
from parallel_ad.optim.schedule import Schedule
from parallel_ad.state.iterations import Assignment, StepRecord
from parallel_ad.state.randomness import default_generator, state_of
from parallel_ad.storage import attributes
from parallel_ad.storage.attributes import Store, rewinding
from parallel_ad.storage.loader import DataLoader

T = TypeVar("T")
Model: TypeAlias = Module | Mapping[str, Any] | Sequence[Any]
Optimizers: TypeAlias = Optimizer | Sequence[Optimizer] | None
Schedules: TypeAlias = Schedule | Sequence[Schedule] | None
Loaders: TypeAlias = DataLoader | Sequence[DataLoader] | None
Generators: TypeAlias = Mapping[str, np.random.Generator] | None

_PATIENCE = 5.0  # Seconds to wait for another thread to step its schedule.


class _UnfinishedIterationError(RuntimeError):
    """Another thread is partway through an iteration, and its step cannot be taken back."""


class Run:
    """A model and what trains it. Its state is a JSON record, and arrays that are named
    "model.<name>", "attribute<k>.<name>" and "optimizer<k>.<name>.<buffer>"."""

    def __init__(
        self,
        model: Model,
        optimizer: Optimizers,
        scheduler: Schedules,
        generators: Generators,
        loader: Loaders = None,
    ) -> None:
        not_replayed("saves, loads or broadcasts a model")
        self._model = model
        self.tensors: dict[str, State] = {}
        self._modules: dict[str, Module] = {}  # By the prefix of their attributes' names.
        for name, part in _parts(model, "", trees.MAX_DEPTH):
            if isinstance(part, Module):
                self._modules[name] = part
            elif self.tensors.setdefault(name, part) is not part:
                raise ValueError(f"Two parts of the model are named {name!r}; rename one.")
        if generators is not None and not (
            isinstance(generators, Mapping)
            and all(isinstance(g, np.random.Generator) for g in generators.values())
        ):
            raise TypeError('generators must be a dict like {"data": np.random.default_rng(0)}.')
        self._generators = {str(name): value for name, value in (generators or {}).items()}
        self._optimizers: list[Optimizer] = _several("optimizer", optimizer, Optimizer)
        self._schedules: list[Schedule] = _several("scheduler", scheduler, Schedule)
        self._loaders: list[DataLoader] = _several("loader", loader, DataLoader)
        if any(schedule.optimizer not in self._optimizers for schedule in self._schedules):
            raise ValueError("A scheduler's rates are kept in its optimizer; pass that too.")
        self._names = {id(tensor): name for name, tensor in reversed(self.tensors.items())}
        self._passed = len(self._optimizers), len(self._schedules)
        #: The names of the model's own optimizers and schedules, by their ids.
        self._held: dict[int, str] = {}
        for name, held in _held_by(self._modules):
            trainer = held.optimizer if isinstance(held, Schedule) else held
            # An optimizer that trains other Parameters too belongs to a larger model.
            if all(id(slot.parameter) in self._names for slot in trainer._slots()):
                self._held.setdefault(id(held), name)
                self._held.setdefault(id(trainer), f"{name}.optimizer")
                if trainer not in self._optimizers:
                    self._optimizers.append(trainer)
                if isinstance(held, Schedule) and held not in self._schedules:
                    self._schedules.append(held)

    def capture(self) -> tuple[dict[str, Array], dict[str, Any]]:
        """The arrays, which nothing will write to, and a record of the rest that suits JSON."""
        _as_one_module(self._model).parameters()  # Raises for weights that would be left out.
        # Before the locks are taken, since reading a Tensor may need them.
        plain, record = attributes.capture(self._modules)
        loaders = [{"kind": "DataLoader", "state": x.state_dict()} for x in self._loaders]
        arrays, rest = self._state_between_iterations()
        return arrays | plain, rest | {"attributes": record, "loaders": loaders}

    def restore(
        self, arrays: Mapping[str, Array], record: Mapping[str, Any], random_state: bool = True
    ) -> None:
        """Check everything, and only then replace everything."""
        weights = {k.removeprefix("model."): x for k, x in arrays.items() if k.startswith("model.")}
        stores = self._filling_buffers(weights)
        pairs, _ = checked_state(self.tensors, weights, layout="native")
        swaps: list[Assignment] = [(tensor, "_data", array) for tensor, array in pairs]
        optimizers = self._paired(self._optimizers, self._passed[0], record, "optimizers")
        for k, optimizer, saved in optimizers:
            names = self._trained_by(optimizer)
            if saved["parameters"] != names:
                raise ValueError(
                    "The saved optimizer trained other Parameters, or had them in another order: "
                    f"{_first_difference(saved['parameters'], names)}."
                )
            state = {
                index: {"step": entry["step"]}
                | {key: arrays[f"optimizer{k}.{name}.{key}"] for key in entry["buffers"]}
                for index, (name, entry) in enumerate(zip(names, saved["state"], strict=True))
            }
            swaps += optimizer._restoring({"state": state, "param_groups": saved["param_groups"]})
        schedules = self._paired(self._schedules, self._passed[1], record, "schedulers")
        for _, schedule, saved in schedules:
            swaps.append((schedule, "_progress", schedule._progress_in(saved["state"])))
        if record.keys().isdisjoint(("attributes", "loaders")):
            stores += self._earlier_generators(record["generators"])
            record = {**record, "loaders": []}
        else:
            stores += attributes.restoring(self._modules, arrays, record["attributes"])
        for _, loader, saved in self._paired(self._loaders, len(self._loaders), record, "loaders"):
            stores += loader._restoring(saved["state"])
        if random_state:
            stores.append(rewinding(default_generator(), record["default_generator"], "default"))
        for name, generator in self._generators.items():
            if name not in record["generators"]:
                raise ValueError(
                    f"No generator was saved as {name!r}, only {list(record['generators'])}."
                )
            stores.append(rewinding(generator, record["generators"][name], name))
        stores += [partial(setattr, *swap) for swap in swaps]
        # One C call, so that an interrupt finds all of them made or none.
        with_leaves_locked(self._locks(), lambda: deque(map(call, stores), maxlen=0))

    def _paired(
        self, ours: Sequence[T], passed: int, record: Mapping[str, Any], key: str
    ) -> list[tuple[int, T, Any]]:
        """Each object with the number and the entry of its saved state.

        The first `passed` are matched by position, and the model's own by name.
        """
        entries = record[key]
        kinds = [type(x).__name__ for x in ours[:passed]]
        saved_kinds = [x["kind"] for x in entries if x.get("passed", True)]
        named = {x["attribute"]: k for k, x in enumerate(entries) if "attribute" in x}
        numbers = [named.get(self._held.get(id(x))) for x in ours]
        if None in numbers[:passed]:
            if kinds != saved_kinds:
                raise ValueError(f"The saved {key} are {saved_kinds}, but these are {kinds}.")
            numbers[:passed] = range(passed)
        pairs = [(k, x, entries[k]) for k, x in zip(numbers, ours, strict=True) if k is not None]
        for _, x, saved in pairs:
            if saved["kind"] != type(x).__name__:
                raise ValueError(
                    f"{saved['attribute']!r} was saved as {saved['kind']}, and is "
                    f"{type(x).__name__} here."
                )
        return pairs

    def _label(self, part: object, passed: bool) -> dict[str, Any]:
        """The fields by which `_paired` matches a saved optimizer or schedule."""
        name = {"attribute": self._held[id(part)]} if id(part) in self._held else {}
        return {"kind": type(part).__name__} | name | ({} if passed else {"passed": False})

    def _earlier_generators(self, saved: Mapping[str, Any]) -> list[Store]:
        """Files of commit a0170d9 hold no attributes but generators, listed with the user's."""
        return [
            rewinding(value, saved[name], name)
            for prefix, module in self._modules.items()
            for key, value in module._attributes().items()
            if (name := f"model.{prefix}{key.lstrip('_')}") in saved
            and isinstance(value, np.random.Generator)
            and value is not default_generator()
        ]

    def _filling_buffers(self, weights: dict[str, Array]) -> list[Store]:
        """The stores for Buffers that are still None. Removes their arrays from `weights`."""
        return [
            partial(vars(module).__setitem__, key, as_buffer(weights.pop(prefix + key)))
            for prefix, module in self._modules.items()
            for key in module._empty_buffers
            if prefix + key in weights and vars(module).get(key) is None
        ]

    def _locks(self) -> list[Leaf]:
        locks = [lock for optimizer in self._optimizers for lock in optimizer._locks()]
        return guards_of(self.tensors.values()) + locks

    def _trained_by(self, optimizer: Optimizer) -> list[str]:
        parameters = [slot.parameter for slot in optimizer._slots()]
        if strays := [p.shape for p in parameters if id(p) not in self._names]:
            raise ValueError(
                f"The optimizer trains a Parameter of shape {strays[0]} that is not in the model. "
                'Pass them all, as in {"net": model, "scale": scale}.'
            )
        return [self._names[id(parameter)] for parameter in parameters]

    def _state_between_iterations(self) -> tuple[dict[str, Array], dict[str, Any]]:
        deadline = monotonic() + _PATIENCE
        while True:
            try:
                return with_leaves_locked(self._locks(), self._state)
            except _UnfinishedIterationError:
                if monotonic() > deadline:
                    raise
            sleep(0.001)

    def _state(self) -> tuple[dict[str, Array], dict[str, Any]]:
        step, earlier = self._last_whole_iteration()

        def value(owner: object, attribute: str) -> Any:
            return earlier.get((id(owner), attribute), getattr(owner, attribute))

        arrays = {f"model.{name}": value(tensor, "_data") for name, tensor in self.tensors.items()}
        optimizers = []
        for k, optimizer in enumerate(self._optimizers):
            names, state = self._trained_by(optimizer), []
            for name, slot in zip(names, optimizer._slots(), strict=True):
                count, buffers = earlier.get((id(slot), "history")) or slot.lent()
                arrays |= {f"optimizer{k}.{name}.{key}": array for key, array in buffers.items()}
                state.append({"step": count, "buffers": list(buffers)})
            settings = [value(group, "_settings") for group in optimizer.param_groups]
            groups = optimizer._described(settings)
            entry = {"parameters": names, "state": state, "param_groups": groups}
            optimizers.append(self._label(optimizer, k < self._passed[0]) | entry)
        return arrays, {
            "optimizers": optimizers,
            "schedulers": [
                self._label(x, k < self._passed[1]) | {"state": value(x, "_progress")}
                for k, x in enumerate(self._schedules)
            ],
            "default_generator": step.random_state if step else state_of(default_generator()),
            "generators": {name: state_of(g) for name, g in self._generators.items()},
        }

    def _last_whole_iteration(self) -> tuple[StepRecord | None, dict[tuple[int, str], Any]]:
        """If another thread trains: the step of its last whole iteration, and the values that it
        has replaced since, by owner's id and attribute. state/iterations.py gives the rule."""
        step = max(filter(None, (x._latest_step for x in self._optimizers)), default=None)
        trainers = {x.native_id for x in threading.enumerate()} - {threading.get_native_id()}
        if step is not None:  # Before the first step, any other thread may be training.
            trainers &= {step.thread}
        if not (self._optimizers and trainers):
            return None, {}
        waiting = [x.optimizer for x in self._schedules if x.optimizer._is_due(x._key)]
        if not all(optimizer._undo_log for optimizer in waiting):
            raise _UnfinishedIterationError(
                "Another thread has stepped a sparse table, which cannot be taken back, and has "
                "not stepped the schedule since. Save from that thread, or step the schedule first."
            )
        earlier = {}
        if waiting and len(self._optimizers) == 1:  # Nothing groups the steps of several.
            earlier = waiting[0]._before_latest_step()
            step = earlier.get((id(waiting[0]), "_latest_step"), step)
        for x in self.tensors.values():
            if isinstance(x, Buffer) and x._updates.are_undone(x._data, trainers, step):
                earlier[id(x), "_data"] = x._updates.before
        return step, earlier


def _parts(model: object, prefix: str, depth: int) -> Iterator[tuple[str, Module | State]]:
    """The Parameters and Buffers by dotted name, and the Modules by the prefix of theirs."""
    if not depth:
        raise ValueError(f"The model nests more than {trees.MAX_DEPTH} deep, or contains itself.")
    if isinstance(model, Module):
        yield from ((prefix + name, x) for name, x in model._named_state(whole=False).items())
        for path, module in model.named_modules():
            yield f"{prefix}{path}." if path else prefix, module
    elif isinstance(model, Mapping | list | tuple):
        for key, part in model.items() if isinstance(model, Mapping) else enumerate(model):
            if isinstance(part, State):
                yield f"{prefix}{key}", part
            else:
                yield from _parts(part, f"{prefix}{key}.", depth - 1)
    else:
        raise TypeError(
            "A model is a Module, or a dict or list of Parameters and Modules, but "
            f"{repr(prefix[:-1]) if prefix else 'this'} is {type(model).__name__}. "
            "For plain arrays, use pad.save and pad.load."
        )


def _held_by(modules: Mapping[str, Module]) -> Iterator[tuple[str, Optimizer | Schedule]]:
    """The optimizers and schedules in attributes, and in the containers there."""
    for prefix, module in modules.items():
        for key, value in module._attributes().items():
            if isinstance(value, Optimizer | Schedule):
                yield prefix + key, value
            elif isinstance(value, list | tuple | dict):
                for place, item in items_of(value):
                    if type(item) not in SCALARS and isinstance(item, Optimizer | Schedule):
                        yield f"{prefix}{key}.{place}", item


def _as_one_module(model: Model) -> Module:
    if isinstance(model, Module):
        return model
    whole = Module()
    vars(whole)["model"] = dict(model) if isinstance(model, Mapping) else model
    return whole


def _several(name: str, given: object, kind: type) -> list[Any]:
    items = [] if given is None else list(given) if isinstance(given, list | tuple) else [given]
    for item in items:
        if not isinstance(item, kind):
            raise TypeError(f"{name} must be a {kind.__name__}, not {type(item).__name__}.")
    return items


def _first_difference(saved: Sequence[str], ours: Sequence[str]) -> str:
    for theirs, mine in zip(saved, ours, strict=False):
        if theirs != mine:
            return f"{theirs!r} where this one has {mine!r}"
    return f"{len(saved)} of them where this one has {len(ours)}"
