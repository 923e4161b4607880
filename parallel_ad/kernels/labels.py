"""The labels of a cross-entropy: their log-probabilities, and the factors of those."""

import functools
from typing import Any

import numpy as np

from parallel_ad.arrays import Array, Shape
from parallel_ad.kernels import rows
from parallel_ad.kernels.blocks import BlockKernel, block_kernel, tiles_worth
from parallel_ad.kernels.elementwise import chain
from parallel_ad.kernels.kernel import kernel
from parallel_ad.kernels.sums import widened
from parallel_ad.kernels.tiling import Tiles, boxes_of, cuts


def _places(x: Array, labels: Array) -> tuple[Array, Array]:
    """A label out of range stands for the nearest class. Its factor is 0, or it is refused."""
    return np.arange(len(x)), labels.clip(0, x.shape[1] - 1)


@block_kernel("(r,n),(r)->(r)")
def label_log_probability(x: Array, labels: Array, out: Array) -> None:
    out[...] = rows.log_softmax.definition(widened(x))[_places(x, labels)]


@block_kernel("(r,n),(r),(r)->(r,n)")
def label_log_probability_grad(x: Array, labels: Array, grad: Array, out: Array) -> None:
    seeds = np.zeros_like(x := widened(x))
    seeds[_places(x, labels)] = 1
    slopes = rows.log_softmax_grad.definition(seeds, rows.log_softmax.definition(x))
    out[...] = chain.definition(grad[:, None], slopes)


@functools.lru_cache(maxsize=512)
def tiles_for(routine: BlockKernel, shape: Shape, itemsize: int) -> Tiles:
    count = tiles_worth(0, 4 * shape[0] * shape[1] * itemsize)
    return Tiles(routine, boxes_of(cuts({"r": shape[0]}, count)))


@kernel("(n),(c),(),(),(),(m)->(n,m)")
def label_factors(
    labels: Array, weights: Array, smoothing: Array, ignored: Array, mean: Array, like: Array
) -> Array:
    """For each label, the factors of the log-probabilities in the loss, as a row like `like`.

    That has all the classes, or without smoothing it may have just the label's own. Only the labels
    may have leading axes.
    """
    classes, spread = len(weights), float(smoothing)
    if not 0 <= spread <= 1:
        raise ValueError(f"cross_entropy: label_smoothing must be from 0 to 1, not {spread:g}.")
    counted = labels != ignored
    if (outside := counted & ((labels < 0) | (labels >= classes))).any():
        raise IndexError(
            f"cross_entropy: label {labels[outside][0]} is neither from 0 to {classes - 1} nor "
            f"ignore_index ({ignored})."
        )
    chosen, shares = labels[counted], np.zeros(labels.shape)
    shares[counted] = weights[chosen]
    totals = shares.sum(axis=-1, keepdims=True) if mean else np.ones(1)
    totals = np.broadcast_to(np.where(totals == 0, 1, totals), labels.shape)[counted]
    factors = np.zeros((*labels.shape, len(like)), like.dtype)
    if spread:
        factors[counted] = -weights / totals[:, None] * (spread / classes)
    places = (*np.nonzero(counted), chosen if len(like) == classes else 0)
    factors[places] += -weights[chosen] / totals * (1 - spread)
    return factors


def factors_of(labels: Array, weights: Array, *settings: Array) -> Any:
    """`label_factors`, for labels and weights of any dtype."""
    in_c = label_factors.ufunc if settings[-1].dtype.char in "fd" else None
    routine = in_c or label_factors.definition
    labels, weights = labels.astype(np.int64, copy=False), weights.astype(np.float64, copy=False)
    return routine(labels, weights, settings[0].astype(np.float64), *settings[1:])
