"""Banded and block-diagonal matrices, Sylvester's equation, and square roots of matrices."""

import operator

import numpy as np
from numpy.typing import ArrayLike

from parallel_ad.arrays import Array
from parallel_ad.core.operation import Gradients
from parallel_ad.core.tensor import Value
from parallel_ad.kernels import factors as kernels
from parallel_ad.kernels.lu import on_one_thread
from parallel_ad.ops.elementwise import mutual_chain
from parallel_ad.ops.joining import as_value
from parallel_ad.ops.lapack import LapackCall
from parallel_ad.ops.matrices import MatrixOperation, lapack_dtype, matrices, square_matrices


class BandedSolve(LapackCall):
    """Row `above + i - j` of the bands holds the matrix's element `(i, j)`, in column `j`."""

    kernel, _name = kernels.banded_solve, "solve_banded"

    def __init__(self, below: int) -> None:
        self.below, self.flags = below, (np.int32(below),)

    def forward(self, bands: Array, b: Array) -> Array:
        x: Array = self.call(bands, b)
        self.save(bands, x)
        return x

    def backward(self, grad: Value, bands: Value, x: Value) -> Gradients:
        above = bands.shape[-2] - 1 - self.below
        offsets = range(-above, self.below + 1)
        mirrored = [_shifted(bands[..., above + k, :], -k) for k in reversed(offsets)]
        in_b = BandedSolve.apply(np.stack(mirrored, axis=-2), grad, below=above)

        def in_bands() -> Value:
            rows = [mutual_chain(_shifted(in_b.mT, k), x.mT).sum(axis=-2) for k in offsets]
            return -np.stack(rows, axis=-2)

        return in_bands, in_b


def _shifted(x: Value, by: int) -> Value:
    """`x[..., j + by]` at each `j`, and zero where that lies outside."""
    zeros = np.zeros((*x.shape[:-1], min(abs(by), x.shape[-1])), x.dtype)
    return np.concatenate([x[..., by:], zeros] if by >= 0 else [zeros, x[..., :by]], axis=-1)


def solve_banded(
    l_and_u: tuple[int, int],
    ab: ArrayLike,
    b: ArrayLike,
    overwrite_ab: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Value:
    """Solve `a x = b`, where `ab[u + i - j, j]` is `a[i, j]`. The three flags are ignored.

    `l` bands lie below the diagonal and `u` above it. Leading axes broadcast.
    """
    (below, above), ab, b = map(operator.index, l_and_u), matrices(ab, "solve_banded"), as_value(b)
    if min(below, above) < 0 or ab.shape[-2] != below + above + 1:
        raise ValueError(
            f"solve_banded: with {below} bands below the diagonal and {above} above it, ab needs "
            f"{below + above + 1} rows, but its shape is {ab.shape}."
        )
    if b.shape[-2:][:1] != ab.shape[-1:]:
        raise ValueError(f"solve_banded: shape mismatch between ab {ab.shape} and b {b.shape}.")
    dtype, columns = lapack_dtype(ab, b), b[:, None] if b.ndim == 1 else b
    x = BandedSolve.apply(*(y.astype(dtype, copy=False) for y in (ab, columns)), below=below)
    return x[..., 0] if b.ndim == 1 else x


def block_diag(*arrs: ArrayLike) -> Value:
    """The matrix with these blocks on its diagonal. A vector is a row. Leading axes broadcast."""
    blocks = [np.atleast_2d(as_value(x)) for x in arrs or [()]]
    batch = np.broadcast_shapes(*(x.shape[:-2] for x in blocks))
    dtype, width = np.result_type(*(x.dtype for x in blocks)), sum(x.shape[-1] for x in blocks)
    rows, before = [], 0
    for block in blocks:
        *_, height, own = block.shape
        left, right = (np.zeros((*batch, height, n), dtype) for n in (before, width - before - own))
        block = np.broadcast_to(block, (*batch, height, own))
        rows.append(np.concatenate([left, block, right], axis=-1))
        before += own
    return np.concatenate(rows, axis=-2)


class Sylvester(MatrixOperation):
    cost = 500.0

    def forward(self, a: Array, b: Array, q: Array) -> Array:
        from scipy import linalg

        x = on_one_thread(kernels.map_matrices, linalg.solve_sylvester, a, b, q)
        self.save(a, b, x)
        return x

    def backward(self, grad: Value, a: Value, b: Value, x: Value) -> Gradients:
        in_q = Sylvester.apply(a.mT, b.mT, grad)
        return lambda: -in_q @ x.mT, lambda: -x.mT @ in_q, in_q


def solve_sylvester(a: ArrayLike, b: ArrayLike, q: ArrayLike) -> Value:
    """Solve `a @ x + x @ b = q`. Leading axes broadcast."""
    a, b = square_matrices(a, "solve_sylvester"), square_matrices(b, "solve_sylvester")
    if (q := as_value(q)).shape[-2:] != (a.shape[-1], b.shape[-1]):
        raise ValueError(f"solve_sylvester: q {q.shape} does not fit a {a.shape} and b {b.shape}.")
    dtype = lapack_dtype(a, b, q)
    return Sylvester.apply(*(x.astype(dtype, copy=False) for x in (a, b, q)))


class Sqrtm(MatrixOperation):
    cost = 500.0

    def forward(self, a: Array) -> Array:
        root = on_one_thread(kernels.map_matrices, _principal_root, a)
        self.save(root)
        return root

    def backward(self, grad: Value, root: Value) -> Gradients:
        # Differentiating X X = A gives the Sylvester equation X dX + dX X = dA.
        return Sylvester.apply(root.mT, root.mT, grad)


def _principal_root(a: Array) -> Array:
    from scipy import linalg

    root = np.asarray(linalg.sqrtm(a))
    if a.dtype.kind == "c":
        return root
    # Rounding can make an eigenvalue of a singular matrix slightly negative.
    if abs(root.imag).max() > len(a) * np.finfo(a.dtype).eps ** 0.5 * abs(root).max():
        raise np.linalg.LinAlgError(
            "the matrix has a negative eigenvalue, so its root is complex. Pass it with "
            "`.astype(complex)`."
        )
    return root.real


def sqrtm(A: ArrayLike) -> Value:
    """The principal square root of square matrices, in their own dtype."""
    return Sqrtm.apply(square_matrices(A, "sqrtm"))
