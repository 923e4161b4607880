"""Singular, degenerate, empty and badly scaled matrices, and products of every shape."""

import math

import numpy as np
import pytest
from ops.edges import both_ways, check_gradient, curvature, evaluate

import parallel_ad as pad
from parallel_ad.linalg import lu_factor, lu_solve
from parallel_ad.testing import check_grads

la, inf, f32 = np.linalg, math.inf, np.float32
A, B = np.array([[1.0, 2], [3, 4]]), np.arange(12.0).reshape(2, 2, 3)
RANK_ONE = np.array([[1.0, 2], [3, 6]])
WEIGHTS = np.array([[1.0, 2, 0], [-1, 3, 5], [4, 1, 2]])
PIVOTS = np.array([1, 1], np.int32)


def top_vector(a):
    v = la.eigh(a).eigenvectors[:, -1]
    return v[0] * v[2]


def lower_plane(a):
    v = la.eigh(a).eigenvectors[:, :2]
    return (v @ v.T)[0, 2]


def polar_factor(a):
    u, _, vh = la.svd(a)
    return u @ vh * WEIGHTS


CASES = {
    "trace by einsum": (lambda a: np.einsum("ii->", a), A, np.eye(2)),
    "broadcast einsum": (lambda a, b: np.einsum("i,i", a, b), ([1, 2], [3]), (3, 3)),
    "matrix times vector": (lambda m: m @ [5, 7], A, [5, 7]),
    "stack times vector": (lambda v: B @ v, np.ones(3), [18, 22, 26]),
    "vector times stack": (lambda v: v @ B, np.ones(2), [24, 42]),
    "shared matrix": (lambda w: np.ones((5, 1, 2, 3)) @ w, np.ones((3, 4)), 10),
    "empty product": (np.matmul, (np.ones((3, 4)), np.ones((4, 0))), (0, 0)),
    "rfft of odd length": (lambda x: np.fft.rfft(x).real, np.ones(3), [2, 0.5, 0.5]),
    "rfft of even length": (lambda x: np.fft.rfft(x).real, np.ones(4), [3, 0, 1, 0]),
    "polynomial at zero": (np.polyval, ([3, 2, 1], 0), ([0, 0, 1], 2)),
    "Vandermonde matrix at zero": (np.vander, [0, 1, 2], [1, 3, 5]),
    "squared norm at zero": (lambda x: la.norm(x) ** 2, np.zeros(3), 0),
    "norm of one zero row": (lambda x: la.norm(x, axis=1), [[0, 0], [3, 4]], [[0, 0], [0.6, 0.8]]),
    "curvature of a norm at a zero entry": (curvature(la.norm), [0, 2], [0.5, 0]),
    "half norm at a zero entry": (lambda x: la.norm(x, 0.5), [0, 4], [0, 1]),
    "tied maximum norm": (lambda x: la.norm(x, inf), [2, -2, 1], [0.5, -0.5, 0]),
    "large norm": (la.norm, f32([3e30, 4e30]), [0.6, 0.8]),
    "small norm": (la.norm, f32([3e-30, 4e-30]), [0.6, 0.8]),
    "large norm of high order": (lambda x: la.norm(x, 10), f32([1e6, 0]), [1, 0]),
    "infinite norm": (la.norm, [-inf, 1], [-1, 0]),
    "nuclear norm of the identity": (lambda a: la.norm(a, "nuc"), np.eye(3), np.eye(3)),
    "spectral norm of the identity": (lambda a: la.norm(a, 2), np.eye(2), np.eye(2) / 2),
    "singular det": (la.det, RANK_ONE, [[6, -3], [-2, 1]]),
    "det of zero": (la.det, [[0]], [[1]]),
    "det of rank n - 2": (la.det, np.ones((3, 3)), 0),
    "complex singular det": (lambda a: la.det(a).real, 1j * RANK_ONE, [[-6j, 3j], [2j, -1j]]),
    "det that underflows": (la.det, f32(1e-30 * np.eye(2)), 1e-30 * np.eye(2)),
    "det that overflows": (la.det, f32(1e30 * np.eye(2)), 1e30 * np.eye(2)),
    "det of a mixed stack": (la.det, [A, RANK_ONE], [[[4, -3], [-2, 1]], [[6, -3], [-2, 1]]]),
    "curvature of det at zero": (curvature(la.det), np.zeros((2, 2)), [[1, -1], [-1, 1]]),
    "slogdet beside a singular matrix": (
        lambda a: la.slogdet(a).logabsdet[0],
        [A, 0 * A],
        [la.inv(A).T, 0 * A],
    ),
    "solve": (la.solve, (A, [1, 1]), ([[-0.5, 0.5], [0.5, -0.5]], [-0.5, 0.5])),
    "LU solve of a stack": (
        lambda b: lu_solve(lu_factor(np.stack([A, 2 * A])), b),
        [1, 1],
        [-0.75, 0.75],
    ),
    "packed factors": (lambda a: lu_factor(a)[0], A, [[-1, 1], [4 / 3, 2 / 3]]),
    "LU solve in the factors": (
        lambda factors: lu_solve((factors, PIVOTS), np.ones(2)),
        [[3, 4], [1 / 3, 2 / 3]],
        [[1 / 3, -1 / 3], [0.5, 0.5]],
    ),
    "transposed LU solve": (
        lambda a, b: lu_solve(lu_factor(a), b, trans=1),
        (A, [1, 0]),
        ([[-2, 2], [1, -1]], [-1, 1]),
    ),
    "eigvalsh of the identity": (lambda a: la.eigvalsh(a) ** 2, np.eye(3), 2 * np.eye(3)),
    "eigvals of the identity": (lambda a: la.eigvals(a).real ** 2, np.eye(3), 2 * np.eye(3)),
    "svdvals of the identity": (lambda a: la.svdvals(a) ** 2, np.eye(3, 2), 2 * np.eye(3, 2)),
    "svdvals of low rank": (lambda a: la.svdvals(a) ** 2, RANK_ONE, 2 * RANK_ONE),
    "a vector beside a repeated value": (top_vector, np.diag([1, 1, 3]), np.eye(3, k=-2) / 2),
    "the span of a repeated value": (lower_plane, np.diag([1, 1, 3]), -np.eye(3, k=-2) / 2),
    "polar factor of the identity": (polar_factor, np.eye(3), (WEIGHTS - WEIGHTS.T) / 2),
    "pinv of the identity": (lambda a: la.pinv(a) * WEIGHTS, np.eye(3), -WEIGHTS),
    "cut-off pinv of the identity": (lambda a: la.pinv(a, 0.1) * WEIGHTS, np.eye(3), -WEIGHTS),
    "pinv of zero": (la.pinv, np.zeros((3, 2)), 0),
    "expm at zero": (lambda a: pad.linalg.expm(a) * WEIGHTS, np.zeros((3, 3)), WEIGHTS),
    "expm under a large gradient": (lambda a: pad.linalg.expm(a) * 1e30, np.eye(2), math.e * 1e30),
    **{
        f"vector norm {order} at zero": (lambda x, order=order: la.norm(x, order), np.zeros(3), 0)
        for order in (None, 0, 0.5, 1, 3, -1, inf, -inf)
    },
    **{
        f"matrix norm {order} at zero": (lambda x, order=order: la.norm(x, order), 0 * A, 0)
        for order in ("fro", "nuc", 1, -1, 2, -2, inf, -inf)
    },
    **{
        f"empty {function.__name__}": (function, np.ones((2, 0, 0)), 0)
        for function in (la.det, la.inv, la.cholesky, la.eigvalsh, la.svdvals, la.pinv, la.norm)
    },
}


