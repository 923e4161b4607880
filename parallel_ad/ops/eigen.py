"""Eigenvalues and eigenvectors.

The rules conjugate their gradients on the way in and out, so that they read with adjoints.
"""

from typing import NamedTuple

import numpy as np

from parallel_ad.arrays import Array, Shape, Value
from parallel_ad.graph.dispatch import implements
from parallel_ad.graph.tensor import known
from parallel_ad.kernels import factors as kernels
from parallel_ad.ops.bases import divided, over_gaps
from parallel_ad.ops.lapack import LapackCall
from parallel_ad.ops.logic import detached, without_gradient
from parallel_ad.ops.matrices import (
    MatrixOperation,
    adjoint,
    conj,
    diagonal,
    folded_into_lower,
    on_diagonal,
    square_matrices,
)
from parallel_ad.ops.solving import solve


class EigResult(NamedTuple):
    eigenvalues: Value
    eigenvectors: Value


class Eigh(LapackCall):
    kernel = kernels.eigh

    def __init__(self, lower: bool) -> None:
        self.lower, self.flags = lower, (np.bool(lower),)

    def core_shapes(self, rows: int, columns: int) -> list[Shape]:
        return [(rows,), (rows, rows)]

    def forward(self, a: Array) -> tuple[Array, Array]:
        w, v = self.call(a)
        self.save(w, v)
        return w, v

    def backward(self, grads: tuple[Value, Value], w: Value, v: Value) -> Value:
        in_w, in_v = map(conj, grads)
        left = 0.0 if in_w is None else v * in_w[..., None, :]
        if in_v is not None:
            coupling = adjoint(v) @ in_v
            turns = 0.5 * (coupling - adjoint(coupling))
            left = left + v @ over_gaps(turns, w, abs(detached(coupling)), in_w is not None)
        grad = conj(left @ adjoint(v))
        return folded_into_lower(grad) if self.lower else folded_into_lower(grad.mT).mT


@implements(np.linalg.eigh)
def eigh(a: Value, UPLO: str = "L") -> EigResult:
    if UPLO.upper() not in ("L", "U"):
        raise ValueError(f"eigh: UPLO must be 'L' or 'U', not {UPLO!r}.")
    return EigResult(*Eigh.apply(square_matrices(a, "eigh"), lower=UPLO.upper() == "L"))


@implements(np.linalg.eigvalsh)
def eigvalsh(a: Value, UPLO: str = "L") -> Value:
    return eigh(a, UPLO).eigenvalues


def _real_entries(v: Array) -> Array:
    """LAPACK turns each eigenvector so that its largest entry is real. This marks those entries."""
    score = np.abs(v.real) - np.abs(v.imag)
    return np.asarray(np.arange(v.shape[-1])[:, None] == score.argmax(axis=-2, keepdims=True))


class Eig(MatrixOperation):
    """Always complex, so that the dtype does not depend on the values."""

    def forward(self, a: Array) -> tuple[Array, Array]:
        w, v = (x.astype(np.result_type(a, np.complex64)) for x in np.linalg.eig(a))
        self.save(w, v)
        return w, v

    def backward(self, grads: tuple[Value, Value], w: Value, v: Value) -> Value:
        if not w.size:
            return None
        in_w, in_v = map(conj, grads)
        core = 0.0 if in_w is None else on_diagonal(in_w[..., None, :])
        if in_v is not None:
            # Each vector keeps its length, and the phase of its largest entry.
            along = diagonal(adjoint(v) @ in_v)[..., None, :]
            real = without_gradient(_real_entries, v, cores=(2,))
            phase = divided(1j * along.imag, conj(v), ~real)
            coupling = adjoint(v) @ (in_v - v * along.real - phase)
            turns = coupling - on_diagonal(coupling)
            core = core + over_gaps(turns, conj(w), abs(detached(turns)), in_w is not None)
        return conj(solve(adjoint(v), core @ adjoint(v)))


@implements(np.linalg.eig)
def eig(a: Value) -> EigResult:
    w, v = Eig.apply(square_matrices(a, "eig"))
    # NumPy narrows real results. A compiled function cannot: its next call may have complex ones.
    if a.dtype.kind != "c" and (values := known(w)) is not None and not values.imag.any():
        return EigResult(w.real, v.real)
    return EigResult(w, v)


@implements(np.linalg.eigvals)
def eigvals(a: Value) -> Value:
    return eig(a).eigenvalues
