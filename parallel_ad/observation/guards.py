"""Checks before each replay that nothing that the function could read has changed."""

import copy
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable
from types import MethodType
from typing import Any

from parallel_ad.native import extension
from parallel_ad.observation.records import (
    MISSING,
    PLAIN,
    Attributes,
    Elements,
    Fields,
    Globals,
    Members,
    Record,
)
from parallel_ad.runtime.signals import raise_if_signalled

_ANYTHING, _DEAD = object(), object()
# As in native/python/guards.c.
_ITEMS, _FIELDS, _ATTRIBUTES, _MEMBERS, _ELEMENTS, _OTHER = range(6)


class _Weak(weakref.ref[Any]):
    """An object that the guards do not keep alive."""


class _Parts(tuple[Any, ...]):
    """The type and the parts of a method or a tuple, which an equal one may replace."""


def _weak(value: Any, on_death: Callable[[object], object]) -> Any:
    if (kind := type(value)) is MethodType:
        return _Parts((kind, _weak(value.__func__, on_death), _weak(value.__self__, on_death)))
    if kind is tuple and (len(value) < 8 or not PLAIN.issuperset(map(type, value))):
        return _Parts((kind, *(_weak(part, on_death) for part in value)))
    return _Weak(value, on_death) if kind.__weakrefoffset__ else value


def _strong(value: Any) -> Any:
    if type(value) is _Parts:
        parts = tuple(map(_strong, value[1:]))
        if value[0] is tuple:
            return parts
        return MethodType(*parts) if callable(parts[0]) else _DEAD
    if type(value) is _Weak:
        return _DEAD if (thing := value()) is None else thing
    return value


class Guards:
    """Holds objects weakly where Python allows it, and calls `expire` when one of them dies."""

    def __init__(self, records: Iterable[Record], expire: Callable[[], object]) -> None:
        def on_death(_: object) -> None:
            expire()

        self._records: list[Record] = []
        checks = []
        for original in records:
            self._records.append(record := copy.copy(original))
            record.holder = _weak(original.holder, on_death)
            if not isinstance(record, Elements):
                record.found = {key: _weak(x, on_death) for key, x in original.found.items()}
            if isinstance(record, Attributes):
                record.before = dict.fromkeys(record.before)
            checks.append(_check_of(record, type(original.holder)))
        self.native = extension.Guards(tuple(checks), MISSING, _ANYTHING, _Weak, _Parts)

    def hold(self) -> bool:
        return self.first_change() is None

    def first_change(self) -> str | None:
        """The name of something that has changed, such as `self.rate`."""
        for number in self.native.suspects() if self.native else range(len(self._records)):
            record = self._records[number]
            if (holder := _strong(record.holder)) is _DEAD:
                return record.name
            found = {key: _strong(value) for key, value in record.found.items()}
            try:
                for key in record.changes(holder, found):
                    return record.name_of(key)
            except RuntimeError as error:  # Another thread is changing it.
                raise_if_signalled(error)
                return record.name
        return None


def _check_of(record: Record, kind: type) -> tuple[object, ...]:
    """For native/python/guards.c: the kind of check, the holder, keys, values, and a detail."""
    holder, found = record.holder, record.found
    if isinstance(record, Globals | Fields):
        check = _ITEMS if isinstance(record, Globals) else _FIELDS
        return check, holder, tuple(found), tuple(found.values()), None
    if isinstance(record, Attributes):
        watched = {key: found[key] for key in record.before if key in found}
        values = tuple(watched.get(key, _ANYTHING) for key in record.before)
        more = found["__class__"], record.names, watched
        return _ATTRIBUTES, holder, tuple(record.before), values, more
    values = found[...][1:] if type(found[...]) is _Parts else found[...]
    if isinstance(record, Elements):
        return _ELEMENTS, holder, (), values, None
    is_direct = issubclass(kind, list | dict) and not issubclass(kind, OrderedDict)
    check = _MEMBERS if isinstance(record, Members) and is_direct else _OTHER
    return check, holder, (), values, record.get
