"""Determinants. The first two derivatives of `det` hold for singular matrices too."""

from typing import Any, NamedTuple

import numpy as np

from parallel_ad.arrays import Array, Value
from parallel_ad.graph.dispatch import implements
from parallel_ad.ops.elementwise import chain
from parallel_ad.ops.joining import as_value
from parallel_ad.ops.matrices import (
    MatrixOperation,
    adjoint,
    conj,
    diagonal,
    identity_like,
    on_diagonal,
    square_matrices,
)


class SlogdetResult(NamedTuple):
    sign: Value
    logabsdet: Value


def _as_matrices(scalars: Value) -> Value:
    return as_value(scalars)[..., None, None]


def _trace(x: Value) -> Value:
    return _as_matrices(diagonal(x).sum(axis=-1))


def _products_of_the_others(x: Array) -> Array:
    before, after = np.ones_like(x), np.ones_like(x)
    before[..., 1:] = np.cumprod(x[..., :-1], axis=-1)
    after[..., :-1] = np.cumprod(x[..., :0:-1], axis=-1)[..., ::-1]
    return np.asarray(before * after)


def _diagonalised(a: Array) -> tuple[Array, Array, Array, Array]:
    """The SVD in double precision, and the determinant of its unitary parts: NaN if `a` has any."""
    finite = _as_matrices(np.isfinite(a).all(axis=(-2, -1)))
    u, s, vh = np.linalg.svd(np.where(finite, a, 0).astype(np.result_type(a, np.float64)))
    return u, s, vh, np.where(finite, _as_matrices(np.linalg.det(u @ vh)), np.nan)


class Det(MatrixOperation):
    def forward(self, a: Array) -> Any:
        self.save(a)
        self.cost = 50.0 * a.shape[-1] ** 2
        return np.linalg.det(a)

    def backward(self, grad: Value, a: Value) -> Value:
        return chain(_as_matrices(grad), Cofactors.apply(a))


class Cofactors(MatrixOperation):
    """The gradient of `det`."""

    def forward(self, a: Array) -> Array:
        self.save(a)
        with np.errstate(all="ignore"):
            det = _as_matrices(np.linalg.det(a))
            regular = np.abs(det) >= np.finfo(a.dtype).tiny
            cofactors = det * np.linalg.inv(np.where(regular, a, identity_like(a))).mT
        # The SVD is slower, but divides by nothing.
        if (hard := ~(regular & np.isfinite(cofactors)).all(axis=(-2, -1))).any():
            u, s, vh, turn = _diagonalised(a[hard])
            cofactors[hard] = turn * conj(u * _products_of_the_others(s)[..., None, :] @ vh)
        return np.asarray(cofactors)

    def backward(self, grad: Value, a: Value) -> Value:
        return CofactorSlope.apply(a, grad)


class CofactorSlope(MatrixOperation):
    """The derivative of the cofactors of `a` along `direction`, which is its own transpose."""

    def forward(self, a: Array, direction: Array) -> Array:
        self.save(a, direction)
        u, s, vh, turn = _diagonalised(a)
        same = identity_like(a) == 1
        minors = np.where(same, 0, _products_of_the_others(np.where(same, 1, s[..., None, :])))
        step = adjoint(u) @ direction @ adjoint(vh)
        slope = on_diagonal(diagonal(step)[..., None, :] @ minors) - minors * step.mT
        return np.asarray(turn * (conj(u) @ slope @ conj(vh)), a.dtype)

    def backward(self, grad: Value, a: Value, direction: Value) -> Value:
        def in_a() -> Value:
            inverse = np.linalg.inv(a)
            p, q = inverse @ direction, inverse @ grad
            scale = _trace(p) * _trace(q) - _trace(p @ q)
            bend = scale * identity_like(a) - _trace(q) * p - _trace(p) * q + p @ q + q @ p
            return _as_matrices(Det.apply(a)) * (bend @ inverse).mT

        return in_a, lambda: CofactorSlope.apply(a, grad)


@implements(np.linalg.det)
def det(a: Value) -> Value:
    return Det.apply(square_matrices(a, "det"))


class Slogdet(MatrixOperation):
    def forward(self, a: Array) -> tuple[Array, Array]:
        sign, logarithm = map(np.asarray, np.linalg.slogdet(a))
        self.save(a, sign)
        self.cost = 25.0 * a.shape[-1] ** 2
        return sign, logarithm

    def backward(self, grads: tuple[Value, Value], a: Value, sign: Value) -> Value:
        in_sign, weight = grads
        if in_sign is not None and a.dtype.kind == "c":
            turn = 1j * np.imag(in_sign * sign)
            weight = turn if weight is None else weight + turn
        if weight is None:
            return None
        # A singular matrix has no gradient, but must not stop the rest of its stack.
        singular = _as_matrices(sign == 0)
        inverse = np.linalg.inv(np.where(singular, identity_like(a), a))
        return chain(_as_matrices(weight), np.where(singular, np.nan, inverse.mT))


@implements(np.linalg.slogdet)
def slogdet(a: Value) -> SlogdetResult:
    return SlogdetResult(*Slogdet.apply(square_matrices(a, "slogdet")))
