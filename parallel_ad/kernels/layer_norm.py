"""Layer normalisation with its weight and bias, in one pass over memory each way.

Rows are contiguous, and the one setting is `eps`.
"""

import functools

import numpy as np

from parallel_ad.arrays import Array, Shape
from parallel_ad.kernels import rows
from parallel_ad.kernels.blocks import BlockKernel, block_kernel, tiles_worth
from parallel_ad.kernels.elementwise import chain
from parallel_ad.kernels.tiling import CUTS_KEPT, Tiles, cuts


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
def tiles_for(kernel: BlockKernel, shape: Shape, itemsize: int, eps: float) -> Tiles:
    blocks = cuts({"r": shape[0]}, tiles_worth(0, 8 * shape[0] * shape[1] * itemsize))["r"]
    boxes = [{"r": block, "t": slice(part, part + 1)} for part, block in enumerate(blocks)]
    return Tiles(kernel, boxes, np.full((len(boxes), 1), eps), len(boxes))
