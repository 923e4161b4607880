"""Transposed convolution: what a convolution's gradient does to its input, as a layer."""

import numpy as np
from numpy.typing import DTypeLike

from parallel_ad.core.tensor import Value, typed_as_tensor
from parallel_ad.kernels.convolution import Geometry
from parallel_ad.kernels.windows import Window
from parallel_ad.nn.arguments import Sizes, make_windows, per_axis
from parallel_ad.nn.convolution import ConvolutionBase, applied, checked
from parallel_ad.ops.convolution import ConvolveTransposed


@typed_as_tensor
def conv_transpose1d(
    input: Value,
    weight: Value,
    bias: Value | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Value:
    """Spread (batch, channels, length) through a weight (channels, outputs / groups, kernel)."""
    return _spread(1, input, weight, bias, stride, padding, output_padding, groups, dilation)


@typed_as_tensor
def conv_transpose2d(
    input: Value,
    weight: Value,
    bias: Value | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Value:
    """Spread (batch, channels, height, width) through (channels, outputs / groups, *kernel)."""
    return _spread(2, input, weight, bias, stride, padding, output_padding, groups, dilation)


def _spread(
    axes: int,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Sizes,
    padding: Sizes,
    output_padding: Sizes,
    groups: int,
    dilation: Sizes,
) -> Value:
    name = f"conv_transpose{axes}d"
    x, weight, groups = checked(name, axes, x, weight, bias, groups, transposed=True)
    windows = _windows(name, axes, weight.shape[2:], stride, padding, output_padding, dilation)
    lengths = tuple(
        (n - 1) * w.stride + w.span - w.before - w.after
        for n, w in zip(x.shape[-axes:], windows, strict=True)
    )
    if min(lengths) < 1:
        raise ValueError(f"{name}: the padding ({padding}) leaves a result of size {lengths}.")
    return applied(ConvolveTransposed, x, weight, bias, Geometry(windows, groups, lengths))


def _windows(
    owner: str, axes: int, size: Sizes, stride: Sizes, padding: Sizes, extra: Sizes, dilation: Sizes
) -> tuple[Window, ...]:
    windows = make_windows(owner, axes, size, stride, padding, dilation)
    pairs = list(zip(windows, per_axis(owner, "output_padding", extra, axes, 0), strict=True))
    if any(n >= max(w.stride, w.dilation) for w, n in pairs):
        raise ValueError(
            f"{owner}: output_padding ({extra}) must be less than the stride or the dilation."
        )
    return tuple(w._replace(after=w.after - n) for w, n in pairs)


class _TransposedConvolution(ConvolutionBase):
    _transposed = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Sizes = 1,
        *,
        dtype: DTypeLike = np.float32,
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, groups, bias, dtype)
        self.stride, self.padding, self.output_padding = stride, padding, output_padding
        self.dilation, name = dilation, type(self).__name__
        _windows(name, self._axes, kernel_size, stride, padding, output_padding, dilation)

    def forward(self, x: Value) -> Value:
        settings = self.stride, self.padding, self.output_padding, self.groups, self.dilation
        return _spread(self._axes, x, self.weight, self.bias, *settings)


class ConvTranspose1d(_TransposedConvolution):
    """`conv_transpose1d` with its own weight and bias."""

    _axes = 1


class ConvTranspose2d(_TransposedConvolution):
    """`conv_transpose2d` with its own weight and bias."""

    _axes = 2
