"""Checks that ranks hold the same arrays, from a few elements of each."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from parallel_ad.arrays import Array, Shape, Value
from parallel_ad.distributed.world import World
from parallel_ad.graph.effects import read_together
from parallel_ad.graph.tensor import Tensor

_PROBES = 64
# Hosts with different CPUs round differently.
_TOLERANCE = 1e-4


@functools.lru_cache(maxsize=1024)
def _places(shape: Shape) -> tuple[Array, ...]:
    size = math.prod(shape)
    # Not evenly spaced, or they might all be in one column.
    chosen = np.random.default_rng(0).choice(size, min(size, _PROBES), replace=False)
    return np.unravel_index(chosen, shape)


def probe(x: Value) -> Value:
    """Some of the elements, at places that depend on the shape alone."""
    return x[_places(x.shape)] if x.ndim else x.reshape(1)


def probes_of(tensors: Sequence[Tensor]) -> list[Array]:
    return list(map(probe, read_together(tensors)))


def drifted(caller: str, position: int, rank: int) -> ValueError:
    return ValueError(
        f"{caller}: parameters[{position}] of rank {rank} is not rank 0's. Call "
        "distributed.broadcast(model, optimizer) first, and then step and load alike on all ranks."
    )


def first_difference(world: World, probes: Sequence[Array]) -> tuple[int, int] | None:
    """In a meeting. The position of a probe that is not rank 0's, and the rank that holds it."""
    mine = np.zeros((len(probes), _PROBES), complex)
    for row, values in zip(mine, probes, strict=True):
        row[: len(values)] = values
    first = mine.copy()
    world.broadcast([first])
    verdicts = np.zeros((len(probes), world.size), np.int8)
    if mine.tobytes() != first.tobytes():
        scale = np.abs(np.where(np.isfinite(first), first, 0)).max(axis=1, keepdims=True)
        close = np.isclose(mine, first, rtol=0, atol=_TOLERANCE * scale, equal_nan=True)
        verdicts[:, world.rank] = ~close.all(axis=1)
    found = np.argwhere(world.total(verdicts)).tolist()
    return (found[0][0], found[0][1]) if found else None
