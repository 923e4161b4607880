"""What a traced function left in Python's objects, as results that each replay stores again."""

import operator
import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from parallel_ad.compiler.cache.choices import is_array
from parallel_ad.compiler.cache.places import MISSING, Place
from parallel_ad.compiler.cache.survey import Finding
from parallel_ad.graph import trees
from parallel_ad.graph.effects import Stateful
from parallel_ad.graph.tensor import Tensor

#: Takes a call's arguments, and the value to store.
Store = Callable[[Sequence[Any], Any], object]


class Unreplayable(Exception):
    """The function must run eagerly. The message goes after "because"."""


class _Result(NamedTuple):
    number: int
    convert: Callable[[Any], Any]


class Writes:
    def __init__(self) -> None:
        self._writes: list[tuple[Store, trees.Structure, list[Any]]] = []

    def __bool__(self) -> bool:
        return bool(self._writes)

    def add(self, name: str, store: Store, value: Any, old: Any, results: list[Any]) -> None:
        """Have replays store `value` where `old` was. Its arrays are appended to `results`."""
        leaves, structure = trees.flatten(value)
        olds, old_structure = trees.flatten(old)
        befores = olds if old_structure == structure else repeat(None)
        for k, (leaf, before) in enumerate(zip(leaves, befores, strict=False)):
            if is_traced(leaf) or is_array(leaf):
                leaves[k] = _Result(len(results), _conversion(leaf, before))
                results.append(leaf)
            elif holds_traced(getattr(leaf, "__dict__", {}).values()):
                raise Unreplayable(f"it keeps arrays in a new {type(leaf).__name__} at `{name}`")
        self._writes.append((store, structure, leaves))

    def make(self, arguments: Sequence[Any], results: Sequence[Any]) -> None:
        for store, structure, leaves in self._writes:
            values = [x.convert(results[x.number]) if type(x) is _Result else x for x in leaves]
            store(arguments, trees.unflatten(structure, values))


def is_traced(value: Any) -> bool:
    return issubclass(type(value), Tensor) and value._slot is not None


def holds_traced(values: Iterable[Any]) -> bool:
    return any(map(is_traced, trees.flatten(list(values))[0]))


def _conversion(leaf: Any, before: Any) -> Callable[[Any], Any]:
    """A replay gives arrays, where eager mode may have kept a Tensor or a Python number."""
    if type(leaf) is np.ndarray:
        return np.asarray
    if isinstance(before, Tensor) or leaf._node is not None:
        return _as_tensor
    if type(before) in (int, float, complex) and not leaf.shape and leaf.dtype.char in "ldD":
        return operator.methodcaller("item")
    return np.asarray if type(before) is np.ndarray else _unchanged


def _as_tensor(result: Any) -> Tensor:
    return result if isinstance(result, Tensor) else Tensor(result)


def _unchanged(result: Any) -> Any:
    return result


def assigning(finding: Finding) -> Store:
    module = None if finding.module is None else weakref.ref(finding.module)
    return partial(_assign, finding.place, module)


def _assign(place: Place, module: "weakref.ref[Stateful] | None", _: object, value: Any) -> None:
    if module is not None and value is not MISSING and (owner := module()) is not None:
        owner._keep(place.key, value)
    else:
        place.set(value)


def extending(target: list[Any]) -> Store:
    return lambda _, values: target.extend(values)


def overwriting(target: Any) -> Store:
    return lambda _, value: target.__setitem__(..., value)


def overwriting_argument(position: int) -> Store:
    return lambda arguments, value: arguments[position].__setitem__(..., value)