@both_ways
@pytest.mark.parametrize("name", CASES)
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_hard_case(name, compiled):
    check_gradient(*CASES[name], compiled)


@pytest.mark.parametrize("rank", range(4))
@pytest.mark.parametrize("unit", [1, 1 + 0.5j])
def test_det_to_second_order_at_any_rank(rank, unit):
    check_grads(la.det, (WEIGHTS[:, :rank] @ WEIGHTS[:rank] * unit,))


def test_a_third_derivative_of_det_that_rounding_would_spoil_is_nan():
    assert np.isnan(pad.jacobian(pad.hessian(la.det))(np.arange(1, 10).reshape(3, 3) * 0.1)).any()
    assert pad.jacobian(pad.hessian(la.det))(np.diag([1e-9, 1, 1]))[
        0, 0, 1, 1, 2, 2
    ] == pytest.approx(1)


@pytest.mark.parametrize("order", [None, 1])
def test_an_infinite_condition_number_has_no_gradient(order):
    stack = np.stack([A, np.diag([1.0, 0])])
    assert np.isnan(pad.grad(lambda a: la.cond(a, order)[1])(stack)[1]).all()
    assert not pad.grad(lambda a: la.cond(a, order)[0])(stack)[1].any()


def test_det_to_fourth_order():
    check_grads(la.det, (np.random.default_rng(0).normal(size=(5, 5)),), order=4)


