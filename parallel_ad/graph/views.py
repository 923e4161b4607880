"""Which Tensors are views of which, so that an assignment shows wherever it would in NumPy.

No array is ever written to. An assignment makes a new value for the Tensor that owns the memory,
and its live views are then taken again (ops/assignment.py).
"""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from parallel_ad.arrays import Value
from parallel_ad.graph.tensor import Tensor, alias


class ViewKind(NamedTuple):
    #: `take(base, argument)` is the view's value.
    take: Callable[[Value, Any], Value]
    #: `put(base, argument, new)` is the base's value once the view holds `new`. None: read-only.
    put: Callable[[Value, Any, Value], Value] | None


class Link(weakref.ref[Tensor]):
    """Held by a view. As a weak reference to the base, it is on the interpreter's list of those.

    So a base finds its live views, with no list of our own to make, lock or prune.
    """

    __slots__ = ("argument", "base", "kind", "view")
    argument: Any
    base: Tensor
    kind: ViewKind
    view: weakref.ref[Tensor]


def as_view(result: Value, base: Value, kind: ViewKind, argument: Any = None) -> Value:
    """Note that `result` is `kind.take(base, argument)`, which in NumPy shares base's memory."""
    if isinstance(base, Tensor):
        link = result._link = Link(base)
        link.base, link.kind, link.argument, link.view = base, kind, argument, weakref.ref(result)
    return result


def read_only_view(base: Value, take: Callable[[Value], Value]) -> Value:
    """`take(base)`, which follows assignments to `base` and refuses any of its own."""
    kind = ViewKind(lambda value, _: take(alias(value)), None)
    return as_view(alias(kind.take(base, None)), base, kind)


def links_to(base: Tensor) -> list[Link]:
    return [link for link in weakref.getweakrefs(base) if type(link) is Link]


def forbid_writes(tensor: Tensor, reason: str) -> Tensor:
    """Make an assignment to `tensor`, or to a view of it, raise TraceError with this message."""
    tensor._link = reason
    return tensor
