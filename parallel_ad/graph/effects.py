"""Reads and writes of state outside the graph, which `jit` must repeat at every call."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from parallel_ad.arrays import Array, Value
from parallel_ad.errors import TraceError
from parallel_ad.graph.mode import changed_mode, current_mode
from parallel_ad.graph.node import Leaf, with_leaves_locked
from parallel_ad.graph.tensor import Tensor

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., object])


class Stateful:
    """The base of Module. `jit` replays what a function keeps on one, even counts and lists."""

    def _keep(self, name: str, value: object) -> None:
        """Store an attribute. A replay calls this, and no `__setattr__` of a subclass."""
        raise NotImplementedError


def walks_members(method: F) -> F:
    """Tell `jit` that a method reads which Modules and Tensors are within this Module, no more."""
    vars(method)["walks_members"] = True
    return method


def effect(action: Callable[..., object], *values: Value) -> None:
    """Call `action` with the values' arrays: now, or under `jit` at this point of every replay."""
    if (tracer := current_mode().tracer) is not None:
        tracer.effect(action, values)
    else:
        action(*(value.data if isinstance(value, Tensor) else value for value in values))


def read(source: Callable[[], Value]) -> Value:
    """`source()`: now, or under `jit` at this point of every replay. It must change nothing."""
    tracer = current_mode().tracer
    return source() if tracer is None else tracer.read_once(source)


def guard(source: Callable[[], T]) -> T:
    """`source()`. Under `jit`, a later call for which it gives another value is traced again."""
    tracer = current_mode().tracer
    return source() if tracer is None else tracer.guard(source)


def refuse_replay(what: str) -> None:
    """Raise under `jit`, for a use of outside state that cannot be an effect or a read."""
    if current_mode().tracer is not None:
        raise TraceError(f"jit cannot replay {what}. Do it outside the compiled function.")


def read_together(tensors: list[Tensor]) -> list[Array]:
    """The Tensors' arrays, with no optimizer step between the first and the last."""
    leaves = [tensor._node for tensor in tensors if isinstance(tensor._node, Leaf)]
    pinned = current_mode().pinned or {}
    return with_leaves_locked(leaves, lambda: [pinned.get(id(t), t._data) for t in tensors])


@contextmanager
def snapshot(parameters: Iterable[Tensor]) -> Iterator[None]:
    """Compute with the weights of one instant, while other threads go on stepping.

    Gradients still reach the Parameters. Nothing is copied, since a step swaps in new arrays.
    """
    tensors = list(parameters)
    pinned = dict(zip(map(id, tensors), read_together(tensors), strict=True))
    with changed_mode(pinned={**(current_mode().pinned or {}), **pinned}):
        yield
