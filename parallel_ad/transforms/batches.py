"""Cuts a call's arguments into shards, each along its own batch axis."""

import itertools
import operator
from typing import Any, NamedTuple

import numpy as np

from parallel_ad.arrays import Value
from parallel_ad.graph import trees
from parallel_ad.graph.tensor import Tensor


class Piece(NamedTuple):
    arguments: tuple[Any, ...]
    samples: int
    share: float  # Of the whole batch's samples.
    #: The arrays among the arguments that were cut, each with its axis.
    cuts: list[tuple[Value, int]]


def check_axes(in_axes: Any) -> None:
    for axis in trees.flatten(in_axes)[0]:
        if axis is not None and (isinstance(axis, bool) or not hasattr(axis, "__index__")):
            raise TypeError(
                "data_parallel: in_axes must be a whole number or None, or a tuple with one for "
                f"each positional argument, but it holds {axis!r}."
            )


def split_batch(batch: tuple[Any, ...], in_axes: Any, shards: int) -> list[Piece]:
    """At most `shards` pieces, of which none is empty."""
    leaves, structure = trees.flatten(batch)
    wanted = trees.broadcast_prefix(in_axes, batch, "data_parallel: in_axes")
    axes = list(map(_axis_of, leaves, wanted))
    lengths = sorted({x.shape[k] for x, k in zip(leaves, axes, strict=True) if k is not None})
    if len(lengths) > 1:
        raise ValueError(
            f"data_parallel: the batch's arrays have different lengths, {lengths}. Give each one's "
            "batch axis in in_axes, and None for whatever every shard needs whole."
        )
    if not lengths or not (samples := lengths[0]):
        raise ValueError(
            "data_parallel: the batch is empty. Pass its arrays by position, with an axis in "
            "in_axes."
        )
    count = min(shards, samples)
    pieces = []
    for start, stop in itertools.pairwise(samples * k // count for k in range(count + 1)):
        parts = [
            leaf if axis is None else leaf[(*[slice(None)] * axis, slice(start, stop))]
            for leaf, axis in zip(leaves, axes, strict=True)
        ]
        cuts = [(part, axis) for part, axis in zip(parts, axes, strict=True) if axis is not None]
        size = stop - start
        pieces.append(Piece(trees.unflatten(structure, parts), size, size / samples, cuts))
    return pieces


def _axis_of(leaf: Any, axis: Any) -> int | None:
    if leaf is None or axis is None:
        return None
    if not isinstance(leaf, np.ndarray | Tensor) or not leaf.ndim:
        raise TypeError(
            f"data_parallel cuts a positional argument along its axis {axis}, which this "
            f"{type(leaf).__name__} lacks. Pass samples as arrays, and the rest by keyword or with "
            "None in in_axes."
        )
    if not -leaf.ndim <= axis < leaf.ndim:
        raise ValueError(
            f"data_parallel: in_axes names axis {axis} of an array of shape {leaf.shape}."
        )
    return operator.index(axis) % leaf.ndim
