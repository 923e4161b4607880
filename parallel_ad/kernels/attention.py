"""Attention over (batch, heads, length, depth), in memory that is linear in the length.

The forward kernel leaves two numbers for each query, from which the backward one finds the weights
again: the `shift` that was taken from its scores, and the `scale` that makes its weights sum to 1.
The settings are the factor on the scores, and the horizon: query i sees keys up to i + horizon.
"""

import functools
import math
from collections.abc import Iterator

import numpy as np

from parallel_ad.arrays import Array, Shape
from parallel_ad.kernels import elementwise, products
from parallel_ad.kernels.blocks import BlockKernel, block_kernel, cost_of, tiles_worth
from parallel_ad.kernels.rows import softmax_grad
from parallel_ad.kernels.sums import widened
from parallel_ad.kernels.tiling import Tiles, boxes_of, cuts

_HEADS = "(b,h,m,d),(b,h,n,d),(b,h,n,e),(b,h,m,n),(b,h,m,n),"
_QUERIES = 64
_matmul = products.chain_matmul.definition


def _scores(
    q: Array, k: Array, allowed: Array, bias: Array, settings: Array
) -> Iterator[tuple[tuple[slice, ...], Array]]:
    """Each block of queries, with its scores."""
    factor, horizon = settings.tolist()
    for start in range(0, q.shape[2], _QUERIES):
        rows = np.s_[:, :, start : start + _QUERIES]
        scores = q[rows] * factor @ k.mT + bias[rows]
        early = np.tri(scores.shape[2], k.shape[2], int(horizon) + start, dtype=bool)
        yield rows, np.where(allowed[rows] & early & (bias[rows] != -np.inf), scores, -np.inf)


@block_kernel(_HEADS + "(s)->(b,h,m,e),(b,h,m),(b,h,m)", work="bhmnd")
def attend(q: Array, k: Array, v: Array, allowed: Array, bias: Array, *rest: Array) -> None:
    settings, out, shifts, scales = rest
    for rows, scores in _scores(q, k, allowed, bias, settings):
        largest = np.fmax.reduce(scores, axis=-1, initial=-np.inf)
        shifts[rows] = np.where(largest == -np.inf, 0, largest)
        weights = np.exp(scores - shifts[rows][..., None])
        total = widened(weights).sum(axis=-1)
        scales[rows] = np.where(total == 0, 0, 1 / total)
        out[rows] = _matmul(weights, v) * scales[rows][..., None]


@block_kernel(
    _HEADS + "(b,h,m,e),(b,h,m,e),(b,h,m),(b,h,m),(s)->(b,h,m,d),(b,h,n,d),(b,h,n,e)",
    work="bhmnd",
)
def attend_grad(q: Array, k: Array, v: Array, allowed: Array, bias: Array, *rest: Array) -> None:
    grad, _, shifts, scales, settings, in_q, in_k, in_v = rest
    in_k[...], in_v[...], factor = 0, 0, float(settings[0])
    for rows, scores in _scores(q, k, allowed, bias, settings):
        weights = np.exp(scores - shifts[rows][..., None])
        weights = elementwise.chain.definition(weights, scales[rows][..., None])
        slopes = softmax_grad.definition(_matmul(grad[rows], v.mT), weights) * factor
        in_q[rows] = _matmul(slopes, k)
        in_k += _matmul(slopes.mT, q[rows])
        in_v += _matmul(weights.mT, grad[rows])


@functools.lru_cache(maxsize=512)
def tiles_for(kernel: BlockKernel, shape: Shape, keys: int, causal: bool) -> Tiles:
    batch, heads, _, depth = shape
    work = (3 if kernel is attend else 6) * math.prod(shape) * keys
    boxes = boxes_of(cuts({"b": batch, "h": heads}, tiles_worth(work, 0)))
    settings = [(1 / math.sqrt(max(depth, 1)), 0 if causal else keys)] * len(boxes)
    return Tiles(kernel, boxes, np.array(settings), cost=cost_of(work, 0))
