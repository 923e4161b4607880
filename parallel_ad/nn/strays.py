"""Strays: layers and weights that a Module holds outside attributes, lists, tuples and dicts.

Counting them as members would be a guess: a set has no order to name them by, and a helper object
may hold another model. Leaving them out would leave them untrained. So they are reported.
"""

import functools
import sys
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from types import FunctionType, MappingProxyType, MethodType
from typing import Any, NamedTuple

import numpy as np

from parallel_ad.core.tensor import Tensor
from parallel_ad.nn.attributes import (
    CONTAINERS,
    HOLDERS,
    SCALARS,
    WAY_OUT,
    attributes_of,
    is_of_pytorch,
    package_of,
    slots_of,
)
from parallel_ad.nn.state import State

_FUNCTIONS = (FunctionType, MethodType, functools.partial)


class Searched:
    """The base of Module, by which this file knows one without importing it."""


class Stray(NamedTuple):
    member: Any  # A Module or a Tensor, of ours or of PyTorch's.
    name: str  # Of the attribute or item that leads to it.
    holder: object  # The value of that attribute or item.
    in_function: bool

    def follows_mode(self) -> bool:
        """Whether `train` and `eval` reach it. A model that a function calls has its own mode."""
        is_layer = hasattr(type(self.member), "modules")
        return is_layer and not (self.in_function and self._weights())

    def refuse(self, model: object, known: Container[int]) -> None:
        """Raise if it has weights that `model`, whose members' ids are `known`, would leave out."""
        # A function may call a frozen model that is not part of this one.
        if not any(
            id(weight) not in known and (weight.requires_grad or not self.in_function)
            for weight in self._weights()
        ):
            return
        what, holder = type(self.member).__name__, type(self.holder).__name__
        place = "on its class or in a slot" if self.holder is self.member else f"in a {holder}"
        found = f"a {what} at {self.name!r}, {place}"
        remedy = "Assign it to an attribute, itself or within Modules, lists, tuples and dicts"
        if is_of_pytorch(self.member):
            found, remedy = f"PyTorch's {what} at {self.name!r}", "Replace it with pad.nn's"
        raise TypeError(
            f"{type(model).__name__} holds {found}, so it would be neither trained nor saved. "
            f"{remedy}, {WAY_OUT}"
        )

    def _weights(self) -> list[Any]:
        member = self.member
        if isinstance(member, Tensor):
            return [member] if isinstance(member, State) else []
        if is_of_pytorch(member):
            is_layer = hasattr(member, "modules")
            return [*member.parameters(), *member.buffers()] if is_layer else [member]
        return list(member._named_state(whole=False).values())


def beside_attributes(module: Any) -> list[tuple[str, object]]:
    """What the user's class keeps for a Module outside its `__dict__`: in slots, or on itself."""
    shared = [
        (name, value)
        for base in type(module).__mro__[:-1]
        if package_of(base) != "parallel_ad"
        for name, value in list(vars(base).items())
        if not (name.startswith("__") or hasattr(type(value), "__get__") or name in vars(module))
    ]
    return [
        (name, value)
        for name, value in (*shared, *slots_of(module).items())
        if type(value) not in SCALARS and name not in module.excluded_attributes
    ]


def strays_in(others: Iterable[tuple[str, object]], known: Container[int]) -> Iterator[Stray]:
    """The strays that the named values lead to, but not through objects whose ids are `known`."""
    return (Stray(*found) for found in _reached(others, known) if _is_member(found[0]))


def reached_from(value: object) -> Iterator[object]:
    """The value and all that it leads to, up to any layers and Tensors."""
    return (found[0] for found in _reached([("", value)], ()))


def _is_member(value: object) -> bool:
    return issubclass(type(value), Searched | Tensor) or is_of_pytorch(value)


def _reached(
    others: Iterable[tuple[str, object]], known: Container[int]
) -> Iterator[tuple[object, str, object, bool]]:
    seen: dict[int, object] = {}
    for name, holder in others:
        pending = [(holder, False)]
        while pending:
            value, in_function = pending.pop()
            if id(value) in known or id(value) in seen:
                continue
            seen[id(value)] = value
            yield value, name, holder, in_function
            if not _is_member(value):
                in_function |= type(value) in _FUNCTIONS or package_of(type(value)) == "parallel_ad"
                pending += [(x, in_function) for x in _contents(value) if type(x) not in SCALARS]


def _contents(value: Any) -> Iterable[object]:
    kind = type(value)  # Not `isinstance`, which a weak proxy would pass on to its object.
    if issubclass(kind, CONTAINERS):
        return [*value, *value.values()] if issubclass(kind, dict) else list(value)
    if kind is MappingProxyType:
        return list(value.values())
    if issubclass(kind, np.ndarray):
        return list(value.flat) if value.dtype == object else ()
    if kind is MethodType:
        return value.__self__, value.__func__
    if kind is functools.partial:
        return value.func, value.args, value.keywords
    if kind is FunctionType:
        contents = [value.__defaults__, value.__kwdefaults__]
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # The variable has no value yet.
                contents.append(cell.cell_contents)
        return contents
    if issubclass(kind, type):
        return ()
    package = package_of(kind)
    if package in sys.stdlib_module_names and not issubclass(kind, HOLDERS):
        return ()
    attributes = attributes_of(value)
    return [attributes.get("__wrapped__")] if package == "parallel_ad" else attributes.values()
