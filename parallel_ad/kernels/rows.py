"""Routines that work along the last axis."""

import numpy as np

from parallel_ad.arrays import Array
from parallel_ad.kernels.kernel import kernel


@kernel("(n)->()")
def row_sum(x: Array) -> Array:
    return np.asarray(x.sum(axis=-1))


@kernel("(n)->()")
def row_max(x: Array) -> Array:
    return np.asarray(x.max(axis=-1))


@kernel("(n)->()")
def row_min(x: Array) -> Array:
    return np.asarray(x.min(axis=-1))


def _shifted(x: Array) -> Array:
    largest = x.max(axis=-1, keepdims=True, initial=-np.inf)
    return np.asarray(x - np.where(largest == -np.inf, 0, largest))


def _nonzero_sum(x: Array) -> Array:
    total = x.sum(axis=-1, keepdims=True)
    return np.where(total == 0, 1, total)


@kernel("(n)->(n)")
def softmax(x: Array) -> Array:
    """A row that is all -inf, such as a fully masked one, gives zeros."""
    exponentials = np.exp(_shifted(x))
    return np.asarray(exponentials / _nonzero_sum(exponentials))


@kernel("(n)->(n)")
def log_softmax(x: Array) -> Array:
    shifted = _shifted(x)
    return np.asarray(shifted - np.log(_nonzero_sum(np.exp(shifted))))


@kernel("(n),(n)->(n)")
def softmax_grad(grad: Array, y: Array) -> Array:
    return np.asarray(y * (grad - (grad * y).sum(axis=-1, keepdims=True)))


def _mean(x: Array) -> Array:
    return np.asarray(x.sum(axis=-1, keepdims=True) / max(x.shape[-1], 1))


def _normalized(x: Array, eps: Array) -> tuple[Array, Array]:
    centred = x - _mean(x)
    scale = 1 / np.sqrt(_mean(centred * centred) + np.asarray(eps)[..., None])
    return centred * scale, scale


@kernel("(n),()->(n)")
def normalize(x: Array, eps: Array) -> Array:
    return _normalized(x, eps)[0]


@kernel("(n),(n),()->(n)")
def normalize_grad(grad: Array, x: Array, eps: Array) -> Array:
    y, scale = _normalized(x, eps)
    return np.asarray(scale * (grad - _mean(grad) - y * _mean(grad * y)))
