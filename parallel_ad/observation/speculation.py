"""Runs a body once to trace it, leaving no side effect if it turns out to be impure.

The run is stopped before code that could reach hidden state, or that writes to what it was given or
closes over, and before a method that would change a container. A write through a local alias gives
no notice, so it is undone from the snapshot. A change that the body cannot have made is another
thread's: it stays.
"""

import dis
import inspect
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import starmap
from types import CellType, FrameType, ModuleType
from typing import Any, TypeVar

import numpy as np

from parallel_ad.arrays import Array
from parallel_ad.core.tensor import Tensor
from parallel_ad.observation import hook
from parallel_ad.observation.classes import ClassLayout
from parallel_ad.observation.obstacles import Impure, Obstacle, ObstacleFound, place_in
from parallel_ad.observation.reach import MOST_BYTES, Reach
from parallel_ad.observation.records import (
    CONTAINERS,
    PLAIN,
    Attributes,
    Elements,
    Fields,
    Members,
    Record,
)
from parallel_ad.observation.trust import is_trusted, module_of
from parallel_ad.observation.watching import PurityWatcher
from parallel_ad.observation.writes import UNKNOWN, Store, Writes, writes_of
from parallel_ad.runtime.signals import raise_if_signalled

T = TypeVar("T")
_GENERATORS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_RESUME = dis.opmap["RESUME"]


class _Stop(BaseException):
    """Unwinds the body. The user's `except Exception` does not catch it."""

    stops_a_run = True  # For native/python/profile.c.


class _CopiedElements(Elements):
    compared_bytes = math.inf


class _UndoableReach(Reach):
    """A snapshot that can be restored. It copies no array until some code could write to one."""

    is_for_guards = False

    def __init__(self) -> None:
        super().__init__()
        self._arrays: list[Array] = []
        self._uncopied: list[tuple[Array, str]] = []
        self._needs_copies = False
        self._arguments: dict[str, int] = {}
        #: The variables that may have led to a write. Their frames keep their last values.
        self._suspects: list[tuple[FrameType, str]] = []

    def start(self, roots: Iterable[object]) -> None:
        super().start(roots)
        self.copy_arrays()  # A root may itself be trusted code that writes.

    def prepare(self, frame: FrameType, writes: Writes) -> None:
        """Copy what this frame could overwrite."""
        for name, count in writes.arguments.items():
            self._arguments[name] = max(count, self._arguments.get(name, 0))
        for name, inputs in self.inputs.items():
            self.writes |= self._arguments.get(name, self._arguments.get(UNKNOWN, 0)) > inputs
        self.writes |= "at" in self.names and self.has_ufuncs
        for target in sorted(writes.targets - writes.sources.keys()):
            if self._is_shared(_scope_of(frame, target).get(target)):
                raise ObstacleFound(Obstacle(f"changes `{target}`", place_in(frame.f_code)))
        for target in () if self.writes else writes.targets | writes.containers:
            if not all(self._is_own(frame, name) for name in writes.origins(target)):
                self._suspects.append((frame, target))
                self._needs_copies |= target in writes.targets
        self.copy_arrays()

    def copy_arrays(self) -> None:
        while self._uncopied and (self.writes or self._needs_copies):
            array, name = self._uncopied.pop()
            if (size := array.nbytes) > MOST_BYTES:
                raise self.block(f"might write to `{name}`, which is too large to copy first", name)
            self._count(0, name, size)
            self._record(_CopiedElements, array, name).take(...)

    def close(self) -> None:
        super().close()
        self._suspects.clear()

    def undo(self) -> Obstacle | None:
        first = None
        if self.writes or self._suspects or self.stored or self.stores_any:
            changes = [change for change in self.changes() if self._could_change(*change)]
            for record, key in reversed(changes):  # A later copy of a view may hold a write.
                record.undo(key)
                first = self.changing(record.name_of(key))
        return first

    def open_whole(self, thing: object) -> None:
        super().open_whole(thing)
        self.copy_arrays()

    def _visit_instance(self, thing: Any, name: str, layout: ClassLayout) -> None:
        if layout.base is defaultdict:
            raise self.block(f"uses `{name}`, which a lookup can change", name)
        super()._visit_instance(thing, name, layout)

    def _keep_elements(self, array: Array, name: str) -> None:
        self._arrays.append(array)
        if array.flags.writeable:
            self._uncopied.append((array, name))

    def _could_change(self, record: Record, key: object) -> bool:
        if not isinstance(record, Members | Elements):
            if self.stores_any or record.name_of(key).rpartition(".")[2] in self.stored:
                return True
            # Trusted code may have stored it, as a sparse matrix's `__setitem__` does.
            if not (isinstance(record, Attributes) and record.names is None):
                return False
        return self.writes or any(starmap(self._may_have_written, self._suspects))

    def _may_have_written(self, frame: FrameType, variable: str) -> bool:
        """Whether a write through this variable could have reached the snapshot."""
        if variable not in _scope_of(frame, variable):
            return variable == UNKNOWN
        return variable in writes_of(frame.f_code).unsteady or not self._is_own(frame, variable)

    def _is_shared(self, value: object) -> bool:
        """Whether it is an array or a container from before the run."""
        if type(value) is np.ndarray:
            return not self._is_new(value, 1)
        return issubclass(type(value), CONTAINERS) and id(value) in self.things

    def _is_own(self, frame: FrameType, variable: str) -> bool:
        scope = _scope_of(frame, variable)
        return variable in scope and self._is_new(scope[variable], 4)

    def _is_new(self, value: Any, depth: int) -> bool:
        """Whether it leads to nothing in the snapshot. The recorder checks Tensors itself."""
        if (kind := type(value)) in PLAIN or issubclass(kind, Tensor):
            return True
        if kind is ModuleType:  # As in `xp.sort(x)`. What its functions write is known by name.
            return is_trusted(module_of(vars(value)))
        if id(value) in self.things or not depth:
            return False
        if kind is np.ndarray and not value.dtype.hasobject:
            return not any(np.may_share_memory(value, np.asarray(x)) for x in self._arrays)
        if not issubclass(kind, list | tuple | dict | set):
            return False
        parts = dict.values(value) if issubclass(kind, dict) else value
        return all(self._is_new(part, depth - 1) for part in parts)


