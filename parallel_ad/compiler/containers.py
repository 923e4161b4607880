"""The containers that `jit` looks into, among a function's arguments and its results."""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any

from parallel_ad.graph.trees import Structure

#: A longer or deeper container is an object like any other, whose items are not looked at.
MOST_ITEMS, DEEPEST = 10_000, 32
_MAPPINGS = (dict, OrderedDict)
_PLAIN = frozenset({tuple, list, *_MAPPINGS})


def _is_container(value: Any) -> bool:
    kind = type(value)
    is_known = kind in _PLAIN or (
        issubclass(kind, tuple) and hasattr(kind, "_fields") and not kind.__dictoffset__
    )
    return is_known and len(value) <= MOST_ITEMS


def items_of(container: Any) -> list[Any]:
    return list(container.values() if type(container) in _MAPPINGS else container)


def flatten(tree: Any, leaves: list[Any], within: tuple[int, ...] = ()) -> Structure:
    """As in graph/trees.py. The leaves are appended."""
    if not _is_container(tree) or id(tree) in within or len(within) > DEEPEST:
        leaves.append(tree)
        return None
    keys, within = tuple(tree) if type(tree) in _MAPPINGS else None, (*within, id(tree))
    kind: Any = type(tree)
    return kind, keys, tuple([flatten(item, leaves, within) for item in items_of(tree)])


def replaced(
    tree: Any,
    replace: Callable[[Any], Any],
    copies: dict[int, tuple[Any, Any]] | None = None,
    within: tuple[int, ...] = (),
) -> Any:
    """With each leaf replaced. Only the containers around a new leaf are new.

    `copies` gets each of those, after the original, by the original's id.
    """
    if not _is_container(tree) or id(tree) in within or len(within) > DEEPEST:
        return replace(tree)
    old, within = items_of(tree), (*within, id(tree))
    new = [replaced(item, replace, copies, within) for item in old]
    if all(a is b for a, b in zip(old, new, strict=True)):
        return tree
    copy = _like(tree, new)
    return copy if copies is None else copies.setdefault(id(tree), (tree, copy))[1]


def _like(container: Any, items: Iterable[Any]) -> Any:
    kind = type(container)
    if kind in _MAPPINGS:
        return kind(zip(list(container), items, strict=False))
    return kind(items) if kind in (tuple, list) else kind._make(items)
