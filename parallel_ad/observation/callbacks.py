"""Whether the user's code that a replay still runs could change what the skipped Python reads.

Gradient hooks, Operations and the functions of schedules run in the middle of a replay, after its
guards have been checked. They may write only on some calls, so all their branches count.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import CellType, CodeType, FunctionType
from typing import Any

import numpy as np

from parallel_ad.arrays import Array
from parallel_ad.core.introspection import with_inner
from parallel_ad.core.operation import Operation
from parallel_ad.observation.classes import ClassLayout, layout_of
from parallel_ad.observation.obstacles import Obstacle, ObstacleFound, place_in
from parallel_ad.observation.parts import PartialContents
from parallel_ad.observation.reach import Reach
from parallel_ad.observation.records import Attributes, Elements, Fields, Globals, Members, Record
from parallel_ad.observation.writes import UNKNOWN, writes_of


class _CallbackReach(Reach):
    """Assumes that every function that it reaches runs, and does not stop at obstacles."""

    is_for_guards = False

    def __init__(self, callbacks: Iterable[object]) -> None:
        super().__init__()
        #: The globals of each code object, by its id.
        self.scopes: dict[int, dict[str, Any]] = {}
        self._due: list[FunctionType] = []
        self._pending.extend((callback, "") for callback in callbacks)
        while self._pending or self._due:
            with suppress(ObstacleFound):
                self._drain()
                while self._due:
                    function: Any = self._due.pop()
                    for code in with_inner(function.__code__):
                        self.scopes[id(code)] = function.__globals__
                        self.enter(code, function.__globals__, function.__builtins__)
        self.close()

    def _expect(self, function: FunctionType) -> None:
        super()._expect(function)
        self._due.append(function)

    def _keep_elements(self, array: Array, name: str) -> None:
        pass

    def _visit_instance(self, thing: Any, name: str, layout: ClassLayout) -> None:
        if layout.is_schedule:
            self._add_all(list(vars(thing).values()), name)
        super()._visit_instance(thing, name, layout)


def interference(guarded: Reach, hooks: Iterable[object]) -> Obstacle | None:
    """A write to guarded state that `hooks`, or a reached Operation or schedule, could make."""
    callbacks = [x for x in guarded.things.values() if _is_callback(x)]
    possible = _CallbackReach([*hooks, *callbacks])
    shared = [
        record
        for key, record in guarded.records.items()
        if key in possible.records or key[0] in possible.things
    ]
    for code in possible.entered.values():
        for name, line in _changes(code, shared, possible):
            reason = f"reads `{name}`, which `{code.co_name}` could change during the call"
            return Obstacle(reason, place_in(code, line))
    return None


def _changes(
    code: CodeType, records: list[Record], possible: _CallbackReach
) -> Iterator[tuple[str, int]]:
    writes = writes_of(code)
    origins = {x for target in writes.targets | writes.containers for x in writes.origins(target)}
    scope = possible.scopes[id(code)]
    writes_in_place = possible.writes or any(scope.get(x) is not np for x in origins)
    for record in records:
        if isinstance(record, Members | Elements | PartialContents):
            if writes_in_place:
                yield record.name, 0
            continue
        is_class = issubclass(type(record.holder), type)
        if possible.stores_any and isinstance(record, Attributes) and not is_class:
            yield record.name, 0
        for variable, attribute, line in writes.stores:
            # `__init__` writes to a new object, and a method's `self` is never a class.
            if variable in code.co_varnames[:1] and code.co_name == "__init__":
                continue
            if not (variable == "self" and is_class) and _has(record, variable, attribute):
                yield ".".join(x for x in (variable, attribute) if x not in ("", UNKNOWN)), line


def _has(record: Record, variable: str, attribute: str) -> bool:
    """Whether the record guards the place that `variable.attribute`, or `variable`, could be."""
    if type(record.holder) is CellType:
        return not attribute and record.name == variable
    if isinstance(record, Fields):
        return any(key.__name__ == attribute for key in record.found)
    if isinstance(record, Attributes):
        return bool(attribute) and (record.names is None or attribute in record.names)
    return isinstance(record, Globals) and (attribute or variable) in record.found


def _is_callback(thing: Any) -> bool:
    """Whether it is a schedule, or the class of a user's Operation."""
    if issubclass(kind := type(thing), type):
        return issubclass(thing, Operation) and not layout_of(thing).is_trusted
    return layout_of(kind).is_schedule
