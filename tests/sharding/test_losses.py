"""data_parallel beside the unsharded loss."""

from functools import partial

import numpy as np
import pytest
from sharding.sharded_losses import APART, LOSSES, WAYS, assert_like_unsharded

import parallel_ad as pad
from parallel_ad.sharding.shards import Shards


def noting(monkeypatch, method):
    calls, original = [], getattr(Shards, method)
    monkeypatch.setattr(Shards, method, lambda *args: calls.append(method) or original(*args))
    return calls


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", LOSSES)
def test_the_loss_and_gradients_are_those_of_the_whole_batch(name, way, monkeypatch):
    joins, sums = noting(monkeypatch, "joined"), noting(monkeypatch, "total")
    assert_like_unsharded(name, partial(pad.data_parallel, shards=4), *WAYS[way])
    if name in APART:
        assert sums
        assert not joins


def test_a_gradient_inside_the_loss_exchanges_nothing(monkeypatch):
    """Its rules may run on any thread, in an order that ranks would not share."""
    joins, w = noting(monkeypatch, "joined"), pad.Parameter(np.ones((3, 2)))

    def loss(x):
        slope = pad.grad(lambda x: np.tanh(x @ w).sum())(x)
        assert not joins
        return (slope * slope).mean()

    pad.data_parallel(loss, [w])(np.ones((8, 3)))


@pytest.mark.parametrize("name", LOSSES)
def test_batches_as_long_as_another_axis(name):
    assert_like_unsharded(name, partial(pad.data_parallel, shards=3), sizes=(6, 4, 3))
