"""Checks that ranks hold the same arrays, from a short digest of each.

A digest is linear in the elements. Unlike a hash, it lets hosts with different CPUs round
differently.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np

from parallel_ad.arrays import Array, DType
from parallel_ad.distributed.world import World

_WIDTH = 128
_TOLERANCE = 1e-4
# One check reads about this many elements of a larger weight, whose steps may touch few rows.
_WINDOW = 1 << 20
# Its multiples modulo 1 are evenly spread, even if only every k-th is taken.
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


@functools.lru_cache(maxsize=256)
def _factors(count: int, dtype: DType) -> Array:
    """Fixed random weights, so that the order of the elements affects the digest."""
    rng = np.random.default_rng(0)
    return np.asarray(rng.uniform(0.5, 1, count) * rng.choice([-1, 1], count), dtype)


def digest(x: Array) -> Array:
    """`_WIDTH` weighted sums, with each element in exactly one."""
    flat = np.ravel(x)
    if flat.dtype.kind == "c":
        flat = flat.view(flat.real.dtype)
    count, rest = divmod(flat.size, _WIDTH)
    sums = np.zeros(_WIDTH)
    with np.errstate(all="ignore"):
        sums[:rest] = flat[count * _WIDTH :]
        if count:  # Unlike a product, this converts the dtype without a copy of it all.
            factors = _factors(count, np.result_type(flat.dtype, np.float32))
            sums += np.einsum("i,ij", factors, flat[: flat.size - rest].reshape(count, -1))
    if np.isfinite(sums).all() or np.isfinite(flat).all():
        return sums
    # A NaN would hide all else in its sum.
    return digest(np.nan_to_num(flat, nan=1.0, posinf=2.0, neginf=-2.0))


def _window(x: Array, turn: int) -> Array:
    """The rows that check number `turn` reads. Over many checks, all rows are read."""
    if x.size <= _WINDOW:
        return x
    rows = max(len(x) * _WINDOW // x.size, 1)
    start = rows * int(turn * _GOLDEN_RATIO % 1 * math.ceil(len(x) / rows))
    return x[start : start + rows]


def drifted(caller: str, position: int, rank: int) -> ValueError:
    return ValueError(
        f"{caller}: parameters[{position}] of rank {rank} is not rank 0's. Call "
        "distributed.broadcast(model, optimizer) first, and then step and load alike on all ranks."
    )


def first_difference(
    world: World, weights: Sequence[Array], batch: Sequence[Array] = ()
) -> tuple[int, int] | None:
    """Within a collective: the position of an array that differs from rank 0's, and its rank."""
    world.comparisons += 1
    arrays = [*(_window(x, world.comparisons) for x in weights), *batch]
    mine = np.reshape([digest(x) for x in arrays], (-1, _WIDTH))
    first = mine.copy()
    world.broadcast([first])
    verdicts = np.zeros((len(arrays), world.size), np.int8)
    if mine.tobytes() != first.tobytes():
        scale = np.abs(np.where(np.isfinite(first), first, 0)).max(axis=1, keepdims=True)
        close = np.isclose(mine, first, rtol=0, atol=_TOLERANCE * scale, equal_nan=True)
        verdicts[:, world.rank] = ~close.all(axis=1)
    found = np.argwhere(world.total(verdicts)).tolist()
    return (found[0][0], found[0][1]) if found else None
