"""Whether the user's code that a replay still runs could change what the skipped Python reads.

Gradient hooks, Operations and the functions of schedules run in the middle of a replay, after its
guards have been checked. They may write only on some calls, so all their branches count.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import CellType, CodeType, FunctionType
from typing import Any

import numpy as np

from parallel_ad.core.operation import Operation
from parallel_ad.observation.classes import Layout, home_of, layout_of
from parallel_ad.observation.code import with_inner
from parallel_ad.observation.obstacles import Obstacle, place_in
from parallel_ad.observation.parts import Part
from parallel_ad.observation.reach import Blocked, Reach
from parallel_ad.observation.records import Attributes, Elements, Fields, Items, Members, Record
from parallel_ad.observation.writes import UNKNOWN, writes_of


class _Possible(Reach):
    """It takes every function that it reaches to run, and goes past hidden state."""

    is_for_guards = False

    def __init__(self, callbacks: Iterable[object]) -> None:
        super().__init__()
        #: By the id of the code, its globals.
        self.scopes: dict[int, dict[str, Any]] = {}
        self._due: list[FunctionType] = []
        self._pending.extend((callback, "") for callback in callbacks)
        while self._pending or self._due:
            with suppress(Blocked):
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

    def _keep_elements(self, array: Any, name: str) -> None:
        pass

    def _visit_instance(self, thing: Any, name: str, layout: Layout) -> None:
        if _is_schedule(thing):
            self._add_all(list(vars(thing).values()), name)
        super()._visit_instance(thing, name, layout)


def interference(guarded: Reach, hooks: Iterable[object]) -> Obstacle | None:
    """For these hooks, and the Operations and schedules that the function has reached."""
    callbacks = [x for x in guarded.things.values() if _is_schedule(x) or _is_users_operation(x)]
    possible = _Possible([*hooks, *callbacks])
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
    code: CodeType, records: list[Record], possible: _Possible
) -> Iterator[tuple[str, int]]:
    writes = writes_of(code)
    origins = {x for target in writes.targets | writes.containers for x in writes.origins(target)}
    scope = possible.scopes[id(code)]
    writes_in_place = possible.writes or any(scope.get(x) is not np for x in origins)
    for record in records:
        if isinstance(record, Members | Elements | Part):
            if writes_in_place:
                yield record.name, 0
            continue
        is_class = issubclass(type(record.holder), type)
        if possible.stores_any and isinstance(record, Attributes) and not is_class:
            yield record.name, 0
        for variable, attribute, line in writes.stores:
            # A method's own object is no class, and is new to its `__init__`.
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
    return isinstance(record, Items) and (attribute or variable) in record.found


def _is_schedule(thing: object) -> bool:
    return any(home_of(base) == "parallel_ad.optim.schedule" for base in type(thing).__mro__)


def _is_users_operation(thing: Any) -> bool:
    is_class = issubclass(type(thing), type)
    return is_class and issubclass(thing, Operation) and not layout_of(thing).is_trusted
