"""Convolution."""

import math
from typing import Any, ClassVar

import numpy as np
from numpy.typing import DTypeLike

from parallel_ad.core.tensor import Value, typed_as_tensor
from parallel_ad.kernels.convolution import Geometry
from parallel_ad.kernels.windows import Window
from parallel_ad.nn.arguments import (
    Sizes,
    as_signal,
    check_fit,
    make_windows,
    one_of,
    per_axis,
    whole,
)
from parallel_ad.nn.layers import fresh_parameter
from parallel_ad.nn.module import Module
from parallel_ad.ops.convolution import Convolve
from parallel_ad.ops.fused import in_one_dtype
from parallel_ad.ops.joining import as_value

# PyTorch's names for them, and NumPy's.
_PADDING_MODES = {
    "zeros": "constant",
    "reflect": "reflect",
    "replicate": "edge",
    "circular": "wrap",
}


@typed_as_tensor
def conv1d(
    input: Value,
    weight: Value,
    bias: Value | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Value:
    """Correlate (batch, channels, length) with a weight (outputs, channels / groups, kernel)."""
    return _convolve(1, input, weight, bias, stride, padding, dilation, groups)


@typed_as_tensor
def conv2d(
    input: Value,
    weight: Value,
    bias: Value | None = None,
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
    bias: Value | None,
    stride: Sizes,
    padding: Sizes | str,
    dilation: Sizes,
    groups: int,
    padding_mode: str = "zeros",
) -> Value:
    name = f"conv{axes}d"
    x, weight, groups = checked(name, axes, x, weight, bias, groups, transposed=False)
    windows = _windows(name, axes, weight.shape[2:], stride, padding, dilation)
    check_fit(name, x.shape[-axes:], windows)

    if padding_mode != "zeros":
        margins = [(0, 0)] * (x.ndim - axes) + [(w.before, w.after) for w in windows]
        mode: Any = _PADDING_MODES[padding_mode]
        x = np.pad(x, margins, mode)
        windows = tuple(window._replace(before=0, after=0) for window in windows)
    return applied(Convolve, x, weight, bias, Geometry(windows, groups, x.shape[-axes:]))


def checked(
    name: str, axes: int, x: Value, weight: Value, bias: Value | None, groups: int, transposed: bool
) -> tuple[Value, Value, int]:
    """`x`, `weight` and `groups`, converted, if all the arguments fit together."""
    x, weight, groups = as_signal(name, x, axes), as_value(weight), whole(name, "groups", groups)
    channels, fits = x.shape[-axes - 1], weight.ndim == axes + 2
    sides = (len(weight), weight.shape[1] * groups) if fits else (0, 0)
    inputs, outputs = sides if transposed else sides[::-1]
    if not fits or inputs != channels or len(weight) % groups:
        layout = "channels, outputs" if transposed else "outputs, channels"
        raise ValueError(
            f"{name}: a weight of shape {weight.shape} in {groups} group(s) does not fit an input "
            f"of shape {x.shape}, which has {channels} channels. Channels come before the spatial "
            f"axes, and the weight is ({layout} / groups, *kernel)."
        )
    if bias is not None and np.shape(bias) != (outputs,):
        raise ValueError(f"{name}: bias must have shape ({outputs},), not {np.shape(bias)}.")
    return x, weight, groups


def applied(
    kind: type[Convolve], x: Value, weight: Value, bias: Value | None, geometry: Geometry
) -> Value:
    """Apply the operation to `x`, which may lack a batch axis."""
    if x.ndim < weight.ndim:
        return applied(kind, x[None], weight, bias, geometry)[0]
    inputs = [x, weight] if bias is None else [x, weight, as_value(bias)]
    return kind.apply(*in_one_dtype(inputs), geometry=geometry)


def _windows(
    owner: str, axes: int, size: Sizes, stride: Sizes, padding: Sizes | str, dilation: Sizes
) -> tuple[Window, ...]:
    if not isinstance(padding, str):
        return make_windows(owner, axes, size, stride, padding, dilation)
    windows = make_windows(owner, axes, size, stride, 0, dilation)
    if one_of(owner, "padding", padding, ("valid", "same")) == "valid":
        return windows
    if any(window.stride > 1 for window in windows):
        raise ValueError(f"{owner}: padding='same' needs a stride of 1; give the padding's size.")
    return tuple(w._replace(before=(w.span - 1) // 2, after=w.span // 2) for w in windows)


class ConvolutionBase(Module):
    """What a convolution layer and a transposed one share: their sizes and their Parameters."""

    _axes: ClassVar[int]
    _transposed: ClassVar[bool] = False

    def __init__(
        self, inputs: int, outputs: int, size: Sizes, groups: int, bias: bool, dtype: DTypeLike
    ) -> None:
        name = type(self).__name__
        self.in_channels = whole(name, "in_channels", inputs)
        self.out_channels = whole(name, "out_channels", outputs)
        self.kernel_size = per_axis(name, "kernel_size", size, self._axes)
        self.groups = whole(name, "groups", groups)
        if inputs % groups or outputs % groups:
            raise ValueError(
                f"{name}: groups ({groups}) must divide in_channels ({inputs}) and "
                f"out_channels ({outputs})."
            )
        first, second = (inputs, outputs) if self._transposed else (outputs, inputs)
        shape = (first, second // groups, *self.kernel_size)
        fan = math.prod(shape[1:])
        self.weight = fresh_parameter(shape, fan, dtype)
        self.bias = fresh_parameter((outputs,), fan, dtype) if bias else None


class _Convolution(ConvolutionBase):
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
        super().__init__(in_channels, out_channels, kernel_size, groups, bias, dtype)
        name = type(self).__name__
        self.stride, self.padding, self.dilation = stride, padding, dilation
        self.padding_mode = one_of(name, "padding_mode", padding_mode, _PADDING_MODES)
        _windows(name, self._axes, kernel_size, stride, padding, dilation)  # Refuses bad ones now.

    def forward(self, x: Value) -> Value:
        settings = self.stride, self.padding, self.dilation, self.groups, self.padding_mode
        return _convolve(self._axes, x, self.weight, self.bias, *settings)


class Conv1d(_Convolution):
    """`conv1d` with its own weight and bias."""

    _axes = 1


class Conv2d(_Convolution):
    """`conv2d` with its own weight and bias."""

    _axes = 2
