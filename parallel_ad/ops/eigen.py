"""Eigenvalues and eigenvectors.

The rules conjugate their gradients on the way in and out, so that they read with adjoints.
"""

import functools
from typing import NamedTuple

import numpy as np

from parallel_ad.arrays import Array, Shape
from parallel_ad.core.dispatch import implements
from parallel_ad.core.operation import Gradients
from parallel_ad.core.tensor import Value
from parallel_ad.kernels import factors as kernels
from parallel_ad.ops.decompositions import (
    Decomposition,
    columns_of,
    divided,
    may_repeat,
    over_gaps,
    repeats,
    unknown_where,
)
from parallel_ad.ops.lapack import SavesResults
from parallel_ad.ops.logic import decided, detached, without_gradient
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


class Eigendecomposition(Decomposition):
    """Returns and saves the eigenvalues `w` and the eigenvectors `v`."""

    def may_be_singular(self, *saved: Value) -> bool:
        return may_repeat(saved[0])

    def _over_gaps(self, turns: Value, w: Value, v: Value, in_w: Value, in_v: Value) -> Value:
        gaps = w[..., None, :] - w[..., None]
        if self.reach is None and turns.dtype.kind != "c":
            return over_gaps(turns, gaps, None)
        of_w, of_v = (False, False) if self.reach is None or in_w is None else self.reach
        return over_gaps(turns, gaps, self.spectrum(w, [v, v], [in_v], (of_w, columns_of(of_v))))


class Eigh(SavesResults, Eigendecomposition):
    kernel, real_result = kernels.eigh, 0

    def __init__(self, lower: bool) -> None:
        self.lower, self.flags = lower, (np.bool(lower),)

    def core_shapes(self, rows: int, columns: int) -> list[Shape]:
        return [(rows,), (rows, rows)]

    def backward(self, grads: tuple[Value, Value], w: Value, v: Value) -> Gradients:
        in_w, in_v = map(conj, grads)
        left = 0.0 if in_w is None else v * in_w[..., None, :]
        if in_v is not None:
            coupling = adjoint(v) @ in_v
            turns = 0.5 * (coupling - adjoint(coupling))
            left = left + v @ self._over_gaps(turns, w, v, in_w, in_v)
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
    """A mask of each eigenvector's largest entry, which LAPACK's choice of phase makes real."""
    score = np.abs(v.real) - np.abs(v.imag)
    return np.asarray(np.arange(v.shape[-1])[:, None] == score.argmax(axis=-2, keepdims=True))


def _defective(w: Array, v: Array) -> Array:
    """Which eigenvalues are defective: repeated, with parallel vectors, as in a Jordan block."""
    parallel = np.abs(adjoint(v) @ v) > 1 - np.finfo(w.dtype).eps ** 0.5
    return np.asarray((parallel & repeats(w)).any(axis=-1))


class Eig(MatrixOperation, Eigendecomposition):
    """Always complex, so that the dtype does not depend on the values."""

    def forward(self, a: Array) -> tuple[Array, Array]:
        w, v = (x.astype(np.result_type(a, np.complex64)) for x in np.linalg.eig(a))
        self.save(w, v)
        return w, v

    def backward(self, grads: tuple[Value, Value], w: Value, v: Value) -> Gradients:
        if not w.size:
            return None
        in_w, in_v = map(conj, grads)
        if in_w is not None and self.reach is not None:
            defective = without_gradient(_defective, w, v, cores=(1, 2))
            in_w = unknown_where(defective & self.reach[0], in_w)
        core = 0.0 if in_w is None else on_diagonal(in_w[..., None, :])
        if in_v is not None:
            # Each vector keeps its length, and the phase of its largest entry.
            along = diagonal(adjoint(v) @ in_v)[..., None, :]
            real = without_gradient(_real_entries, v, cores=(2,))
            phase = divided(1j * along.imag, conj(v), ~real)
            coupling = adjoint(v) @ (in_v - v * along.real - phase)
            turns = coupling - on_diagonal(coupling)
            core = core + self._over_gaps(turns, conj(w), v, in_w, in_v)
        return conj(solve(adjoint(v), core @ adjoint(v)))


@functools.cache
def _numpy_narrows() -> bool:
    """Whether real eigenvalues come in a real array, as they do before NumPy 2.5."""
    return np.isrealobj(np.linalg.eigvals(np.ones((1, 1))))


@implements(np.linalg.eig)
def eig(a: Value) -> EigResult:
    w, v = Eig.apply(square_matrices(a, "eig"))
    if a.dtype.kind != "c" and _numpy_narrows() and decided((detached(w).imag == 0).all()):
        return EigResult(w.real, v.real)
    return EigResult(w, v)


@implements(np.linalg.eigvals)
def eigvals(a: Value) -> Value:
    return eig(a).eigenvalues
