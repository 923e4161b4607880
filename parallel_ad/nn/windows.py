"""The arguments that convolution and pooling share: their windows, and the signal's layout."""

from collections.abc import Sequence

from parallel_ad.arrays import Shape
from parallel_ad.core.tensor import Value
from parallel_ad.kernels.windows import Window
from parallel_ad.nn.settings import Sizes, per_axis
from parallel_ad.ops.activations import as_inexact


def make_windows(
    owner: str, axes: int, size: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes
) -> tuple[Window, ...]:
    margins = per_axis(owner, "padding", padding, axes, least=0)
    sizes = per_axis(owner, "kernel_size", size, axes)
    strides = per_axis(owner, "stride", stride, axes)
    dilations = per_axis(owner, "dilation", dilation, axes)
    return tuple(map(Window, sizes, strides, dilations, margins, margins))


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
