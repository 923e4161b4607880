"""What must be equal for two calls to share a replay."""

from collections.abc import Container, Hashable
from typing import Any, NamedTuple

import numpy as np

from parallel_ad.compiler.programs import containers
from parallel_ad.core.mode import current_mode
from parallel_ad.core.pending import Pending
from parallel_ad.core.tensor import Tensor, settled
from parallel_ad.observation import Observation
from parallel_ad.trees import Structure

_BY_VALUE = frozenset({type(None), bool, int, str, bytes})


class Identical(int):
    """In a key, an object's id. Whoever keeps the key must hold or watch the object."""


class CallSignature(NamedTuple):
    #: The leaves of the positional and the keyword arguments, and then the dataclasses around them.
    arguments: list[Any]
    structure: Structure
    #: The structure, whether a graph is recorded, and then an entry for each argument.
    key: tuple[Hashable, ...]
    #: The shapes and dtypes of those that are arrays or Tensors.
    layouts: tuple[tuple[tuple[int, ...], np.dtype[Any]], ...]
    #: Those dataclasses.
    instances: list[Any]

    def objects(self) -> list[Any]:
        """The arguments that go by their identity, and the classes of the dataclasses."""
        pairs = zip(self.arguments, self.key[2:], strict=True)
        return [*(x for x, k in pairs if type(k) is Identical), *map(type, self.instances)]

    def may_tell_instances_apart(self, seen: Observation) -> bool:
        """Whether the function could tell a dataclass from another with the same attributes."""
        kinds: list[Any] = [type(x) for x in self.instances]
        return any(
            seen.reached(id) or kinds.count(kind) > 1 or seen.reached_one_of(kind)
            for kind in kinds
            if kind.__eq__ is object.__eq__ or seen.tests_identity
        )

    def replaceable(self) -> list[int]:
        """The positions of the arrays and Tensors, which go by their layout."""
        return [k for k, x in enumerate(self.arguments) if type(x) in (np.ndarray, Tensor, Pending)]

    def floats(self) -> dict[int, Hashable]:
        """By their positions, the entries of the Python floats."""
        return {k: self.key[2 + k] for k, x in enumerate(self.arguments) if type(x) is float}

    @property
    def has_open_floats(self) -> bool:
        return any(entry is float for entry in self.key)

    def with_any_floats(self, positions: Container[int]) -> "CallSignature":
        key = [float if k in positions else entry for k, entry in enumerate(self.key, -2)]
        return self._replace(key=tuple(key))

    def tensors(self) -> dict[int, int]:
        """By id, the positions of the Tensors that any other like them may replace."""
        return {id(x): k for k, x in enumerate(self.arguments) if type(x) in (Tensor, Pending)}


def signature_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> CallSignature:
    instances: list[Any] = []
    arguments, structure = containers.flatten_call(args, kwargs, instances)
    key: list[Hashable] = [structure, current_mode().recording]
    layouts = []
    entry: Any
    for position, x in enumerate(arguments):
        if hasattr(kind := type(x), "_settled"):
            kind = type(x := settled(x))
            arguments[position] = x
        if kind is np.ndarray and x.dtype.kind in "biufc":
            layouts.append(entry := (x.shape, x.dtype))
        elif kind in _BY_VALUE:
            entry = kind, x
        elif kind is float or kind is complex:
            entry = kind, repr(x)  # Unlike the value, its text tells -0.0 from 0.0.
        elif kind is Tensor or kind is Pending:
            layouts.append((x.shape, x.dtype))
            entry = Tensor, x.shape, x.dtype, x._node is None or (x._node.frozen and "frozen")
        elif issubclass(kind, np.generic) and x.dtype.kind in "biufc":
            entry = kind
        else:
            entry = Identical(id(x))
        key.append(entry)
    if instances:
        arguments += instances
        key += map(type, instances)
    return CallSignature(arguments, structure, tuple(key), tuple(layouts), instances)
