"""jvp, jacobian, hessian, hvp and per_sample_grad, alone and nested."""

import itertools
import threading

import numpy as np
import pytest
from scipy import optimize

import parallel_ad as pad
from parallel_ad.testing.gradients import check_grads

X = np.array([0.3, -1.2, 0.8])
V = np.array([1.0, 2.0, -0.5])


def rosenbrock(x, scale=100.0):
    return np.sum(scale * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def test_jvp_of_containers():
    def f(p, y):
        return {"product": p["x"] * y, "index": p["x"].argmax(), "fixed": 2.0}

    value, tangent = pad.jvp(f, ({"x": X, "no": None}, 2.0), ({"no": None, "x": V}, 1))
    assert type(tangent["product"]) is type(value["product"]) is np.ndarray
    np.testing.assert_allclose(tangent["product"], 2 * V + X)
    assert tangent["index"] == tangent["fixed"] == 0


def test_jvp_in_complex_and_float32():
    z, dz = 1 + 2j, 0.5 - 1j
    assert pad.jvp(lambda z: z**3, (z,), (dz,))[1] == pytest.approx(3 * z**2 * dz)
    assert pad.jvp(np.conj, (z,), (dz,))[1] == dz.conjugate()
    assert pad.jvp(np.tanh, (np.float32(X),), (V,))[1].dtype == np.float32


def test_jvp_ignores_a_masked_infinite_slope():
    with np.errstate(all="ignore"):
        _, found = pad.jvp(lambda x: np.where(x > 0, np.log(x), 0), (np.array([0, 2.0]),), (V[:2],))
    assert found.tolist() == [0, 1]


def test_jacobian_shapes_and_containers():
    found = pad.jacobian(lambda a, x: {"y": a @ x, "s": x.sum()}, (0, 1))(np.eye(2, 3), X)
    np.testing.assert_array_equal(found["y"][0], np.eye(2)[:, :, None] * X)
    np.testing.assert_array_equal(found["y"][1], np.eye(2, 3))
    np.testing.assert_array_equal(found["s"][0], np.zeros((2, 3)), strict=True)
    assert pad.jacobian(lambda x: x[:0])(X).shape == (0, 3)
    assert isinstance(pad.jacobian(np.exp)(0.0), float)


def test_jacobian_of_a_complex_result():
    found = pad.jacobian(lambda x: np.exp(1j * x))(X)
    np.testing.assert_allclose(found, np.diag(1j * np.exp(1j * X)))
    with pytest.raises(TypeError, match="holomorphic"):
        pad.jacobian(np.exp)(1j)


def test_hessian_and_hvp_match_scipy():
    np.testing.assert_allclose(pad.hessian(rosenbrock)(X), optimize.rosen_hess(X))
    np.testing.assert_allclose(pad.hvp(rosenbrock)(X, V), optimize.rosen_hess_prod(X, V))
    fit = optimize.minimize(
        rosenbrock, X, (10.0,), "trust-ncg", pad.grad(rosenbrock), hessp=pad.hvp(rosenbrock)
    )
    np.testing.assert_allclose(fit.x, 1, atol=1e-3)


def test_hessian_blocks_and_hvp_of_containers():
    (aa, ab), (ba, bb) = pad.hessian(lambda a, b: a * a * b, (0, 1))(2.0, 3.0)
    assert (aa, ab, ba, bb) == (6, 4, 4, 0)
    found = pad.hvp(lambda p: p["a"] ** 2 * p["b"])({"a": 2.0, "b": 3.0}, {"b": 0.0, "a": 1.0})
    assert found == {"a": 6, "b": 4}


class Meeting(pad.Operation):
    """Its rule returns only once two threads are inside it."""

    def __init__(self, barrier):
        self.barrier = barrier

    def forward(self, x):
        return x.copy()

    def backward(self, grad):
        self.barrier.wait(20)
        return grad


def test_rows_run_on_several_threads():
    barrier = threading.Barrier(2)
    with pad.Engine(workers=2):
        found = pad.jacobian(lambda x: Meeting.apply(x, barrier=barrier))(np.ones(2))
    assert found.tolist() == [[1, 0], [0, 1]]


def test_same_bits_for_any_number_of_workers():
    w, x = np.random.default_rng(0).normal(size=(2, 150, 150)) / 10

    def dropped(w, row):
        return pad.nn.dropout(np.tanh(row @ w), 0.5).sum()

    bits = set()
    for workers in (1, 2, 5):
        with pad.Engine(workers):
            pad.seed(0)
            rows = pad.hessian(lambda s: np.tanh((x * s[0]) @ (w * s[1]) + s[2]).sum())(X)
            bits.add(rows.tobytes() + pad.per_sample_grad(dropped)(w, x[:6]).tobytes())
    assert len(bits) == 1


def test_per_sample_gradients():
    def loss(p, x, y, power):
        return (x @ p["w"] + p["b"] - y) ** power

    p, xs, ys = {"w": V, "b": 0.5}, np.arange(12.0).reshape(4, 3), np.arange(4)
    found = pad.per_sample_grad(loss, batch_argnums=(1, 2))(p, xs, ys, 2)
    residuals = 2 * (xs @ V + 0.5 - ys)
    np.testing.assert_allclose(found["w"], residuals[:, None] * xs)
    np.testing.assert_allclose(found["b"], residuals)
    with pytest.raises(ValueError, match="batch_argnums"):
        pad.per_sample_grad(loss)(p, xs, ys[:2], power=2)


# Each takes a scalar function of a scalar to its derivative.
DERIVATIVES = {
    "grad": pad.grad,
    "vjp": lambda f: lambda x: pad.vjp(f, x)[1](1.0)[0],
    "jvp": lambda f: lambda x: pad.jvp(f, (x,), (1.0,))[1],
    "jacobian": pad.jacobian,
    "per_sample": lambda f: (
        lambda x: pad.per_sample_grad(lambda x, s: s * f(x))(x, V[:2]).sum() / 3
    ),
    "checkpoint_inside": lambda f: pad.grad(pad.checkpoint(f)),
    "checkpoint_outside": lambda f: pad.checkpoint(pad.grad(f)),
    "jit_inside": lambda f: pad.grad(pad.jit(f)),
    "jit_outside": lambda f: pad.jit(pad.grad(f)),
}


@pytest.mark.parametrize(("outer", "inner"), list(itertools.product(DERIVATIVES, repeat=2)))
def test_every_pair_nests_without_confusing_levels(outer, inner):
    outer, inner = DERIVATIVES[outer], DERIVATIVES[inner]
    # The inner derivative is 3x²·x, so this is 3x⁴.
    derivative = outer(lambda x: x * inner(lambda y: x * y**3)(x))
    for x in (2.0, -0.5):
        found = derivative(x)
        assert not isinstance(found, pad.Tensor) and found == pytest.approx(12 * x**3)


@pytest.mark.parametrize("name", DERIVATIVES)
def test_results_are_tensors_only_if_they_reach_a_parameter(name):
    w = pad.Parameter(3.0)
    derivative = DERIVATIVES[name](lambda x: w * w * x * x)
    slope = derivative(2.0)
    assert w.grad is None
    slope.backward()
    assert (slope.item(), w.grad) == pytest.approx((36, 24))
    with pad.no_grad():
        assert not isinstance(derivative(2.0), pad.Tensor)


@pytest.mark.parametrize(
    "transformed",
    [
        lambda x, v: pad.jvp(np.cumprod, (x,), (v,)),
        lambda x, v: pad.jacobian(lambda x: np.tanh(x * v))(x),
        lambda x, v: pad.hessian(rosenbrock)(x * v),
        pad.hvp(rosenbrock),
        pad.per_sample_grad(lambda x, s: rosenbrock(x * s)),
    ],
)
def test_transforms_are_differentiable_and_jit_compiles_them(transformed):
    check_grads(transformed, (X, V), order=2)
    compiled = pad.jit(transformed)
    for x, v in ((X, V), (V, X)):
        np.testing.assert_allclose(compiled(x, v), transformed(x, v))


def test_a_tangent_alone_can_be_differentiated():
    found = pad.grad(lambda v: pad.jvp(np.exp, (X,), (v,))[1].sum())(V)
    np.testing.assert_allclose(found, np.exp(X))


def test_misuse():
    with pytest.raises(TypeError, match=r"\(x,\)"):
        pad.jvp(np.exp, X, V)
    with pytest.raises(ValueError, match="tangent"):
        pad.jvp(np.exp, (X,), (V[:2],))
    with pytest.raises(ValueError, match="shape"):
        pad.hvp(rosenbrock)(X, V[:2])
