"""What convolution and pooling share: sliding windows, over images whose channels are last."""

import itertools
import math
from collections.abc import Iterator, Sequence
from types import EllipsisType
from typing import NamedTuple, TypeAlias

from parallel_ad.arrays import Shape
from parallel_ad.kernels.blocks import Block, Workspace
from parallel_ad.kernels.channels import laid_out

Index: TypeAlias = tuple[EllipsisType | int | slice, ...]


class Window(NamedTuple):
    """How a window moves along one axis, and how much padding lies before and after the data."""

    size: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def span(self) -> int:
        return self.dilation * (self.size - 1) + 1

    def positions(self, length: int) -> int:
        """For data of this length before padding."""
        return (self.before + length + self.after - self.span) // self.stride + 1


#: A signal with one axis is an image with one row.
ONE_ROW = Window(1, 1, 1, 0, 0)


def grid_of(lengths: Shape, windows: Sequence[Window]) -> Shape:
    return tuple([window.positions(n) for n, window in zip(lengths, windows, strict=True)])


def as_image(lengths: Shape) -> Shape:
    return (1, *lengths)[-2:]


def channels_last(space: Workspace[Block], x: Block, groups: Shape) -> Block:
    """(samples, channels, *lengths) as (samples, *groups, rows, columns), copied if need be."""
    samples, channels, *lengths = x.shape
    if channels > 1 and x.strides[1] != x.dtype.itemsize:
        x = laid_out(space, space.reshaped(x, (samples, channels, math.prod(lengths))), last=True)
    return space.reshaped(x, (samples, *groups, *as_image(tuple(lengths))))


def tap_slices(
    inputs: Shape, outputs: Shape, taps: Shape, settings: Sequence[float]
) -> Iterator[list[Index]]:
    """For the kernels' definitions: each tap, the inputs that it reads, and the outputs it serves.

    `settings` has the stride, the dilation and the padding before, of one axis and then the other.
    """

    def along(axis: int) -> Iterator[tuple[int | slice, ...]]:
        stride, dilation, before = map(int, settings[3 * axis : 3 * axis + 3])
        for tap in range(taps[axis]):
            shift = tap * dilation - before
            low = max(-(shift // stride), 0)
            high = min(-((shift - inputs[axis]) // stride), outputs[axis])
            if low < high:
                read = slice(low * stride + shift, (high - 1) * stride + shift + 1, stride)
                yield tap, read, slice(low, high)

    for down, across in itertools.product(along(0), along(1)):
        yield [(..., *pair) for pair in zip(down, across, strict=True)]
