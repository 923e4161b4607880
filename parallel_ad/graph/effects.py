"""Reads and writes of state outside the graph, which `jit` must repeat at every call."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from parallel_ad.arrays import Array, Value
from parallel_ad.graph.mode import changed_mode, current_mode
from parallel_ad.graph.node import Leaf, with_leaves_locked
from parallel_ad.graph.tensor import Tensor


def effect(action: Callable[..., object], *values: Value) -> None:
    """Call `action` with the values' arrays: now, or under `jit` at this point of every replay."""
    if (tracer := current_mode().tracer) is not None:
        tracer.effect(action, values)
    else:
        action(*(value.data if isinstance(value, Tensor) else value for value in values))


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
