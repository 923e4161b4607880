"""Limits on the gradients that a step is about to use."""

import math
from collections.abc import Sequence

import numpy as np

from parallel_ad.arrays import Array
from parallel_ad.core.sparse_gradient import Gradient, SparseGradient, stored_values
from parallel_ad.native import extension
from parallel_ad.runtime import blas

# BLAS adds float32 in float32, so a longer sum would lose digits.
_BLOCK = 1 << 17
_SMALLEST_SQUARES = 1e-30


def clip_values(grad: Gradient, limit: float) -> Gradient:
    if isinstance(grad, SparseGradient):
        return grad._mapped(lambda values: _clipped(values, limit))
    return _clipped(grad, limit)


def _clipped(grad: Array, limit: float) -> Array:
    """A complex gradient has its two parts clipped apart."""
    if grad.dtype.kind == "c":
        return np.asarray(_clipped(grad.real, limit) + 1j * _clipped(grad.imag, limit))
    return np.asarray(grad.clip(-limit, limit))


def total_norm(grads: Sequence[Gradient]) -> float:
    """The 2-norm of all the gradients as one vector."""
    arrays = tuple(map(stored_values, grads))
    if _SMALLEST_SQUARES < (squares := extension.sum_of_squares(arrays) or 0) < math.inf:
        return math.sqrt(squares)
    # A threaded dot product's rounding would follow its thread count.
    return blas.single_threaded(lambda: math.hypot(*map(_norm, arrays)))


def _norm(grad: Array) -> float:
    squares = _sum_of_squares(grad) if grad.itemsize > 2 else math.inf
    if _SMALLEST_SQUARES < squares < math.inf or not grad.any():
        return math.sqrt(squares)
    # Squares overflow, and underflow, long before the gradients do.
    magnitudes = np.abs(grad).astype(float)
    largest = float(magnitudes.max(initial=0.0))
    return (
        largest * float(np.linalg.norm(magnitudes / largest)) if 0 < largest < math.inf else largest
    )


def _sum_of_squares(grad: Array) -> float:
    if grad.size <= _BLOCK:
        return float(np.vdot(grad, grad).real)
    flat = grad.ravel("K")
    return sum(_sum_of_squares(flat[k : k + _BLOCK]) for k in range(0, grad.size, _BLOCK))
