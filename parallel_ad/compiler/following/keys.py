"""Makes hashable keys of Operations' settings. Equal keys mean that a recording can be reused."""

from collections.abc import Hashable, Iterable
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from parallel_ad.core.exposure import checksum
from parallel_ad.ir.graph import Graph, Literal, Var
from parallel_ad.native import extension, twin

_AS_THEY_ARE = frozenset({int, str, bytes, type(None), type(...), type})
_DEEPEST = 16


def key_of(value: object, depth: int = _DEEPEST) -> Hashable:
    """An unknown object goes by its id, so whoever keeps the key must keep the value too."""
    kind: Any = type(value)
    if kind in _AS_THEY_ARE:
        return value
    if kind is float or kind is bool or kind is complex or kind is slice:
        return kind, repr(value)  # Unlike the value, its text tells -0.0 from 0.0.
    if isinstance(value, Graph):
        return value.derived("key", partial(_key_of_graph, value))
    if issubclass(kind, np.generic | np.ndarray) and not value.dtype.hasobject:  # type: ignore[attr-defined]
        array = np.asarray(value, order="C")
        return kind, array.shape, array.dtype, checksum(array) if array.ndim else array.tobytes()
    if isinstance(value, np.dtype):
        return kind, value
    if not depth or (parts := _parts_of(value)) is None:
        return object, id(value)
    return kind, *[key_of(part, depth - 1) for part in parts]


# The C takes the common kinds of value itself, and passes the rest to the definition above.
extension.use_keys(key_of)
key_of = twin(key_of)


def _parts_of(value: object) -> Iterable[object] | None:
    if isinstance(value, tuple | list | range):
        return value
    if type(value) is dict:
        return value.items()
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, FunctionType) and value.__module__.startswith("parallel_ad."):
        if value.__closure__ is None and "<" not in value.__qualname__:
            return None
        # The library makes a new closure for each call, and never changes what that holds.
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return id(value.__code__), value.__defaults__, *[x for x in cells if x is not value]
    return [value._key()] if hasattr(type(value), "_key") else None  # type: ignore[attr-defined]


def _key_of_graph(graph: Graph) -> Hashable:
    made = [*graph.inputs, *(y for step in graph.steps for y in step.outputs)]
    numbers = {var: k for k, var in enumerate(made)}

    def names(variables: Iterable[Var]) -> Hashable:
        return tuple(
            [(key_of(x.value),) if isinstance(x, Literal) else numbers[x] for x in variables]
        )

    steps = [
        (x.kind, (x.settings and key_of(x.settings)) or None, names(x.inputs)) for x in graph.steps
    ]
    layouts = [(var.shape, var.dtype) for var in made]
    return _Hashed((tuple(layouts), tuple(steps), names(graph.outputs)))


class _Hashed:
    """A tuple that is hashed once, however often the Graphs around it are."""

    __slots__ = ("_hash", "_parts")

    def __init__(self, parts: tuple[object, ...]) -> None:
        self._parts, self._hash = parts, hash(parts)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return type(other) is _Hashed and self._parts == other._parts
