"""Nested dicts, lists and tuples, taken apart into leaves and put together again."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from itertools import islice
from typing import Any, TypeAlias

import numpy as np

from parallel_ad.stand_ins.containers import VIEWS, plain

MAX_DEPTH = 100
_CONTAINER_FREE = frozenset({np.ndarray, float, int})
_PLAIN = frozenset({dict, list, tuple})
_BY_VALUE = frozenset({bool, int, float, complex, str, bytes})
#: None for a leaf, or (container type, dict keys or None, the children's structures).
Structure: TypeAlias = tuple[Any, tuple[Hashable, ...] | None, tuple["Structure", ...]] | None
#: Whatever a user passes or returns: a leaf, or dicts, lists and tuples of them.
Tree: TypeAlias = Any


class _WithAttributes:
    """A container's type, and what one instance holds besides its items."""

    def __init__(self, kind: type, attributes: dict[str, Any]) -> None:
        self.kind, self.attributes = kind, attributes
        values = (repr(x) if type(x) in _BY_VALUE else id(x) for x in attributes.values())
        self._key = kind, *zip(attributes, values, strict=True)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _WithAttributes) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)


def _attributes_of(container: Any) -> dict[str, Any]:
    """A container's attributes, except those that only mirror a dict's items."""
    own = vars(container) if type(container).__dictoffset__ else {}
    items = container if isinstance(container, dict) else {}
    attributes = {name: x for name, x in own.items() if name not in items or items[name] is not x}
    if isinstance(container, defaultdict):
        attributes["default_factory"] = container.default_factory
    return attributes


def flatten(tree: Tree) -> tuple[list[Any], Structure]:
    leaves: list[Any] = []
    return leaves, _flatten(tree, leaves, MAX_DEPTH)


def _flatten(tree: Tree, leaves: list[Any], depth: int) -> Structure:
    if not isinstance(tree, (dict, list, tuple)):
        leaves.append(tree)
        return None
    if not depth:
        raise ValueError(f"Containers nest more than {MAX_DEPTH} deep, or contain themselves.")
    tree = plain(tree) if type(tree) in VIEWS else tree
    keys, children = (tuple(tree), tree.values()) if isinstance(tree, dict) else (None, tree)
    kind: Any = type(tree)
    if kind not in _PLAIN and (attributes := _attributes_of(tree)):
        kind = _WithAttributes(kind, attributes)
    if _CONTAINER_FREE.issuperset(map(type, children)):
        leaves += children
        return kind, keys, (None,) * len(tree)
    return kind, keys, tuple([_flatten(child, leaves, depth - 1) for child in children])


def unflatten(structure: Structure, leaves: Iterable[object]) -> Tree:
    return _unflatten(structure, iter(leaves))


def _unflatten(structure: Structure, leaves: Iterator[object]) -> Tree:
    if structure is None:
        return next(leaves)
    kind, keys, children = structure
    if any(children):
        items = [_unflatten(child, leaves) for child in children]
    else:
        items = list(islice(leaves, len(children)))
    return _container(kind, keys, items)


def _container(kind: Any, keys: tuple[Any, ...] | None, items: list[Any]) -> Any:
    if type(kind) is _WithAttributes:
        container = _container(kind.kind, keys, items)
        for name, value in kind.attributes.items():
            object.__setattr__(container, name, value)
        return container
    if keys is not None:
        mapping = kind()
        mapping.update(zip(keys, items, strict=True))
        return mapping
    return kind(*items) if hasattr(kind, "_fields") else kind(items)


def is_plain(structure: Structure) -> bool:
    """Whether its containers are dicts, lists and tuples, and none is of a subclass."""
    return structure is None or (structure[0] in _PLAIN and all(map(is_plain, structure[2])))


def map_leaves(function: Callable[[Any], object], tree: Tree) -> Tree:
    leaves, structure = flatten(tree)
    return unflatten(structure, map(function, leaves))


def flatten_like(structure: Structure, tree: Tree, what: str) -> list[Any]:
    """The parts of `tree` at the leaves of `structure`, matching dicts by key."""
    if structure is None:
        return [tree]
    _, keys, children = structure
    if keys is not None and isinstance(tree, dict) and tree.keys() == set(keys):
        parts = [tree[key] for key in keys]
    elif keys is None and isinstance(tree, list | tuple) and len(tree) == len(children):
        parts = list(tree)
    else:
        expected = f"{len(children)} items" if keys is None else f"the keys {list(keys)}"
        raise ValueError(f"{what} must have {expected}, like the value that it belongs to.")
    pairs = zip(children, parts, strict=True)
    return [leaf for child, part in pairs for leaf in flatten_like(child, part, what)]


def pruned(structure: Structure, wanted: Iterable[bool]) -> tuple[Structure, list[bool]]:
    """Collapse each container without a wanted leaf to one leaf. Also gives the new flags."""
    remaining = iter(wanted)

    def visit(node: Structure) -> tuple[Structure, list[bool]]:
        if node is None:
            return None, [next(remaining)]
        children = list(map(visit, node[2]))
        flags = [flag for _, own in children for flag in own]
        if not any(flags):
            return None, [False]
        return (*node[:2], tuple([child for child, _ in children])), flags

    return visit(structure)


def broadcast_prefix(prefix: Tree, tree: Tree, what: str) -> list[Any]:
    """For each leaf of `tree`, the leaf of `prefix` that stands at or above its place."""
    if not isinstance(prefix, dict | list | tuple):
        return [prefix] * len(flatten(tree)[0])
    if isinstance(prefix, dict) and isinstance(tree, dict) and prefix.keys() == tree.keys():
        prefix, tree = [prefix[key] for key in tree], list(tree.values())
    if isinstance(prefix, dict) or not isinstance(tree, list | tuple) or len(prefix) != len(tree):
        found = type(tree).__name__
        if isinstance(tree, dict):
            found += f" with the keys {list(tree)}"
        elif isinstance(tree, list | tuple):
            found += f" of {len(tree)}"
        raise ValueError(
            f"{what} does not fit how the values nest: it has {prefix!r} where they have a {found}."
        )
    pairs = zip(prefix, tree, strict=True)
    return [leaf for entry, part in pairs for leaf in broadcast_prefix(entry, part, what)]


def paths(structure: Structure) -> list[str]:
    """For each leaf, the indexing that reaches it, such as `[0]['w']`."""
    if structure is None:
        return [""]
    _, keys, children = structure
    pairs = zip(keys or range(len(children)), children, strict=True)
    return [f"[{key!r}]{path}" for key, child in pairs for path in paths(child)]
