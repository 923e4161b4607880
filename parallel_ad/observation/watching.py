"""Follows the frames of one run, and decides whether it was pure."""

import operator
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from types import CodeType, FrameType, ModuleType
from typing import TypeVar

import numpy as np

from parallel_ad.arrays import DType, Shape
from parallel_ad.core.introspection import ops_of, with_inner
from parallel_ad.core.tensor import Tensor
from parallel_ad.observation import hook, trust
from parallel_ad.observation.callbacks import interference
from parallel_ad.observation.code import summary_of
from parallel_ad.observation.guards import Guards
from parallel_ad.observation.obstacles import Obstacle, ObstacleFound, place_in
from parallel_ad.observation.parts import PartialContents
from parallel_ad.observation.reach import Reach
from parallel_ad.observation.records import Elements, Members, Record
from parallel_ad.observation.writes import writes_of
from parallel_ad.runtime.signals import ignoring, raise_if_signalled

T = TypeVar("T")
# The stack is too deep, another thread resized a container, or an object is very odd.
_WALK_ERRORS = (RuntimeError, TypeError, AttributeError, LookupError, ValueError, MemoryError)
_CATCHERS = ("suppress.__enter__", "_BaseExitStack.__init__")
# These use a `__dict__` only for a name that the user's code gave, or that is reached anyway.
_BY_ONE_NAME = ("training", "__get__", "update_wrapper", "<module>")


class PurityWatcher:
    """A frame is the function's own if its code was reached, or was made by code that ran.

    Other frames, such as finalizers, were called by trusted code or by the interpreter.
    """

    def __init__(self, reach: Reach, roots: Sequence[object]) -> None:
        self.obstacle: Obstacle | None = None
        #: Whether the user's code that ran could catch an exception.
        self.catches = False
        self._reach, self._roots = reach, roots
        self._wrappers: set[int] = set()

    def see(self, frame: FrameType, builtin: object) -> None:
        try:
            if builtin is None:
                self._see_frame(frame)
            elif id(frame.f_code) in self._reach.entered:
                self._see_builtin(frame, builtin)
        except ObstacleFound as found:
            self._meet(self._as_users(found.obstacle, frame))
        except _WALK_ERRORS as error:
            self._meet(_unobservable(error, place_in(frame.f_code)))

    def look_again(self) -> None:
        """Nothing to do by default: a trace that serves one call may see any value of that call."""

    def lose_sight(self) -> None:
        self.catches = True
        self.obstacle = self.obstacle or Obstacle("runs where its calls cannot be watched", "")

    def _begin(self, work: Callable[[], object]) -> None:
        self._wrappers = set(map(id, with_inner(getattr(work, "__code__", None))))
        try:
            self._reach.start(self._roots)
        except ObstacleFound as found:
            self.obstacle = found.obstacle
        except _WALK_ERRORS as error:
            self.obstacle = _unobservable(error)

    def _as_users(self, obstacle: Obstacle, frame: FrameType) -> Obstacle:
        """Report an obstacle inside an installed package at the user's line that calls it."""
        callee, caller = frame, frame.f_back
        while caller is not None and _is_installed(callee.f_code):
            if self._owns(caller) and not _is_installed(caller.f_code):
                reason = f"calls `{callee.f_code.co_qualname}`, which {obstacle.reason}"
                return Obstacle(reason, place_in(caller.f_code, caller.f_lineno))
            callee, caller = caller, caller.f_back
        return obstacle

    def _meet(self, obstacle: Obstacle) -> None:
        self.obstacle = self.obstacle or obstacle

    def _see_frame(self, frame: FrameType) -> None:
        code, reach, module = frame.f_code, self._reach, trust.module_of(frame.f_globals)
        if trust.is_trusted_code(code, frame.f_globals):
            self._see_trusted(frame, module)
        elif id(code) in reach.functions and self.obstacle is None:
            self._see_own(frame)
        elif id(code) in self._wrappers or code.co_name == "__del__":
            pass
        elif self.obstacle is not None:
            self._see_after_obstacle(frame)
        elif id(frame.f_globals) in reach.namespaces and not _is_standard(module):
            self.catches |= _catches(frame)
            raise ObstacleFound(
                Obstacle(f"runs `{code.co_name}` by a hidden route", place_in(code))
            )

    def _see_own(self, frame: FrameType) -> None:
        if id(frame.f_code) not in self._reach.entered:
            self.catches |= _catches(frame)
            self._reach.enter(frame.f_code, frame.f_globals, frame.f_builtins)

    def _see_after_obstacle(self, frame: FrameType) -> None:
        self.catches = self.catches or _catches(frame)

    def _see_trusted(self, frame: FrameType, module: str) -> None:
        code, caller = frame.f_code, frame.f_back
        if code.co_qualname in _CATCHERS:
            home = trust.module_of(caller.f_globals) if caller else module
            self.catches |= not trust.is_trusted(home)
        elif trust.is_impure(code, module):
            while caller and module.startswith(trust.IMPURE_PARTS) and not self._owns(caller):
                caller = caller.f_back
            if caller and self._owns(caller):
                place = place_in(caller.f_code, caller.f_lineno)
                raise ObstacleFound(Obstacle(f"calls `{code.co_qualname}`", place))
        elif _reads_whole(code, module):
            if self.obstacle is None:
                for argument in list(frame.f_locals.values()):
                    self._reach.open_whole(argument)
        elif code.co_name != "<module>":
            hook.IGNORED[id(code)] = code

    def _owns(self, frame: FrameType) -> bool:
        return id(frame.f_code) in self._reach.entered

    def _see_builtin(self, frame: FrameType, builtin: object) -> None:
        owner, name = getattr(builtin, "__self__", None), getattr(builtin, "__name__", "")
        writes = name in trust.WRITING_METHODS and id(owner) in self._reach.things
        # A module's function and a ufunc's `at` write to an argument, which the records show.
        if (writes or name == "dump") and type(owner) not in (ModuleType, np.ufunc):
            place = place_in(frame.f_code, frame.f_lineno)
            raise ObstacleFound(Obstacle(f"calls `{self._reach.name_of(owner)}.{name}`", place))


