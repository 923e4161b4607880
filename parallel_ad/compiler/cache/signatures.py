"""Which arguments are a trace's inputs, and what must be equal for two calls to share a trace."""

import argparse
import inspect
import operator
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from parallel_ad.arrays import unmasked
from parallel_ad.compiler.cache import draws
from parallel_ad.compiler.cache.origins import is_users
from parallel_ad.compiler.cache.places import PLAIN
from parallel_ad.graph import trees
from parallel_ad.graph.mode import current_mode
from parallel_ad.graph.pieces import first_part
from parallel_ad.graph.tensor import Parameter, Tensor, escaped_trace
from parallel_ad.ops.sparse_products import is_scipy_sparse

_ONLY_ARRAYS = {np.ndarray}
_ARRAY_PROTOCOLS = ("__array__", "__array_interface__", "__array_struct__", "__dlpack__")
_layout_of = operator.attrgetter("shape", "dtype")


class Identical(int):
    """In a key, an object's id. Whoever keeps the key must hold or watch the object."""


class Call(NamedTuple):
    arguments: list[Any]
    structure: trees.Structure
    #: The positions of the inputs.
    traced: Sequence[int]
    #: The structure, whether a graph is recorded, and then an entry for each argument.
    key: tuple[Hashable, ...]


def analyse(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    arguments, structure = trees.flatten((args, kwargs))
    key: list[Any] = [structure, current_mode().recording]
    if set(map(type, arguments)) == _ONLY_ARRAYS:  # The loop below would show in a short step.
        key += map(_layout_of, arguments)
        return Call(arguments, structure, range(len(arguments)), tuple(key))
    traced = []
    for position, value in enumerate(arguments):
        entry, is_input = describe(value)
        if entry is None:
            arguments[position] = array = _foreign_array(value)
            entry = _layout_of(array)
        key.append(entry)
        if is_input:
            traced.append(position)
    return Call(arguments, structure, traced, tuple(key))


def describe(value: Any) -> tuple[Hashable, bool]:
    """An argument's entry in the key, and whether it is an input. None for a foreign array."""
    kind: Any = type(value)
    if kind is np.ndarray:
        return _layout_of(value), True
    if kind is float or kind is complex:
        return kind, True
    if isinstance(value, Parameter):
        return Identical(id(value)), False
    if isinstance(value, Tensor):
        if (part := first_part(value))._slot is not None and current_mode().tracer is None:
            raise escaped_trace()
        return (Tensor, value.shape, value.dtype, part._node is None), True
    if isinstance(value, np.ndarray | np.number | np.bool):
        if hasattr(value, "mask"):
            return None, True
        return (kind, value.shape, value.dtype), True
    if isinstance(value, PLAIN):
        return (kind, value), False
    if draws.is_random(value):
        return draws.signature_of(value), False
    if _is_foreign_array(value):
        return None, True
    if kind.__hash__ is object.__hash__ or is_scipy_sparse(value):
        return Identical(id(value)), False
    with suppress(TypeError):
        hash(value)
        return (kind, value), False
    if is_users(kind) or isinstance(value, SimpleNamespace | argparse.Namespace):
        return Identical(id(value)), False
    raise TypeError(
        f"jit cannot tell whether an argument of type {kind.__name__} has changed. Pass its arrays "
        "and numbers, in dicts, lists or tuples."
    )


def without_sizes(key: tuple[Hashable, ...]) -> int:
    """A hash that is equal for keys that differ only in the shapes of arrays."""

    def general(entry: Any) -> Hashable:
        if type(entry) is not tuple:
            return entry  # type: ignore[no-any-return]
        return tuple([len(part) if type(part) is tuple else part for part in entry])

    return hash((*key[:2], *map(general, key[2:])))


def _is_foreign_array(value: Any) -> bool:
    names = getattr(value, "__dict__", ())
    if any(name in names or hasattr(type(value), name) for name in _ARRAY_PROTOCOLS):
        return not isinstance(value, type)
    try:
        memoryview(value)
    except TypeError:
        return False
    return True


def _foreign_array(value: Any) -> Any:
    has_only_dlpack = hasattr(value, "__dlpack__") and not hasattr(value, "__array__")
    return np.from_dlpack(value) if has_only_dlpack else np.asarray(unmasked(value, "jit"))


def names_of(function: Callable[..., Any], call: Call) -> list[str]:
    """For each of the call's flat arguments, the name of the parameter that it is part of."""
    args, kwargs = trees.unflatten(call.structure, call.arguments)
    named = [(f"#{number + 1}", value) for number, value in enumerate(args)]
    with suppress(TypeError, ValueError):  # It may have no signature, or not fit this call.
        named = list(inspect.signature(function).bind_partial(*args).arguments.items())
    return [name for name, value in [*named, *kwargs.items()] for _ in trees.flatten(value)[0]]
