"""Second derivatives where the first is 0 only by convention."""

import numpy as np
import pytest
from ops.edges import both_ways, evaluate
from scientific.checks import assert_compiles_natively

import parallel_ad as pad

norm = np.linalg.norm
KINKS = {
    "norm": norm,
    "norm of order 3": lambda x: norm(x, 3),
    "norm of order 1": lambda x: norm(x, 1),
    "maximum norm": lambda x: norm(x, np.inf),
    "Frobenius norm": lambda x: norm(x[None]),
    "spectral norm": lambda x: norm(x[None], 2),
    "std": np.std,
    "nanstd": lambda x: np.nanstd(x, ddof=1),
    "hypot": lambda x: np.hypot(x[0], x[1]),
    "angle": lambda x: np.arctan2(x[0], x[1]),
    "complex abs": lambda x: abs(x[0] + 1j * x[1]),
    "real abs": lambda x: abs(x[0]),
    "copysign": lambda x: np.copysign(x[0], 1),
}
HESSIANS = {
    "reverse twice": pad.hessian,
    "forward over reverse": lambda f: pad.jacfwd(pad.grad(f)),
    "reverse over forward": lambda f: pad.jacrev(pad.jacfwd(f)),
    "through jit": lambda f: pad.jacrev(pad.jit(pad.grad(f))),
    "through a loop": lambda f: pad.hessian(
        lambda x: pad.scan(lambda total, _: (total + f(x), None), 0.0, np.ones(1))[0]
    ),
}


@both_ways
@pytest.mark.parametrize("way", HESSIANS)
@pytest.mark.parametrize("name", KINKS)
def test_the_curvature_of_a_square_at_the_kink_is_nan(name, way, compiled):
    hessian = HESSIANS[way](lambda x: KINKS[name](x) ** 2)
    assert np.isnan(evaluate(hessian, [np.zeros(2)], compiled)[0, 0])


@pytest.mark.parametrize("name", KINKS)
def test_the_first_derivative_there_is_zero_in_both_modes(name):
    for transform in pad.grad, pad.jacfwd, lambda f: pad.jit(pad.jacfwd(f)):
        np.testing.assert_array_equal(transform(KINKS[name])(np.zeros(2)), 0)


@both_ways
@pytest.mark.parametrize("name", KINKS)
@pytest.mark.parametrize(
    "discard",
    [lambda y: y[1], lambda y: np.where(np.arange(2), y, 0), lambda y: y * np.arange(2.0)],
    ids=["index", "where", "weight"],
)
def test_a_row_that_the_loss_discards_poisons_nothing(discard, name, compiled):
    def square(x):
        return KINKS[name](x) ** 2

    rows = np.array([[0.0, 0], [3, 4]])
    found = evaluate(pad.hessian(lambda x: discard(pad.vmap(square)(x)).sum()), [rows], compiled)
    np.testing.assert_allclose(found[1, :, 1], pad.hessian(square)(rows[1]), atol=1e-12)
    assert not found[0].any()


def test_the_distance_of_a_point_from_itself_poisons_nothing():
    def energy(x):
        return np.exp(-(norm(x[:, None] - x, axis=-1) ** 2)).sum()

    pad.testing.check_grads(energy, (np.arange(6.0).reshape(3, 2) / 5,), order=2)


def test_entries_of_zero():
    x = np.array([0.0, 2])
    assert not pad.hessian(lambda x: abs(x).sum())(x).any()
    np.testing.assert_allclose(pad.hessian(lambda x: norm(x, 3))(x), 0, atol=1e-15)
    assert np.isnan(pad.hessian(lambda x: norm(x, 1.5))(x)[0, 0])


@both_ways
@pytest.mark.parametrize("way", HESSIANS)
def test_a_kink_that_another_cancels_hides_no_curvature(way, compiled):
    def softplus(x):
        return (np.maximum(x, 0) + np.log1p(np.exp(-abs(x)))).sum()

    assert np.isnan(evaluate(HESSIANS[way](softplus), [np.zeros(2)], compiled)[0, 0])


FLAT_AT_ZERO = {
    "L1 penalty": lambda x: 0.1 * abs(x).mean(),
    "cube": lambda x: (abs(x) ** 3).sum(),
    "quartic": lambda x: norm(x) ** 4,
    "drag": lambda x: (x * abs(x)).sum(),
    "square times abs": lambda x: (x * x * abs(x)).sum(),
    "softsign": lambda x: (x / (1 + abs(x))).sum(),
    "sum of sorted": lambda x: np.sort(x).sum(),
}


@both_ways
@pytest.mark.parametrize("way", HESSIANS)
@pytest.mark.parametrize("name", FLAT_AT_ZERO)
def test_a_kink_with_no_curvature_to_lose_poisons_nothing(name, way, compiled):
    hessian = HESSIANS[way](lambda x: FLAT_AT_ZERO[name](x) + x @ x)
    np.testing.assert_array_equal(evaluate(hessian, [np.zeros(2)], compiled), 2 * np.eye(2))


@both_ways
@pytest.mark.parametrize("way", HESSIANS)
def test_sorting_loses_the_curvature_only_in_directions_that_part_a_tie(way, compiled):
    hessian = HESSIANS[way](lambda x: (np.sort(x) ** 2).sum())
    found = evaluate(hessian, [np.array([1.0, 1, 3])], compiled)
    assert np.isnan(found[:2, :2]).all()
    assert found[2, 2] == 2
    data = np.array([0.1, 0.7, 0.1, 0.1])
    hessian = HESSIANS[way](lambda x: (np.sort(x[0] * data) ** 2).sum())
    np.testing.assert_allclose(evaluate(hessian, [np.ones(1)], compiled), [[2 * data @ data]])


@both_ways
@pytest.mark.parametrize("way", HESSIANS)
def test_the_mixed_derivative_of_a_power_of_zero(way, compiled):
    hessian = HESSIANS[way](lambda x: x[0] ** x[1])
    found = evaluate(hessian, [np.array([0.0, 1])], compiled)
    assert np.isnan([found[0, 1], found[1, 0]]).all()
    np.testing.assert_array_equal(evaluate(hessian, [np.array([0.0, 3])], compiled), 0)


def test_a_first_order_trace_holds_nothing_for_the_kinks():
    gradient = pad.jit(pad.grad(lambda x: (abs(x) ** 2).sum() + norm(x)))
    assert "UnknownSlope" not in str(gradient.graph(np.ones(2)))
    assert "UnknownSlope" not in str(pad.jit(pad.vmap(pad.grad(norm))).graph(np.ones((2, 2))))


def test_a_compiled_gradient_calls_no_python_for_the_kinks():
    gradient = pad.grad(lambda x: norm(x) + x.std() + abs(x).sum())
    assert_compiles_natively(gradient, np.array([0.0, 1, 3]))


def test_layer_norm_has_a_gradient_in_eps():
    x = np.array([[0.0, 1, 3], [2, 2, 1]])
    pad.testing.check_grads(lambda x, eps: pad.nn.layer_norm(x, eps=eps), (x, np.array(0.3)))
