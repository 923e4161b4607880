"""Checks, before each replay, that all that the function could read is as it was."""

import copy
import weakref
from collections.abc import Callable, Iterable
from types import MethodType
from typing import Any

from parallel_ad.observation.records import MISSING, PLAIN, Attributes, Members, Record


class _Weak(weakref.ref[Any]):
    """An object that the guards do not keep alive."""


def _strong(value: Any) -> Any:
    if type(value) is not _Weak:
        return value
    return _DEAD if (thing := value()) is None else thing


_DEAD = object()


class Guards:
    """Whatever allows it is held weakly, and `expire` is called when one such object dies."""

    def __init__(self, records: Iterable[Record], expire: Callable[[], object]) -> None:
        def weak(value: Any) -> Any:
            kind = type(value)
            # An equal method or string could replace one that dies.
            if (
                not kind.__weakrefoffset__
                or kind in PLAIN
                or kind is MethodType
                or value is MISSING
            ):
                return value
            return _Weak(value, lambda _: expire())

        self._records: list[Record] = []
        for original in records:
            self._records.append(record := copy.copy(original))
            record.holder = weak(original.holder)
            if isinstance(record, Members):
                record.found = {...: tuple(map(weak, original.found[...]))}
            else:
                record.found = {key: weak(value) for key, value in original.found.items()}
            if isinstance(record, Attributes):
                record.before = dict.fromkeys(record.before)
                if record.names is not None and not isinstance(record.names, set):
                    record.names = set(record.names)
        self.native: Any = None

    def hold(self) -> bool:
        return self.first_change() is None

    def first_change(self) -> str | None:
        """The name of something that has changed, such as `self.rate`."""
        for record in self._records:
            if (holder := _strong(record.holder)) is _DEAD:
                return record.name
            if isinstance(record, Members):
                found = {...: tuple(map(_strong, record.found[...]))}
            else:
                found = {key: _strong(value) for key, value in record.found.items()}
            try:
                for key in record.changes(holder, found):
                    return record.name_of(key)
            except RuntimeError:  # Another thread is changing it.
                return record.name
        return None
