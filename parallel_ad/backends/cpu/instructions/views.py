"""Buffers, and strided views of them. Reshaping, transposing and slicing cost no instruction."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from parallel_ad.arrays import Array, DType, Shape

BYTE = np.dtype(np.uint8)


class Buffer:
    """A block of memory that holds one value.

    An `external` buffer is an ndarray that enters or leaves a program. The memory plan places the
    others. A buffer with a `parent` is the part of it that begins at `start`.
    """

    __slots__ = ("external", "nbytes", "parent", "start")

    def __init__(self, nbytes: int, external: bool = False) -> None:
        self.nbytes, self.external = nbytes, external
        self.parent: Buffer | None = None
        self.start = 0


class View(NamedTuple):
    """Offset and strides are in bytes."""

    buffer: Buffer
    offset: int
    shape: Shape
    strides: Shape
    dtype: DType

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def distinct_bytes(self) -> int:
        """Without what broadcasting repeats."""
        lengths = [n for n, stride in zip(self.shape, self.strides, strict=True) if stride or not n]
        return math.prod(lengths) * self.dtype.itemsize

    @property
    def is_whole(self) -> bool:
        """Whether this shows all of its buffer, each element once."""
        return self.nbytes == self.buffer.nbytes and self.transposed(self.order).is_contiguous

    @property
    def can_be_handed_out(self) -> bool:
        """Whether its buffer can become external, as the array with this value in C order."""
        return not self.buffer.external and self.is_contiguous and self.is_whole and self.size > 0

    @property
    def is_contiguous(self) -> bool:
        expected = self.dtype.itemsize
        for length, stride in zip(self.shape[::-1], self.strides[::-1], strict=True):
            if length != 1 and stride != expected:
                return False
            expected *= length
        return True

    @property
    def order(self) -> list[int]:
        """The axes, from the one that varies slowest in memory to the fastest."""
        return sorted(range(len(self.shape)), key=lambda axis: -abs(self.strides[axis]))

    @property
    def extent(self) -> tuple[int, int]:
        """The range of bytes within which all the elements lie."""
        low, high = self.offset, self.offset + self.dtype.itemsize
        for length, stride in zip(self.shape, self.strides, strict=True):
            if not length:
                return 0, 0
            if stride < 0:
                low += (length - 1) * stride
            else:
                high += (length - 1) * stride
        return low, high

    @property
    def mT(self) -> "View":
        last = len(self.shape) - 1
        return self.transposed([*range(last - 1), last, last - 1])

    def with_layout(self, shape: Sequence[int], strides: Sequence[int], shift: int = 0) -> "View":
        return View(self.buffer, self.offset + shift, tuple(shape), tuple(strides), self.dtype)

    def transposed(self, axes: Sequence[int]) -> "View":
        return self.with_layout([self.shape[k] for k in axes], [self.strides[k] for k in axes])

    def broadcast(self, shape: Shape) -> "View":
        if shape == self.shape:
            return self
        kept = [0 if n == 1 else stride for n, stride in zip(self.shape, self.strides, strict=True)]
        return self.with_layout(shape, [0] * (len(shape) - len(kept)) + kept)

    def sliced(self, axis: int, start: int, stop: int) -> "View":
        shape = (*self.shape[:axis], stop - start, *self.shape[axis + 1 :])
        return self.with_layout(shape, self.strides, start * self.strides[axis])

    def indexed(self, index: Sequence[Any]) -> "View":
        """Basic indexing, with an index that NumPy has already accepted."""
        shape: list[int] = []
        strides: list[int] = []
        axis = shift = 0
        for item in index:
            if item is None:
                shape.append(1)
                strides.append(0)
            elif item is Ellipsis:
                skipped = len(self.shape) - sum(i is not None for i in index) + 1
                shape += self.shape[axis : axis + skipped]
                strides += self.strides[axis : axis + skipped]
                axis += skipped
            else:
                picked = range(self.shape[axis])[item]
                if isinstance(picked, range):
                    shape.append(len(picked))
                    strides.append(self.strides[axis] * (picked.step if len(picked) > 1 else 1))
                    picked = picked[0] if picked else 0
                shift += picked * self.strides[axis]
                axis += 1
        return self.with_layout(
            [*shape, *self.shape[axis:]], [*strides, *self.strides[axis:]], shift
        )

    def reshaped(self, shape: Shape) -> "View | None":
        """The same elements in another shape, or None if that needs a copy."""
        if not self.size:
            return self.with_layout(shape, [0] * len(shape))
        runs = merged_axes(self.shape, [self.strides])
        strides, left, stride = [], 1, 0
        for length in shape[::-1]:
            if left == 1 and length != 1:
                left, (stride,) = runs.pop()
            if left % length:
                return None
            strides.append(stride if length != 1 else 0)
            left, stride = left // length, stride * length
        return self.with_layout(shape, strides[::-1])

    def of(self, memory: Array, start: int = 0) -> Array:
        """This view as an ndarray, given that its buffer lies at `start` in `memory`."""
        if 0 in self.shape:
            return np.empty(self.shape, self.dtype)
        return np.ndarray(self.shape, self.dtype, memory.data, start + self.offset, self.strides)


def merged_axes(shape: Shape, strides: Sequence[Shape]) -> list[tuple[int, Shape]]:
    """The fewest axes that visit the same elements in order: a length, and each array's stride."""
    runs: list[tuple[int, Shape]] = []
    for axis, length in enumerate(shape):
        if length == 1:
            continue
        steps = tuple([each[axis] for each in strides])
        if runs and runs[-1][1] == tuple([step * length for step in steps]):
            length *= runs.pop()[0]
        runs.append((length, steps))
    return runs


def fresh(shape: Shape, dtype: DType, order: Sequence[int] | None = None) -> View:
    """A view of all of a new buffer, with its axes laid out in `order`."""
    strides, step = [0] * len(shape), dtype.itemsize
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = step if shape[axis] != 1 else 0
        step *= shape[axis]
    return View(Buffer(step), 0, shape, tuple(strides), dtype)


def external(shape: Shape, dtype: DType) -> View:
    view = fresh(shape, dtype)
    view.buffer.external = True
    return view
