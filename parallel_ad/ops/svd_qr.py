"""The SVD and QR decompositions, and least squares.

The rules conjugate their gradients on the way in and out, so that they read with adjoints.
"""

from typing import Any, NamedTuple

import numpy as np

from parallel_ad.arrays import Array, Shape
from parallel_ad.core.dispatch import implements
from parallel_ad.core.operation import Gradients
from parallel_ad.core.tensor import Operand, Value
from parallel_ad.kernels import factors as kernels
from parallel_ad.ops.decompositions import (
    Decomposition,
    Spectrum,
    leading_columns,
    may_repeat,
    over_gaps,
)
from parallel_ad.ops.joining import as_value
from parallel_ad.ops.lapack import SavesResults
from parallel_ad.ops.logic import decided, detached
from parallel_ad.ops.matrices import (
    MatrixOperation,
    adjoint,
    conj,
    hermitian_from_lower,
    lapack_dtype,
    matrices,
    square_matrices,
    unless_dropped,
)
from parallel_ad.ops.shapes import zeros_if_none
from parallel_ad.ops.solving import solve_triangular

_PINV_CUTOFF = 1e-15


class SVDResult(NamedTuple):
    U: Value
    S: Value
    Vh: Value


class QRResult(NamedTuple):
    Q: Value
    R: Value


class Svd(SavesResults, Decomposition):
    kernel, real_result = kernels.svd, 1

    def __init__(self, full: bool) -> None:
        self.full, self.flags = full, (np.bool(full),)

    def core_shapes(self, rows: int, columns: int) -> list[Shape]:
        count = min(rows, columns)
        left, right = (rows, columns) if self.full else (count, count)
        return [(rows, left), (count,), (right, columns)]

    def may_be_singular(self, *saved: Value) -> bool:
        return may_repeat(saved[1], or_vanish=True)

    def _spectrum(
        self, s: Value, vectors: list[Value], in_s: Value, in_u: Value, in_v: Value
    ) -> Spectrum | None:
        if self.reach is None and in_u.dtype.kind != "c":
            return None
        of_u, of_s, of_vh = (False,) * 3 if self.reach is None or in_s is None else self.reach
        left, right = (
            x if type(x) is bool else x.any(axis=-2)[..., : s.shape[-1]]
            for x in (of_u, of_vh if type(of_vh) is bool else of_vh.mT)
        )
        return self.spectrum(s, vectors, [in_u, in_v], (of_s, left | right))

    def backward(
        self, grads: tuple[Value, Value, Value], u: Value, s: Value, vh: Value
    ) -> Gradients:
        (in_u, in_s, in_vh), count, row = grads, s.shape[-1], s[..., None, :]
        u, in_u = leading_columns(u, conj(in_u), count)
        v, in_v = leading_columns(adjoint(vh), in_vh if in_vh is None else in_vh.mT, count)
        left = 0.0 if in_s is None else u * in_s[..., None, :]
        if in_u is None and in_v is None:
            return conj(left @ adjoint(v))
        in_u, in_v = zeros_if_none(in_u, u), zeros_if_none(in_v, v)
        of_u, of_v = adjoint(u) @ in_u, adjoint(v) @ in_v
        turn_u, turn_v = 0.5 * (of_u - adjoint(of_u)), 0.5 * (of_v - adjoint(of_v))
        # Rotating U and V alike divides by s_j - s_i, and rotating them oppositely by s_j + s_i.
        spectrum = self._spectrum(s, [u, v], in_s, in_u, in_v)
        turns, gaps = [turn_u + turn_v, turn_u - turn_v], [row - row.mT, row + row.mT]
        left = left + u @ over_gaps(np.stack(turns), np.stack(gaps), spectrum).sum(axis=0)
        if u.shape[-2] > count:
            left = left + over_gaps(in_u - u @ of_u, row, spectrum, in_pairs=False)
        grad = left @ adjoint(v)
        if v.shape[-2] > count:
            grad = grad + u @ adjoint(over_gaps(in_v - v @ of_v, row, spectrum, in_pairs=False))
        return conj(grad)


def _matrices(a: Value, hermitian: bool, caller: str) -> Value:
    return hermitian_from_lower(square_matrices(a, caller)) if hermitian else matrices(a, caller)


@implements(np.linalg.svd)
def svd(
    a: Value, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False
) -> SVDResult | Value:
    result = Svd.apply(_matrices(a, hermitian, "svd"), full=full_matrices and compute_uv)
    return SVDResult(*result) if compute_uv else result[1]


@implements(np.linalg.svdvals)
def svdvals(x: Value, /) -> Value:
    return Svd.apply(matrices(x, "svd"), full=False)[1]


class Qr(SavesResults):
    kernel = kernels.qr

    def __init__(self, complete: bool) -> None:
        self.complete, self.flags = complete, (np.bool(complete),)

    def core_shapes(self, rows: int, columns: int) -> list[Shape]:
        count = rows if self.complete else min(rows, columns)
        return [(rows, count), (count, columns)]

    def backward(self, grads: tuple[Value, Value], q: Value, r: Value) -> Gradients:
        count = min(r.shape[-2:])
        q, in_q = leading_columns(q, zeros_if_none(conj(grads[0]), q), count)
        r, in_r = r[..., :count, :], zeros_if_none(conj(grads[1]), r)[..., :count, :]
        # In a wide matrix, Q depends on the leading square alone, and the rest of R is Q^H A.
        square, in_square, in_rest = r[..., :count], in_r[..., :count], in_r[..., count:]
        if r.shape[-1] > count:
            in_q = in_q + q @ (r[..., count:] @ adjoint(in_rest))
        middle = hermitian_from_lower(square @ adjoint(in_square) - adjoint(in_q) @ q)
        grad = adjoint(solve_triangular(square, adjoint(in_q + q @ middle)))
        return unless_dropped(conj(np.concatenate([grad, q @ in_rest], axis=-1)), *grads)


