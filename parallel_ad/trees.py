"""Nested dicts, lists, tuples and dataclasses, taken apart into leaves and put together again.

A dataclass's attribute is *static* if it holds no array or number, or if its field has the metadata
`{"static": True}`. It is then part of the structure, and goes as it is into every copy.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from enum import Enum
from itertools import islice
from typing import Any, TypeAlias

import numpy as np

from parallel_ad.core.tensor import outline
from parallel_ad.stand_ins.arrays import TracedFloat
from parallel_ad.stand_ins.containers import VIEWS, plain
from parallel_ad.stand_ins.instances import attributes_of, instance_with, is_instance, layout_of

MAX_DEPTH = 100
_CONTAINER_FREE = frozenset({np.ndarray, float, int})
_PLAIN = frozenset({dict, list, tuple})
_BY_VALUE = frozenset({bool, int, float, complex, str, bytes})
#: None for a leaf, or (container type, keys or names or None, the children's structures).
Structure: TypeAlias = tuple[Any, tuple[Hashable, ...] | None, tuple["Structure", ...]] | None
#: Whatever a user passes or returns: a leaf, or containers of them.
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


class _TooDeep(ValueError):
    pass


def is_container(value: object) -> bool:
    return isinstance(value, dict | list | tuple) or is_instance(value)


def fields_of(instance: Any) -> dict[str, Any]:
    """A dataclass's attributes in a fixed order. Cached properties would be stale in a copy."""
    layout, own = layout_of(kind := instance.__class__), attributes_of(instance)
    own = {name: getattr(kind, name) for name in layout.inherited} | own
    others = sorted(own.keys() - layout.cached - set(layout.fields))
    return {name: own[name] for name in (*layout.fields, *others) if name in own}


def _kind_of_numbers(leaf: Any) -> str | None:
    """As a dtype's `kind`, or None for what is no array or number."""
    if isinstance(leaf, Enum):
        return None
    if isinstance(leaf, int | float | complex | TracedFloat):
        return "i" if isinstance(leaf, int) else "f"
    if not hasattr(type(leaf), "__array__"):
        return None
    kind: str = getattr(getattr(outline(leaf), "dtype", None), "kind", "f")
    return kind if kind in "biufc" else None


def _class_in(kind: Any) -> type:
    return kind.kind if type(kind) is _WithAttributes else kind


def _has_fields(kind: Any, keys: object) -> bool:
    return keys is not None and not issubclass(_class_in(kind), dict)


def flatten(tree: Tree) -> tuple[list[Any], Structure]:
    leaves: list[Any] = []
    return leaves, _flatten(tree, leaves, MAX_DEPTH)


def _flatten(tree: Tree, leaves: list[Any], depth: int, in_fields: bool = False) -> Structure:
    if not isinstance(tree, (dict, list, tuple)):
        if is_instance(tree):
            return (_flatten_fields if in_fields else _flatten_instance)(tree, leaves, depth)
        leaves.append(tree)
        return None
    if depth <= 0:
        raise _TooDeep(f"Containers nest more than {MAX_DEPTH} deep, or contain themselves.")
    tree = plain(tree) if type(tree) in VIEWS else tree
    keys, children = (tuple(tree), tree.values()) if isinstance(tree, dict) else (None, tree)
    kind: Any = type(tree)
    if kind not in _PLAIN and (attributes := _attributes_of(tree)):
        kind = _WithAttributes(kind, attributes)
    if _CONTAINER_FREE.issuperset(map(type, children)):
        leaves += children
        return kind, keys, (None,) * len(tree)
    return kind, keys, tuple([_flatten(child, leaves, depth - 1, in_fields) for child in children])


def _flatten_instance(instance: Any, leaves: list[Any], depth: int) -> Structure:
    """One that leads back to itself, as a node with a parent does, is a leaf."""
    count = len(leaves)
    try:
        return _flatten_fields(instance, leaves, depth)
    except _TooDeep:
        leaves[count:] = [instance]
        return None


def _flatten_fields(instance: Any, leaves: list[Any], depth: int) -> Structure:
    if depth <= 0:
        raise _TooDeep
    marked, static, children = layout_of(kind := instance.__class__).static, {}, {}
    for name, value in fields_of(instance).items():
        own: list[Any] = []
        child = None if name in marked else _flatten(value, own, depth - 1, True)
        if any(map(_kind_of_numbers, own)):
            children[name] = child
            leaves += own
        else:
            static[name] = value
    kind = _WithAttributes(kind, static) if static else kind
    return kind, tuple(children), tuple(children.values())


def flatten_inexact(tree: Tree) -> tuple[list[Any], Structure]:
    leaves, structure = flatten(tree)
    return inexact(leaves, structure), structure


