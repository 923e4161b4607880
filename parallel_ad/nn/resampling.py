"""Resizing signals and images. Along each axis it is a product with a banded matrix."""

import functools
import math
from collections.abc import Sequence
from numbers import Real

import numpy as np

from parallel_ad.arrays import Array, DType, read_only
from parallel_ad.core.tensor import Value, typed_as_tensor
from parallel_ad.nn.arguments import Sizes, one_of, per_axis
from parallel_ad.nn.module import Module
from parallel_ad.ops.activations import as_inexact
from parallel_ad.ops.matmul import chain_matmul

Factors = float | Sequence[float]
# How many spatial axes each mode is for. The other modes take any number, and align no corners.
_SMOOTH_MODES = {"linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}
_MODES = ("nearest", "nearest-exact", "area", *_SMOOTH_MODES)
# The band is cut into blocks of this many rows, so that the work is linear in the length.
_BLOCK = 64
_CUBIC = -0.75


@typed_as_tensor
def interpolate(
    input: Value,
    size: Sizes | None = None,
    scale_factor: Factors | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
) -> Value:
    """Resize the axes after the first two of (batch, channels, ...), to `size` or by a factor."""
    x = as_inexact(input)
    axes = x.ndim - 2
    one_of("interpolate", "mode", mode, _MODES)
    if axes < 1 or axes != _SMOOTH_MODES.get(mode, axes) or 0 in x.shape[2:]:
        raise ValueError(
            f"interpolate: mode {mode!r} needs a batch, channels and "
            f"{_SMOOTH_MODES.get(mode, 'some')} spatial axes that are not empty, not {x.shape}."
        )
    if align_corners is not None and mode not in _SMOOTH_MODES:
        raise ValueError(f"interpolate: mode {mode!r} has no corners to align.")
    if (size is None) == (scale_factor is None):
        raise ValueError("interpolate needs either size or scale_factor.")
    if size is None:
        factors = _factors(scale_factor, axes)
        size = [math.floor(n * factor) for n, factor in zip(x.shape[2:], factors, strict=True)]
    sizes = per_axis("interpolate", "the output's size", size, axes)
    exact = scale_factor is not None and not recompute_scale_factor

    x = x.transpose(0, *range(2, x.ndim), 1)
    for axis in range(axes, 0, -1):
        shape, old, new = x.shape, x.shape[axis], sizes[axis - 1]
        step = 1 / factors[axis - 1] if exact else old / new
        if old == new and (step == 1 or mode not in ("bicubic", "nearest-exact")):
            continue
        x = x.reshape(math.prod(shape[:axis]), old, math.prod(shape[axis + 1 :]))
        band = _band(mode, old, new, step, bool(align_corners), x.dtype)
        # Zeros win, so a NaN reaches its neighbours only.
        parts = [chain_matmul(block, x[:, columns]) for columns, block in band]
        x = np.concatenate(parts, axis=1) if len(parts) > 1 else parts[0]
        x = x.reshape(*shape[:axis], new, *shape[axis + 1 :])
    return x.transpose(0, x.ndim - 1, *range(1, x.ndim - 1))


def _factors(given: Factors | None, axes: int) -> list[float]:
    factors: list[object] = list(given) if isinstance(given, Sequence) else [given] * axes
    valid = [float(f) for f in factors if isinstance(f, Real) and 0 < float(f) < math.inf]
    if not len(valid) == len(factors) == axes:
        raise ValueError(
            f"interpolate: scale_factor must be one positive number, or {axes}, not {given!r}."
        )
    return valid


@functools.lru_cache(maxsize=64)
def _band(
    mode: str, old: int, new: int, step: float, align_corners: bool, dtype: DType
) -> list[tuple[slice, Array]]:
    """Blocks of rows of the matrix (new, old), each with the columns that it is not zero in."""
    sources, weights = _taps(mode, old, new, step, align_corners)
    sources = np.clip(sources, 0, old - 1).astype(np.intp)
    blocks = []
    for start in range(0, new, _BLOCK):
        columns = sources[start : start + _BLOCK]
        low, high = int(columns.min()), int(columns.max()) + 1
        block, rows = np.zeros((len(columns), high - low)), np.arange(len(columns))[:, None]
        np.add.at(block, (rows, columns - low), weights[start : start + _BLOCK])
        blocks.append((slice(low, high), read_only(block.astype(dtype))))
    return blocks


def _taps(mode: str, old: int, new: int, step: float, align_corners: bool) -> tuple[Array, Array]:
    """For each new element, a row of the old ones that it is made of, and a row of weights."""
    target = np.arange(new)[:, None]
    if mode.startswith("nearest"):
        # In float32, so that a position on the edge between two elements falls as in PyTorch.
        centre = (target + 0.5 * (mode == "nearest-exact")).astype(np.float32)
        return np.floor(centre * np.float32(step)), np.ones((new, 1))
    if mode == "area":
        first, stop = target * old // new, -(-(target + 1) * old // new)
        sources = first + np.arange((stop - first).max())
        return sources, (sources < stop) / (stop - first)
    place = target * ((old - 1) / max(new - 1, 1)) if align_corners else (target + 0.5) * step - 0.5
    sources = np.floor(place) + (np.arange(-1, 3) if mode == "bicubic" else np.arange(2))
    gap = np.abs(sources - place)
    if mode != "bicubic":
        return sources, 1 - gap
    near = ((_CUBIC + 2) * gap - (_CUBIC + 3)) * gap * gap + 1
    return sources, np.where(gap <= 1, near, _CUBIC * (gap - 1) * (gap - 2) ** 2)


class Upsample(Module):
    """`interpolate` as a layer."""

    def __init__(
        self,
        size: Sizes | None = None,
        scale_factor: Factors | None = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
        recompute_scale_factor: bool | None = None,
    ) -> None:
        self.size, self.scale_factor = size, scale_factor
        self.mode = one_of("Upsample", "mode", mode, _MODES)
        self.align_corners, self.recompute_scale_factor = align_corners, recompute_scale_factor

    def forward(self, x: Value) -> Value:
        how = self.mode, self.align_corners, self.recompute_scale_factor
        return interpolate(x, self.size, self.scale_factor, *how)
