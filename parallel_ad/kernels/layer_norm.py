"""Layer normalisation with its weight and bias, in one pass over memory each way.

Rows are contiguous, and the one setting is `eps`.
"""

import functools

import numpy as np

from parallel_ad.arrays import Array, Shape, packed
from parallel_ad.kernels import rows
from parallel_ad.kernels.blocks import EAGER, BlockKernel, block_kernel, cuts, tiles_worth
from parallel_ad.kernels.elementwise import chain
from parallel_ad.kernels.tiling import CUTS_KEPT, Tiles


@block_kernel("(r,n),(n),(n),(s)->(r,n)")
def layer_norm(x: Array, weight: Array, bias: Array, eps: Array, out: Array) -> None:
    out[...] = rows.normalize.definition(x, x.dtype.type(eps[0])) * weight + bias


@block_kernel("(r,n),(r,n),(n),(s)->(r,n),(t,2,n)")
def layer_norm_grad(grad: Array, x: Array, weight: Array, *rest: Array) -> None:
    """The last result has the sums for the weight and for the bias."""
    eps, (in_x, (sums,)) = x.dtype.type(rest[0][0]), rest[1:]
    in_x[...] = rows.normalize_grad.definition(chain.definition(grad, weight), x, eps)
    terms = chain.definition(grad, rows.normalize.definition(x, eps)), grad
    sums[...] = np.sum(terms, axis=1, dtype=np.float64)


@functools.lru_cache(maxsize=CUTS_KEPT)
def _tiles(kernel: BlockKernel, shape: Shape, itemsize: int, eps: float) -> Tiles:
    blocks = cuts({"r": shape[0]}, tiles_worth(0, 8 * shape[0] * shape[1] * itemsize))["r"]
    boxes = [{"r": block, "t": slice(part, part + 1)} for part, block in enumerate(blocks)]
    return Tiles(kernel, boxes, np.full((len(boxes), 1), eps), len(boxes))


def _rows(x: Array) -> Array:
    return x.reshape(-1, x.shape[-1])


def normalized(x: Array, weight: Array, bias: Array, eps: float) -> Array:
    y, inputs = EAGER.empty(x.shape, x.dtype), [_rows(packed(x)), packed(weight), packed(bias)]
    EAGER.run(_tiles(layer_norm, inputs[0].shape, x.itemsize, eps), inputs, _rows(y))
    return y  # type: ignore[no-any-return]


def gradients(grad: Array, x: Array, weight: Array, eps: float) -> tuple[Array, ...]:
    """Those of `x`, the weight and the bias."""
    inputs = [_rows(packed(grad)), _rows(packed(x)), packed(weight)]
    tiles = _tiles(layer_norm_grad, inputs[0].shape, x.itemsize, eps)
    in_x, parts = EAGER.empty(x.shape, x.dtype), np.empty((tiles.parts, 2, len(weight)), x.dtype)
    EAGER.run(tiles, inputs, _rows(in_x), parts)
    return in_x, *parts.sum(axis=0)
