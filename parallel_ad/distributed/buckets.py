"""Packs many gradients into few messages."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from parallel_ad.arrays import Array, DType
from parallel_ad.graph.node import Leaf

BUCKET_BYTES = 4 << 20


def wire_dtype(dtype: DType) -> DType:
    """MPI cannot add float16."""
    return np.promote_types(dtype, np.float32)


class Bucket:
    """Gradients of one dtype times a rank's share, then for each a 1 if this rank has it."""

    def __init__(self, leaves: Sequence[Leaf], share: float) -> None:
        self._leaves = leaves
        ends = np.cumsum([math.prod(leaf.shape) for leaf in leaves])
        self.message = np.empty(ends[-1] + len(leaves), wire_dtype(leaves[0].dtype))
        *self._parts, self._present = np.split(self.message, ends)
        for index, (leaf, part) in enumerate(zip(leaves, self._parts, strict=True)):
            # A rank without samples may hold NaNs, the mean of nothing, and 0 * NaN is not 0.
            grad = leaf.grad if share else None
            self._present[index] = grad is not None
            if grad is None:
                part.fill(0)
            else:
                np.multiply(grad, share, out=part.reshape(leaf.shape), dtype=part.dtype)

    def gradients(self) -> Iterator[tuple[Leaf, Array | None]]:
        """Once `message` holds the sum over ranks. What no rank had stays None."""
        for leaf, part, present in zip(self._leaves, self._parts, self._present, strict=True):
            yield leaf, part.reshape(leaf.shape).astype(leaf.dtype, copy=False) if present else None


def grouped(leaves: Sequence[Leaf]) -> Iterator[list[Leaf]]:
    """Runs of one dtype, each closed by the leaf that takes it to `BUCKET_BYTES`."""
    for dtype in dict.fromkeys(leaf.dtype for leaf in leaves):
        group, held = [], 0
        for leaf in (leaf for leaf in leaves if leaf.dtype == dtype):
            group.append(leaf)
            held += math.prod(leaf.shape) * dtype.itemsize
            if held >= BUCKET_BYTES:
                yield group
                group, held = [], 0
        if group:
            yield group
