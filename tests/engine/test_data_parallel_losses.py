"""data_parallel beside the unsharded loss, where a mean is not over the samples of axis 0."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import parallel_ad as pad
from parallel_ad import nn

RNG = np.random.default_rng(0)
X = RNG.standard_normal((8, 6, 3))
WEIGHT = np.array([0.2, 0.0, 3.0, 1.0])
LABELS = np.where(RNG.random((8, 6)) < 0.4, -100, RNG.integers(0, 4, (8, 6)))
LABELS[2:4] = -100  # All of one shard in four.
LABELS[4:6, 0] = 1  # A shard whose labels all weigh nothing.
LAYER = nn.CrossEntropyLoss(WEIGHT, label_smoothing=0.1)


def plain(function):
    return function


def tokens(z, y, *weight):
    return nn.cross_entropy(z.reshape(-1, 4), y.reshape(-1), *weight)


COMPILED = pad.jit(tokens)
LOSSES = {
    "ignored": lambda z, y, w: tokens(z, y),
    "weighted": lambda z, y, w: nn.cross_entropy(z.swapaxes(1, 2), y, WEIGHT),
    "smoothed layer": lambda z, y, w: LAYER(z[:, 0], y[:, 0]),
    "all ignored": lambda z, y, w: tokens(z, y * 0 - 100) + (w * w).sum(),
    "scaled and regularised": lambda z, y, w: tokens(z, y) / 4 + (w * w).sum() + (z * z).mean(),
    "two terms": lambda z, y, w: tokens(z[:, :2], y[:, :2]) - 3 * tokens(z, y[:, ::-1], WEIGHT),
    "learnt factor": lambda z, y, w: tokens(z, y) * np.exp(w[0, 0]) - w[0, 0],
    "step by step": lambda z, y, w: sum(nn.cross_entropy(z[:, t], y[:, t]) for t in range(6)),
    "sample by sample": lambda z, y, w: sum(tokens(z[k], y[k]) for k in range(len(z))) / len(z),
    "checkpointed": lambda z, y, w: pad.checkpoint(tokens)(z, y),
    "with a mean left unused": lambda z, y, w: [tokens(z, y, WEIGHT), tokens(z, y)][1],
}


def parameter(dtype=float):
    return pad.Parameter(np.random.default_rng(1).standard_normal((3, 4)).astype(dtype))


def assert_like_unsharded(loss, sharded, parameters, *batch):
    value = sharded(*batch)
    found = [w.grad for w in parameters]
    for w in parameters:
        w.grad = None
    (whole := loss(*batch)).backward()
    assert_allclose(value, whole.item(), rtol=1e-12)
    for w, gradient in zip(parameters, found, strict=True):
        assert_allclose(gradient, w.grad, atol=1e-13)
        w.grad = None


@pytest.mark.parametrize(("inner", "outer"), [(plain, plain), (pad.jit, plain), (plain, pad.jit)])
@pytest.mark.parametrize("name", LOSSES)
def test_the_loss_and_gradient_are_those_of_the_whole_batch(name, inner, outer):
    w = parameter()

    def loss(x, y):
        return LOSSES[name](x @ w, y, w)

    compiled = inner(loss)
    compiled(X[:2], LABELS[:2])  # A trace made outside a shard must not serve inside one.
    for shards in 3, 4:
        sharded = outer(pad.data_parallel(compiled, [w], shards))
        for labels in LABELS, LABELS[::-1].copy():
            assert_like_unsharded(loss, sharded, [w], X, labels)


@pytest.mark.parametrize("shards", [1, 4, 8])
@pytest.mark.parametrize(
    "loss",
    [
        lambda z, y, w: nn.cross_entropy(z[y >= 0], y[y >= 0]),
        lambda z, y, w: (z * z).mean() + (tokens(z, y) if (y >= 0).any() else 0),
        lambda z, y, w: sum(COMPILED(z[:, k:], y[:, k:]) for k in (0, 0, 3)) + tokens(z, y, WEIGHT),
        lambda z, y, w: pad.jit(lambda term, w: term * w.sum())(tokens(z, y), w),
    ],
    ids=["selected", "skipped", "compiled terms", "compiled sum"],
)
def test_losses_that_depend_on_the_labels(loss, shards):
    w = parameter()
    sharded = pad.data_parallel(lambda x, y: loss(x @ w, y, w), [w], shards)
    assert_like_unsharded(lambda x, y: loss(x @ w, y, w), sharded, [w], X, LABELS)


@pytest.mark.parametrize(
    ("inner", "outer", "calls"), [(plain, plain, 12), (pad.jit, plain, 1), (plain, pad.jit, 4)]
)
def test_the_loss_is_called_and_traced_no_more_than_it_must(inner, outer, calls):
    gru, seen = nn.GRU(3, 4, dtype=float), []

    def loss(x, y):
        seen.append(None)
        return tokens(gru(x.swapaxes(0, 1))[0], y.T)

    sharded = outer(pad.data_parallel(inner(loss), gru.parameters()))
    with pad.Engine(1):
        for _ in range(3):
            sharded(X, LABELS)
    assert len(seen) == calls


def test_a_sum_made_from_a_mean_is_left_alone():
    w = parameter()

    def loss(x, y):
        return tokens(x @ w, y) * (y >= 0).sum()

    assert_like_unsharded(loss, pad.data_parallel(loss, [w], 4, "sum"), [w], X, LABELS)


def test_means_that_cannot_be_paired_are_refused():
    w = parameter()

    def loss(x, y):
        return sum(tokens(x[:, t] @ w, y[:, t]) for t in range(6) if (y[:, t] >= 0).any())

    with pytest.raises(ValueError, match="Call it as often in every shard"):
        pad.data_parallel(loss, [w], 3)(X, LABELS)
    assert w.grad is None


@pytest.mark.parametrize(("inner", "outer"), [(plain, plain), (pad.jit, plain), (plain, pad.jit)])
def test_same_bits_at_any_worker_count(inner, outer):
    results = set()
    for workers in 1, 2, 5:
        w = parameter(np.float32)
        loss = inner(lambda x, y, w=w: LOSSES["two terms"](x @ w, y, w))
        with pad.Engine(workers):
            value = outer(pad.data_parallel(loss, [w]))(X.astype(np.float32), LABELS)
        assert value.dtype == np.float32
        results.add(value.tobytes() + w.grad.tobytes())
    assert len(results) == 1


@pytest.mark.parametrize("outer", [plain, pad.jit])
def test_each_argument_is_cut_along_its_own_axis(outer):
    lstm = nn.LSTM(3, 4, dtype=float)

    def loss(x, state, extra, power):
        output, _ = lstm(x, state)
        return tokens(output, extra["labels"]) + ((output[-1] * extra["gain"]) ** power).mean()

    in_axes = (-2, 1, {"gain": None, "labels": 1}, None)
    sharded = outer(pad.data_parallel(loss, lstm.parameters(), 4, in_axes=in_axes))
    state = tuple(np.random.default_rng(2).random((2, 1, 6, 4)))
    batch = X, state, {"labels": LABELS, "gain": WEIGHT}, 2
    assert_like_unsharded(loss, sharded, lstm.parameters(), *batch)


@pytest.mark.parametrize(
    ("in_axes", "error", "message"),
    [
        ("0", TypeError, "holds '0'"),
        ((0, True), TypeError, "holds True"),
        ((0,), ValueError, r"has \(0,\) where .* tuple of 2"),
        ((0, (0, 0)), ValueError, "have a ndarray"),
        ({"x": 0}, ValueError, "tuple of 2"),
        (2, ValueError, r"axis 2 of an array of shape \(8, 6\)"),
        ((0, 1), ValueError, r"different lengths, \[6, 8\]"),
        (None, ValueError, "batch is empty"),
    ],
)
def test_axes_that_do_not_fit(in_axes, error, message):
    with pytest.raises(error, match=message):
        pad.data_parallel(tokens, [], in_axes=in_axes)(X, LABELS)


@pytest.mark.parametrize("inner", [plain, pad.jit])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.MultiheadAttention])
def test_steps_that_were_cut_are_refused(kind, inner):
    layer = kind(3, 3, dtype=float)

    def loss(x):
        return (layer(*[np.tanh(x)] * (3 if kind is nn.MultiheadAttention else 1))[0] ** 2).mean()

    weights = layer.parameters()
    with pytest.raises(ValueError, match=rf"{kind.__name__} takes \(steps.*in_axes"):
        pad.data_parallel(inner(loss), weights)(X)
    assert_like_unsharded(loss, pad.data_parallel(inner(loss), weights, 1), weights, X)

    def transposing(x):
        return loss(x.swapaxes(0, 1))

    for x in X, X[:, :2]:
        assert_like_unsharded(
            transposing, pad.data_parallel(inner(transposing), weights), weights, x
        )
