"""The maximum of each window, and its gradient. The settings are the window's height and width,
and then those of a convolution."""

import functools
import math

import numpy as np

from parallel_ad.arrays import Array, Shape
from parallel_ad.kernels.blocks import BlockKernel, block_kernel, tiles_worth
from parallel_ad.kernels.tiling import Tiles, boxes_of, cuts
from parallel_ad.kernels.windows import ONE_ROW, Index, Window, tap_slices


def _taps(x: Array, y: Array, settings: Array) -> list[list[Index]]:
    window = tuple(map(int, settings[:2]))
    return list(tap_slices(x.shape[2:], y.shape[2:], window, [*settings[2:]]))


@block_kernel("(n,c,h,w),(s)->(n,c,i,j)")
def window_max(x: Array, settings: Array, y: Array) -> None:
    y[...] = -np.inf
    for _, read, served in _taps(x, y, settings):
        np.maximum(y[served], x[read], out=y[served])


@block_kernel("(n,c,h,w),(n,c,i,j),(n,c,i,j),(s)->(n,c,h,w)")
def window_max_grad(x: Array, y: Array, grad: Array, settings: Array, out: Array) -> None:
    """Ties share the gradient evenly. A NaN is the maximum of any window that has one."""
    out[...], ties, taps = 0, np.zeros_like(y), _taps(x, y, settings)
    chosen = [(x[read] == y[served]) | (x[read] != x[read]) for _, read, served in taps]
    for (_, _, served), mask in zip(taps, chosen, strict=True):
        ties[served] += mask
    for (_, read, served), mask in zip(taps, chosen, strict=True):
        out[read] += np.where(mask, grad[served] / ties[served], 0)


@functools.lru_cache(maxsize=256)
def tiles_for(kernel: BlockKernel, shape: Shape, windows: tuple[Window, ...]) -> Tiles:
    count = tiles_worth(0, 12 * math.prod(shape))
    pieces = cuts({"n": shape[0]}, count)
    boxes = boxes_of(pieces | cuts({"c": shape[1]}, max(count // len(pieces["n"]), 1), 32))
    down, across = (ONE_ROW, *windows)[-2:]
    settings = [down.size, across.size, *down[1:4], *across[1:4]]
    return Tiles(kernel, boxes, np.array([settings] * len(boxes), float))
