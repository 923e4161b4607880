import numpy as np
import pytest
from numpy.testing import assert_allclose

import parallel_ad as pad
from parallel_ad import nn
from parallel_ad.kernels.kernel import KERNELS

NORMS = {
    "batch": lambda: nn.BatchNorm2d(140),
    "running": lambda: nn.BatchNorm2d(140).eval(),
    "group": lambda: nn.GroupNorm(4, 140),
}
ACTIVATIONS = [nn.ReLU(), nn.LeakyReLU(0.2), nn.LeakyReLU(-0.5), nn.SiLU(), nn.GELU()]


def images(last=True, dtype=np.float32):
    x = np.random.default_rng(0).standard_normal((3, 9, 15, 140)).astype(dtype)
    return x if last else x.transpose(0, 3, 1, 2).copy()


def gradients_of(norm, activation, last=True):
    norm.weight.data, norm.bias.data = np.linspace([-1, 1], [2, -1], 140, dtype=np.float32).T

    def loss(x):
        y = activation(norm(x.transpose(0, 3, 1, 2) if last else x))
        return (y * np.cos(np.arange(y.size, dtype=y.dtype)).reshape(y.shape)).sum()

    return pad.no_grad()(pad.value_and_grad(loss))


def optimised(compiled, x):
    parts = compiled.graph(x).split("optimised")[1:]
    return "".join(part.split("recorded")[0] for part in parts)


def assert_like_eager(run, x):
    for ours, eager in zip(pad.jit(run)(x), run(x), strict=True):
        assert_allclose(ours, eager, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=range(5))
@pytest.mark.parametrize(("norm", "last"), [("batch", True), ("running", True), ("group", False)])
def test_a_normalised_array_is_never_stored(norm, last, activation):
    run, x = gradients_of(NORMS[norm](), activation, last), images(last)
    listing = optimised(pad.jit(run), x)
    assert "Activated(" in listing
    assert " Affine(" not in listing
    assert_like_eager(run, x)


@pytest.mark.parametrize("activation", ACTIVATIONS[1::2] + ACTIVATIONS[4:], ids=range(3))
def test_the_fused_kernels_agree_with_their_definitions(activation, monkeypatch):
    for name in "rectifier", "silu", "gelu":
        monkeypatch.setattr(KERNELS[f"channel_{name}"], "ufunc", None)
        monkeypatch.setattr(KERNELS[f"channel_{name}_grad"], "ufunc", None)
    assert_like_eager(gradients_of(NORMS["group"](), activation), images(dtype=np.float64))


@pytest.mark.parametrize(
    "activation",
    [
        lambda z: nn.silu(z) + z,
        lambda z: nn.silu(nn.relu(z)),
        lambda z: nn.leaky_relu(nn.relu(z), -1.0),
        lambda z: nn.gelu(z.reshape(3, -1)),
        lambda z: nn.silu(z.swapaxes(2, 3)),
        lambda z: nn.leaky_relu(z, 1e12) * 1e-12,
    ],
)
def test_other_uses_of_a_normalised_array(activation):
    assert_like_eager(gradients_of(NORMS["batch"](), activation), images())


def test_second_derivatives_and_a_later_backward():
    network = nn.Sequential(nn.GroupNorm(4, 140), nn.SiLU(), nn.GroupNorm(4, 140), nn.ReLU())
    penalty = pad.grad(lambda x: (pad.grad(lambda x: np.sin(network(x)).sum())(x) ** 2).sum())
    with pad.no_grad():
        assert_allclose(pad.jit(penalty)(x := images(False, np.float64)), penalty(x), atol=1e-9)
    found = []
    for call in network, pad.jit(network):
        network.zero_grad()
        np.sin(call(x)).sum().backward()
        found.append([parameter.grad for parameter in network.parameters()])
    assert_allclose(*found, rtol=1e-5)
