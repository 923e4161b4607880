"""Finds the samples among a call's arguments, and divides them into runs."""

import itertools
import operator
from typing import NamedTuple

import numpy as np

from parallel_ad import trees
from parallel_ad.core.tensor import Tensor, Value
from parallel_ad.stand_ins.pieces import Cut
from parallel_ad.trees import Tree


class BatchArrays(NamedTuple):
    samples: int
    #: The arguments that hold them, each with its axis.
    arrays: list[tuple[Value, Cut]]


def check_axes(in_axes: Tree) -> None:
    for axis in trees.flatten(in_axes)[0]:
        if axis is not None and (isinstance(axis, bool) or not hasattr(axis, "__index__")):
            raise TypeError(
                "data_parallel: in_axes must be a whole number or None, or a tuple with one for "
                f"each positional argument, but it holds {axis!r}."
            )


def batch_in(arguments: tuple[Tree, ...], in_axes: Tree) -> BatchArrays:
    leaves, _ = trees.flatten(arguments)
    wanted = trees.broadcast_prefix(in_axes, arguments, "data_parallel: in_axes")
    axes = map(_axis_of, leaves, wanted)
    pairs = zip(leaves, axes, strict=True)
    arrays = [(x, Cut(axis)) for x, axis in pairs if axis is not None]
    lengths = sorted({x.shape[cut.axis] for x, cut in arrays})
    if len(lengths) > 1:
        raise ValueError(
            f"data_parallel: the batch's arrays have different lengths, {lengths}. Give each one's "
            "batch axis in in_axes, and None for whatever holds no samples."
        )
    if not lengths or not lengths[0]:
        raise ValueError(
            "data_parallel: the batch is empty. Pass its arrays by position, with an axis in "
            "in_axes."
        )
    return BatchArrays(lengths[0], arrays)


def runs_of(samples: range, count: int) -> list[range]:
    """`count` runs of about one length."""
    ends = (len(samples) * k // count for k in range(count + 1))
    return [samples[start:stop] for start, stop in itertools.pairwise(ends)]


def _axis_of(leaf: object, axis: int | None) -> int | None:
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
