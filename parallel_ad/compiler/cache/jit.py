"""`jit` itself: each call finds a trace that is right for it, and replays that."""

import functools
import sys
import types
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from parallel_ad.compiler.cache.checking import checked_replay
from parallel_ad.compiler.cache.signatures import Call, analyse
from parallel_ad.compiler.cache.traces import MAX_TRACES, Traces
from parallel_ad.compiler.cache.variants import Program
from parallel_ad.compiler.listing import list_graphs, list_trace
from parallel_ad.errors import NumberError, TraceError
from parallel_ad.graph import trees
from parallel_ad.graph.mode import Mode, current_mode
from parallel_ad.graph.tensor import Tensor, resolved
from parallel_ad.ir.numbers import Number
from parallel_ad.native import extension

_take_shortcut = extension.take_shortcut if extension else lambda *_: NotImplemented


def _must_see_operations(watcher: object) -> bool:
    return watcher is not None and not hasattr(watcher, "replayed")


class Compiled:
    """What `jit` returns. Any number of threads may call it."""

    def __init__(self, function: Callable[..., Any], check: bool, always: bool = False) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._check, self._traces = function, check, Traces(function)
        self._always = always
        self._untraceable: deque[object] = deque(maxlen=MAX_TRACES)
        self._transformed: dict[object, Compiled] = {}

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> str | tuple[Any, ...]:
        """A copy starts with no traces. A decorated function goes by its name, as any other."""
        found: object = sys.modules.get(self.__module__)
        for part in (name := getattr(self, "__qualname__", "")).split("."):
            found = getattr(found, part, None)
        return name if found is self else (Compiled, (self._function, self._check, self._always))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        mode = current_mode()
        try:
            if not self._check:
                result = _take_shortcut(self._traces.newest_first, mode, args, kwargs)
                if result is not NotImplemented:
                    return result
            return self._call(mode, args, kwargs)
        except NumberError:
            # Python's own ints can do it, unless part of the call may have taken effect.
            programs = [variant.program for variant in self._traces.newest_first]
            if mode.tracer or not all(x is None or x.is_pure for x in programs):
                raise
        return self._run_eagerly(analyse(args, kwargs), None)

    def _call(self, mode: Mode, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (mode.tracer and mode.tracer.compiling) or _must_see_operations(mode.watcher):
            return self._function(*args, **kwargs)
        if mode.tracer or mode.in_transform:
            return self._within_transform(args, kwargs)
        call = analyse(args, kwargs)
        program, arguments, confirm = self._traces.find(call, self._always)
        if program is None:
            return self._run_eagerly(call, confirm)
        return self._run(program, call, arguments)

    def _within_transform(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """What cannot be compiled, such as a branch on a value, is left to the transform."""
        recorded = current_mode().tracer is not None
        result = self._attempt(args, kwargs, lambda program: program.is_pure or not recorded)
        return self._function(*args, **kwargs) if result is NotImplemented else result

    def _run_transformed(
        self,
        transform: Callable[..., Callable[..., Any]],
        options: tuple[object, ...],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        """An outermost `transform(self, *options)` as one program, or else NotImplemented."""
        mode = current_mode()
        if self._check or mode.tracer or mode.in_transform or mode.watcher is not None:
            return NotImplemented
        if (whole := self._transformed.get(key := (transform, repr(options)))) is None:
            whole = Compiled(transform(self._function, *options), False, self._always)
            whole = self._transformed.setdefault(key, whole)
        # A result with a graph would prepare a second derivative that may never be wanted.
        return whole._attempt(args, kwargs, lambda program: not program.trace.live)

    def _attempt(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], suits: Callable[[Program], bool]
    ) -> Any:
        """The result of a program that `suits`, or NotImplemented if there can be none."""
        key = None
        try:
            key = (call := analyse(args, kwargs)).key
            if key in self._untraceable or Number in map(type, call.arguments):
                return NotImplemented
            program, arguments, _ = self._traces.find(call, self._always)
        except Exception:  # If the fault is the function's own, its eager run raises it again.
            self._untraceable.append(key)
            return NotImplemented
        if program is None or not suits(program):
            return NotImplemented
        try:
            return self._run(program, call, arguments)
        except TraceError:  # A shape depends on values.
            self._untraceable.append(key)
            if not program.is_pure:
                raise
            return NotImplemented

    def _run(self, program: Program, call: Call, arguments: list[Any]) -> Any:
        if self._check and program.is_reusable and current_mode().tracer is None:
            eager = self._traces.trace_again(call, program)
            return program.around(
                arguments, lambda: checked_replay(program.trace, eager, arguments)
            )
        return program.run(arguments)

    def plan(self, *args: Any, **kwargs: Any) -> str:
        """The tasks and instructions that a call with these arguments would run. Runs no effect."""
        program = self._traces.find(analyse(args, kwargs), always=True).program
        return "no plan: this call runs eagerly" if program is None else list_trace(program.trace)

    def graph(self, *args: Any, **kwargs: Any) -> str:
        """The Operations that a call with these arguments would run, as recorded and optimised."""
        program = self._traces.find(analyse(args, kwargs), always=True).program
        return "no graph: this call runs eagerly" if program is None else list_graphs(program.trace)

    def _run_eagerly(self, call: Call, confirm: Callable[[], None] | None) -> Any:
        args, kwargs = trees.unflatten(call.structure, call.arguments)
        leaves, structure = trees.flatten(self._function(*args, **kwargs))
        leaves = list(map(_without_tensor, leaves))
        for k in range(len(leaves)):
            if isinstance(leaves[k], np.ndarray):
                # A replay gives new arrays. The two references are the list's and this call's.
                is_new = sys.getrefcount(leaves[k]) == 2 and leaves[k].flags.owndata
                array = leaves[k] if is_new and leaves[k].flags.carray else leaves[k].copy()
                leaves[k] = array if array.ndim else array[()]
        if confirm is not None:
            confirm()
        return trees.unflatten(structure, leaves)


def _without_tensor(result: Any) -> Any:
    """A Tensor's array, unless the result still has a graph."""
    if isinstance(result, Tensor):
        node = result._node
        if node and current_mode().recording and (node.operation is not None or not node.edges):
            return result
        return resolved(result)._data
    return result


def jit(
    function: Callable[..., Any] | None = None, *, check: bool = False, always: bool = False
) -> Any:
    """Trace `function` once for each signature, and replay it natively on all workers.

    Arrays, floats, Parameters and generators are read at every call. Other arguments, shapes and
    dtypes make up the signature. When an attribute, global or closed-over value that the function
    reads has changed, it is traced again. `check=True` also runs the function eagerly at every
    call, and raises if the two differ. When signatures keep changing, the rare ones run eagerly,
    unless `always=True`.
    """
    if function is None:
        return functools.partial(jit, check=check, always=always)
    if not callable(function):
        raise TypeError(f"jit needs a function, not {type(function).__name__}.")
    return Compiled(function, check, always)
