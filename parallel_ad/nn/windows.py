"""The sliding windows of convolution and pooling, as a few strided slices."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from parallel_ad.arrays import Shape, Value
from parallel_ad.nn.settings import Sizes, per_axis
from parallel_ad.ops.activations import as_inexact
from parallel_ad.ops.indexing import Scatter

ALL = slice(None)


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

    def positions(self, padded_length: int) -> int:
        return (padded_length - self.span) // self.stride + 1

    def taps(self, padded_length: int) -> list[slice]:
        """For each element of the window, the slice that it visits."""
        reach = (self.positions(padded_length) - 1) * self.stride + 1
        starts = range(0, self.span, self.dilation)
        return [slice(start, start + reach, self.stride) for start in starts]


def make_windows(
    owner: str, axes: int, size: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes
) -> list[Window]:
    margins = per_axis(owner, "padding", padding, axes, least=0)
    sizes = per_axis(owner, "kernel_size", size, axes)
    strides = per_axis(owner, "stride", stride, axes)
    dilations = per_axis(owner, "dilation", dilation, axes)
    return list(map(Window, sizes, strides, dilations, margins, margins))


def as_signal(owner: str, x: Value, axes: int) -> Value:
    """`x`, which has channels and then `axes` spatial axes, with or without a batch in front."""
    if (x := as_inexact(x)).ndim not in (axes + 1, axes + 2) or 0 in x.shape[-axes:]:
        spatial = "length" if axes == 1 else "height, width"
        raise ValueError(
            f"{owner} needs an input of shape (batch, channels, {spatial}) or "
            f"(channels, {spatial}), with a {spatial} above 0, not {x.shape}."
        )
    return x


def check_fit(owner: str, lengths: Shape, windows: Sequence[Window]) -> None:
    room = tuple(w.before + n + w.after for n, w in zip(lengths, windows, strict=True))
    spans = tuple(window.span for window in windows)
    if any(span > length for span, length in zip(spans, room, strict=True)):
        raise ValueError(
            f"{owner}: the kernel spans {spans}, but the input with its padding only {room}. "
            "Use a smaller kernel, more padding or a larger input."
        )


def channels_last(x: Value) -> Value:
    return x.transpose(0, *range(2, x.ndim), 1)


def channels_first(x: Value) -> Value:
    return x.transpose(0, x.ndim - 1, *range(1, x.ndim - 1))


def padded(x: Value, windows: Sequence[Window], first_axis: int, fill: float = 0.0) -> Value:
    if not any(window.before or window.after for window in windows):
        return x
    shape, interior = list(x.shape), [ALL] * x.ndim
    for axis, window in enumerate(windows, first_axis):
        interior[axis] = slice(window.before, window.before + shape[axis])
        shape[axis] += window.before + window.after
    y = Scatter.apply(x, templates=[tuple(interior)], shape=tuple(shape), dtype=x.dtype)
    if not fill:
        return y
    border = np.full((1, *shape[1:]), fill, x.dtype)
    border[tuple(interior)] = 0
    return y + border


def all_taps(x: Value, windows: Sequence[Window], first_axis: int) -> list[Value]:
    """A view of the padded `x` for each element of the window, in row-major order."""
    slices = [window.taps(x.shape[axis]) for axis, window in enumerate(windows, first_axis)]
    return [x[(*[ALL] * first_axis, *tap)] for tap in itertools.product(*slices)]
