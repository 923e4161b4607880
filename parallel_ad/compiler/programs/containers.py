"""The containers that `jit` looks into, among a function's arguments and its results."""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from itertools import repeat
from operator import is_
from typing import Any

import numpy as np

from parallel_ad.stand_ins.containers import VIEWS, plain
from parallel_ad.trees import Structure

#: A longer or deeper container is an object like any other, whose items are not looked at.
MOST_ITEMS, DEEPEST = 10_000, 32
#: So is one with more scalars and nothing else, such as a history of losses.
MOST_SCALARS = 100
_BASES, _MAPPINGS = (tuple, list, dict), (dict, OrderedDict)
_PLAIN = frozenset({tuple, list, *_MAPPINGS, *VIEWS})
_SCALARS = frozenset({type(None), *np.ScalarType})


def _is_container(value: Any) -> bool:
    kind = type(value)
    if kind not in _PLAIN and not (
        issubclass(kind, tuple) and hasattr(kind, "_fields") and not kind.__dictoffset__
    ):
        return False
    return len(value) <= MOST_SCALARS or (
        len(value) <= MOST_ITEMS and not _SCALARS.issuperset(map(type, items_of(value)))
    )


def items_of(container: Any) -> list[Any]:
    return list(container.values() if isinstance(container, dict) else container)


def flatten(tree: Any, leaves: list[Any], within: tuple[int, ...] = ()) -> Structure:
    """As in trees.py. The leaves are appended."""
    if not _is_container(tree) or id(tree) in within or len(within) > DEEPEST:
        leaves.append(tree)
        return None
    within, kind = (*within, id(tree)), tree.__class__
    keys = tuple(tree) if kind in _MAPPINGS else None
    return kind, keys, tuple([flatten(item, leaves, within) for item in items_of(tree)])


def flatten_call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[list[Any], Structure]:
    """The leaves and the structure of `(args, kwargs)`."""
    leaves: list[Any] = []
    if kwargs or len(args) > MOST_SCALARS or any(map(isinstance, args, repeat(_BASES))):
        return leaves, flatten((args, kwargs), leaves)
    return list(args), (tuple, None, ((tuple, None, (None,) * len(args)), (dict, (), ())))


def like(container: Any, items: Iterable[Any]) -> Any:
    kind = container.__class__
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
    within: tuple[int, ...] = (),
) -> Any:
    """With each leaf replaced. `rebuild` gets each container, and its new items."""
    if not _is_container(tree) or id(tree) in within or len(within) > DEEPEST:
        return replace(tree)
    within = *within, id(tree)
    return rebuild(tree, [replaced(item, replace, rebuild, within) for item in items_of(tree)])
