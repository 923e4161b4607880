"""Determinants. The first two derivatives of `det` hold for singular matrices too."""

from typing import Any, NamedTuple

import numpy as np

from parallel_ad.arrays import Array, Shape
from parallel_ad.core.dispatch import implements
from parallel_ad.core.operation import Gradients
from parallel_ad.core.tensor import Value
from parallel_ad.kernels import factors as kernels
from parallel_ad.kernels.lu import lu_slogdet
from parallel_ad.ops.batching import Broadcasting
from parallel_ad.ops.decompositions import unknown_where
from parallel_ad.ops.elementwise import chain
from parallel_ad.ops.joining import as_value
from parallel_ad.ops.lapack import LapackCall
from parallel_ad.ops.logic import detached
from parallel_ad.ops.lu import LuFactor, LuSolve
from parallel_ad.ops.matrices import diagonal, identity_like, square_matrices


class SlogdetResult(NamedTuple):
    sign: Value
    logabsdet: Value


def _as_matrices(scalars: Value) -> Value:
    return as_value(scalars)[..., None, None]


def _trace(x: Value) -> Value:
    return _as_matrices(diagonal(x).sum(axis=-1))


class Det(LapackCall):
    kernel = kernels.determinant

    def core_shapes(self, rows: int, columns: int) -> list[Shape]:
        return [()]

    def forward(self, a: Array) -> Any:
        self.save(a)
        self.cost = 50.0 * a.shape[-1] ** 2
        return self.call(a)

    def backward(self, grad: Value, a: Value) -> Gradients:
        return chain(_as_matrices(grad), Cofactors.apply(a))


class Cofactors(LapackCall):
    """The gradient of `det`, by Jacobi's formula."""

    kernel = kernels.cofactors

    def forward(self, a: Array) -> Any:
        self.save(a)
        return self.call(a)

    def backward(self, grad: Value, a: Value) -> Gradients:
        return CofactorSlope.apply(a, grad)


class CofactorSlope(LapackCall):
    """The derivative of the cofactors of `a` along `direction`. As a linear map it is symmetric."""

    kernel = kernels.cofactor_slope

    def forward(self, a: Array, direction: Array) -> Any:
        self.save(a, direction)
        return self.call(a, direction)

    def backward(self, grad: Value, a: Value, direction: Value) -> Gradients:
        def in_a() -> Value | None:
            if not a.size:
                return None
            inverse = np.linalg.inv(a)
            p, q = inverse @ direction, inverse @ grad
            scale = _trace(p) * _trace(q) - _trace(p @ q)
            bend = scale * identity_like(a) - _trace(q) * p - _trace(p) * q + p @ q + q @ p
            # The terms cancel, with an error that grows as the square of the condition number.
            condition = (np.abs(detached(inverse)) @ np.abs(detached(a))).max(axis=(-2, -1))
            lost = _as_matrices(condition > np.finfo(a.dtype).eps ** -0.4)
            return unknown_where(lost, _as_matrices(Det.apply(a)) * (bend @ inverse).mT)

        return in_a, lambda: CofactorSlope.apply(a, grad)


@implements(np.linalg.det)
def det(a: Value) -> Value:
    return Det.apply(square_matrices(a, "det"))


class LuSlogdet(Broadcasting):
    """`slogdet` from `LuFactor`'s third result and pivots, which a solve can share."""

    cores = (2, 1)

    def forward(self, factors: Array, pivots: Array) -> tuple[Array, Array]:
        sign, logarithm = map(np.asarray, lu_slogdet(factors, pivots))
        self.save(factors, pivots, sign)
        self.cost = 25.0 * factors.shape[-1] ** 2
        return sign, logarithm

    def backward(
        self, grads: tuple[Value, Value], factors: Value, pivots: Value, sign: Value
    ) -> Gradients:
        in_sign, weight = grads
        if in_sign is not None and factors.dtype.kind == "c":
            turn = 1j * np.imag(in_sign * sign)
            weight = turn if weight is None else weight + turn
        if weight is None:
            return None, None
        # A singular matrix gets a gradient of NaN, without affecting the rest of its stack.
        singular, identity = _as_matrices(sign == 0), identity_like(factors)
        regular = np.where(singular, identity, factors)
        slope = LuSolve.apply(regular, pivots, identity, transposed=True, for_matrix=True)
        return chain(_as_matrices(weight), np.where(singular, np.nan, slope)), None


@implements(np.linalg.slogdet)
def slogdet(a: Value) -> SlogdetResult:
    a = square_matrices(a, "slogdet")
    # In double precision, as NumPy's.
    _, pivots, factors = LuFactor.apply(a.astype(np.result_type(a.dtype, float), copy=False))
    sign, logarithm = LuSlogdet.apply(factors, pivots)
    real = np.finfo(a.dtype).dtype
    return SlogdetResult(sign.astype(a.dtype, copy=False), logarithm.astype(real, copy=False))
