"""Convolution, its transpose, and the gradient of its filters. None of them copies patches.

Images are (samples, groups, channels, rows, columns) to the kernels, and filters (groups, filters,
channels, rows, columns). The settings are each axis's stride, dilation and padding before, and then
whether zeros win over infinity and NaN, as they always do in the filters' gradient.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from parallel_ad.arrays import Array, Shape
from parallel_ad.kernels import products
from parallel_ad.kernels.blocks import BlockKernel, block_kernel, cost_of, tiles_worth
from parallel_ad.kernels.channels import ENOUGH_SAMPLES
from parallel_ad.kernels.sums import widened
from parallel_ad.kernels.tiling import Box, Tiles, boxes_of, cuts
from parallel_ad.kernels.windows import ONE_ROW, Window, tap_slices
from parallel_ad.runtime.tiles import power_of_two

# Each tile packs its filters again, so it needs pixels to repay that. Filters and channels are cut
# into whole panels. Where that leaves workers idle, the kernels cut their tiles into pieces.
_PIXELS, _FEWEST_PIXELS, _PANEL, _ENOUGH_TILES = 1024, 64, 64, 8


class Geometry(NamedTuple):
    """What a convolution has in common with its gradients."""

    windows: tuple[Window, ...]
    groups: int
    #: The input's lengths. With a stride, they do not follow from the result's.
    lengths: Shape


def _pixels(x: Array) -> Array:
    """(groups, channels, pixels)"""
    count = len(x) * math.prod(x.shape[3:])
    return widened(x).transpose(1, 2, 0, 3, 4).reshape(*x.shape[1:3], count)


def _add_taps(x: Array, w: Array, bias: Array, settings: Array, y: Array, transposed: bool) -> None:
    multiply = (products.chain_matmul if settings[6] else products.matmul).definition
    total = np.zeros(y.shape, widened(bias).dtype) + bias[..., None, None]
    wide, narrow = (y, x) if transposed else (x, y)
    for tap, *sides in tap_slices(wide.shape[3:], narrow.shape[3:], w.shape[3:], [*settings]):
        read, served = sides[::-1] if transposed else sides
        part = total[served].transpose(1, 2, 0, 3, 4)
        part += multiply(widened(w[tap]), _pixels(x[read])).reshape(part.shape)
    y[...] = total


@block_kernel("(n,g,c,h,w),(g,o,c,p,q),(g,o),(s)->(n,g,o,i,j)", work="ngcopqij")
def convolve(x: Array, w: Array, bias: Array, settings: Array, y: Array) -> None:
    _add_taps(x, w, bias, settings, y, transposed=False)


@block_kernel("(n,g,c,h,w),(g,c,o,p,q),(g,o),(s)->(n,g,o,i,j)", work="ngcopqij")
def convolve_transposed(x: Array, w: Array, bias: Array, settings: Array, y: Array) -> None:
    _add_taps(x, w.swapaxes(1, 2), bias, settings, y, transposed=True)


@block_kernel("(n,g,c,h,w),(n,g,o,i,j),(s)->(t,g,o,c,p,q)", work="ngcopqij")
def convolve_filters_grad(x: Array, grad: Array, settings: Array, out: Array) -> None:
    out[...] = 0
    for tap, read, served in tap_slices(x.shape[3:], grad.shape[3:], out.shape[4:], [*settings]):
        out[tap] = products.chain_matmul.definition(_pixels(grad[served]), _pixels(x[read]).mT)


def _settings(geometry: Geometry, box: Box, transposed: bool = False) -> list[int]:
    """A tile whose results start further on has that much less padding before it."""
    settings = []
    for window, name in zip((ONE_ROW, *geometry.windows)[-2:], "ij", strict=True):
        skipped = box[name].start * (-1 if transposed else window.stride)
        settings += [window.stride, window.dilation, window.before - skipped]
    return settings


def _work(x: Shape, y: Shape, geometry: Geometry, transposed: bool = False) -> tuple[int, int]:
    """Multiply-adds, and bytes."""
    taps = math.prod(window.size for window in geometry.windows)
    work = math.prod(x) * y[2] if transposed else math.prod(y) * x[2]
    return work * taps, 8 * (math.prod(x) + math.prod(y))


def _cut_pixels(y: Shape, count: int) -> dict[str, list[slice]]:
    return cuts({"n": y[0], "i": y[3], "j": y[4]}, count)


def _cut_filters(y: Shape, count: int) -> dict[str, list[slice]]:
    groups = cuts({"g": y[1]}, count, -(-_PANEL // max(y[2], 1)))
    return groups | cuts({"o": y[2]}, max(count // len(groups["g"]), 1), _PANEL)


def _count(pieces: dict[str, list[slice]]) -> int:
    return math.prod(map(len, pieces.values()))


@functools.lru_cache(maxsize=512)
def tiles_for(
    kernel: BlockKernel, x: Shape, y: Shape, geometry: Geometry, zeros_win: bool
) -> Tiles:
    transposed = kernel is convolve_transposed
    work = _work(x, y, geometry, transposed)
    count, pixels = tiles_worth(*work), y[0] * y[3] * y[4]
    if transposed:  # Each tap serves only some of the pixels.
        pixels //= math.prod(window.stride for window in geometry.windows)
    by_pixels = min(count, power_of_two(pixels / (_PIXELS if x[2] > 1 else _FEWEST_PIXELS)))
    if ENOUGH_SAMPLES <= y[0] < by_pixels:
        by_pixels = y[0]
    filters = _cut_filters(y, min(count, _ENOUGH_TILES) // by_pixels or 1)
    boxes = boxes_of(_cut_pixels(y, by_pixels) | filters)
    settings = [[*_settings(geometry, box, transposed), zeros_win] for box in boxes]
    return Tiles(kernel, boxes, np.array(settings, float), cost=cost_of(*work))


@functools.lru_cache(maxsize=256)
def gradient_tiles(x: Shape, y: Shape, geometry: Geometry) -> Tiles:
    """Small filters are cut by pixels, into parts of a sum. Large ones are cut themselves."""
    work = _work(x, y, geometry)
    count, pixels = tiles_worth(*work), y[0] * y[3] * y[4]
    size = y[1] * y[2] * x[2] * math.prod(window.size for window in geometry.windows)
    most = min(count, pixels / _PIXELS, (math.prod(x) + math.prod(y)) / (2 * size + 1))
    parts = boxes_of(_cut_pixels(y, power_of_two(min(most, max(y[0], _ENOUGH_TILES)))))
    count = min(count, _ENOUGH_TILES) // len(parts) or 1
    filters = _cut_filters(y, count)
    filters |= cuts({"c": x[2]}, count // _count(filters) or 1, _PANEL)
    boxes = [
        {**part, **box, "t": slice(number, number + 1)}
        for number, part in enumerate(parts)
        for box in boxes_of(filters)
    ]
    settings = np.array([_settings(geometry, box) for box in boxes], float)
    return Tiles(convolve_filters_grad, boxes, settings, len(parts), cost_of(*work))
