"""At repeated eigenvalues and singular values, a derivative is right or it is NaN."""

import numpy as np
import pytest
from ops.edges import both_ways, evaluate

import parallel_ad as pad

la = np.linalg
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
WEIGHTS = np.array([[1.0, 2, 0.5], [-1, 3, 5], [4, 1, 2]])
TURN = la.qr(WEIGHTS).Q
PAIR = np.diag([1.0, 1, 3])


def turned(a):
    return TURN @ a @ TURN.T


def through_eigh(f, a):
    w, v = la.eigh((a + a.mT) / 2)
    return (v * f(w)[..., None, :]) @ v.mT


def through_eig(f, a):
    w, v = la.eig(a)
    return (v @ np.diag(f(w)) @ la.inv(v)).real


def through_svd(f, a, rank=None):
    u, s, vh = la.svd(a, full_matrices=False)
    return u[:, :rank] * f(s[:rank]) @ vh[:rank]


def sorted_first(a):
    w, v = la.eigh((a + a.T) / 2)
    order = np.argsort(-w)
    return v[:, order][:, :1] ** 2 * w[order][0] * WEIGHTS


def values_and_one_vector(a):
    w, v = la.eigh((a + a.T) / 2)
    return (w**2).sum() + v.T[-1] ** 2 @ WEIGHTS[0]


def lower_plane(a):
    v = la.eigh((a + a.T) / 2).eigenvectors[:, :2]
    return v @ v.T * WEIGHTS


def differences(f, a, step=1e-5):
    units = np.eye(a.size).reshape(a.size, *a.shape) * step
    return np.reshape([f(a + unit) - f(a - unit) for unit in units], a.shape) / (2 * step)


LOST = {
    "logarithm": (lambda a: through_eigh(np.log, a) * WEIGHTS, np.eye(3)),
    "one entry of a logarithm": (lambda a: through_eigh(np.log, a)[0, 1], PAIR),
    "root, with rounding": (lambda a: through_eigh(np.sqrt, a) * WEIGHTS, turned(PAIR)),
    "float32": (lambda a: through_eigh(np.exp, a) * WEIGHTS, turned(PAIR).astype("f")),
    "zero matrix": (lambda a: through_eigh(np.sin, a)[0, 1], np.zeros((3, 3))),
    "eig": (lambda a: through_eig(np.log, a)[0, 1], PAIR),
    "svd": (lambda a: through_svd(np.log, a)[0, 1], PAIR),
    "a zero singular value": (lambda a: through_svd(np.sin, a)[2, 1], np.diag([2.0, 0, 0])[:, :2]),
    "an eigenvector": (lambda a: la.eigh(a).eigenvectors * WEIGHTS, np.eye(3)),
    "an eigenvector, with rounding": (lambda a: la.eigh(a)[1] ** 2 * WEIGHTS, turned(PAIR)),
    "a singular vector": (lambda a: la.svd(a).U * WEIGHTS, np.eye(3)),
    "a vector of eig": (lambda a: la.eig(a).eigenvectors.real * WEIGHTS, np.eye(3)),
    "a Jordan block": (lambda a: la.eigvals(a).real ** 2, np.array([[2.0, 1], [-1, 0]])),
    "extra columns": (lambda a: la.qr(a[:, :1], "complete").Q * WEIGHTS, WEIGHTS),
    "a phase": (lambda a: la.eigh(a + 0j).eigenvectors.imag, WEIGHTS),
}
KEPT = {
    "the largest pair": (sorted_first, turned(PAIR)),
    "all values and one vector": (values_and_one_vector, PAIR),
    "a value beside a Jordan block": (
        lambda a: la.eigvals(a).real.max(),
        np.array([[2.0, 1, 0], [0, 2, 1], [0, 0, 5]]),
    ),
    "a span": (lower_plane, turned(PAIR)),
    "truncation": (lambda a: through_svd(np.sqrt, a, 1) * WEIGHTS, np.outer([1.0, 2, 3], TURN[0])),
    "clipped values": (
        lambda a: through_eigh(lambda w: np.maximum(w, 2.0 * (w < 0)) * (w > 0), a) * WEIGHTS,
        turned(np.diag([-1.0, -1, 2])),
    ),
    "a pseudo-inverse": (
        lambda a: through_eigh(lambda w: np.where(w > 0.1, 1 / (w + 1), 0), a) * WEIGHTS,
        np.diag([0.0, 0, 2]),
    ),
    "a branch not taken": (
        lambda a: np.where(a[0, 0] > 2, through_eigh(np.exp, a).sum(), a[0, 1]),
        np.eye(3),
    ),
    "padding in a stack": (
        lambda a: (through_eigh(np.exp, a) * WEIGHTS).sum(axis=(1, 2)) * np.array([1, 0]),
        np.stack([WEIGHTS / 4, np.eye(3)]),
    ),
    "lstsq with a cutoff": (lambda a: la.lstsq(a, WEIGHTS[0], 1e-3)[0], TURN),
}


