"""Pooling. It works channels-last inside, the layout that a convolution leaves behind."""

import functools
import math
from typing import ClassVar

import numpy as np

from parallel_ad.arrays import Array
from parallel_ad.core.tensor import Value, typed_as_tensor
from parallel_ad.kernels.convolution import Geometry
from parallel_ad.kernels.windows import Window
from parallel_ad.nn.arguments import (
    Sizes,
    as_signal,
    check_fit,
    in_float32_if_half,
    make_windows,
    per_axis,
)
from parallel_ad.nn.module import Module
from parallel_ad.ops.convolution import Convolve
from parallel_ad.ops.fused import in_one_dtype
from parallel_ad.ops.matmul import chain_matmul
from parallel_ad.ops.pooling import MaxPool


@typed_as_tensor
def max_pool1d(
    input: Value,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
) -> Value:
    """The maximum of each window of (batch, channels, length). Ties share the gradient."""
    x, windows = _with_windows("max", 1, input, kernel_size, stride, padding, dilation, ceil_mode)
    return _max_pool(x, windows)


@typed_as_tensor
def max_pool2d(
    input: Value,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
) -> Value:
    """The maximum of each window of (batch, channels, height, width). Ties share the gradient."""
    x, windows = _with_windows("max", 2, input, kernel_size, stride, padding, dilation, ceil_mode)
    return _max_pool(x, windows)


@typed_as_tensor
def avg_pool1d(
    input: Value,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Value:
    """The mean of each window of (batch, channels, length)."""
    x, windows = _with_windows("avg", 1, input, kernel_size, stride, padding, 1, ceil_mode)
    return _avg_pool(x, windows, count_include_pad)


@typed_as_tensor
def avg_pool2d(
    input: Value,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Value:
    """The mean of each window of (batch, channels, height, width)."""
    x, windows = _with_windows("avg", 2, input, kernel_size, stride, padding, 1, ceil_mode)
    return _avg_pool(x, windows, count_include_pad)


def _max_pool(x: Value, windows: tuple[Window, ...]) -> Value:
    if x.ndim < len(windows) + 2:
        return _max_pool(x[None], windows)[0]
    return MaxPool.apply(x, windows=windows)


def _avg_pool(x: Value, windows: tuple[Window, ...], count_padding: bool) -> Value:
    return in_float32_if_half(lambda x: _window_means(x, windows, count_padding), x)


def _window_means(x: Value, windows: tuple[Window, ...], count_padding: bool) -> Value:
    axes = len(windows)
    counts = [_counts(n, w, count_padding) for n, w in zip(x.shape[-axes:], windows, strict=True)]
    divisor = functools.reduce(np.multiply.outer, counts).astype(x.dtype)
    uniform, channels = divisor.min() == divisor.max(), x.shape[-axes - 1]
    # A depthwise filter of ones.
    shape = channels, min(channels, 1), *(window.size for window in windows)
    ones = np.broadcast_to(x.dtype.type(1), shape)
    geometry = Geometry(windows, channels or 1, x.shape[-axes:])
    y = Convolve.apply(x if x.ndim == axes + 2 else x[None], ones, geometry=geometry)
    return (y if x.ndim == axes + 2 else y[0]) / (divisor.item(0) if uniform else divisor)


def _counts(length: int, window: Window, count_padding: bool) -> Array:
    """How many elements each mean is over. What `ceil_mode` added never counts."""
    margin = window.before if count_padding else 0
    starts = np.arange(window.positions(length)) * window.stride - window.before
    return np.minimum(starts + window.size, length + margin) - np.maximum(starts, -margin)


def _with_windows(
    kind: str,
    axes: int,
    x: Value,
    size: Sizes,
    stride: Sizes | None,
    padding: Sizes,
    dilation: Sizes,
    ceil_mode: bool,
) -> tuple[Value, tuple[Window, ...]]:
    (x,) = in_one_dtype([as_signal(owner := f"{kind}_pool{axes}d", x, axes)])
    lengths, stride = x.shape[-axes:], size if stride is None else stride
    windows = make_windows(owner, axes, size, stride, padding, dilation)
    if any(2 * window.before > window.size for window in windows):
        raise ValueError(
            f"{owner}: padding ({padding}) must be at most half of the kernel ({size})."
        )
    if ceil_mode:
        windows = tuple(map(_rounded_up, windows, lengths))
    check_fit(owner, lengths, windows)
    return x, windows


def _rounded_up(window: Window, length: int) -> Window:
    """Pad for one more window, if it would start inside the data."""
    room = window.before + length + window.after
    short = (window.span - room) % window.stride
    if room + short - window.span >= window.before + length:
        return window
    return window._replace(after=window.after + short)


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
        return _max_pool(*_with_windows("max", self._axes, x, *window, self.ceil_mode))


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
        window = self.kernel_size, self.stride, self.padding, 1, self.ceil_mode
        return _avg_pool(*_with_windows("avg", self._axes, x, *window), self.count_include_pad)


class _AdaptiveAvgPool(Module):
    _axes: ClassVar[int]

    def __init__(self, output_size: Sizes) -> None:
        self.output_size = per_axis(type(self).__name__, "output_size", output_size, self._axes)

    def forward(self, x: Value) -> Value:
        x = as_signal(type(self).__name__, x, self._axes)
        if math.prod(self.output_size) == 1:
            return x.mean(axis=tuple(range(-self._axes, 0)), keepdims=True)
        for axis, bins in enumerate(self.output_size, -self._axes):
            x = in_float32_if_half(functools.partial(_binned, bins=bins), x.swapaxes(axis, -1))
            x = x.swapaxes(axis, -1)
        return x


def _binned(x: Value, bins: int) -> Value:
    """Along the last axis. Zeros win, so a NaN reaches its own bins only."""
    length = x.shape[-1]
    element, bin_ = np.ogrid[:length, :bins]
    overlaps = ((element + 1) * bins > bin_ * length) & (element * bins < (bin_ + 1) * length)
    # Column j averages every element that bin j overlaps.
    means = (overlaps / overlaps.sum(axis=0)).astype(x.dtype)
    lines = x.reshape(math.prod(x.shape[:-1]), length)
    return chain_matmul(means.T, lines.T).T.reshape(*x.shape[:-1], bins)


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
