"""Which Tensors are views of which, so that an assignment shows wherever it would in NumPy.

An assignment makes a new value for the Tensor that owns the memory, and its live views are then
taken again (ops/assignment.py). A step or a load only swaps a Parameter's array, so a Parameter's
views check for a new array whenever they are used.
"""

import copy
import functools
import weakref
from collections.abc import Callable
from contextvars import Context
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from parallel_ad.arrays import Array
from parallel_ad.core.dispatch import IMPLEMENTATIONS, implements
from parallel_ad.core.exposure import EXPOSED
from parallel_ad.core.mode import current_mode
from parallel_ad.core.node import Leaf, Node
from parallel_ad.core.ownership import is_donatable, other_holders
from parallel_ad.core.pending import set_class
from parallel_ad.core.tensor import Tensor, Value, alias, unwrap, visible_data, wrap

T = TypeVar("T")
V = TypeVar("V", bound=Value)
#: A base's array and node, and those of the view that was taken from them.
Taken = tuple[Array, Node | None, Array, Node | None]


#: From this size, an eager assignment and its gradient cost less in place than with a copy.
REUSED_BYTES = 1 << 14


class ViewKind(NamedTuple):
    #: `take(base, argument)` is the view's value.
    take: Callable[[Value, Any], Value]
    #: `put(base, argument, new)` is the base's value once the view holds `new`. None: read-only.
    put: Callable[[Value, Any, Value], Value] | None


class Link(weakref.ref[Tensor]):
    """From a view to its base.

    It is a weak reference so that `weakref.getweakrefs(base)` finds the live views, with no list
    of our own to lock or prune.
    """

    __slots__ = ("argument", "base", "kind", "taken", "view")
    argument: Any
    base: Tensor
    kind: ViewKind
    view: weakref.ref[Tensor]
    taken: Taken  # Only for a ParameterView.


class Loan(NamedTuple):
    """The link of an alias that holds a Tensor's old value during an assignment."""

    owner: Tensor

    def is_free(self) -> bool:
        """Whether only those two hold the array, and views that will be taken again."""
        views, pending = 0, links_to(self.owner)
        while pending:
            if (view := getattr(pending.pop(), "view", lambda: None)()) is not None:
                if type(view) is not Tensor or other_holders(view, "_data"):
                    return False
                views += view._data.base is self.owner._data
                pending += links_to(view)
        return id(self.owner._data) not in EXPOSED and is_donatable(self.owner, "_data", 2 + views)


def old_value(owner: Tensor) -> Tensor:
    """An alias, whose array an assignment to `owner` may overwrite, if eager and large."""
    old, mode = alias(owner), current_mode()
    is_eager = mode.tracer is None and mode.watcher is None and mode.partition is None
    is_result = type(owner) is Tensor and not isinstance(owner._node, Leaf)
    if is_eager and is_result and old._data is owner._data and old._data.nbytes >= REUSED_BYTES:
        old._link = Loan(owner)
    return old


class _UnfreedNode(Node):
    """A node that no pass frees. It only says where a view's elements lie, which stays true."""

    __slots__ = ()
    operation = property(vars(Node)["operation"].__get__, lambda *_: None)


class ParameterView(Tensor):
    """A view of a Parameter or a Buffer, such as a tied `w.T`, which shows its current array."""

    __slots__ = ()

    def _taken(self) -> Taken:
        """Bring the chain of views up to date. It may be too long for recursion."""
        views = [self]
        while type(base := views[-1]._link.base) is ParameterView and not _is_pinned(base):
            views.append(base)
        array, source = visible_data(base), base._node
        for view in views[:0:-1]:
            array, source = view._taken_from(array, source)[2:]
        return self._taken_from(array, source)

    def _taken_from(self, array: Array, source: Node | None) -> Taken:
        link = self._link
        old, old_node, _, node = taken = link.taken
        if array is old and source is old_node:
            return taken  # type: ignore[no-any-return]
        # In an empty context, where nothing is traced, watched or pinned.
        wanted = source if node is not None or old_node is None else None
        view = Context().run(link.kind.take, wrap(array, wanted), link.argument)
        if source is not old_node or array.shape != old.shape or array.dtype != old.dtype:
            node = made_lasting(view._node, source)
        link.taken = taken = array, source, unwrap(view), node
        return taken

    # The base has the values, so the assignments that keep other views in line change nothing.
    _data = property(lambda self: self._taken()[2], lambda *_: None)
    _node = property(lambda self: self._taken()[3], lambda *_: None)

    def _replace_data(self, value: Any, is_users: bool = False) -> None:
        plain = wrap(self._data, self._node)
        plain._replace_data(value, is_users)
        self.__class__ = Tensor  # type: ignore[assignment]
        self._data = plain._data

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        base, link = copy.deepcopy(self._link.base, memo), self._link
        twin = _view_of(base, link.kind, link.argument, self._node is not None)
        return memo.setdefault(id(self), twin)  # The base's attributes may have held this view.

    def __reduce__(self) -> Any:
        link = self._link
        for name, kind in Context().run(_kinds_by_name).items():
            if kind is link.kind:
                arguments = link.base, name, link.argument, self._node is not None
                return Tensor._restore_view, arguments
        return wrap(self._data, self._node).__reduce__()

    def __repr__(self) -> str:
        return repr(wrap(self._data, self._node))


