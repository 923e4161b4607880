"""A view of a Parameter that is kept, as a tied weight is, follows the Parameter."""

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

import parallel_ad as pad
from parallel_ad import nn

W = np.arange(9.0).reshape(3, 3) / 9
VIEWS = [lambda w: w.T, lambda w: w[::-1], lambda w: w.reshape(9).reshape(3, 3).T[:2], np.diagonal]


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("wrap", [lambda f: f, pad.jit])
def test_training_with_a_kept_view_equals_taking_it_each_time(view, wrap):
    def trained(keep):
        w = pad.Parameter(W)
        kept, optimizer = view(w), pad.optim.SGD([w], lr=0.1)

        def step():
            losses = [np.tanh((kept if keep else view(w)) @ w * k).sum() for k in (1, 2)]
            for loss in losses:
                loss.backward()
            optimizer.step()

        step = wrap(step) if keep else step
        for _ in range(3):
            step()
        assert_allclose(kept.data, view(w.data))
        return w.data

    assert_allclose(trained(True), trained(False))


class Tied(nn.Module):
    def __init__(self):
        self.weight = pad.Parameter(W)
        self.decoder = self.weight.T


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_is_tied_to_its_own_weight_through_a_load_and_a_conversion(duplicate):
    model = Tied()
    twin = duplicate(model).astype("f4")
    twin.load_state_dict({"weight": W * 2})
    (twin.decoder * W).sum().backward()
    assert_allclose([twin.decoder.data, model.decoder.data], [W.T * 2, W.T], rtol=1e-6)
    assert_allclose(twin.weight.grad, W.T, rtol=1e-6)
    assert twin.decoder.dtype == np.float32 and model.weight.grad is None


def test_a_view_shows_a_snapshots_weights_inside_it():
    model = Tied()
    with pad.snapshot(model.parameters()):
        model.weight.data = W + 1
        inner = model.weight.T
        assert_allclose([model.decoder.data, inner.data], [W.T, W.T])
    assert_allclose([model.decoder.data, inner.data], [W.T + 1, W.T + 1])


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize(
    "gradient",
    [pad.grad, lambda f: pad.jit(pad.grad(f)), lambda f: pad.grad(pad.jit(f))],
    ids=["eager", "jit outside", "jit inside"],
)
def test_grad_by_a_parameter_counts_its_kept_views(view, gradient):
    w = pad.Parameter(W)
    kept = view(w)
    expected = pad.grad(lambda w: np.sin(view(w) @ w).sum())(W)
    assert_allclose(gradient(lambda _: np.sin(kept @ w).sum())(w).data, expected)


def test_a_long_chain_of_views_follows_its_parameter():
    w = pad.Parameter(np.arange(3.0))
    view = w
    for _ in range(1001):
        view = view[::-1]
    w.data = np.array([4.0, 5.0, 6.0])
    (view * [1, 2, 3]).sum().backward()
    assert (view.tolist(), w.grad.tolist()) == ([6, 5, 4], [3, 2, 1])
