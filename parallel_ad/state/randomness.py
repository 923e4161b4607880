"""Random draws that can be repeated. A draw is a key, and its numbers depend on the key alone."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeVar

import numpy as np

from parallel_ad.arrays import Array
from parallel_ad.core.mode import current_mode
from parallel_ad.core.operation import Builtin
from parallel_ad.core.tensor import Value, not_replayed
from parallel_ad.runtime import sync
from parallel_ad.runtime.context import context_variable

T = TypeVar("T")
_generator = np.random.default_rng()
sync.unlock_after_fork(_generator.bit_generator.lock)
# A key, a branch of it, the count of draws so far, and the trace that the stream was opened in.
_stream: ContextVar[tuple[Value, int, Iterator[int], object] | None]
_stream = context_variable("random_stream", default=None)


def seed(value: int | None) -> None:
    """Restart the generator that dropout and the initialisers use when they are given none."""
    not_replayed("calls `seed`")
    state = np.random.default_rng(value).bit_generator.state
    _between_draws(_generator, partial(setattr, _generator.bit_generator, "state", state))


def default_generator(given: np.random.Generator | None = None) -> np.random.Generator:
    """The generator to draw from: `given`, or else ours. A forked child finds it unlocked."""
    if isinstance(given, np.random.Generator):
        sync.unlock_after_fork(given.bit_generator.lock)
    return given or _generator


def state_of(generator: np.random.Generator) -> Mapping[str, Any]:
    return _between_draws(generator, lambda: generator.bit_generator.state)


def _between_draws(generator: np.random.Generator, work: Callable[[], T]) -> T:
    usable = generator if generator is _generator else default_generator(generator)
    lock: Any = usable.bit_generator.lock
    return sync.holding([lock], work)


class DerivedKey(Builtin):
    def __init__(self, path: tuple[int, int]) -> None:
        self.path = path

    def forward(self, key: Array) -> Array:
        keys = key.reshape(-1, key.shape[-1])
        derived = [np.random.SeedSequence(x, spawn_key=self.path).generate_state(4) for x in keys]
        return np.array(derived, np.uint32).reshape(*key.shape[:-1], 4)

    def batch(self, batched: object, key: Value) -> Value:
        return self.again(key)


def next_key(generator: np.random.Generator | None = None) -> Value:
    """A fresh key: from the enclosing stream, or else from `generator` or the default one."""
    tracer, stream = current_mode().tracer, _stream.get()
    if stream is not None and stream[3] is tracer:
        key, branch, draws, _ = stream
        return DerivedKey.apply(key, path=(branch, next(draws)))
    if tracer is not None:
        return tracer.read(partial(next_key, generator), np.zeros(4, np.uint32))
    return default_generator(generator).bit_generator.random_raw(2).view(np.uint32)


@contextmanager
def key_stream(key: Value, branch: int = 0) -> Iterator[None]:
    """Derive the block's draws from `key` and `branch`, so no other thread can disturb them."""
    token = _stream.set((key, branch, itertools.count(), current_mode().tracer))
    try:
        yield
    finally:
        _stream.reset(token)


def in_key_stream() -> bool:
    """Whether this work is meant to give the same bits whatever other threads do."""
    return _stream.get() is not None