def _unobservable(error: Exception, place: str = "") -> Obstacle:
    raise_if_signalled(error)
    return Obstacle(f"could not be observed: {error}", place)


def _is_installed(code: CodeType) -> bool:
    """Only for the wording of an obstacle."""
    path = code.co_filename
    return path.startswith((os.path.dirname(os.__file__), "<frozen")) or "-packages" in path


def _is_standard(module: str) -> bool:
    return module.partition(".")[0] in sys.stdlib_module_names or module.startswith("namedtuple_")


def _catches(frame: FrameType) -> bool:
    """The standard library does not count: it catches only its own errors, as in `Mapping.get`."""
    if frame.f_code.co_name == "__exit__":
        return True
    return not _is_standard(trust.module_of(frame.f_globals)) and summary_of(frame.f_code).catches


def _reads_whole(code: CodeType, module: str) -> bool:
    if module.startswith("parallel_ad.observation") or code.co_name in _BY_ONE_NAME:
        return False
    return not trust.READS_WHOLE.isdisjoint(code.co_names)


class Observation(PurityWatcher):
    """One real run of a function. `roots` are the function, and its arguments other than arrays."""

    def __init__(self, roots: Sequence[object]) -> None:
        super().__init__(Reach(), roots)
        # Looking again may take a few milliseconds, and then a quarter of the time.
        self._next_look = time.monotonic() - 0.02

    def run(self, work: Callable[[], T]) -> T:
        hook.unobserved(lambda: self._begin(work))
        try:
            result = hook.watched(work, self, minds_threads=True)
        except BaseException as error:
            self._meet(Obstacle(f"raises {type(error).__name__}", ""))
            raise
        finally:
            self._reach.close()
        if self.obstacle is None:
            self.obstacle = hook.unobserved(self._first_change)
        return result

    def look_again(self) -> None:
        """Another thread could change a value and change it back, with a read in between.

        The guards would then hold for the old value, and the replay would use the other.
        """
        if self.obstacle is not None or (start := time.monotonic()) < self._next_look:
            return
        reach = self._reach
        with ignoring(RuntimeError):  # Another thread is resizing a dict.
            for record in reach.records.values():
                is_large = isinstance(record, Elements) and record.nanoseconds() > 2000
                for key in () if is_large else record.changes(record.holder, record.found):
                    if not self._could_be_own(record, name := record.name_of(key)):
                        reason = f"reads `{name}` while another thread changes it"
                        self._meet(reach.block(reason, name).obstacle)
        self._next_look += 4 * (time.monotonic() - start)

    def _could_be_own(self, record: Record, name: str) -> bool:
        """Whether the function itself may have made the change, which it may yet undo."""
        reach = self._reach
        writes = list(map(writes_of, reach.entered.values()))
        if isinstance(record, Members | Elements | PartialContents):
            return reach.writes or any(x.targets or x.containers for x in writes)
        stored = {store.attribute or store.variable for x in writes for store in x.stores}
        return reach.stores_any or name.rpartition(".")[2] in stored | reach.stored

    def _first_change(self) -> Obstacle | None:
        try:
            for record, key in self._reach.changes():
                return self._reach.changing(record.name_of(key))
        except _WALK_ERRORS as error:
            return _unobservable(error)
        return None

    def interference(self, hooks: Iterable[object]) -> Obstacle | None:
        """A change to what it reads that `hooks`, or its Operations or schedules, could make."""
        try:
            return interference(self._reach, hooks)
        except _WALK_ERRORS as error:
            return _unobservable(error)

    def reached(self, thing: object) -> bool:
        """Whether the function could get hold of it, other than by being given it as a root."""
        return id(thing) in self._reach.within

    def reached_one_of(self, kind: type) -> bool:
        return kind in map(type, self._reach.things.values())

    @property
    def layouts(self) -> Sequence[tuple[Tensor, Shape, DType]]:
        """The Parameters and Buffers within reach. The guards omit their shapes and dtypes."""
        return [x for x in self._reach.layouts if self.reached(x[0])]

    @property
    def tests_identity(self) -> bool:
        """Whether it could tell a value from a proxy: by `type`, `id`, or `is` and no literal."""
        if any(map(self.reached, (type, id, operator.is_, operator.is_not))):
            return True
        return any(
            b.name == "IS_OP" and a.name != "LOAD_CONST"
            for code in self._reach.entered.values()
            for a, b in pairwise(ops_of(code))
        )

    @property
    def prints(self) -> bool:
        """Whether the function could print, log or warn, which counts as pure."""
        reaches = self.reached(print) or self.reached(warnings.warn)
        return reaches or not self._reach.names.isdisjoint(trust.LOGGING - {"log"})

    @property
    def guard_nanoseconds(self) -> float:
        return sum(record.nanoseconds() for record in self._reach.records.values())

    def guards(self, expire: Callable[[], object]) -> Guards:
        """Guards of the state before the run. They call `expire` when they can never hold again."""
        return Guards(self._reach.records.values(), expire)
