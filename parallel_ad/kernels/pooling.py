"""The maximum of each window, and its gradient. The settings are the window's height and width,
and then those of a convolution."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from parallel_ad.arrays import Array, Shape
from parallel_ad.kernels.blocks import (
    Block,
    BlockKernel,
    Workspace,
    block_kernel,
    cuts,
    tiles_worth,
)
from parallel_ad.kernels.tiling import Tiles, boxes_of
from parallel_ad.kernels.windows import ONE_ROW, Window, as_image, channels_last, grid_of, meetings

_CHANNELS_LAST = (0, 2, 3, 1)


def _meetings(x: Array, y: Array, settings: Array) -> list[list[tuple[slice, ...]]]:
    return list(meetings(x.shape[2:], y.shape[2:], tuple(map(int, settings[:2])), [*settings[2:]]))


@block_kernel("(n,c,h,w),(s)->(n,c,i,j)")
def window_max(x: Array, settings: Array, y: Array) -> None:
    y[...] = -np.inf
    for _, read, served in _meetings(x, y, settings):
        np.maximum(y[served], x[read], out=y[served])


@block_kernel("(n,c,h,w),(n,c,i,j),(n,c,i,j),(s)->(n,c,h,w)")
def window_max_grad(x: Array, y: Array, grad: Array, settings: Array, out: Array) -> None:
    """Ties share the gradient evenly. A NaN is the maximum of any window that has one."""
    out[...], ties, taps = 0, np.zeros_like(y), _meetings(x, y, settings)
    chosen = [(x[read] == y[served]) | (x[read] != x[read]) for _, read, served in taps]
    for (_, _, served), mask in zip(taps, chosen, strict=True):
        ties[served] += mask
    for (_, read, served), mask in zip(taps, chosen, strict=True):
        out[read] += np.where(mask, grad[served] / ties[served], 0)


@functools.lru_cache(maxsize=256)
def _tiles(kernel: BlockKernel, shape: Shape, windows: tuple[Window, ...]) -> Tiles:
    count = tiles_worth(0, 12 * math.prod(shape))
    pieces = cuts({"n": shape[0]}, count)
    boxes = boxes_of(pieces | cuts({"c": shape[1]}, max(count // len(pieces["n"]), 1), 32))
    down, across = (ONE_ROW, *windows)[-2:]
    settings = [down.size, across.size, *down[1:4], *across[1:4]]
    return Tiles(kernel, boxes, np.array([settings] * len(boxes), float))


def _pooled(
    space: Workspace,
    kernel: BlockKernel,
    inputs: Sequence[Block],
    windows: tuple[Window, ...],
    shape: Shape,
) -> Block:
    x = inputs[0]
    out = space.empty((*shape[:2], *as_image(shape[2:])), x.dtype, _CHANNELS_LAST)
    images = [channels_last(space, y, shape[1:2]) for y in inputs]
    space.run(_tiles(kernel, x.shape, windows), images, out)
    return space.reshaped(out, shape)


def max_pool(space: Workspace, x: Block, windows: tuple[Window, ...]) -> Block:
    return _pooled(space, window_max, [x], windows, x.shape[:2] + grid_of(x.shape[2:], windows))


def max_pool_grad(
    space: Workspace, grad: Block, x: Block, y: Block, windows: tuple[Window, ...]
) -> Block:
    return _pooled(space, window_max_grad, [x, y, grad], windows, x.shape)
