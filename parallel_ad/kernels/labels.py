"""Turns the labels of a cross-entropy into the factors of its log-probabilities."""

from typing import Any

import numpy as np

from parallel_ad.arrays import Array
from parallel_ad.kernels.kernel import kernel


@kernel("(n),(c),(),(),(),(m)->(n,m)")
def label_factors(
    labels: Array, weights: Array, smoothing: Array, ignored: Array, mean: Array, like: Array
) -> Array:
    """A row like `like` for each label: of all classes, or with no smoothing of its own alone.

    Only the labels may have leading axes.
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
