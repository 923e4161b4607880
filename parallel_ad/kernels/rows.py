"""Routines that work along the last axis."""

import functools
from collections.abc import Callable

import numpy as np

from parallel_ad.arrays import Array
from parallel_ad.kernels.elementwise import chain, mutual_chain
from parallel_ad.kernels.kernel import kernel
from parallel_ad.kernels.sums import row_sum


@kernel("(n)->()")
def row_max(x: Array) -> Array:
    return np.asarray(x.max(axis=-1))


@kernel("(n)->()")
def row_min(x: Array) -> Array:
    return np.asarray(x.min(axis=-1))


def _widening(definition: Callable[..., Array]) -> Callable[..., Array]:
    """Computes float16 rows in float32, since their sums and squares would overflow."""

    @functools.wraps(definition)
    def widened(*arrays: Array) -> Array:
        if arrays[0].dtype != np.float16:
            return definition(*arrays)
        wide = (np.asarray(x, np.result_type(x, np.float32)) for x in arrays)
        return definition(*wide).astype(np.result_type(*arrays))

    return widened


def _shifted(x: Array) -> Array:
    largest = x.max(axis=-1, keepdims=True, initial=-np.inf)
    return np.asarray(x - np.where(largest == -np.inf, 0, largest))


def _sum(x: Array) -> Array:
    return np.asarray(row_sum.definition(x)[..., None])


@kernel("(n)->(n)")
@_widening
def softmax(x: Array) -> Array:
    """A row that is all -inf, such as a fully masked one, gives zeros."""
    exponentials = np.exp(_shifted(x))
    total = _sum(exponentials)
    return np.asarray(exponentials / np.where(total == 0, 1, total))


@kernel("(n)->(n)")
@_widening
def log_softmax(x: Array) -> Array:
    shifted = _shifted(x)
    # The largest terms, which are 1, are counted apart, so as not to swallow the others.
    largest = shifted == 0
    ties = np.maximum(largest.sum(axis=-1, keepdims=True) - 1, 0).astype(x.dtype)
    return np.asarray(shifted - np.log1p(_sum(np.where(largest, 0, np.exp(shifted))) + ties))


@kernel("(n),(n)->(n)")
@_widening
def softmax_grad(grad: Array, y: Array) -> Array:
    """`y * (grad - sum(grad * y))`, where zeros win."""
    times = mutual_chain.definition
    with np.errstate(invalid="ignore"):
        # Subtracting a constant changes nothing, and this one avoids cancellation near y = 1.
        grad = grad - _sum(np.where(y > 0.75, grad, 0))
        return np.asarray(times(y, grad - _sum(times(grad, y))))


@kernel("(n),(n)->(n)")
@_widening
def log_softmax_grad(grad: Array, y: Array) -> Array:
    """`grad - sum(grad) * exp(y)`, in a form that does not cancel where exp(y) is near 1."""
    confident, p = y > -0.25, np.exp(y)
    own, others = _sum(np.where(confident, grad, 0)), _sum(np.where(confident, 0, grad))
    lack = -np.expm1(_sum(np.where(confident, y, 0)))
    at_peak = own * lack - others * (1 - lack)
    return np.asarray(np.where(confident, at_peak, grad - chain.definition(own + others, p)))


def _mean(x: Array) -> Array:
    return np.asarray(_sum(x) / max(x.shape[-1], 1))


def _normalized(x: Array, eps: Array) -> tuple[Array, Array]:
    centred = x - _mean(x)
    scale = 1 / np.sqrt(_mean(centred * centred) + np.asarray(eps)[..., None])
    return centred * scale, scale


@kernel("(n),()->(n)")
@_widening
def normalize(x: Array, eps: Array) -> Array:
    return _normalized(x, eps)[0]


@kernel("(n),(n),()->(n)")
@_widening
def normalize_grad(grad: Array, x: Array, eps: Array) -> Array:
    """A row of `x` whose gradient is all zeros gets zeros, whatever it holds."""
    with np.errstate(invalid="ignore", divide="ignore"):
        y, scale = _normalized(x, eps)
        slopes = scale * (grad - _mean(grad) - y * _mean(grad * y))
    return np.where(grad.any(axis=-1, keepdims=True), slopes, 0)
