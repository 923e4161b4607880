"""Runs a body once to trace it, such that nothing has happened if it turns out to be impure.

The run is stopped before code that could reach hidden state or that stores under a name, and before
a method that would change a container. Item stores and in-place operators give no notice, so those
are undone from the snapshot.
"""

import math
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, TypeVar

from parallel_ad.observation import hook
from parallel_ad.observation.code import Store, summary_of
from parallel_ad.observation.obstacles import Impure, Obstacle, place_in
from parallel_ad.observation.reach import Blocked, Reach
from parallel_ad.observation.records import Attributes, Elements, Fields, Members
from parallel_ad.observation.watching import Watch

T = TypeVar("T")


class _Stop(BaseException):
    """Unwinds the body. It passes `except Exception`."""


class _Copy(Elements):
    compared_bytes = math.inf


class _Undoable(Reach):
    """It reads no array until some code could write to one."""

    is_for_guards = False

    def __init__(self) -> None:
        super().__init__()
        self._arrays: list[tuple[Any, str]] = []

    def _keep_elements(self, array: Any, name: str) -> None:
        if not self.writes:
            self._arrays.append((array, name))
        elif array.flags.writeable:
            self._record(_Copy, array, name).take(...)

    def _allow_writes(self) -> None:
        self.writes = True
        while self._arrays:
            self._keep_elements(*self._arrays.pop())

    def undo(self) -> Obstacle | None:
        """What the code that ran could not have changed is another thread's doing, and stays."""
        first = None
        for record in reversed(self.records.values()) if self.writes or self.stores else ():
            if self.writes if isinstance(record, Members | Elements) else self.stores:
                for key in list(record.changes(record.holder, record.found)):
                    record.undo(key)
                    first = self.block(f"changes `{(name := record.name_of(key))}`", name).args[0]
        return first


class _Speculation(Watch):
    _reach: _Undoable

    def _meet(self, obstacle: Obstacle) -> None:
        super()._meet(obstacle)
        raise _Stop

    def _see_own(self, frame: FrameType) -> None:
        super()._see_own(frame)
        code = frame.f_code
        for store in summary_of(code).stores:
            if self._is_outside(store, frame):
                name = ".".join(part for part in store[:2] if part not in ("", "?"))
                raise Blocked(Obstacle(f"changes `{name}`", place_in(code, store.line)))
        if self.catches and not hook.SURVIVES_ERRORS:  # It could go on unwatched after a stop.
            raise Blocked(Obstacle("could catch an exception", place_in(code)))

    def _is_outside(self, store: Store, frame: FrameType) -> bool:
        """Whether it is likely to change what was there before. If this errs, that is undone."""
        code, reach, (variable, attribute, _) = frame.f_code, self._reach, store
        if not attribute:
            return variable not in code.co_freevars or bool(reach.functions[id(code)])
        if variable in frame.f_locals and variable not in summary_of(code).rebound:
            return id(frame.f_locals[variable]) in reach.things
        if variable != "?" and variable not in (*code.co_varnames, *code.co_cellvars):
            return True
        return any(
            attribute in record.before
            if isinstance(record, Attributes)
            else isinstance(record, Fields) and any(k.__name__ == attribute for k in record.found)
            for record in reach.records.values()
            if not issubclass(type(record.holder), type)
        )

    def _see_after_obstacle(self, frame: FrameType, module: str) -> None:
        if id(frame.f_code) in self._reach.functions:
            raise _Stop

    def _see_builtin(self, frame: FrameType, builtin: Any) -> None:
        if self.obstacle is not None:
            raise _Stop
        super()._see_builtin(frame, builtin)

    def run(self, work: Callable[[], T]) -> T:
        def unless_blind() -> T:
            if self.obstacle is not None:
                raise _Stop
            return work()

        hook.unobserved(lambda: self._begin(work))
        try:
            try:
                result = hook.watched(unless_blind, self)
            finally:
                self.obstacle = self._undo()
        except (_Stop, Exception):
            if self.obstacle is None:
                raise
        if self.obstacle is not None:
            raise Impure(self.obstacle) from None
        return result

    def _undo(self) -> Obstacle | None:
        changed = hook.unobserved(self._reach.undo)
        return self.obstacle or changed


def speculate(work: Callable[[], T], roots: Sequence[object]) -> tuple[T, bool]:
    """The result, and whether the user's code that ran could catch an exception.

    If `work` is impure this raises Impure. Whatever it raises, nothing has happened.
    """
    speculation = _Speculation(_Undoable(), roots)
    return speculation.run(work), speculation.catches
