"""Routines that go through a row in order: running totals, sorting, and dropout's draws."""

import math

import numpy as np

from parallel_ad.arrays import Array, DType, Shape
from parallel_ad.kernels.kernel import kernel
from parallel_ad.kernels.sums import WIDER


@kernel("(n)->(n)")
def running_sum(x: Array) -> Array:
    return np.cumsum(x, -1, WIDER.get(x.dtype.char, x.dtype)).astype(x.dtype)


@kernel("(n)->(n)")
def running_product(x: Array) -> Array:
    return np.cumprod(x, -1)


@kernel("(n)->(n)")
def running_max(x: Array) -> Array:
    return np.maximum.accumulate(x, -1)


@kernel("(n)->(n)")
def running_min(x: Array) -> Array:
    return np.minimum.accumulate(x, -1)


@kernel("(n)->()")
def row_product(x: Array) -> Array:
    return np.asarray(np.prod(x, -1))


@kernel("(n)->(n)")
def sorted_row(x: Array) -> Array:
    return np.sort(x, -1)


@kernel("(n),()->(n)")
def row_order(x: Array, stable: Array) -> Array:
    return np.argsort(x, -1, stable=bool(stable.any()))


@kernel("(n),(),()->()")
def sorted_place(ordered: Array, x: Array, right: Array) -> Array:
    """All the rows of `ordered` are the same."""
    row = ordered[(0,) * (ordered.ndim - 1)]
    return np.asarray(np.searchsorted(row, x, "right" if right.any() else "left"))


@kernel("(n),(n),(n)->(n)")
def match_by_value(entries: Array, source: Array, target: Array) -> Array:
    """Moves each entry from its value's place in `source` to that in `target`. Ties share."""
    order = np.argsort(source, kind="stable")
    values, ranked = (np.take_along_axis(x, order, -1) for x in (source, entries))
    is_new = np.ones(values.shape, bool)
    is_new[..., 1:] = values[..., 1:] != values[..., :-1]
    if not is_new.all():
        starts = np.flatnonzero(is_new)
        ties = np.diff(starts, append=is_new.size)
        shares = np.add.reduceat(ranked.ravel(), starts) / ties
        ranked = np.repeat(shares, ties).reshape(ranked.shape)
    moved = np.empty(target.shape, entries.dtype)
    np.put_along_axis(moved, np.argsort(target, kind="stable"), ranked, -1)
    return moved


@kernel("(k),(),(),(n)->(n)")
def dropout_row(key: Array, p: Array, start: Array, like: Array) -> Array:
    """Rows that follow each other in the key's stream, with one `p`. `like` gives the layout."""
    p, skipped = p.flat[0], int(start.flat[0])
    if not 0 <= p <= 1:
        raise ValueError(f"dropout: p must be from 0 to 1, not {p:g}.")
    stream = np.random.PCG64(np.array(key[(0,) * (key.ndim - 1)]).view(np.uint32))
    stream.advance(skipped // 2)
    drawn = np.random.Generator(stream).random(skipped % 2 + like.size, np.float32)[skipped % 2 :]
    kept = drawn.reshape(like.shape) >= np.float32(p)
    return np.multiply(kept, 1 / (1 - p) if p < 1 else 0, dtype=like.dtype)


def dropout_scale(key: Array, p: Array, shape: Shape, dtype: DType, start: int = 0) -> Array:
    """0 with probability `p`, and else `1 / (1 - p)`, from place `start` of the key's stream."""
    like = np.broadcast_to(np.zeros((), dtype), math.prod(shape))
    operands = key.view(np.int32), np.asarray(p, float), np.array(start, np.int64), like
    in_c = dropout_row.ufunc if like.dtype.char in "fd" else None
    scale: Array = (in_c or dropout_row.definition)(*operands)
    return scale.reshape(shape)
