"""Solves and log determinants of real positive definite matrices that are already factorised.

Each takes the matrix, only so that the gradient reaches it, and then its detached lower Cholesky
factor. Going to the matrix directly takes a sixth of the work of the factorisation's rule.
"""

import numpy as np

from parallel_ad.arrays import Array
from parallel_ad.core.operation import Gradients
from parallel_ad.core.tensor import Value
from parallel_ad.kernels import factors as kernels
from parallel_ad.ops.lapack import SavesResults
from parallel_ad.ops.logic import detached
from parallel_ad.ops.matmul import chain_matmul
from parallel_ad.ops.matrices import MatrixOperation, diagonal
from parallel_ad.ops.solving import Cholesky, TriangularSolve


def _solve(a: Value, factor: Value, b: Value) -> Value:
    half = TriangularSolve.apply(factor, detached(b), lower=True)
    return DefiniteSolve.apply(a, factor, b, TriangularSolve.apply(factor.mT, half, lower=False))


class DefiniteSolve(MatrixOperation):
    """Attaches the gradient of `inv(a) @ b` to a solution that the caller has computed."""

    _uses_blas = False

    def forward(self, a: Array, factor: Array, b: Array, solution: Array) -> Array:
        self.save(a, factor, x := solution.view())
        return x

    def backward(self, grad: Value, a: Value, factor: Value, x: Value) -> Gradients:
        in_b = _solve(a, factor, grad)
        return lambda: chain_matmul(-in_b, x.mT), None, in_b, None


class DefiniteInverse(SavesResults):
    kernel, first_read = kernels.cholesky_inverse, 1

    def backward(self, grad: Value, y: Value) -> Gradients:
        return -(y @ grad @ y), None


class DefiniteLogDet(MatrixOperation):
    """Attaches the gradient of `log(det(a))`, by Jacobi's formula, to a value already computed."""

    _uses_blas = False

    def forward(self, a: Array, factor: Array, value: Array) -> Array:
        self.save(a, factor)
        self.cost = a.shape[-1] ** 3 * 0.03
        return value.view()

    def backward(self, grad: Value, a: Value, factor: Value) -> Gradients:
        return grad * DefiniteInverse.apply(a, factor), None, None


def solve_and_log_determinant(a: Value, b: Value) -> tuple[Value, Value]:
    """For symmetric matrices `a`, and matrices `b` of the same dtype."""
    factor = Cholesky.apply(detached(a))
    value = 2 * np.log(diagonal(factor)).sum(axis=-1)
    log_determinant = DefiniteLogDet.apply(a, factor, value[..., None, None])[..., 0, 0]
    return _solve(a, factor, b), log_determinant
