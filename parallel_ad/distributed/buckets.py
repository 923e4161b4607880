"""Packs many gradients into few messages."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from parallel_ad.arrays import Array, DType
from parallel_ad.core.node import Leaf

BUCKET_BYTES = 4 << 20


def wire_dtype(dtype: DType) -> DType:
    """MPI cannot add float16."""
    return np.promote_types(dtype, np.float32)


class Bucket:
    """One message, with a place for the gradient of each of some leaves of one dtype."""

    def __init__(self, leaves: Sequence[Leaf]) -> None:
        ends = np.cumsum([math.prod(leaf.shape) for leaf in leaves])
        self.message = np.empty(ends[-1], wire_dtype(leaves[0].dtype))
        pieces = zip(leaves, np.split(self.message, ends[:-1]), strict=True)
        self.places = {leaf: piece.reshape(leaf.shape) for leaf, piece in pieces}

    def pack(self, leaf: Leaf, gradient: Array | None, share: float) -> None:
        if gradient is None:
            self.places[leaf].fill(0)
        else:
            np.multiply(gradient, share, out=self.places[leaf], dtype=self.message.dtype)


def grouped(leaves: Iterable[Leaf]) -> list[list[Leaf]]:
    """Groups of one dtype, each closed at `BUCKET_BYTES`, in the order of their last leaves."""
    groups: list[list[Leaf]] = []
    filling: dict[DType, tuple[list[Leaf], int]] = {}
    for leaf in leaves:
        group, held = filling.pop(leaf.dtype, ([], 0))
        group.append(leaf)
        if (held := held + math.prod(leaf.shape) * leaf.dtype.itemsize) < BUCKET_BYTES:
            filling[leaf.dtype] = group, held
        else:
            groups.append(group)
    return groups + [group for group, _ in filling.values()]