def inexact(leaves: list[Any], structure: Structure) -> list[Any]:
    """For derivatives: the leaves, with None for the integers and booleans inside dataclasses."""
    if is_plain(structure):
        return leaves
    pairs = zip(leaves, _are_in_fields(structure), strict=True)
    exact = "b", "i", "u"
    return [None if flag and _kind_of_numbers(x) in exact else x for x, flag in pairs]


def _are_in_fields(structure: Structure, is_inside: bool = False) -> list[bool]:
    if structure is None:
        return [is_inside]
    is_inside = is_inside or _has_fields(*structure[:2])
    return [flag for child in structure[2] for flag in _are_in_fields(child, is_inside)]


def _kinds_in(structure: Structure) -> list[Any]:
    found, waiting = [], [structure]
    while waiting:
        if (node := waiting.pop()) is not None:
            found.append(node[0])
            waiting += filter(None, node[2])
    return found


def objects_in(structure: Structure) -> list[object]:
    """What a function that is given such a tree can reach besides its leaves."""
    kinds = [kind for kind in _kinds_in(structure) if kind not in _PLAIN]
    held = (x for kind in kinds if type(kind) is _WithAttributes for x in kind.attributes.values())
    return [*map(_class_in, kinds), *held]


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
    if keys is not None and _has_fields(kind, keys):
        static = kind.attributes.items() if type(kind) is _WithAttributes else ()
        return instance_with(_class_in(kind), [*zip(keys, items, strict=True), *static])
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
    return _PLAIN.issuperset(_kinds_in(structure))


def map_leaves(function: Callable[[Any], object], tree: Tree) -> Tree:
    leaves, structure = flatten(tree)
    return unflatten(structure, map(function, leaves))


def flatten_like(structure: Structure, tree: Tree, what: str, exactly: bool = False) -> list[Any]:
    """The parts of `tree` at the leaves of `structure`, matching dicts by key.

    With `exactly`, a dataclass must also have the same static attributes, and no others.
    """
    if structure is None:
        return [tree]
    kind, keys, children = structure
    if keys is not None and _has_fields(kind, keys):
        parts = _fields_like(kind, keys, tree, what, exactly)
    elif keys is not None and isinstance(tree, dict) and tree.keys() == set(keys):
        parts = [tree[key] for key in keys]
    elif keys is None and isinstance(tree, list | tuple) and len(tree) == len(children):
        parts = list(tree)
    else:
        expected = f"{len(children)} items" if keys is None else f"the keys {list(keys)}"
        raise ValueError(f"{what} must have {expected}, like the value that it belongs to.")
    pairs = zip(children, parts, strict=True)
    return [leaf for child, part in pairs for leaf in flatten_like(child, part, what, exactly)]


def _fields_like(
    kind: Any, names: tuple[Any, ...], tree: Tree, what: str, exactly: bool
) -> list[Any]:
    title = _class_in(kind).__name__
    if tree.__class__ is not _class_in(kind):
        raise ValueError(f"{what} must be a {title}, not a {tree.__class__.__name__}.")
    own = fields_of(tree)
    static = kind.attributes if exactly and type(kind) is _WithAttributes else {}
    if odd := own.keys() ^ {*names, *static} if exactly else set(names) - own.keys():
        raise ValueError(f"{what} and the other {title} differ in whether they have `{min(odd)}`.")
    for name, value in static.items():
        if not are_equal(value, own[name]):
            raise ValueError(
                f"{what} has another value in the static field `{title}.{name}`, which must stay "
                f"{value!r}. Only fields that hold arrays or numbers can vary."
            )
    return [own[name] for name in names]


def are_equal(a: Any, b: Any) -> bool:
    if a is b or a.__class__ is not b.__class__:
        return a is b
    return bool(np.array_equal(a, b) if isinstance(a, np.ndarray) else a == b)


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
    if not is_container(prefix):
        return [prefix] * len(flatten(tree)[0])
    if is_instance(prefix) and (structure := flatten(tree)[1]) and is_instance(tree):
        kind, names = structure[0], structure[1] or ()
        prefix, tree = (_fields_like(kind, names, x, what, False) for x in (prefix, tree))
    if isinstance(prefix, dict) and isinstance(tree, dict) and prefix.keys() == tree.keys():
        prefix, tree = [prefix[key] for key in tree], list(tree.values())
    are_sequences = isinstance(prefix, list | tuple) and isinstance(tree, list | tuple)
    if not are_sequences or len(prefix) != len(tree):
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
    """For each leaf, the indexing that reaches it, such as `[0]['w']` or `[0].w`."""
    if structure is None:
        return [""]
    kind, keys, children = structure
    step = ".{}" if _has_fields(kind, keys) else "[{!r}]"
    pairs = zip(keys or range(len(children)), children, strict=True)
    return [step.format(key) + path for key, child in pairs for path in paths(child)]