@both_ways
@pytest.mark.parametrize("name", LOST)
def test_a_lost_gradient_is_nan(name, compiled):
    function, a = LOST[name]
    assert np.isnan(evaluate(pad.grad(lambda a: function(a).sum()), [a], compiled)).any()


@both_ways
@pytest.mark.parametrize("name", KEPT)
def test_a_loss_that_is_blind_to_the_basis_keeps_its_gradient(name, compiled):
    function, a = KEPT[name]

    def loss(a):
        return np.sum(function(a))

    found = evaluate(pad.grad(loss), [a], compiled)
    np.testing.assert_allclose(found, differences(loss, a), atol=1e-7)


def test_small_values_with_a_scale_of_their_own_are_not_repeats():
    found = pad.grad(lambda a: through_eigh(np.log, a)[0, 1])(np.diag([1e-20, 2e-20, 1]))
    np.testing.assert_allclose(found[0, 1], np.log(2) / 2e-20)


def test_whitening_in_single_precision_meets_no_false_repeat():
    x = np.random.default_rng(0).normal(size=(600, 200)) * np.geomspace(1, 0.1, 200)
    gradient = pad.grad(lambda a: (through_eigh(lambda w: w**-0.5, a) * x[:200]).sum())
    exact = gradient(x.T @ x)
    assert la.norm(gradient((x.T @ x).astype("f")) - exact) < 1e-2 * la.norm(exact)


def test_only_the_member_with_a_repeat_is_lost():
    gradient = pad.grad(lambda a: through_eigh(np.log, a)[0, 1])
    found = pad.vmap(gradient)(np.stack([PAIR, np.diag([1.0, 2, 3])]))
    assert np.isnan(found[0]).any()
    np.testing.assert_allclose(found[1, 0, 1], np.log(2) / 2)


@pytest.mark.parametrize("transform", [pad.jacrev, pad.jacfwd])
def test_a_jacobian_is_lost_too(transform):
    assert np.isnan(transform(lambda a: through_eigh(np.log, a))(PAIR)[0, 1, 0, 1])


@pytest.mark.parametrize("name", LOST)
def test_forward_mode_loses_what_reverse_mode_does(name):
    function, a = LOST[name]
    assert np.isnan(pad.jacfwd(function)(a)).any()


@pytest.mark.parametrize("name", KEPT)
def test_forward_mode_keeps_what_reverse_mode_does(name):
    function, a = KEPT[name]
    np.testing.assert_allclose(pad.jacfwd(function)(a), pad.jacrev(function)(a), atol=1e-10)


def test_a_hessian_of_values_alone_needs_their_vectors():
    assert np.isnan(pad.hessian(lambda a: (la.eigvalsh(a) ** 2).sum())(PAIR)[1, 0, 1, 0])
    assert np.isclose(pad.hessian(lambda a: la.eigvalsh(a)[-1])(PAIR)[2, 0, 2, 0], 1)


def whitening_loss(covariance, decompose):
    def loss(x):
        w, v = decompose(covariance(x))
        return ((v / np.sqrt(w + 0.1)) @ v.T * np.cos(np.arange(25.0)).reshape(5, 5)).sum()

    return loss


@pytest.mark.parametrize(
    "decompose", [np.linalg.eigh, lambda a: np.linalg.svd(a)[1::-1]], ids=["eigh", "svd"]
)
@pytest.mark.parametrize(
    "covariance",
    [
        lambda x: x.T @ x / 3 + 0.01 * np.eye(5),
        lambda x: np.cov(x, rowvar=False),
        lambda x: 0.5 * ((a := x.T @ x) + a.T),
    ],
    ids=["shifted", "cov", "symmetrised"],
)
def test_whitening_with_fewer_samples_than_features(covariance, decompose):
    x, loss = np.random.default_rng(0).normal(size=(3, 5)), whitening_loss(covariance, decompose)
    steps = 1e-6 * np.eye(15).reshape(15, 3, 5)
    expected = np.reshape([(loss(x + h) - loss(x - h)) / 2e-6 for h in steps], x.shape)
    for gradient in pad.grad(loss), pad.jacfwd(loss), pad.jit(pad.grad(loss)):
        np.testing.assert_allclose(gradient(x), expected, atol=1e-6)
    np.testing.assert_allclose(pad.vmap(pad.grad(loss))(np.stack([x, x]))[1], expected, atol=1e-6)
    assert np.isnan(pad.hessian(loss)(x)).any()


def test_whitening_is_lost_if_anything_else_moves_the_covariance():
    x = np.random.default_rng(0).normal(size=(3, 5))
    loss = whitening_loss(lambda pair: pair[0].T @ pair[0] + pair[1], np.linalg.eigh)
    assert np.isnan(pad.grad(loss)((x, np.zeros((5, 5))))[1]).any()
