"""Checks, before each replay, that what a trace read from Python's objects is still there."""

import array
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import partial
from types import MethodType
from typing import Any, NamedTuple

import numpy as np

from parallel_ad.arrays import Array
from parallel_ad.compiler.cache.places import MISSING, PLAIN, Place, held, same
from parallel_ad.native import extension

#: A larger array is only sampled.
COMPARED_BYTES = 1 << 20
_SAMPLES = 23


class Change(NamedTuple):
    name: str
    #: Its key is `...` for a change inside an array or container.
    place: Place

    def token(self) -> Hashable:
        """Equal for two calls that find the same new value. It keeps nothing alive."""
        place = self.place
        return _token(contents_of(place.holder) if place.key is ... else place.get())


Expire = Callable[[Change, object], object]


class _Weak(weakref.ref[Any]):
    """An expected object that the guards do not keep alive."""


class _Group:
    """All that is expected of one holder."""

    __slots__ = ("contents", "holder", "keys", "name", "names", "values")

    def __init__(self, holder: Any) -> None:
        self.holder, self.name = holder, ""
        self.contents: Any = None
        self.keys: list[Any] = []
        self.names: list[str] = []
        self.values: list[Any] = []

    def changes(self) -> Iterator[Change]:
        holder = self.holder
        if self.contents is not None and not same(self.contents, contents_of(holder)):
            yield Change(self.name, Place(holder, ...))
        for key, name, expected in zip(self.keys, self.names, self.values, strict=True):
            if not same(expected() if type(expected) is _Weak else expected, held(holder, key)):
                yield Change(name, Place(holder, key))


def contents_of(container: Any) -> bytes | int | tuple[Any, ...]:
    """What its places do not tell: an array's bytes, a list's length, or else the keys."""
    if isinstance(container, np.ndarray):
        return container.tobytes() if container.nbytes <= COMPARED_BYTES else _samples(container)
    return len(container) if isinstance(container, list) else tuple(container)


def _samples(large: Array) -> bytes:
    # An odd step, so that the samples do not all fall in one column.
    return large.flat[:: large.size // _SAMPLES | 1].tobytes()


def _token(value: Any) -> Hashable:
    if isinstance(value, np.ndarray):
        return hash(_samples(value))
    if isinstance(value, tuple):
        return hash(tuple(map(_token, value)))
    return hash(value) if isinstance(value, PLAIN) else id(value)


def watched(value: Any, expire: Expire, change: Change) -> Any:
    """A weak reference that calls `expire`, or `value` itself if an equal one could replace it."""
    if type(value).__weakrefoffset__ and not isinstance(value, (*PLAIN, MethodType)):
        return _Weak(value, partial(expire, change))
    return value


class Guards:
    """`expire` is called when an expected object dies, since they can then never hold again."""

    def __init__(
        self,
        places: Iterable[tuple[Place, str, Any]],
        containers: Iterable[tuple[Any, str, Any]],
        expire: Expire,
    ) -> None:
        groups: dict[int, _Group] = {}
        addresses: dict[int, list[int]] = {}

        def group_of(holder: Any) -> _Group:
            if id(holder) not in groups:
                groups[id(holder)], addresses[id(holder)] = _Group(holder), []
            return groups[id(holder)]

        for place, name, value in places:
            group = group_of(place.holder)
            group.keys.append(place.key)
            group.names.append(name)
            group.values.append(watched(value, expire, Change(name, place)))
            addresses[id(place.holder)].append(0 if value is MISSING else id(value))
        for container, name, contents in containers:
            group = group_of(container)
            group.name, group.contents = name, contents
        self._groups = list(groups.values())
        self.native = extension and extension.Guards(
            tuple((group.holder, tuple(group.keys), group.contents) for group in self._groups),
            array.array("Q", [x for row in addresses.values() for x in row]).tobytes(),
        )

    def hold(self) -> bool:
        if self.native and not self.native.suspects():
            return True
        return next(self.changes(), None) is None

    def changes(self) -> Iterator[Change]:
        for number in self.native.suspects() if self.native else range(len(self._groups)):
            yield from self._groups[number].changes()