class _Speculation(PurityWatcher):
    _reach: _UndoableReach

    def run(self, work: Callable[[], T]) -> T:
        def unless_blocked() -> T:
            if self.obstacle is not None:
                raise _Stop
            return work()

        def undo() -> None:
            changed = self._reach.undo()
            self.obstacle = self.obstacle or changed
            self._reach.close()

        try:
            try:
                hook.unobserved(lambda: self._begin(work))
                result = hook.watched(unless_blocked, self)
            finally:
                hook.unobserved(undo)
        except (_Stop, Exception) as error:
            raise_if_signalled(error)
            if self.obstacle is None:
                raise
        if self.obstacle is not None:
            raise Impure(self.obstacle) from None
        return result

    def _meet(self, obstacle: Obstacle) -> None:
        super()._meet(obstacle)
        raise _Stop

    def _see_own(self, frame: FrameType) -> None:
        if _is_resumed(frame):
            return
        super()._see_own(frame)
        writes = writes_of(code := frame.f_code)
        for store in writes.stores:
            if self._is_outside(store, writes, frame):
                name = ".".join(part for part in store[:2] if part not in ("", UNKNOWN))
                raise ObstacleFound(Obstacle(f"changes `{name}`", place_in(code, store.line)))
        if self.catches and not hook.SURVIVES_ERRORS:  # It could go on unwatched after a stop.
            raise ObstacleFound(Obstacle("could catch an exception", place_in(code)))
        self._reach.prepare(frame, writes)

    def _is_outside(self, store: Store, writes: Writes, frame: FrameType) -> bool:
        """Whether the store is likely to change an older object. One that is missed is undone."""
        code, reach, (variable, attribute, _) = frame.f_code, self._reach, store
        if variable not in (UNKNOWN, *code.co_varnames, *code.co_cellvars, *code.co_freevars):
            return True
        records = reach.records.values()
        if not attribute:
            return any(type(x.holder) is CellType and x.name == variable for x in records)
        if variable in frame.f_locals and variable not in writes.sources:
            return id(frame.f_locals[variable]) in reach.things
        reach.stored.add(attribute)
        return any(
            attribute in record.before
            if isinstance(record, Attributes)
            else isinstance(record, Fields) and any(k.__name__ == attribute for k in record.found)
            for record in records
            if not issubclass(type(record.holder), type)
        )

    def _see_after_obstacle(self, frame: FrameType) -> None:
        if id(frame.f_code) in self._reach.functions and not _is_resumed(frame):
            raise _Stop

    def _see_builtin(self, frame: FrameType, builtin: object) -> None:
        if self.obstacle is not None:
            raise _Stop
        super()._see_builtin(frame, builtin)


def _scope_of(frame: FrameType, variable: str) -> Mapping[str, object]:
    code = frame.f_code
    is_local = variable in (*code.co_varnames, *code.co_cellvars, *code.co_freevars)
    return frame.f_locals if is_local else frame.f_globals


def _is_resumed(frame: FrameType) -> bool:
    """Whether a generator is resuming. It was checked at its start, and may now be closing."""
    if not (code := frame.f_code).co_flags & _GENERATORS:
        return False
    return frame.f_lasti != 2 * code.co_code[::2].find(_RESUME)


def speculate(work: Callable[[], T], roots: Sequence[object]) -> tuple[T, bool]:
    """The result, and whether the user's code that ran could catch an exception.

    If `work` is impure this raises Impure. Whatever it raises, it has left no side effect.
    """
    speculation = _Speculation(_UndoableReach(), roots)
    return speculation.run(work), speculation.catches
