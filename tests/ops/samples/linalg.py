import numpy as np
import scipy.linalg
from hypothesis import strategies as st
from ops.records import call, over_axes, real, record

import parallel_ad as pad

la = np.linalg


def regular(*shape):
    """Well conditioned, with eigenvalues and singular values that lie apart."""
    spread = np.eye(*shape[-2:]) * (3 + 3 * np.arange(shape[-1]))
    return real(*shape, low=-1, high=1, then=lambda x: x + spread)


def shuffled(*shape):
    """Regular, but needing row swaps."""
    spec = regular(*shape)
    return real(*shape, low=-1, high=1, then=lambda x: np.roll(spec.then(x), 1, axis=-2))


def adjoint(x):
    return np.conj(x).mT


BATCHES = st.lists(st.integers(0, 2), max_size=2)
SQUARES = st.builds(lambda batch, n: call(regular(*batch, n, n)), BATCHES, st.integers(0, 4))
RECTANGLES = st.builds(
    lambda batch, m, n: call(regular(*batch, m, n)), BATCHES, st.integers(1, 4), st.integers(1, 4)
)
SQUARE, STACK, TALL, WIDE = regular(3, 3), regular(2, 3, 3), regular(2, 4, 2), regular(2, 4)

for function in (la.inv, la.det, la.slogdet):
    samples = call(shuffled(3, 3)), call(shuffled(2, 2, 2)), call(regular(1, 1))
    record(function, *samples, complex=True, varied=SQUARES)
record(
    la.solve,
    call(shuffled(3, 3), real(3)),
    call(STACK, real(3)),
    call(SQUARE, real(2, 3, 2)),
    call(regular(2, 1, 2, 2), real(3, 2, 1)),
    call(regular(0, 0), real(0, 2)),
    complex=True,
)
FOLDED = real(2, 2, 4, then=lambda x: x + 6 * np.eye(4).reshape(2, 2, 4))
record(la.tensorinv, call(FOLDED), call(SQUARE, 1), complex=True)
record(la.tensorsolve, call(FOLDED, real(2, 2)), call(SQUARE, real(3), (0,)), complex=True)
record(
    la.matrix_power,
    *(call(real(2, 3, 3, low=-1, high=1), n) for n in (3, 0, 1, 6)),
    call(SQUARE, -2),
    complex=True,
)
record(la.cholesky, call(SQUARE), call(STACK, upper=True), complex=True, varied=SQUARES)


def projections(vectors):
    """Each column times its own conjugate, in which sign and phase cancel."""
    return vectors[..., :, None, :] * np.conj(vectors)[..., None, :, :]


record(
    la.eigh,
    call(SQUARE),
    call(STACK, "U"),
    then=lambda result: (result.eigenvalues, projections(result.eigenvectors)),
    complex=True,
    varied=SQUARES,
)
record(la.eigvalsh, call(SQUARE), call(STACK, UPLO="U"), complex=True)
TURNING = real(
    3, 3, low=-0.5, high=0.5, then=lambda x: x + np.array([[0, -6, 0], [2, 0, 0], [0, 0, 3]])
)
# Adding 0j hides that NumPy narrows real results, and jit does not.
record(
    la.eig,
    call(TURNING),
    call(STACK),
    then=lambda result: (result.eigenvalues + 0j, result.eigenvectors**2 + 0j),
    complex=True,
    varied=SQUARES,
)
record(la.eigvals, call(TURNING), call(STACK), then=lambda values: values + 0j, complex=True)


def unique_parts_of_svd(result):
    count = result.S.shape[-1]
    pairs = result.U[..., :, None, :count] * result.Vh.mT[..., None, :, :count]
    left, right = result.U[..., count:], result.Vh[..., count:, :]
    return result.S, pairs, left @ adjoint(left), adjoint(right) @ right


record(
    la.svd,
    *(call(a, full) for a in (TALL, WIDE) for full in (False, True)),
    call(SQUARE),
    call(SQUARE, hermitian=True),
    then=unique_parts_of_svd,
    complex=True,
    varied=RECTANGLES,
)
record(la.svdvals, call(TALL), call(WIDE), complex=True)


def unique_parts_of_qr(result):
    if not isinstance(result, tuple):
        return result
    rest = result.Q[..., min(result.R.shape[-2:]) :]
    return result.Q[..., : min(result.R.shape[-2:])], result.R, rest @ adjoint(rest)


