"""Convolution, as one matrix product with a matrix that has a row for each patch."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.typing import DTypeLike

from parallel_ad.arrays import Value
from parallel_ad.graph.tensor import Tensor
from parallel_ad.nn.layers import fresh_parameter
from parallel_ad.nn.module import Module
from parallel_ad.nn.settings import Sizes, one_of, per_axis, whole
from parallel_ad.nn.windows import as_signal, channels_first, channels_last, check_fit, make_windows
from parallel_ad.ops.joining import as_value
from parallel_ad.ops.matmul import linear, matmul
from parallel_ad.ops.windows import Correlate, Window, all_taps, grid_of, padded, patch_matrix

# PyTorch's names for them, and NumPy's.
_PADDING_MODES = {
    "zeros": "constant",
    "reflect": "reflect",
    "replicate": "edge",
    "circular": "wrap",
}


def conv1d(
    input: Value,
    weight: Value,
    bias: Value = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Value:
    """Correlate (batch, channels, length) with a weight (outputs, channels / groups, kernel)."""
    return _convolve(1, input, weight, bias, stride, padding, dilation, groups)


def conv2d(
    input: Value,
    weight: Value,
    bias: Value = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Value:
    """Correlate (batch, channels, height, width) with (outputs, channels / groups, *kernel)."""
    return _convolve(2, input, weight, bias, stride, padding, dilation, groups)


def _convolve(
    axes: int,
    x: Value,
    weight: Value,
    bias: Value,
    stride: Sizes,
    padding: Sizes | str,
    dilation: Sizes,
    groups: int,
    padding_mode: str = "zeros",
) -> Value:
    name = f"conv{axes}d"
    x, weight, groups = as_signal(name, x, axes), as_value(weight), whole(name, "groups", groups)
    channels, outputs = x.shape[-axes - 1], len(weight)
    if weight.ndim != axes + 2 or weight.shape[1] * groups != channels or outputs % groups:
        raise ValueError(
            f"{name}: a weight of shape {weight.shape} in {groups} group(s) does not fit an input "
            f"of shape {x.shape}, which has {channels} channels. Channels come before the spatial "
            "axes, and the weight is (outputs, channels / groups, *kernel)."
        )
    if bias is not None and np.shape(bias) != (outputs,):
        raise ValueError(f"{name}: bias must have shape ({outputs},), not {np.shape(bias)}.")
    windows = _windows(name, axes, weight.shape[2:], stride, padding, dilation)
    check_fit(name, x.shape[-axes:], windows)

    batch = x if x.ndim == axes + 2 else x[None]
    if padding_mode != "zeros":
        margins = [(0, 0), (0, 0), *((window.before, window.after) for window in windows)]
        mode: Any = _PADDING_MODES[padding_mode]
        batch = np.pad(batch, margins, mode)
        windows = [window._replace(before=0, after=0) for window in windows]
    grid = (len(batch), *grid_of(batch.shape[2:], windows))
    # Copying is quickest along the longest contiguous runs: rows of pixels, or a pixel's channels.
    few_channels = windows[-1].stride == 1 and channels * windows[-1].size < grid[-1]
    filters = channels_last(weight)
    if few_channels:
        y = _filtered(_patches_by_rows(batch, windows), filters, bias, groups)
    elif groups == 1 and _mirrors_well(batch, outputs, windows):
        y = _correlated(channels_last(batch), filters, bias, windows)
    else:
        y = _filtered(patch_matrix(channels_last(batch), windows), filters, bias, groups)
    y = channels_first(y.reshape(*grid, outputs))
    return y if x.ndim == axes + 2 else y[0]


def _windows(
    owner: str, axes: int, size: Sizes, stride: Sizes, padding: Sizes | str, dilation: Sizes
) -> list[Window]:
    if not isinstance(padding, str):
        return make_windows(owner, axes, size, stride, padding, dilation)
    windows = make_windows(owner, axes, size, stride, 0, dilation)
    if one_of(owner, "padding", padding, ("valid", "same")) == "valid":
        return windows
    if any(window.stride > 1 for window in windows):
        raise ValueError(f"{owner}: padding='same' needs a stride of 1; give the padding's size.")
    return [w._replace(before=(w.span - 1) // 2, after=w.span // 2) for w in windows]


def _patches_by_rows(x: Value, windows: Sequence[Window]) -> Value:
    """The matrix (positions, taps * channels), laid out as its transpose."""
    taps = np.stack(all_taps(padded(x.swapaxes(0, 1), windows, 2), windows, 2))
    return taps.reshape(math.prod(taps.shape[:2]), math.prod(taps.shape[2:])).T


def _mirrors_well(x: Value, outputs: int, windows: Sequence[Window]) -> bool:
    """Whether `Correlate` applies, and its patches are cheaper than a gradient for those of `x`."""
    return (
        isinstance(x, Tensor)
        and x.requires_grad
        and outputs <= 2 * x.shape[1]
        and any(w.size > 1 for w in windows)
        and all(w.stride == 1 and max(w.before, w.after) < w.span for w in windows)
    )


def _correlated(x: Value, filters: Value, bias: Value, windows: Sequence[Window]) -> Value:
    patches = patch_matrix(x.detach(), windows)
    w = filters.reshape(len(filters), patches.shape[1]).T
    return Correlate.apply(x, patches, w, *[bias] * (bias is not None), windows=windows)


def _filtered(patches: Value, filters: Value, bias: Value, groups: int) -> Value:
    """(positions, outputs), for filters of shape (outputs, *kernel, channels / groups)."""
    rows, outputs, width = len(patches), len(filters), math.prod(filters.shape[1:])
    if groups == 1:
        return linear(patches, filters.reshape(outputs, width).T, bias)
    split = patches.reshape(rows, math.prod(filters.shape[1:-1]), groups, filters.shape[-1])
    split = split.transpose(2, 0, 1, 3).reshape(groups, rows, width)
    y = matmul(split, filters.reshape(groups, outputs // groups, width).mT)
    y = y.swapaxes(0, 1).reshape(rows, outputs)
    return y if bias is None else y + bias


class _Convolution(Module):
    _axes: ClassVar[int]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        *,
        dtype: DTypeLike = np.float32,
    ) -> None:
        name = type(self).__name__
        self.in_channels = whole(name, "in_channels", in_channels)
        self.out_channels = whole(name, "out_channels", out_channels)
        self.kernel_size = per_axis(name, "kernel_size", kernel_size, self._axes)
        self.stride, self.padding, self.dilation = stride, padding, dilation
        self.groups = whole(name, "groups", groups)
        self.padding_mode = one_of(name, "padding_mode", padding_mode, _PADDING_MODES)
        _windows(name, self._axes, kernel_size, stride, padding, dilation)  # Refuses bad ones now.
        if in_channels % groups or out_channels % groups:
            raise ValueError(
                f"{name}: groups ({groups}) must divide in_channels ({in_channels}) and "
                f"out_channels ({out_channels})."
            )
        shape = (out_channels, in_channels // groups, *self.kernel_size)
        fan = math.prod(shape[1:])
        self.weight = fresh_parameter(shape, fan, dtype)
        self.bias = fresh_parameter(shape[:1], fan, dtype) if bias else None

    def forward(self, x: Value) -> Value:
        settings = self.stride, self.padding, self.dilation, self.groups, self.padding_mode
        return _convolve(self._axes, x, self.weight, self.bias, *settings)


class Conv1d(_Convolution):
    """`conv1d` with its own weight and bias."""

    _axes = 1


class Conv2d(_Convolution):
    """`conv2d` with its own weight and bias."""

    _axes = 2
