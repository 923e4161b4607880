"""How layers and their functions check and convert their settings and inputs."""

from collections.abc import Callable, Collection, Sequence
from numbers import Integral

import numpy as np

from parallel_ad.arrays import Shape
from parallel_ad.core.tensor import Value
from parallel_ad.kernels.windows import Window
from parallel_ad.ops.activations import as_inexact

#: One size for every axis, or one for each.
Sizes = int | Sequence[int]


def whole(owner: str, name: str, value: object, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{owner}: {name} must be a whole number, not {value!r}.")
    if int(value) < least:
        raise ValueError(f"{owner}: {name} must be at least {least}, not {value}.")
    return int(value)


def per_axis(owner: str, name: str, value: Sizes, axes: int, least: int = 1) -> Shape:
    sizes = value if isinstance(value, tuple | list) else [value] * axes
    if len(sizes) != axes:
        raise ValueError(f"{owner}: {name} must be one number, or {axes} in a tuple, not {value}.")
    return tuple(whole(owner, name, size, least) for size in sizes)


def fraction(owner: str, name: str, value: float) -> float:
    if not 0 <= value <= 1:
        raise ValueError(f"{owner}: {name} must be from 0 to 1, not {value}.")
    return value


def one_of(owner: str, name: str, value: str, choices: Collection[str]) -> str:
    if value not in choices:
        listed = ", ".join(map(repr, choices))
        raise ValueError(f"{owner}: {name} must be one of {listed}, not {value!r}.")
    return value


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


def in_float32_if_half(function: Callable[..., Value], x: Value, *others: Value | None) -> Value:
    """`function(x, *others)`, computed in float32 if `x` is float16, whose sums would overflow."""
    inputs = x, *others
    if x.dtype != np.float16:
        return function(*inputs)
    dtype = np.result_type(*[x.dtype for x in inputs if x is not None])
    wide = [x if x is None or x.dtype != np.float16 else x.astype(np.float32) for x in inputs]
    return function(*wide).astype(dtype, copy=False)
