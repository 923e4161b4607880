"""LU factorisation, and solving with it. The packed factors hold L and U, where P A = L U."""

import warnings
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from parallel_ad.arrays import Array
from parallel_ad.core.operation import Builtin, Gradients
from parallel_ad.core.outputs import output_node
from parallel_ad.core.pending import with_saved_values
from parallel_ad.core.tensor import Tensor, Value, known, outline
from parallel_ad.kernels import lu as kernels
from parallel_ad.ops.batching import Batched, Broadcasting, aligned, all_batched
from parallel_ad.ops.joining import as_value
from parallel_ad.ops.matmul import chain_matmul
from parallel_ad.ops.matrices import (
    check_square,
    diagonal,
    identity_like,
    lapack_dtype,
    square_matrices,
    unless_dropped,
)


def _unit_lower(factors: Value) -> Value:
    return identity_like(factors) + np.tril(factors, -1)


class Permute(Builtin):
    """`P @ x`, or with `inverse`, `P.T @ x`, for the row swaps in `pivots`."""

    def __init__(self, inverse: bool) -> None:
        self.inverse = inverse

    def forward(self, x: Array, pivots: Array) -> Any:
        self.save(pivots)
        return kernels.permuted_rows(x, pivots, np.bool(self.inverse))

    def backward(self, grad: Value, pivots: Value) -> Gradients:
        return Permute.apply(grad, pivots, inverse=not self.inverse), None

    def batch(self, batched: Batched, x: Value, pivots: Value) -> Value:
        x = all_batched(batched, (x, pivots))[0]
        return self.again(*aligned((True, batched[1]), (x, pivots), (2, 1)))


class LuFactor(Broadcasting):
    """Returns the factors, the pivots, and the factors again, whose gradient goes to A as it is."""

    cores = (2,)

    def forward(self, a: Array) -> tuple[Array, Array, Array]:
        kernels.load_lapack()
        # LAPACK works on columns, so this layout spares every solve a transposition.
        factors, pivots = np.empty(a.shape, a.dtype).mT, np.empty(a.shape[:-1], np.int32)
        kernels.run_lapack(kernels.lu_factor, (a,), (factors, pivots))
        self.pivots = pivots.copy()
        self.save(factors, pivots, again := factors.view())
        return factors, pivots, again

    def backward(
        self, grads: tuple[Value, ...], factors: Value, pivots: Value, _: Value
    ) -> Gradients:
        grad, _, direct = grads
        if grad is None:
            return direct
        low, high = _unit_lower(factors), np.triu(factors)
        # The transpose of dL = L tril(F, -1) and dU = triu(F) U, where F = inv(L) P dA inv(U).
        middle = np.tril(chain_matmul(low.mT, np.tril(grad, -1)), -1)
        middle = middle + np.triu(chain_matmul(np.triu(grad), high.mT))
        # A triangular matrix is its own packed LU factorisation, with no row swaps.
        no_swaps = np.arange(factors.shape[-1], dtype=np.int32)
        left = LuSolve.apply(low, pivots, middle, transposed=True)
        in_a = LuSolve.apply(high, no_swaps, left.mT, transposed=False).mT
        return in_a if direct is None else in_a + direct


class LuSolve(Broadcasting):
    """Solves `A x = b`, or `A.T x = b`, for matrices `b` of the factors' dtype.

    With `for_matrix`, the first input holds the factors but receives the gradient in A.
    """

    cores = (2, 1, 2)

    def __init__(self, transposed: bool, for_matrix: bool = False) -> None:
        self.transposed, self.for_matrix = transposed, for_matrix

    def forward(self, factors: Array, pivots: Array, b: Array) -> Array:
        kernels.load_lapack()
        self.cost = factors.shape[-1] * 0.5
        batch = b.shape[:-2]
        if not factors.shape[:-2] == pivots.shape[:-1] == batch:
            batch = np.broadcast_shapes(factors.shape[:-2], pivots.shape[:-1], batch)
        x = np.empty(batch + b.shape[-2:], b.dtype)
        kernels.run_lapack(kernels.lu_solve, (factors, pivots, b, np.bool(self.transposed)), (x,))
        self.save(factors, pivots, x)
        return x

    def backward(self, grad: Value, factors: Value, pivots: Value, x: Value) -> Gradients:
        in_b = LuSolve.apply(
            factors, pivots, grad, transposed=not self.transposed, for_matrix=self.for_matrix
        )
        in_b = unless_dropped(in_b, grad)
        # The gradient in A is `-left @ right.T`.
        left, right = (x, in_b) if self.transposed else (in_b, x)

        def in_factors() -> Value:
            if self.for_matrix:
                return chain_matmul(-left, right.mT)
            swapped = Permute.apply(-left, pivots, inverse=False)
            in_lower = chain_matmul(swapped, chain_matmul(np.triu(factors), right).mT)
            in_upper = chain_matmul(chain_matmul(_unit_lower(factors).mT, swapped), right.mT)
            return np.where(np.tri(factors.shape[-1], k=-1, dtype=bool), in_lower, in_upper)

        return in_factors, None, in_b


