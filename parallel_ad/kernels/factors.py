"""Decompositions, determinants, and triangular and banded systems, through LAPACK."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from parallel_ad.arrays import Array
from parallel_ad.kernels.blocks import Strided
from parallel_ad.kernels.kernel import kernel

#: Nanoseconds per row of the first operand and per byte of it, or in a solve of the result.
CALLING_LAPACK = {
    **{"lu_solve": 0.008, "triangular_solve": 0.004, "banded_solve": 1.0},
    **{"lu_factor": 0.003, "determinant": 0.003, "inverse": 0.01, "cofactors": 0.01},
    **{"cholesky": 0.0015, "cholesky_inverse": 0.003, "qr": 0.03, "eigh": 0.1, "svd": 0.2},
    **{"cofactor_slope": 0.2, "matrix_exponential": 0.06, "exponential_slope": 0.18},
}
#: LAPACK counts its workspace in 32 bits.
MAX_ELEMENTS = 2**27


def lapack_cost(name: str, first: Strided, out: Strided, loops: int) -> float:
    """In nanoseconds, from the first operand, the first result, and the count of loop axes."""
    matrices = out if name.endswith("solve") else first
    # A solve for a few columns takes as long as to read the matrix.
    size = math.prod(matrices.shape[:-1]) * max(matrices.shape[-1], 4)
    if first.dtype.kind == "c":
        size *= 4
    # All but these widen to double precision.
    size *= np.finfo(out.dtype).dtype.itemsize if name.endswith(("solve", "lu_factor")) else 8
    return 300 * math.prod(out.shape[:loops]) + size * first.shape[-2] * CALLING_LAPACK[name]


def map_matrices(function: Callable[..., object], *stacks: Array) -> Array:
    """Call `function` on each matrix of the stacks. Its result is shaped like its last operand."""
    batch = np.broadcast_shapes(*(x.shape[:-2] for x in stacks))
    stacks = tuple(np.broadcast_to(x, batch + x.shape[-2:]) for x in stacks)
    result = np.empty(stacks[-1].shape, stacks[-1].dtype)
    for index in np.ndindex(batch if result.size else (0,)):
        result[index] = function(*(x[index] for x in stacks))
    return result


def for_each(name: str, call: Callable[..., Any], *stacks: Array) -> Array:
    """Maps `call(routine, *matrices)`, whose last two results are a matrix and LAPACK's status."""
    from scipy.linalg import get_lapack_funcs

    routine = get_lapack_funcs(name, dtype=stacks[0].dtype)

    def checked(*matrices: Array) -> object:
        *_, result, status = call(routine, *matrices)
        if status:
            raise np.linalg.LinAlgError("Singular matrix")
        return result

    return map_matrices(checked, *stacks)


@kernel("(n,n),(n,k),()->(n,k)", makes_pieces=True)
def triangular_solve(a: Array, b: Array, lower: Array) -> Array:
    """Reads only the lower triangle, or only the upper."""
    return for_each("trtrs", lambda trtrs, a, b: trtrs(a, b, bool(lower.any())), a, b)


@kernel("(b,n),(n,k),()->(n,k)", makes_pieces=True)
def banded_solve(bands: Array, b: Array, below: Array) -> Array:
    """The last `below` of the bands lie below the diagonal."""
    count = int(below.max(initial=0))

    def call(gbsv: Any, bands: Array, b: Array) -> Any:
        return gbsv(count, len(bands) - 1 - count, np.pad(bands, ((count, 0), (0, 0))), b)

    return for_each("gbsv", call, bands, b)


@kernel("(n,n)->(n,n)", makes_pieces=True)
def cholesky(a: Array) -> Array:
    """The lower factor, from the lower triangle."""
    return np.linalg.cholesky(a)


@kernel("(n,n)->(n,n)", makes_pieces=True)
def cholesky_inverse(factor: Array) -> Array:
    """The inverse of the real matrix that has this lower factor."""
    lower = for_each("potri", lambda potri, a: potri(a, lower=True), factor)
    return np.tril(lower) + np.tril(lower, -1).mT


@kernel("(n,n)->(n,n)", makes_pieces=True)
def inverse(a: Array) -> Array:
    return np.linalg.inv(a)