def test_pinv_and_lstsq_among_matrices_of_low_rank():
    left, right = np.random.default_rng(0).normal(size=(2, 4, 2))
    check_grads(lambda p, q: la.pinv(p @ q.T, 1e-10), (left, right))
    check_grads(lambda p, q, b: la.lstsq(p @ q.T, b, 1e-10)[0], (left, right, np.arange(4.0)))


@both_ways
@pytest.mark.parametrize(
    "function",
    [
        la.inv,
        la.cholesky,
        lambda a: la.solve(a, np.ones(2)),
        lambda a: pad.linalg.solve_triangular(a, np.ones(2)),
    ],
)
def test_a_singular_matrix_raises_numpys_error(function, compiled):
    with pytest.raises(la.LinAlgError):
        evaluate(pad.grad(lambda a: function(a).sum()), [np.diag([1.0, 0])], compiled)


def test_results_whose_type_depends_on_values():
    assert la.eigvals(pad.Tensor(A)).dtype == la.eigvals(A).dtype
    assert la.eig(pad.Tensor(A))[1].dtype == la.eig(A)[1].dtype
    assert la.lstsq(pad.Tensor(np.ones((3, 2))), np.ones(3))[1].shape == (0,)
    assert la.cond(pad.Tensor(0 * A), 1).item() == inf


def test_compiled_lstsq_gives_residuals_only_at_full_rank_as_numpy_does():
    residuals = pad.jit(lambda a: la.lstsq(a, np.array([0.0, 1, 5]))[1])
    np.testing.assert_allclose(residuals(np.eye(3, 2)), [25])
    assert residuals(np.ones((3, 2))).shape == (0,)


def test_a_compiled_eig_traced_on_real_eigenvalues_keeps_complex_ones():
    rotation = np.array([[0.0, -1], [1, 0]])
    np.testing.assert_allclose(evaluate(la.eigvals, [rotation], compiled=True), [1j, -1j])


def test_a_plain_arrays_dot_method_does_not_drop_the_graph():
    with pytest.raises(TypeError, match="graph"):
        pad.grad(lambda x: A[0].dot(x))(np.ones(2))


def test_einsum_forms_no_large_intermediate():
    column = np.ones((200_000, 1))  # Multiplying from the left would need 320 GB.
    result = np.einsum("ia,ja,jb->ib", pad.Tensor(column), column, column)
    np.testing.assert_array_equal(result.data, 200_000 * column)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda a: np.einsum("ij,ij", a, a.T), "shape mismatch"),
        (lambda a: np.einsum("ii", a), "unequal axes"),
        (lambda a: np.einsum("i", a), "1 subscripts"),
        (lambda a: np.einsum("ij->k", a), "output subscript"),
        (lambda a: np.einsum("ij->ii", a), "output subscript"),
        (lambda a: np.einsum("...j->j", a), "output needs it"),
        (lambda a: np.einsum("i1", a), "letters"),
        (lambda a: np.einsum("ij,jk", a), "names 2 operands"),
        (lambda a: np.tensordot(a, a, 1), "shape mismatch"),
        (lambda a: la.multi_dot([a, a, a]), "chain"),
        (lambda a: a @ a, "shape mismatch"),
        (lambda a: la.solve(a, np.ones(2)), "square"),
        (lambda a: la.solve(a @ a.T, np.ones(3)), "shape mismatch"),
        (lambda a: la.svd(a[0]), "two axes"),
        (lambda a: la.norm(a, 3), "not an order for matrices"),
        (lambda a: la.norm(a[0], "fro"), "not an order for vectors"),
        (lambda a: la.qr(a, "raw"), "'raw'"),
        (lambda a: np.convolve(a, a), "vectors"),
        (lambda a: np.cross(a.ravel(), a.ravel()), "length 2 or 3"),
    ],
)
def test_bad_arguments(function, message):
    with pytest.raises(ValueError, match=message):
        function(pad.Parameter(np.ones((2, 3))))
