"""Limits on the gradients that a step is about to use."""

import math
from collections.abc import Sequence

import numpy as np

from parallel_ad.arrays import Array
from parallel_ad.graph.sparse_gradient import Gradient, SparseGradient, stored_values
from parallel_ad.threads import blas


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
    # A threaded dot product's rounding would follow its thread count.
    return blas.single_threaded(lambda: math.hypot(*map(_norm, map(stored_values, grads))))


def _norm(grad: Array) -> float:
    squares = float(np.vdot(grad, grad).real) if grad.itemsize > 2 else math.inf
    if math.isfinite(squares):
        return math.sqrt(squares)
    # Exploding gradients are what clipping is for, and their squares overflow long before they do.
    magnitudes = np.abs(grad).astype(float)
    largest = float(magnitudes.max(initial=0.0))
    return (
        largest * float(np.linalg.norm(magnitudes / largest)) if 0 < largest < math.inf else largest
    )


def scale_for(norm: float, limit: float) -> float:
    """The factor of PyTorch's `clip_grad_norm_`."""
    return min(limit / (norm + 1e-6), 1.0)
