"""The containers that `jit` looks into, among a function's arguments and its results."""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from enum import Enum
from itertools import repeat
from operator import is_
from typing import Any

import numpy as np

from parallel_ad.core.ownership import are_held
from parallel_ad.core.tensor import Tensor
from parallel_ad.stand_ins.arrays import TracedFloat
from parallel_ad.stand_ins.containers import VIEWS, is_view, plain
from parallel_ad.stand_ins.instances import attributes_of, instance_with, is_instance, layout_of
from parallel_ad.trees import Structure

#: A longer or deeper container is an object like any other, whose items are not looked at.
MOST_ITEMS, DEEPEST = 10_000, 32
#: So is one with more scalars and nothing else, such as a history of losses.
MOST_SCALARS = 100
_BASES, _MAPPINGS = (tuple, list, dict), (dict, OrderedDict)
_PLAIN = frozenset({tuple, list, *_MAPPINGS, *VIEWS})
_SCALARS = frozenset({type(None), *np.ScalarType})
_DATA = (*_SCALARS, np.ndarray, np.dtype, Tensor, TracedFloat, Enum, range, slice)
#: Whether to look into a value.
Test = Callable[[Any], bool]


def is_container(value: Any) -> bool:
    kind = type(value)
    if kind not in _PLAIN and not (
        issubclass(kind, tuple) and hasattr(kind, "_fields") and not kind.__dictoffset__
    ):
        return is_instance(value)
    return len(value) <= MOST_SCALARS or (
        len(value) <= MOST_ITEMS and not _SCALARS.issuperset(map(type, items_of(value)))
    )


def _is_frozen(instance: Any) -> bool:
    return bool(instance.__class__.__dataclass_params__.frozen)


def in_arguments(value: Any) -> bool:
    """A mutable dataclass that holds more than data, as a trainer does, is one lasting object.

    Guards then compare only those of its attributes that the function names.
    """
    if not is_instance(value):
        return is_container(value)
    static = layout_of(value.__class__).static
    return _is_frozen(value) or all(
        name in static
        or isinstance(x, _DATA)
        or is_container(x)
        or (callable(x) and not hasattr(type(x), "named_parameters"))
        for name, x in attributes_of(value).items()
    )


def _lasting_in(holder: list[Any]) -> set[int]:
    """The ids of the dataclasses in a result that something else holds, and could change.

    A copy would not do for those. Nothing but `holder` may stand for the caller's reference.
    """
    found: set[int] = set()

    def visit(items: list[Any], is_shared: bool, depth: int) -> None:
        for item, is_held in zip(items, are_held(items, known=2), strict=True):
            if depth > DEEPEST or not is_container(item):
                continue
            is_held = is_held or is_shared or is_view(item)
            is_object = is_instance(item) and not (
                _is_frozen(item) and item.__class__.__dataclass_params__.eq
            )
            if is_held and is_object:
                found.add(id(item))
            elif id(item) not in within:
                within.add(id(item))
                visit(items_of(item), is_held, depth + 1)

    within: set[int] = set()
    visit(list(holder), False, 0)
    return found


def items_of(container: Any) -> list[Any]:
    if not isinstance(container, _BASES):
        return list(attributes_of(container).values())
    return list(container.values() if isinstance(container, dict) else container)


def flatten(
    tree: Any, leaves: list[Any], instances: list[Any] | None = None, within: tuple[int, ...] = ()
) -> Structure:
    """As in trees.py, but no attribute is static. The leaves are appended.

    `instances` is given for arguments, and gets the dataclasses among the containers.
    """
    test = is_container if instances is None else in_arguments
    if not test(tree) or id(tree) in within or len(within) > DEEPEST:
        leaves.append(tree)
        return None
    within, kind = (*within, id(tree)), tree.__class__
    if isinstance(tree, _BASES):
        keys, items = tuple(tree) if kind in _MAPPINGS else None, items_of(tree)
    else:
        keys, items = tuple(attributes := attributes_of(tree)), list(attributes.values())
        if instances is not None:
            instances.append(tree)
    return kind, keys, tuple([flatten(item, leaves, instances, within) for item in items])


def flatten_call(
    args: tuple[Any, ...], kwargs: dict[str, Any], instances: list[Any]
) -> tuple[list[Any], Structure]:
    """The leaves and the structure of `(args, kwargs)`. The dataclasses go to `instances`."""
    leaves: list[Any] = []
    is_nested = any(map(isinstance, args, repeat(_BASES))) or any(map(is_instance, args))
    if kwargs or len(args) > MOST_SCALARS or is_nested:
        return leaves, flatten((args, kwargs), leaves, instances)
    return list(args), (tuple, None, ((tuple, None, (None,) * len(args)), (dict, (), ())))


def like(container: Any, items: Iterable[Any]) -> Any:
    kind = container.__class__
    if not isinstance(container, _BASES):
        return instance_with(kind, zip(attributes_of(container), items, strict=False))
    if kind in _MAPPINGS:
        return kind(zip(list(container), items, strict=False))
    return kind(items) if kind in (tuple, list) else kind._make(items)


def _if_changed(container: Any, items: list[Any]) -> Any:
    if all(map(is_, items_of(container), items)):
        return plain(container) if type(container) in VIEWS else container
    return like(container, items)


def replaced(
    tree: Any,
    replace: Callable[[Any], Any],
    rebuild: Callable[[Any, list[Any]], Any] = _if_changed,
    test: Test = is_container,
    within: tuple[int, ...] = (),
) -> Any:
    """With each leaf replaced. `rebuild` gets each container, and its new items."""
    if not test(tree) or id(tree) in within or len(within) > DEEPEST:
        return replace(tree)
    within = *within, id(tree)
    items = [replaced(item, replace, rebuild, test, within) for item in items_of(tree)]
    return rebuild(tree, items)


class SharedDataclass:
    """In the outline of a result, a leaf for a dataclass that must come back itself."""

    def __init__(self, instance: Any) -> None:
        self.instance = instance._original if is_view(instance) else instance


def outline_of(holder: list[Any], replace: Callable[[Any], Any]) -> Any:
    """The result that `holder` has, with its leaves replaced. It is taken out of `holder`."""
    lasting = _lasting_in(holder)
    return replaced(
        holder.pop(),
        lambda x: replace(SharedDataclass(x) if id(x) in lasting else x),
        test=lambda x: id(x) not in lasting and is_container(x),
    )