def _is_pinned(tensor: Tensor) -> bool:
    return id(tensor) in (current_mode().pinned or ())


@functools.cache
def _kinds_by_name() -> dict[str, ViewKind]:
    """The kinds of view that stay tied in a pickle. ops/ defines them, so each is taken once."""
    z = wrap(np.zeros((1, 1), complex), None)
    views = {"sliced": z[:], "sliced_at_traced": z[wrap(np.array(0), None)], "transposed": z.T}
    views |= {"reshaped": z.reshape(1), "real": z.real, "imag": z.imag, "no_imag": z.real.imag}
    views["broadcast"] = IMPLEMENTATIONS[np.broadcast_to](z, (2, 1))
    return {name: view._link.kind for name, view in views.items()}


@implements("restore view")
def _view_of(base: Tensor, kind: ViewKind | str, argument: object, has_graph: bool) -> Tensor:
    context = Context()  # Nothing is traced, watched or pinned in it.
    if isinstance(kind, str):  # The pickles of commit a0170d9 have "module:_NAME".
        kind = context.run(_kinds_by_name)[kind.rpartition(":")[2].lstrip("_").lower()]
    node = base._node if has_graph else None
    view = context.run(kind.take, wrap(base._data, node), argument)
    return cast(Tensor, context.run(as_view, view, base, kind, argument))


def become_follower(view: Tensor) -> None:
    """Turn a pending view of a Parameter or a Buffer into a ParameterView."""
    link = view._link
    link.taken = _view_of(link.base, link.kind, link.argument, view._node is not None)._link.taken
    set_class(view, ParameterView)
    view._slot = None


def made_lasting(node: Node | None, end: Node | None) -> Node | None:
    if node is not None and node is not end and type(node) is Node:
        node.__class__ = _UnfreedNode
        for edge in node.edges:
            made_lasting(edge, end)
    return node


def as_view(result: V, base: object, kind: ViewKind, argument: object = None) -> V:
    """Note that `result` is `kind.take(base, argument)`, which in NumPy shares base's memory."""
    if isinstance(base, Tensor):
        view: Any = result  # A Tensor, since the base is one.
        link = view._link = Link(base)
        link.base, link.kind, link.argument, link.view = base, kind, argument, weakref.ref(view)
        if view._is_pending:
            view._cell.call.note_view(view)
        elif type(view) is Tensor and is_followed(base) and current_mode().tracer is None:
            source = base._node
            # Inside a snapshot, the view is not of the array that the base has now.
            array = visible_data(base)
            link.taken = array, source, view._data, made_lasting(view._node, source)
            set_class(view, ParameterView)
    return result


def read_only_view(base: Value, take: Callable[[Value], Value]) -> Value:
    """`take(base)`, which follows assignments to `base` and refuses any of its own."""
    kind = ViewKind(lambda value, _: take(alias(value)), None)
    return as_view(alias(kind.take(base, None)), base, kind)


def is_followed(base: Tensor) -> bool:
    """Whether its views show the arrays that a step or a load gives it."""
    is_result = type(base) is Tensor or base._in_pieces or base._is_pending
    return not is_result and base._slot is None


def base_of(value: T | Tensor) -> T | Tensor:
    """The Tensor that a view, or a view of a view, was taken from. Otherwise `value` itself."""
    while type(link := getattr(value, "_link", None)) is Link:
        value = link.base
    return value


def has_visible_base(view: Tensor) -> bool:
    """Whether anyone else holds a base. `a @ b` and `x.std()` return views of private arrays."""
    while type(link := getattr(view, "_link", None)) is Link:
        if other_holders(link, "base"):
            return True
        view = link.base
    return False


def links_to(base: Tensor) -> list[Link]:
    return [link for link in weakref.getweakrefs(base) if type(link) is Link]
