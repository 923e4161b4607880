"""When the solvers of equations may say that they have a solution, and a gradient for it."""

import numpy as np
import pytest
import scipy.linalg
from scientific.checks import assert_close, both_ways

import parallel_ad as pad
from parallel_ad.linalg import cg
from parallel_ad.optimize import bisect, fixed_point, root

pytestmark = pytest.mark.filterwarnings("ignore:.*encountered in")
CHAIN = 2 * np.eye(9) - np.eye(9, k=1) - np.eye(9, k=-1)


@pytest.mark.parametrize(
    ("function", "start", "expected"),
    [
        (lambda x: np.cbrt(x - 1) - 2, 1 + 2e-16, 9),
        (lambda x: 1 / (x - 1) - 1, 1 + 1e-12, 2),
        (lambda x: x * x - 1e-40, 1.0, 1e-20),
        (lambda x: 1e-200 * (x * x - 4), 1.0, 2),
        (lambda x: 1e200 * (x * x - 4), 1.0, 2),
        (lambda x: (x * x - 2) ** 2, 1.0, 2**0.5),
        (lambda x: [x[0] - 1e9, x[1] ** 2 - 1e-12], [1.0, 1], [1e9, 1e-6]),
        (lambda x: [1e15 * (x[0] ** 2 - 4), 1e-15 * np.arctan(x[1] - 3)], [1.0, 9], [2, 3]),
        (lambda x: x * x - 2, np.float32(1), np.float32(2**0.5)),
    ],
)
def test_root_finds_each_unknown_to_its_own_scale(function, start, expected):
    found = root(function, start)
    assert found.success
    assert_close(found.x, np.asarray(expected), 10 * np.finfo(found.x.dtype).eps ** 0.75, atol=0)


@pytest.mark.parametrize(
    ("function", "start"),
    [
        (lambda x: x**3, 1.0),
        (lambda x: np.exp(x) - 1 + 1e-20, 1.0),
        (lambda x: np.maximum(x, 0), 1.0),
        (lambda u: CHAIN @ u + u**3 - np.linspace(-1, 1, 9), np.ones(9)),
    ],
)
def test_root_settles_an_unknown_that_is_zero(function, start):
    found = root(function, start)
    assert found.success and abs(found.x).min() < 1e-15 and abs(found.fun).max() < 1e-14


@pytest.mark.parametrize(
    ("function", "start"),
    [
        (lambda x: np.cbrt(x) - 2, 0.0),
        (lambda x: np.tan(x) - 1, np.pi / 2),
        (lambda x: np.exp(1e10 * (x - 1)) + 1, 1 + 1e-9),
        (lambda x: x * x + 1e-30, 1.0),
        (lambda x: np.exp(-x * x), 0.01),
        (lambda x: x * np.exp(-x), np.float32(2)),
        (np.log, -1.0),
        (lambda x: [x[0] - 1e9, x[1] ** 2 + 1e-3], [1.0, 1]),
        (lambda x: [0.1 * x[0] + 0.3 * x[1] - 1, 0.3 * x[0] + 0.9 * x[1] - 4], [1.0, 1]),
    ],
)
def test_root_claims_no_success_away_from_a_solution(function, start):
    assert not root(function, start).success


def square_root(c):
    return root(lambda x: x * x - c, 1.0).x


@both_ways
def test_each_member_that_has_no_simple_root_has_no_finite_gradient(run):
    slopes = run(pad.vmap(pad.grad(square_root)))(np.array([4.0, -1, -2, 0]))
    assert_close(slopes, np.array([0.25, np.nan, np.nan, np.nan]))


@pytest.mark.parametrize("transform", [pad.jacfwd, pad.hessian])
def test_no_other_derivative_of_a_failure_is_finite(transform):
    assert np.isnan(transform(square_root)(-2.0))


def test_a_failure_that_is_masked_spoils_no_shared_gradient():
    def total(shared):
        def one(c):
            found = root(lambda x: x * x - shared * c, 1.0)
            return np.where(found.success, found.x, 0)

        return pad.vmap(one)(np.array([4.0, -2])).sum()

    assert_close(pad.grad(total)(1.0), 1.0)


def test_a_line_of_roots_has_no_gradient():
    def solved(c):
        return root(lambda x: [0.1 * x[0] + 0.3 * x[1] - c, 0.3 * x[0] + 0.9 * x[1] - 3], [1.0, 3])

    assert solved(1.0).success and np.isnan(pad.grad(lambda c: solved(c).x[0])(1.0))


@pytest.mark.parametrize(
    ("function", "start", "expected"),
    [
        (lambda x: np.array([0.5, 0.9]) * x + np.array([5e8, 1e-10]), [1e9, 0], [1e9, 1e-9]),
        (lambda x: 0.5 * x + 1e-25, 1.0, 2e-25),
        (lambda x: 0.96 * x + 0.04, 0.0, 1.0),
        (lambda z: 0.9j * z + 1, 0j, 1 / (1 - 0.9j)),
    ],
)
def test_fixed_point_finds_each_unknown_to_its_own_scale(function, start, expected):
    assert_close(fixed_point(function, start), np.asarray(expected), rtol=1e-8, atol=0)


