"""`jit` itself: which arguments are inputs, and which trace serves a call."""

import functools
import operator
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from parallel_ad.compiler.cache.checking import checked_replay
from parallel_ad.compiler.cache.collector import without_collector
from parallel_ad.compiler.listing import list_trace
from parallel_ad.compiler.trace import Trace
from parallel_ad.graph import trees
from parallel_ad.graph.mode import current_mode, restoring_mode
from parallel_ad.graph.operation import escaped_trace
from parallel_ad.graph.tensor import Parameter, Tensor
from parallel_ad.kernels.memory import recycling
from parallel_ad.threads import sync
from parallel_ad.threads.pool import current_crew

MAX_TRACES = 64
_ONLY_ARRAYS = {np.ndarray}
_layout_of = operator.attrgetter("shape", "dtype")


class _Call(NamedTuple):
    arguments: list[Any]
    structure: trees.Structure
    traced: Sequence[int]
    key: Hashable


class _Cached(NamedTuple):
    trace: Trace
    keyed_by_identity: list[Any]  # Kept alive, so that nothing else gets their ids.


def _analyse(args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Call:
    arguments, structure = trees.flatten((args, kwargs))
    key: list[Any] = [structure, current_mode().recording]
    if set(map(type, arguments)) == _ONLY_ARRAYS:  # The loop below would show in a short step.
        key += map(_layout_of, arguments)
        return _Call(arguments, structure, range(len(arguments)), tuple(key))
    traced = []
    for position, value in enumerate(arguments):
        kind = type(value)
        if kind is np.ndarray:
            key.append(_layout_of(value))
        elif isinstance(value, Parameter):
            key += Parameter, id(value)
            continue
        elif isinstance(value, Tensor):
            if value._slot is not None:
                raise escaped_trace()
            key += Tensor, value.shape, value.dtype, value._node is None
        elif isinstance(value, np.ndarray | np.number | np.bool):
            if hasattr(value, "mask"):
                raise TypeError("jit would ignore a masked array's mask; use np.where.")
            key += kind, value.shape, value.dtype
        elif kind is float or kind is complex:
            key.append(kind)
        elif isinstance(value, Hashable):
            key.append((kind, value))
            continue
        else:
            raise TypeError(
                f"jit cannot tell whether an argument of type {kind.__name__} has changed. Pass "
                "its arrays and numbers, in dicts, lists or tuples."
            )
        traced.append(position)
    return _Call(arguments, structure, traced, tuple(key))


def _must_see_operations(watcher: object) -> bool:
    return watcher is not None and not hasattr(watcher, "replayed")


class Compiled:
    """What `jit` returns. Any number of threads may call it."""

    def __init__(self, function: Callable[..., Any], check: bool) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._check = function, check
        # Guards changes to _cache, whose oldest entry is first. Never held while tracing, which
        # runs the user's code: threads that meet a new signature together each trace it.
        self._lock = sync.make_lock()
        self._cache: dict[Hashable, tuple[_Cached, ...]] = {}

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        mode = current_mode()
        if mode.tracer or mode.in_transform or _must_see_operations(mode.watcher):
            return self._function(*args, **kwargs)
        call = _analyse(args, kwargs)
        trace = self._trace_for(call)
        if self._check:
            eager = self._trace(call, draws=True)
            return current_crew().run(lambda: checked_replay(trace, eager, call.arguments))
        with recycling():
            return current_crew().run(
                lambda: trace.replay(call.arguments, trace.bind(call.arguments))
            )

    def plan(self, *args: Any, **kwargs: Any) -> str:
        """The tasks and instructions that a call with these arguments would run. Runs no effect."""
        return list_trace(self._trace_for(_analyse(args, kwargs)))

    def _trace(self, call: _Call, draws: bool = False) -> Trace:
        def flat_function(arguments: list[Any]) -> Any:
            args, kwargs = trees.unflatten(call.structure, arguments)
            return self._function(*args, **kwargs)

        return restoring_mode(lambda: Trace(flat_function, call.arguments, call.traced, draws))

    def _compile(self, call: _Call) -> Trace:
        trace = self._trace(call)
        trace.prepare()
        return trace

    def _trace_for(self, call: _Call) -> Trace:
        for cached in self._cache.get(call.key, ()):
            if cached.trace.is_current():
                return cached.trace
        trace = without_collector(lambda: self._compile(call))
        cached = _Cached(trace, [x for x in call.arguments if isinstance(x, Parameter)])
        with self._lock:
            self._cache[call.key] = (cached, *self._cache.pop(call.key, ()))[:MAX_TRACES]
            while sum(map(len, self._cache.values())) > MAX_TRACES:
                del self._cache[next(iter(self._cache))]
        return trace


def jit(function: Callable[..., Any] | None = None, *, check: bool = False) -> Any:
    """Trace `function` once for each signature, and replay it natively on all workers.

    Arrays, floats, Parameters and closed-over arrays are read at every call. Other arguments,
    shapes and dtypes make up the signature. Whatever else Python computes while tracing is frozen;
    `check=True` also runs the function eagerly at every call, and raises if the two differ.
    """
    if function is None:
        return functools.partial(jit, check=check)
    if not callable(function):
        raise TypeError(f"jit needs a function, not {type(function).__name__}.")
    return Compiled(function, check)
