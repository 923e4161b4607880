"""Linear systems, inverses, matrix powers and Cholesky factors."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from parallel_ad.arrays import Array
from parallel_ad.core.dispatch import implements
from parallel_ad.core.operation import Gradients
from parallel_ad.core.tensor import Value
from parallel_ad.kernels import factors as kernels
from parallel_ad.ops.joining import as_value
from parallel_ad.ops.lapack import LapackCall, SavesResults
from parallel_ad.ops.logic import detached
from parallel_ad.ops.lu import LuFactor, LuSolve, RegularPivots
from parallel_ad.ops.matmul import chain_matmul
from parallel_ad.ops.matrices import (
    adjoint,
    check_square,
    folded_into_lower,
    identity_like,
    lapack_dtype,
    on_diagonal,
    square_matrices,
    unless_dropped,
)
from parallel_ad.ops.numpy_types import moveaxis

_TRANSPOSITIONS = {0: 0, 1: 1, 2: 2, "N": 0, "T": 1, "C": 2}


def system(a: ArrayLike, b: ArrayLike, caller: str) -> tuple[Value, Value]:
    """Both sides in one dtype. A one-dimensional `b` becomes a column."""
    a, b = as_value(a), as_value(b)
    check_square(a.shape, caller)
    if b.shape[-2:][:1] != a.shape[-1:]:
        raise ValueError(f"{caller}: shape mismatch between a {a.shape} and b {b.shape}.")
    dtype = lapack_dtype(a, b)
    return a.astype(dtype, copy=False), (b[:, None] if b.ndim == 1 else b).astype(dtype, copy=False)


@implements(np.linalg.solve)
def solve(a: Value, b: Value) -> Value:
    """The backward pass reuses the factors, so it takes quadratic time."""
    a, columns = system(a, b, "solve")
    _, pivots, factors = LuFactor.apply(a)
    pivots = RegularPivots.apply(pivots, detached(factors))
    x = LuSolve.apply(factors, pivots, columns, transposed=False, for_matrix=True)
    return x[..., 0] if np.ndim(b) == 1 else x


class TriangularSolve(LapackCall):
    kernel, _name = kernels.triangular_solve, "solve_triangular"

    def __init__(self, lower: bool) -> None:
        self.lower, self.flags = lower, (np.bool(lower),)

    def forward(self, a: Array, b: Array) -> Array:
        x: Array = self.call(a, b)
        self.cost = a.shape[-1] * 0.3
        self.save(a, x)
        return x

    def backward(self, grad: Value, a: Value, x: Value) -> Gradients:
        in_b = unless_dropped(TriangularSolve.apply(a.mT, grad, lower=not self.lower), grad)
        triangle = np.tril if self.lower else np.triu
        return lambda: triangle(chain_matmul(-in_b, x.mT)), in_b


def solve_triangular(
    a: ArrayLike,
    b: ArrayLike,
    trans: int | str = 0,
    lower: bool = False,
    unit_diagonal: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Value:
    """Solve `a x = b`, reading one triangle of `a`, as SciPy's. The last two flags are ignored.

    `trans` is 0 or "N", 1 or "T" for `a.T`, or 2 or "C" for `a.conj().T`. Leading axes broadcast.
    """
    if trans not in _TRANSPOSITIONS:
        raise ValueError(
            f"solve_triangular: trans must be 0, 1, 2, 'N', 'T' or 'C', not {trans!r}."
        )
    a, columns = system(a, b, "solve_triangular")
    kind = _TRANSPOSITIONS[trans]
    a = adjoint(a) if kind == 2 else a.mT if kind else a
    if unit_diagonal:
        a = np.where(identity_like(a) == 1, 1.0, a)
    x = TriangularSolve.apply(a, columns, lower=bool(lower) != (kind != 0))
    return x[..., 0] if np.ndim(b) == 1 else x


class Inverse(SavesResults):
    kernel = kernels.inverse

    def backward(self, grad: Value, y: Value) -> Gradients:
        return -chain_matmul(chain_matmul(y.mT, grad), y.mT)


@implements(np.linalg.inv)
def inv(a: Value) -> Value:
    return Inverse.apply(square_matrices(a, "inv"))


@implements(np.linalg.tensorinv)
def tensorinv(a: Value, ind: int = 2) -> Value:
    if ind < 1:
        raise ValueError(f"tensorinv: ind must be positive, not {ind}.")
    rows, columns = a.shape[:ind], a.shape[ind:]
    return inv(a.reshape(math.prod(rows), math.prod(columns))).reshape(columns + rows)


@implements(np.linalg.tensorsolve)
def tensorsolve(a: Value, b: Value, axes: Sequence[int] | None = None) -> Value:
    a, b = as_value(a), as_value(b)
    if axes is not None:
        a = moveaxis(a, axes, range(-len(axes), 0))
    rows, columns = a.shape[: b.ndim], a.shape[b.ndim :]
    return solve(a.reshape(math.prod(rows), math.prod(columns)), b.reshape(-1)).reshape(columns)


@implements(np.linalg.matrix_power)
def matrix_power(a: Value, n: int) -> Value:
    check_square(a.shape, "matrix_power")
    if (n := operator.index(n)) == 0:
        return np.where(False, a, identity_like(a))
    if n < 0:
        a, n = inv(a), -n
    result = a
    for bit in f"{n:b}"[1:]:
        result = result @ result @ a if bit == "1" else result @ result
    return result


class Cholesky(SavesResults):
    kernel = kernels.cholesky

    def backward(self, grad: Value, factor: Value) -> Gradients:
        # The transpose of dL = L Φ(inv(L) dA inv(L)^H). Φ is `tril`, with the diagonal halved.
        inner = factor.mT @ grad
        half = np.tril(inner, -1) + 0.5 * on_diagonal(inner)
        left = solve_triangular(factor, half, "T", lower=True)
        whole = solve_triangular(factor, left.mT, "C", lower=True).mT
        return unless_dropped(folded_into_lower(whole), grad)


@implements(np.linalg.cholesky)
def cholesky(a: ArrayLike, /, *, upper: bool = False) -> Value:
    a = square_matrices(a, "cholesky")
    return Cholesky.apply(a.mT).mT if upper else Cholesky.apply(a)


def cho_factor(
    a: ArrayLike, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True
) -> tuple[Value, bool]:
    """`(factor, lower)` for `cho_solve`, from one triangle of `a`. The two flags are ignored."""
    return cholesky(a, upper=not lower), lower


def cho_solve(
    c_and_lower: tuple[ArrayLike, bool],
    b: ArrayLike,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Value:
    """Solve `a x = b`, given `cho_factor(a)`. The two flags are ignored."""
    factor, lower = c_and_lower
    factor, columns = system(factor, b, "cho_solve")
    first, second = ("N", "C") if lower else ("C", "N")
    x = solve_triangular(factor, solve_triangular(factor, columns, first, lower), second, lower)
    return x[..., 0] if np.ndim(b) == 1 else x


class Expm(LapackCall):
    kernel = kernels.matrix_exponential
    cost = 100.0

    def forward(self, a: Array) -> Any:
        self.save(a)
        return self.call(a)

    def backward(self, grad: Value, a: Value) -> Gradients:
        return ExpmSlope.apply(a.mT, grad)


class ExpmSlope(LapackCall):
    """The Fréchet derivative of `expm` at `a` along `direction`."""

    kernel = kernels.exponential_slope
    cost = 500.0

    def forward(self, a: Array, direction: Array) -> Any:
        self.save(a, direction)
        return self.call(a, direction)

    def backward(self, grad: Value, a: Value, direction: Value) -> Gradients:
        def in_a() -> Value | None:
            if not a.size:
                return None
            # This operation is the top right block of expm([[A, E], [0, A]]). E is scaled, since a
            # large one would force needless squarings.
            scale = np.abs(detached(direction)).max(axis=(-2, -1), keepdims=True)
            scale = np.where(scale == 0, 1.0, scale)
            block = _twice_on_diagonal(a.mT, direction.mT / scale)
            slope = ExpmSlope.apply(block, _twice_on_diagonal(grad, np.zeros((), grad.dtype)))
            size = a.shape[-1]
            return unless_dropped(slope[..., :size, size:] * scale, direction)

        return in_a, lambda: ExpmSlope.apply(a.mT, grad)


def _twice_on_diagonal(x: Value, corner: Value) -> Value:
    """`[[x, corner], [0, x]]`, for stacks that broadcast."""
    x, corner = np.broadcast_arrays(x, corner)
    rows = [x, corner], [np.zeros(x.shape, x.dtype), x]
    return np.concatenate([np.concatenate(row, axis=-1) for row in rows], axis=-2)


def expm(a: ArrayLike) -> Value:
    """The exponential of square matrices."""
    return Expm.apply(square_matrices(a, "expm"))