class ValidPivots(Broadcasting):
    """Converts a caller's pivots for LAPACK, and raises if one is out of range."""

    cores, kernel, _name = (1,), kernels.valid_pivots, "lu_solve"

    def forward(self, pivots: Array) -> Any:
        return (self.kernel.ufunc or self.kernel)(pivots)


class RegularPivots(Broadcasting):
    """Returns the pivots, and raises if the factors are those of a singular matrix."""

    cores, kernel, _name = (1, 2), kernels.regular_pivots, "solve"

    def forward(self, pivots: Array, factors: Array) -> Any:
        return self.kernel(pivots, factors)


def lu_factor(
    a: ArrayLike, overwrite_a: bool = False, check_finite: bool = True
) -> tuple[Value, Value]:
    """Packed LU factors and pivots of square matrices, as SciPy's. The two flags are ignored."""
    factors, pivots, _ = LuFactor.apply(square_matrices(a, "lu_factor"))
    if (values := known(factors)) is not None and not diagonal(values).all():
        warnings.warn("lu_factor: the matrix is singular.", RuntimeWarning, stacklevel=2)
    return factors, pivots


def lu_solve(
    lu_and_piv: tuple[ArrayLike, ArrayLike],
    b: ArrayLike,
    trans: int = 0,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Value:
    """Solve `A x = b`, `A.T x = b` or `A.conj().T x = b`, for `trans` 0, 1 or 2.

    A one-dimensional `b` is a vector; otherwise its last two axes are matrices. Leading axes
    broadcast. The two flags are ignored.
    """
    (factors, pivots), b = map(as_value, lu_and_piv), as_value(b)
    _check_solvable(factors, pivots, b, trans)
    if b.ndim == 1:
        return lu_solve((factors, pivots), b[:, None], trans)[..., 0]
    if trans == 2 and factors.dtype.kind == "c":
        return np.conjugate(lu_solve((factors, pivots), np.conjugate(b), 1))
    dtype, stand_in = lapack_dtype(factors, b), _as_matrix(factors, pivots)
    pivots = ValidPivots.apply(pivots.astype(np.int64))
    first = (factors if stand_in is None else stand_in).astype(dtype, copy=False)
    b = b.astype(dtype, copy=False)
    return LuSolve.apply(first, pivots, b, transposed=trans != 0, for_matrix=stand_in is not None)


def _check_solvable(factors: Value, pivots: Value, b: Value, trans: int) -> None:
    check_square(factors.shape, "lu_solve")
    size = factors.shape[-1]
    if trans not in (0, 1, 2):
        raise ValueError(f"lu_solve: trans must be 0, 1 or 2, not {trans!r}.")
    if pivots.size and pivots.dtype.kind not in "iu":
        raise TypeError(f"lu_solve: pivots must be integers, not {pivots.dtype}.")
    if pivots.shape[-1:] != (size,):
        raise ValueError(f"lu_solve: pivots of shape {pivots.shape} do not fit {factors.shape}.")
    if b.shape[-2:][:1] != (size,):
        raise ValueError(f"lu_solve: b of shape {b.shape} does not fit factors of {factors.shape}.")


def _as_matrix(factors: Value, pivots: Value) -> Tensor | None:
    """The factors with `a`'s node, if both arguments come straight from `lu_factor(a)`, or None.

    The gradient then goes to `a` directly, and skips the O(n³) rule of the factorisation.
    """
    if not isinstance(factors, Tensor) or factors._node is None or len(factors._node.edges) != 1:
        return None
    hub = factors._node.edges[0]
    if hub is None or not isinstance(made := hub.operation, LuFactor):
        return None
    if (values := known(pivots)) is None:
        _, own_pivots, again = (made if made._entry is None else with_saved_values(made))._saved
        same = getattr(pivots, "_slot", None) is getattr(own_pivots, "_slot", None)
    else:
        same = known(factors) is not None and made._entry is None
        same, again = same and np.array_equal(values, made.pivots), factors
    return again._with_node(output_node(hub, 2, outline(factors))) if same else None