def test_fixed_point_settles_an_unknown_that_tends_to_zero():
    found = fixed_point(lambda x: np.array([0.5, 0.5, 0.95]) * x + np.eye(3)[0], np.ones(3))
    assert_close(found, np.array([2.0, 0, 0]), atol=1e-10)


def test_fixed_point_stops_at_the_rounding_of_a_float32_network():
    generator = np.random.default_rng(0)
    first, second = generator.standard_normal((2, 64, 64), np.float32) / 11
    inputs = generator.standard_normal((60, 64), np.float32)

    def layer(x):
        return np.tanh(x @ first + inputs) @ second

    found = fixed_point(layer, 0 * inputs)
    assert_close(found, layer(found), atol=1e-5)


@both_ways
@pytest.mark.parametrize(
    ("function", "start"),
    [
        (lambda x: x + 1e-9 * (5 - x), np.ones(1)),
        (lambda x: x + 1e-13, np.ones(1)),
        (lambda x: 0.9999 * x + 1e-4, np.float32([0.997])),
        (lambda x: x + 1e-8 * (5 - x.mean()) - (x - x.mean()) / 2, np.array([0.9, 1.1])),
    ],
)
def test_fixed_point_takes_no_slow_drift_for_a_solution(function, start, run):
    with pytest.raises(RuntimeError, match="did not converge"):
        run(lambda x: fixed_point(function, x))(start)


def test_the_gradient_of_a_fixed_point_is_held_to_the_same_standard():
    slope = pad.grad(lambda c, rate: fixed_point(lambda x: rate * x + c, 0.0))
    assert_close(slope(0.0, 0.9), 10.0, rtol=1e-8)
    with pytest.raises(RuntimeError, match="did not converge"):
        slope(0.0, 1 - 1e-9)


@pytest.mark.parametrize("function", [np.tan, lambda x: np.sign(x - 1.3) + x / 9])
def test_bisect_takes_no_pole_or_jump_for_a_root(function):
    with pytest.raises(RuntimeError, match="jump or a pole"):
        bisect(function, 1, 2)


def test_bisect_finds_a_small_root_and_a_steep_one():
    assert_close(bisect(lambda x: x - 1e-18, 0, 1e-15), 1e-18, atol=0)
    assert_close(bisect(lambda x: np.tanh(100 * (x - 0.3)), 0, 1, xtol=0.1), 0.3, atol=0.1)


def test_bisect_has_no_gradient_at_a_multiple_root():
    assert np.isnan(pad.grad(lambda c: bisect(lambda x: x**3 - c, -1, 2))(0.0))


def test_a_compiled_gradient_that_needs_no_solution_still_fails_with_the_solve():
    with pytest.raises(RuntimeError, match="different signs"):
        pad.jit(pad.grad(lambda c: bisect(lambda x: x - c, 0, 1)))(2.0)


def test_cg_solves_an_equation_whose_coefficients_are_small():
    x, info = cg(np.diag([1, 1e-12]), np.array([1, 1e-12]))
    assert_close([x, info], [np.ones(2), 0], rtol=1e-4)


def test_cg_reports_the_true_residual():
    hilbert, b = scipy.linalg.hilbert(9).astype(np.float32), np.ones(9, np.float32)
    x, info = cg(hilbert, b, maxiter=10_000)
    assert info > 0 and np.linalg.norm(hilbert @ x - b) > 1e-4


def test_cg_has_no_gradient_where_it_did_not_converge():
    # The gradient's own solve takes one step.
    first = pad.grad(lambda b: cg(np.diag([1.0, 2, 3]), b, maxiter=1)[0][0])
    assert np.isnan(first(np.ones(3))).all()
    assert_close(first(np.eye(3)[1]), np.eye(3)[0])


@pytest.mark.parametrize("scale", [1e-5, 1, 1e5])
def test_root_moves_unknowns_that_the_first_step_leaves_at_zero(scale):
    rng = np.random.default_rng(0)
    weights, bias = rng.normal(size=(30, 30)) / 11, scale * rng.normal(size=30)

    def layer(x):
        return np.maximum(weights @ x + bias, 0)

    found = root(lambda x: x - layer(x), np.zeros(30))
    assert found.success and found.nit < 8
    assert np.allclose(found.x, layer(found.x), rtol=0, atol=1e-12 * scale)


def test_a_residual_that_rounds_to_its_limit_has_no_root():
    assert not root(lambda x: 1 / (1 + np.exp(-x)) - 1, np.float32(1)).success
    # This one is as flat nearby, but only for the rounding of a large term.
    assert root(lambda x: (x + 1e5) - 100_002, np.float32(1)).success


def test_fixed_point_has_steps_enough_for_a_slow_contraction():
    assert np.isclose(fixed_point(lambda x: 0.97 * x + 3, 1.0), 100, rtol=1e-8)
