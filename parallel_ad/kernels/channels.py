"""Kernels over (samples, channels, places), with a few numbers for each sample and channel.

They are the passes over memory of batch, group and instance normalisation. Each is as quick with
the channels last in memory as with the places last, and keeps the layout that it is given.
"""

import functools
import math

import numpy as np

from parallel_ad.arrays import Array, Shape
from parallel_ad.kernels import elementwise
from parallel_ad.kernels.blocks import Block, BlockKernel, Workspace, block_kernel, tiles_worth
from parallel_ad.kernels.kernel import Kernel
from parallel_ad.kernels.sums import row_sum, widened
from parallel_ad.kernels.tiling import Tiles, boxes_of, cuts

CHANNELS_LAST = (0, 2, 1)
_sum, _chain = row_sum.definition, elementwise.chain.definition
#: From this many samples on, no tile splits a sample, which so stays in one core's cache.
ENOUGH_SAMPLES = 8


@block_kernel("(n,c,p)->(n,c),(n,c)")
def channel_moments(x: Array, mean: Array, variance: Array) -> None:
    x = widened(x)
    mean[...] = centre = _sum(x) / x.shape[2]
    variance[...] = _sum(np.square(x - centre[..., None])) / x.shape[2]


@block_kernel("(n,c,p),(n,c,p),(n,c)->(n,c),(n,c)")
def channel_correlations(grad: Array, x: Array, centre: Array, plain: Array, along: Array) -> None:
    plain[...], along[...] = _sum(grad), _sum(_chain(grad, x - centre[..., None]))


#: These sum over the places, and have two results.
REDUCING = channel_moments, channel_correlations


@block_kernel("(n,c,p),(n,c),(n,c),(n,c)->(n,c,p)")
def channel_affine(x: Array, centre: Array, scale: Array, shift: Array, out: Array) -> None:
    out[...] = (x - centre[..., None]) * scale[..., None] + shift[..., None]


def after_affine(activation: Kernel, arrays: int) -> BlockKernel | None:
    """`channel_affine` and then `activation`. Of two full-sized `arrays`, a gradient is first.

    None if only the first has C, since the two together would then be the slower way.
    """

    def definition(*operands: Array) -> None:
        channel_affine.definition(*operands[arrays - 1 :])
        operands[-1][...] = activation.definition(*operands[: arrays - 1], operands[-1])

    signature = "(n,c,p)," * arrays + "(n,c),(n,c),(n,c)->(n,c,p)"
    both = BlockKernel(definition, signature, f"channel_{activation.__name__}")
    return both if both.ufunc or not channel_affine.ufunc else None


@block_kernel("(n,c,p),(n,c),(n,c),(n,c),(s)->(n,c,p)")
def channel_rectifier(*operands: Array) -> None:
    """`channel_affine` and then a leaky ReLU, whose slope is the one setting."""
    channel_rectifier_grad.definition(operands[-1], *operands)


@block_kernel("(n,c,p),(n,c,p),(n,c),(n,c),(n,c),(s)->(n,c,p)")
def channel_rectifier_grad(grad: Array, *operands: Array) -> None:
    *inputs, (slope,), out = operands
    channel_affine.definition(*inputs, out)
    out[...] = elementwise.gate.definition(grad, out, float(slope))


@block_kernel("(n,c,p),(n,c,p),(n,c),(n,c),(n,c),(n,c)->(n,c,p)")
def channel_blend(grad: Array, x: Array, *rest: Array) -> None:
    scale, centre, slope, shift = (numbers[..., None] for numbers in rest[:4])
    rest[4][...] = _chain(grad, scale) + _chain(slope, x - centre) + shift


@block_kernel("(n,c,p)->(n,c,p)")
def relay(x: Array, out: Array) -> None:
    """A copy from one layout into the other."""
    out[...] = x


@functools.lru_cache(maxsize=512)
def tiles_for(
    kernel: BlockKernel, shape: Shape, itemsize: int, last: bool, settings: tuple[float, ...] = ()
) -> Tiles:
    count = tiles_worth(0, 3 * math.prod(shape) * itemsize)
    pieces = cuts({"n": shape[0]}, count)
    count = 1 if shape[0] >= ENOUGH_SAMPLES else max(count // len(pieces["n"]), 1)
    if kernel in REDUCING or not last:
        pieces |= cuts({"c": shape[1]}, count, 32 if last else 1)
    else:
        pieces |= cuts({"p": shape[2]}, count)
    boxes = boxes_of(pieces)
    return Tiles(kernel, boxes, np.array([settings] * len(boxes), float) if settings else None)


def has_channels_last(x: Block) -> bool:
    return bool(x.shape[1] > 1 and x.strides[1] == x.dtype.itemsize)


def laid_out(space: Workspace[Block], x: Block, last: bool) -> Block:
    """`x` with its channels `last` in memory, or else its places. It is copied only if needed."""
    axis = 1 if last else 2
    if x.shape[axis] < 2 or x.strides[axis] == x.dtype.itemsize:
        return x
    out = space.empty(x.shape, x.dtype, CHANNELS_LAST if last else None)
    space.run(tiles_for(relay, x.shape, x.dtype.itemsize, True), [x], out)
    return out
