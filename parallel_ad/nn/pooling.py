"""Pooling. It works channels-last inside, the layout that a convolution leaves behind."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import ClassVar

import numpy as np

from parallel_ad.arrays import Array, Shape, Value
from parallel_ad.nn.module import Module
from parallel_ad.nn.settings import Sizes, per_axis
from parallel_ad.nn.windows import as_signal, channels_first, channels_last, check_fit, make_windows
from parallel_ad.ops.matmul import matmul
from parallel_ad.ops.windows import ALL, Window, all_taps, padded

# Up to this many taps, stacking them pays: the reduction and its gradient get long runs.
_FEW_TAPS = 9


def max_pool1d(
    input: Value,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
) -> Value:
    """The maximum of each window of (batch, channels, length). Ties share the gradient."""
    return _max_pool(1, input, kernel_size, stride, padding, dilation, ceil_mode)


def max_pool2d(
    input: Value,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
) -> Value:
    """The maximum of each window of (batch, channels, height, width). Ties share the gradient."""
    return _max_pool(2, input, kernel_size, stride, padding, dilation, ceil_mode)


def avg_pool1d(
    input: Value,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Value:
    """The mean of each window of (batch, channels, length)."""
    return _avg_pool(1, input, kernel_size, stride, padding, ceil_mode, count_include_pad)


def avg_pool2d(
    input: Value,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Value:
    """The mean of each window of (batch, channels, height, width)."""
    return _avg_pool(2, input, kernel_size, stride, padding, ceil_mode, count_include_pad)


def _max_pool(
    axes: int,
    x: Value,
    size: Sizes,
    stride: Sizes | None,
    padding: Sizes,
    dilation: Sizes,
    ceil_mode: bool,
) -> Value:
    x = as_signal(name := f"max_pool{axes}d", x, axes)
    windows = _windows(name, x.shape[-axes:], size, stride, padding, dilation, ceil_mode)
    return _pooled(x, windows, np.max, -math.inf)


def _avg_pool(
    axes: int,
    x: Value,
    size: Sizes,
    stride: Sizes | None,
    padding: Sizes,
    ceil_mode: bool,
    count_padding: bool,
) -> Value:
    x = as_signal(name := f"avg_pool{axes}d", x, axes)
    windows = _windows(name, x.shape[-axes:], size, stride, padding, 1, ceil_mode)
    counts = [_counts(n, w, count_padding) for n, w in zip(x.shape[-axes:], windows, strict=True)]
    divisor = functools.reduce(np.multiply.outer, counts).astype(x.dtype)
    uniform = divisor.min() == divisor.max()
    return _pooled(x, windows, np.sum, 0.0) / (divisor.item(0) if uniform else divisor)


def _counts(length: int, window: Window, count_padding: bool) -> Array:
    """How many elements each mean is over. What `ceil_mode` added never counts."""
    margin = window.before if count_padding else 0
    positions = window.positions(window.before + length + window.after)
    starts = np.arange(positions) * window.stride - window.before
    return np.minimum(starts + window.size, length + margin) - np.maximum(starts, -margin)


def _windows(
    owner: str,
    lengths: Shape,
    size: Sizes,
    stride: Sizes | None,
    padding: Sizes,
    dilation: Sizes,
    ceil_mode: bool,
) -> list[Window]:
    stride = size if stride is None else stride
    windows = make_windows(owner, len(lengths), size, stride, padding, dilation)
    if any(2 * window.before > window.size for window in windows):
        raise ValueError(
            f"{owner}: padding ({padding}) must be at most half of the kernel ({size})."
        )
    if ceil_mode:
        windows = list(map(_rounded_up, windows, lengths))
    check_fit(owner, lengths, windows)
    return windows


def _rounded_up(window: Window, length: int) -> Window:
    """Pad for one more window, if it would start inside the data."""
    room = window.before + length + window.after
    short = (window.span - room) % window.stride
    if room + short - window.span >= window.before + length:
        return window
    return window._replace(after=window.after + short)


def _pooled(
    x: Value, windows: Sequence[Window], reduce: Callable[..., Value], fill: float
) -> Value:
    if x.ndim == len(windows) + 1:
        return _pooled(x[None], windows, reduce, fill)[0]
    x = padded(channels_last(x), windows, 1, fill)
    tiling = all(w.stride == w.size and w.dilation == 1 for w in windows)
    if not tiling or math.prod(window.size for window in windows) <= _FEW_TAPS:
        # The batch stays outermost, so that jit can carry a few samples through all the steps.
        return channels_first(reduce(np.stack(all_taps(x, windows, 1), axis=1), axis=1))
    tiles = [(w.positions(x.shape[axis]), w.size) for axis, w in enumerate(windows, 1)]
    x = x[(ALL, *(slice(count * size) for count, size in tiles))]
    x = x.reshape(len(x), *(n for tile in tiles for n in tile), x.shape[-1])
    return channels_first(reduce(x, axis=tuple(range(2, x.ndim, 2))))


class _MaxPool(Module):
    _axes: ClassVar[int]

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        *,
        ceil_mode: bool = False,
    ) -> None:
        self.kernel_size, self.stride, self.padding = kernel_size, stride, padding
        self.dilation, self.ceil_mode = dilation, ceil_mode

    def forward(self, x: Value) -> Value:
        window = self.kernel_size, self.stride, self.padding, self.dilation
        return _max_pool(self._axes, x, *window, self.ceil_mode)


class _AvgPool(Module):
    _axes: ClassVar[int]

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> None:
        self.kernel_size, self.stride, self.padding = kernel_size, stride, padding
        self.ceil_mode, self.count_include_pad = ceil_mode, count_include_pad

    def forward(self, x: Value) -> Value:
        window = self.kernel_size, self.stride, self.padding
        return _avg_pool(self._axes, x, *window, self.ceil_mode, self.count_include_pad)


class _AdaptiveAvgPool(Module):
    _axes: ClassVar[int]

    def __init__(self, output_size: Sizes) -> None:
        self.output_size = per_axis(type(self).__name__, "output_size", output_size, self._axes)

    def forward(self, x: Value) -> Value:
        x = as_signal(type(self).__name__, x, self._axes)
        if math.prod(self.output_size) == 1:
            return x.mean(axis=tuple(range(-self._axes, 0)), keepdims=True)
        for axis, bins in enumerate(self.output_size, -self._axes):
            means = _bin_means(x.shape[axis], bins).astype(x.dtype)
            x = matmul(x.swapaxes(axis, -1), means).swapaxes(axis, -1)
        return x


def _bin_means(length: int, bins: int) -> Array:
    """The matrix whose column j averages every element that bin j overlaps."""
    element, bin_ = np.ogrid[:length, :bins]
    overlaps = ((element + 1) * bins > bin_ * length) & (element * bins < (bin_ + 1) * length)
    return np.asarray(overlaps / overlaps.sum(axis=0))


class MaxPool1d(_MaxPool):
    """`max_pool1d` as a layer."""

    _axes = 1


class MaxPool2d(_MaxPool):
    """`max_pool2d` as a layer."""

    _axes = 2


class AvgPool1d(_AvgPool):
    """`avg_pool1d` as a layer."""

    _axes = 1


class AvgPool2d(_AvgPool):
    """`avg_pool2d` as a layer."""

    _axes = 2


class AdaptiveAvgPool1d(_AdaptiveAvgPool):
    """Averages any length down to `output_size`."""

    _axes = 1


class AdaptiveAvgPool2d(_AdaptiveAvgPool):
    """Averages any height and width down to `output_size`."""

    _axes = 2
