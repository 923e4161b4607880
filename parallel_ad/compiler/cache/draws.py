"""Draws from NumPy's generators, which each replay makes again, in eager mode's order.

While a function is traced, a stand-in takes each generator's place. For any other thread, and after
the trace, the stand-in is the generator.
"""

import copy
import random
import threading
from collections.abc import Callable, Sequence
from contextvars import ContextVar, copy_context
from functools import partial
from types import BuiltinMethodType, MethodType
from typing import Any, NamedTuple, TypeVar

import numpy as np

from parallel_ad.errors import TraceError
from parallel_ad.graph import trees
from parallel_ad.graph.mode import current_mode
from parallel_ad.graph.tensor import Tensor, unwrap
from parallel_ad.threads.context import context_variable

_GENERATORS = (np.random.Generator, np.random.RandomState)
_DEFAULT_RNG, _SEED = np.random.default_rng, np.random.seed
_GLOBAL: Any = np.random.normal.__self__  # type: ignore[attr-defined]
# These return no numbers, or write to an argument.
_REFUSED = {"bytes", "shuffle", "spawn", "seed", "get_state", "set_state"}
T = TypeVar("T")


class _Call(NamedTuple):
    draws: "Draws"
    arguments: Sequence[Any]
    #: Draws whose settings are traced values. An effect makes each, and a read then takes it.
    made_ahead: list[Any]


_call_in_progress: ContextVar[_Call | None] = context_variable("call_in_progress", default=None)


def generator_of(value: Any) -> Any:
    """The generator that `value` is, or is a method of, as `np.random.normal` is. Or else None."""
    if type(value) in (MethodType, BuiltinMethodType):
        value = value.__self__
    return value if isinstance(value, _GENERATORS) else None


def is_random(value: Any) -> bool:
    return value is _DEFAULT_RNG or value is _SEED or generator_of(value) is not None


def signature_of(value: Any) -> Any:
    """Generators of one class can share a trace."""
    generator = generator_of(value)
    if generator is None:
        return value
    return type(generator), None if generator is value else value.__name__


def global_states() -> Any:
    """They change if a function draws by a way that has no stand-in."""
    _, key, *rest = _GLOBAL.get_state(legacy=True) if _is_legacy() else (None, np.zeros(0))
    return key.tobytes(), *rest, random.getstate()


def restore_global_states(states: Any) -> None:
    key, *rest, pythons = states
    if key:
        _GLOBAL.set_state(("MT19937", np.frombuffer(key, np.uint32), *rest))
    random.setstate(pythons)


def _is_legacy() -> bool:
    return isinstance(_GLOBAL._bit_generator, np.random.MT19937)


class Draws:
    """The stand-ins of one trace."""

    def __init__(self) -> None:
        self._thread: int | None = threading.get_ident()
        # By the id of a generator: a copy, which gives the trace its example values.
        self._copies: dict[int, Any] = {}

    def close(self) -> None:
        self._thread = None
        self._copies.clear()

    def during(self, arguments: Sequence[Any], work: Callable[[], T]) -> T:
        """Run `work`, whose draws come from the generators among these arguments."""
        context = copy_context()
        context.run(_call_in_progress.set, _Call(self, arguments, []))
        return context.run(work)

    def is_tracing(self) -> bool:
        return self._thread == threading.get_ident() and current_mode().tracer is not None

    def stand_in(self, value: Any, position: int) -> Any:
        """For `value`, which each call has at this position of its arguments."""
        if (generator := generator_of(value)) is None:
            return partial(self._seeding, value)
        if generator is not value:
            return partial(self.draw, generator, position, value.__name__)
        is_new = isinstance(value, np.random.Generator)
        kind: Any = _Generator if is_new else _RandomState
        stand_in = kind(value.bit_generator if is_new else value._bit_generator)
        stand_in.origin = self, value, position
        return stand_in

    def _seeding(self, function: Callable[..., Any], seed: Any = None) -> Any:
        if self.is_tracing() and (function is _SEED or seed is None):
            raise TraceError(f"jit cannot replay `np.random.{function.__name__}()`.")
        return function(seed)

    def draw(self, generator: Any, position: int, method: str, /, *args: Any, **kwargs: Any) -> Any:
        if not self.is_tracing():
            return getattr(generator, method)(*args, **kwargs)
        if method in _REFUSED or kwargs.get("out") is not None:
            raise TraceError(f"jit cannot replay a generator's `{method}`.")
        tracer: Any = current_mode().tracer
        settings, structure = trees.flatten((args, kwargs))
        if id(generator) not in self._copies:
            self._copies[id(generator)] = copy.deepcopy(generator)
        kinds = [type(x) for x in settings]
        examples = list(map(unwrap, settings))
        example = _call(self._copies[id(generator)], method, structure, examples)
        if not any(issubclass(kind, Tensor) for kind in kinds):
            return tracer.read(partial(_draw, position, method, structure, *settings), example)
        tracer.effect(partial(_draw_ahead, position, method, structure), settings)
        return tracer.read(lambda: _current().made_ahead.pop(), example)


def _current() -> _Call:
    call = _call_in_progress.get()
    assert call is not None
    return call


def _call(generator: Any, method: str, structure: trees.Structure, settings: Sequence[Any]) -> Any:
    args, kwargs = trees.unflatten(structure, settings)
    return getattr(generator, method)(*args, **kwargs)


def _draw(position: int, method: str, structure: trees.Structure, *settings: Any) -> Any:
    return _call(generator_of(_current().arguments[position]), method, structure, settings)


def _draw_ahead(*description: Any) -> None:
    _current().made_ahead.append(_draw(*description))


def _stand_in_class(base: type) -> type:
    def attribute(self: Any, name: str) -> Any:
        if name == "origin":
            return object.__getattribute__(self, name)
        draws, generator, position = self.origin
        if name.startswith("_") or not callable(getattr(generator, name)):
            if draws.is_tracing() and name.endswith("bit_generator"):
                raise TraceError("jit cannot replay a use of a generator's `bit_generator`.")
            if (call := _call_in_progress.get()) and call.draws is draws:
                generator = call.arguments[position]  # Dropout keeps the stand-in for its replays.
            return getattr(generator, name)
        return partial(draws.draw, generator, position, name)

    return type(base.__name__, (base,), {"__getattribute__": attribute})


_Generator, _RandomState = map(_stand_in_class, _GENERATORS)