@kernel("(n,n)->()", makes_pieces=True)
def determinant(a: Array) -> Any:
    return np.linalg.det(a)


@kernel("(n,n)->(n,n)", makes_pieces=True)
def cofactors(a: Array) -> Array:
    """The gradient of the determinant, at any rank."""
    with np.errstate(all="ignore"):
        det = np.asarray(np.linalg.det(a))[..., None, None]
        regular = np.abs(det) >= np.finfo(a.dtype).tiny
        found = det * np.linalg.inv(np.where(regular, a, np.eye(a.shape[-1], dtype=a.dtype))).mT
    # The SVD is slower, but divides by nothing.
    if (hard := ~(regular & np.isfinite(found)).all(axis=(-2, -1))).any():
        u, s, vh, turn = _diagonalised(a[hard])
        found[hard] = turn * np.conj(u * _products_of_the_others(s)[..., None, :] @ vh)
    return np.asarray(found)


@kernel("(n,n),(n,n)->(n,n)", makes_pieces=True)
def cofactor_slope(a: Array, direction: Array) -> Array:
    """The derivative of the cofactors along `direction`, at any rank."""
    u, s, vh, turn = _diagonalised(a)
    same = np.eye(a.shape[-1], dtype=bool)
    minors = np.where(same, 0, _products_of_the_others(np.where(same, 1, s[..., None, :])))
    step = u.conj().mT @ direction @ vh.conj().mT
    diagonal = np.diagonal(step, axis1=-2, axis2=-1)[..., None, :] @ minors
    slope = np.where(same, diagonal, -minors * step.mT)
    return np.asarray(turn * (u.conj() @ slope @ vh.conj()), a.dtype)


def _products_of_the_others(x: Array) -> Array:
    before, after = np.ones_like(x), np.ones_like(x)
    before[..., 1:] = np.cumprod(x[..., :-1], axis=-1)
    after[..., :-1] = np.cumprod(x[..., :0:-1], axis=-1)[..., ::-1]
    return np.asarray(before * after)


def _diagonalised(a: Array) -> tuple[Array, Array, Array, Array]:
    """The SVD in double precision, and the determinant of its unitary parts: NaN if `a` has any."""
    finite = np.isfinite(a).all(axis=(-2, -1), keepdims=True)
    u, s, vh = np.linalg.svd(np.where(finite, a, 0).astype(np.result_type(a, np.float64)))
    return u, s, vh, np.where(finite, np.asarray(np.linalg.det(u @ vh))[..., None, None], np.nan)


@kernel("(n,n)->(n,n)", makes_pieces=True)
def matrix_exponential(a: Array) -> Array:
    from scipy.linalg import expm

    return np.asarray(expm(a)) if a.size else a.copy()


@kernel("(n,n),(n,n)->(n,n)", makes_pieces=True)
def exponential_slope(a: Array, direction: Array) -> Array:
    """The Fréchet derivative. It is zero along a zero direction, whatever `a` holds."""
    a, direction = np.broadcast_arrays(a, direction)
    # A large direction would force needless squarings, which lose accuracy.
    scale = np.abs(direction).max(axis=(-2, -1), keepdims=True, initial=0)
    block = np.block([[a, direction / np.where(scale == 0, 1, scale)], [np.zeros_like(a), a]])
    corner = matrix_exponential.definition(np.where(scale == 0, 0, block))
    return np.asarray(corner[..., : a.shape[-1], a.shape[-1] :] * scale)


@kernel("(n,n),()->(n),(n,n)", makes_pieces=True)
def eigh(a: Array, lower: Array) -> tuple[Array, ...]:
    return tuple(np.linalg.eigh(a, "L" if lower.any() else "U"))


@kernel("(m,n),()->(m,k),(k,n)", makes_pieces=True)
def qr(a: Array, complete: Array) -> tuple[Array, ...]:
    return tuple(np.linalg.qr(a, "complete" if complete.any() else "reduced"))


@kernel("(m,n),()->(m,p),(k),(q,n)", makes_pieces=True)
def svd(a: Array, full: Array) -> tuple[Array, ...]:
    return tuple(np.linalg.svd(a, bool(full.any())))