record(
    la.qr,
    *(call(a, mode) for a in (TALL, WIDE) for mode in ("reduced", "complete", "r")),
    call(SQUARE),
    then=unique_parts_of_qr,
    complex=True,
    varied=RECTANGLES,
)
GRADED = real(4, 3, low=-0.2, high=0.2, then=lambda x: x + np.eye(4, 3) * [12, 8, 1.5])
record(
    la.pinv,
    call(TALL),
    call(WIDE),
    call(SQUARE, hermitian=True),
    call(GRADED, 0.4),
    call(WIDE, rtol=None),
    complex=True,
    varied=RECTANGLES,
)
record(
    la.lstsq,
    call(regular(5, 3), real(5)),
    call(regular(4, 2), real(4, 2), -1),
    call(WIDE, real(2)),
    call(real(3, 3, low=-0.2, high=0.2, then=lambda x: x + np.diag([12, 8, 1.5])), real(3), 0.4),
    complex=True,
)
record(
    la.matrix_rank,
    call(TALL),
    call(GRADED, 4.0),
    call(GRADED, rtol=0.4),
    complex=True,
    gradient=False,
)

VECTOR_ORDERS = (None, 0, 1, 2, 3, 0.5, -1, np.inf, -np.inf)
MATRIX_ORDERS = ("fro", "nuc", 1, -1, 2, -2, np.inf, -np.inf)
record(
    la.norm,
    call(real(2, 3, 2)),
    *(call(real(2, 3), order, -1) for order in VECTOR_ORDERS),
    *(call(real(3, 2, 2), order, (2, 0), True) for order in MATRIX_ORDERS),
    call(real(3, 2), 1),
    call(real(0)),
    complex=True,
    varied=over_axes(tuples=False),
)
record(
    la.vector_norm,
    call(real(2, 3, 2), axis=(0, 2), ord=3),
    call(real(2, 3)),
    complex=True,
    varied=over_axes(),
)
record(la.matrix_norm, call(TALL), call(TALL, ord=2, keepdims=True), complex=True)
record(
    la.cond,
    call(TALL),
    *(call(STACK, p) for p in (-2, 1, "fro")),
    complex=True,
    reference=lambda *args: la.cond(*args).real,  # Older NumPy gives it a complex dtype.
)


def unbatched(function):
    """SciPy before 1.16 takes one matrix at a time."""
    return lambda a, *rest, **options: (
        function(a, *rest, **options)
        if a.ndim == 2
        else np.stack([function(matrix, *rest, **options) for matrix in a])
    )


record(
    pad.linalg.solve_triangular,
    *(call(SQUARE, real(3, 2), trans, lower) for trans in (0, "T", 2) for lower in (False, True)),
    call(STACK, real(3), lower=True, unit_diagonal=True),
    reference=unbatched(scipy.linalg.solve_triangular),
    complex=True,
)
record(
    pad.linalg.cho_factor,
    call(SQUARE),
    call(SQUARE, lower=True),
    reference=scipy.linalg.cho_factor,
    then=lambda pair: np.where(np.tri(3, dtype=bool), pair[0] if pair[1] else pair[0].T, 0),
    complex=True,
)
# SciPy takes the diagonal of a factor as it comes, so it need not be real.
record(
    pad.linalg.cho_solve,
    call((SQUARE, False), real(3)),
    call((SQUARE, True), real(3, 2)),
    reference=scipy.linalg.cho_solve,
    complex=True,
)
record(
    pad.linalg.expm,
    call(real(3, 3)),
    call(real(2, 2, 2)),
    reference=scipy.linalg.expm,
    complex=True,
)
record(pad.linalg.lu_factor, call(shuffled(4, 4)), reference=scipy.linalg.lu_factor, complex=True)
record(
    pad.linalg.lu_solve,
    *(call((SQUARE, np.array([2, 2, 2], np.int32)), real(3, 2), trans) for trans in range(3)),
    reference=scipy.linalg.lu_solve,
    complex=True,
)


BANDS = real(4, 5, low=-1, high=1, then=lambda x: x + np.array([[0], [5], [0], [0]]))
record(
    pad.linalg.solve_banded,
    call((2, 1), BANDS, real(5, 2)),
    call((2, 1), BANDS, real(5)),
    reference=scipy.linalg.solve_banded,
    complex=True,
)
record(
    pad.linalg.block_diag,
    call(real(2, 3), real(2), real(1, 1)),
    reference=scipy.linalg.block_diag,
    complex=True,
)
record(
    pad.linalg.solve_sylvester,
    call(SQUARE, regular(2, 2), real(3, 2)),
    reference=scipy.linalg.solve_sylvester,
    complex=True,
)
record(
    pad.linalg.sqrtm,
    call(SQUARE),
    reference=lambda a: np.real_if_close(scipy.linalg.sqrtm(a)).astype(a.dtype),
    complex=True,
)