@implements(np.linalg.qr)
def qr(a: Value, mode: str = "reduced") -> QRResult | Value:
    if mode not in ("reduced", "complete", "r"):
        raise ValueError(f"qr: Tensors support 'reduced', 'complete' and 'r', not {mode!r}.")
    q, r = Qr.apply(matrices(a, "qr"), complete=mode == "complete")
    return r if mode == "r" else QRResult(q, r)


class Pinv(MatrixOperation):
    """For matrices that are not wide. The rule is Golub and Pereyra's, for a constant rank."""

    cores = (2, 0)

    def forward(self, a: Array, cutoff: Array) -> Array:
        p = np.linalg.pinv(a, cutoff)
        self.save(a, p)
        return p

    def backward(self, grad: Value, a: Value, p: Value) -> Gradients:
        grad, ph = conj(grad), adjoint(p)
        # The brackets keep every product as small as the matrix itself.
        off_range, off_rows = adjoint(grad) @ (p @ ph), ph @ (p @ adjoint(grad))
        off_range, off_rows = off_range - a @ (p @ off_range), off_rows - off_rows @ (p @ a)
        return conj(off_range + off_rows - ph @ (grad @ ph)), None


def _pseudo_inverse(a: Value, cutoff: Operand, truncates: bool) -> Value:
    if a.shape[-2] < a.shape[-1]:
        return _pseudo_inverse(a.mT, cutoff, truncates).mT
    if truncates:
        # A caller's cutoff may drop singular values that are not negligible, so the truncation has
        # a derivative too. Written as a projection, it is smooth even where values repeat.
        u, s, _ = svd(a, full_matrices=False)
        row = s[..., None, :]
        kept = row > as_value(cutoff)[..., None, None] * row[..., :1]
        cuts = (~kept & (row > _rounding_level(a) * row[..., :1])).any(axis=-1, keepdims=True)
        basis = np.where(kept, u, 0.0)
        a = np.where(cuts, basis @ (adjoint(basis) @ a), a)
    return Pinv.apply(a, detached(cutoff))


def _rounding_level(a: Value) -> float:
    return float(max(a.shape[-2:]) * np.finfo(a.dtype).eps)


@implements(np.linalg.pinv)
def pinv(
    a: Value, rcond: Value | None = None, hermitian: bool = False, *, rtol: Any = ...
) -> Value:
    a = _matrices(a, hermitian, "pinv")
    if rcond is not None and rtol is not ...:
        raise ValueError("pinv: give rcond or rtol, not both.")
    cutoff = rcond if rtol is ... else rtol
    if cutoff is None:
        return _pseudo_inverse(a, _PINV_CUTOFF if rtol is ... else _rounding_level(a), False)
    return _pseudo_inverse(a, cutoff, truncates=True)


@implements(np.linalg.matrix_rank)
def matrix_rank(
    A: Value, tol: Value | None = None, hermitian: bool = False, *, rtol: Value | None = None
) -> Operand:
    if tol is not None and rtol is not None:
        raise ValueError("matrix_rank: give tol or rtol, not both.")
    if (A := detached(as_value(A))).ndim < 2:
        return np.any(A != 0).astype(np.intp)
    s = svdvals(A := _matrices(A, hermitian, "matrix_rank"))
    if tol is not None:
        return (s > as_value(tol)[..., None]).sum(axis=-1)
    relative = _rounding_level(A) if rtol is None else as_value(rtol)[..., None]
    return (s > relative * s[..., :1]).sum(axis=-1)


@implements(np.linalg.lstsq)
def lstsq(a: Value, b: Value, rcond: Value | None = None) -> tuple[Value, Value, Value, Value]:
    a, b = as_value(a), as_value(b)
    if a.ndim != 2 or b.ndim not in (1, 2) or len(a) != len(b):
        raise np.linalg.LinAlgError(f"lstsq: shape mismatch between a {a.shape} and b {b.shape}.")
    a = a.astype(lapack_dtype(a, b), copy=False)
    cutoff: Value | float = _rounding_level(a)
    if rcond is not None:  # A negative `rcond` asks for machine precision.
        cutoff = np.where(rcond < 0, np.finfo(a.dtype).eps, rcond)
    x, s = _pseudo_inverse(a, cutoff, truncates=rcond is not None) @ b, svdvals(a)
    rank = (s > cutoff * s[:1]).sum().astype(np.int32)
    misfit = a @ x - b
    residuals = (misfit * conj(misfit)).real.sum(axis=0).reshape(-1)
    rows, columns = a.shape
    # NumPy gives no residuals at a low rank. In a traced body no shape can depend on the rank.
    given = rows > columns and decided(rank == columns) is not False
    return x, residuals if given else residuals[:0], rank, s
