"""Views of the dicts and lists of arrays that a compiled function gets as arguments.

The function must find stand-ins for those, and the user's container must never hold one. A copy
would hide the writes of other threads, so each read and write of a view goes to the original.
"""

from collections import OrderedDict
from collections.abc import Callable, ItemsView, Iterable, Iterator, ValuesView
from operator import is_
from typing import Any

from parallel_ad.core.tensor import not_replayed, settled

_READING = "add contains eq ge gt le lt mul ne or repr rmul ror"
_CHANGING = "delitem iadd imul ior setitem"
_READERS = "copy", "count", "index", *(f"__{name}__" for name in _READING.split())
_CHANGERS = (
    *("append", "clear", "extend", "insert", "move_to_end", "pop", "popitem", "remove"),
    *("reverse", "setdefault", "sort", "update", *(f"__{name}__" for name in _CHANGING.split())),
)
_TAKING_MANY = frozenset({"extend", "update", "__iadd__", "__ior__"})


class ContainerView:
    _kind: Any
    _original: Any
    #: The stand-in for each item that the call began with, by its id. Empty after the call.
    _shown: dict[int, Any]

    def __new__(cls, *args: Any, **items: Any) -> Any:
        return cls._kind(*args, **items)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self._kind

    def _show(self, item: Any) -> Any:
        if id(item) in self._shown:
            return self._shown[id(item)]
        not_replayed("reads an argument that has changed since the call began")
        return item


def is_view(value: object) -> bool:
    return issubclass(type(value), ContainerView)


class _ItemsView(ContainerView):
    #: What `fill` left in its own storage.
    _filled: list[Any]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return plain(self).__reduce_ex__(protocol)

    def __len__(self) -> int:
        return len(self._original)


class _ListView(_ItemsView, list[Any]):
    _kind = list

    def __getitem__(self, index: Any) -> Any:
        found = self._original[index]
        return list(map(self._show, found)) if type(index) is slice else self._show(found)

    def __iter__(self) -> Iterator[Any]:
        return map(self._show, self._original)

    def __reversed__(self) -> Iterator[Any]:
        return map(self._show, reversed(self._original))

    def __radd__(self, other: Any) -> Any:
        return [*other, *self] if isinstance(other, list) else NotImplemented

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        """Some of NumPy's functions, such as `block`, take a subclass of list for an array."""
        given = args, tuple(options.values())
        if (real := _without_views(given)) is given:  # It is in a container of another kind.
            return function._implementation(*args, **options)
        return function(*real[0], **dict(zip(options, real[1], strict=True)))


class _MappingView(_ItemsView):
    def __getitem__(self, key: Any) -> Any:
        return self._show(self._original[key])

    def __iter__(self) -> Any:
        return iter(self._original)

    def __reversed__(self) -> Any:
        return reversed(self._original)

    def __contains__(self, key: object) -> bool:
        return key in self._original

    def get(self, key: Any, default: Any = None) -> Any:
        return default if (item := self._original.get(key, self)) is self else self._show(item)

    def keys(self) -> Any:
        return self._original.keys()

    def values(self) -> Any:
        return _Values(self)

    def items(self) -> Any:
        return _Items(self)


class _Values(ValuesView[Any]):
    def __reversed__(self) -> Any:
        return reversed(list(self))

    def __repr__(self) -> str:
        return repr(plain(self._mapping).values())  # type: ignore[attr-defined]


class _Items(ItemsView[Any, Any]):
    __reversed__ = vars(_Values)["__reversed__"]

    def __repr__(self) -> str:
        return repr(plain(self._mapping).items())  # type: ignore[attr-defined]


class _DictView(_MappingView, dict[Any, Any]):
    _kind = dict


class _OrderedDictView(_MappingView, OrderedDict[Any, Any]):
    _kind = OrderedDict


_VIEWS: dict[type, Any] = {x._kind: x for x in (_ListView, _DictView, _OrderedDictView)}
VIEWS = frozenset(_VIEWS.values())


def view_of(original: Any, items: Iterable[Any], shown: dict[int, Any]) -> ContainerView:
    kind: Any = type(original)
    view: ContainerView = kind.__new__(_VIEWS[kind])
    view._original, view._shown = original, shown
    fill(view, items)
    return view


def fill(view: Any, items: Iterable[Any]) -> None:
    """Fill the view's own storage, for C code that bypasses its methods."""
    if view._kind is list:
        list.__setitem__(view, slice(None), items)
    else:
        view._kind.clear(view)
        for key, item in zip(list(view._original), items, strict=False):
            view._kind.__setitem__(view, key, item)
    view._filled = _stored(view)


def was_bypassed(view: Any) -> bool:
    """Whether C code has written to the view's own storage, and so not to the original."""
    if view._kind is not list and "__builtins__" not in view._original:
        dict.pop(view, "__builtins__", None)  # `eval` leaves this in the globals that it is given.
    now = _stored(view)
    return len(now) != len(view._filled) or not all(map(is_, now, view._filled))


def _stored(view: Any) -> list[Any]:
    return list.copy(view) if view._kind is list else [*dict.keys(view), *dict.values(view)]


def plain(view: Any) -> Any:
    """A real container of what the view shows now."""
    now = view._original.copy()
    if view._kind is list:
        return list(map(view._show, now))
    return view._kind(zip(now, map(view._show, now.values()), strict=True))


def _without_views(value: Any) -> Any:
    if type(value) is _ListView:
        return list(map(_without_views, value))
    if type(value) is list or type(value) is tuple:
        items = type(value)(map(_without_views, value))
        return value if all(map(is_, items, value)) else items
    return value


def real_item(item: Any) -> Any:
    return item._original if is_view(item) else settled(item)


def _reader(name: str) -> Callable[..., Any]:
    def read(self: ContainerView, *args: Any) -> Any:
        return getattr(plain(self), name)(*[plain(x) if type(x) in VIEWS else x for x in args])

    return read


def _changer(name: str) -> Callable[..., Any]:
    def change(self: ContainerView, /, *args: Any, **options: Any) -> Any:
        not_replayed("changes a container among its arguments")
        if name in _TAKING_MANY and self._kind is not list:
            args, options = ({k: real_item(x) for k, x in dict(*args, **options).items()},), {}
        elif name in _TAKING_MANY or (name == "__setitem__" and type(args[0]) is slice):
            args = *args[:-1], list(map(real_item, args[-1]))
        result = getattr(self._original, name)(*map(real_item, args), **options)
        return self._shown.get(id(result), result)

    return change


for _kind, _view in _VIEWS.items():
    for _names, _make in (_READERS, _reader), (_CHANGERS, _changer):
        for _name in _names:
            if hasattr(_kind, _name) and not (_name == "__contains__" and _kind is not list):
                setattr(_view, _name, _make(_name))
