import threading
import weakref

import numpy as np
import pytest

import parallel_ad as pad
from parallel_ad.ops.exponential import Exp
from parallel_ad.testing.cases import check_bits

X, Y = np.random.default_rng(0).standard_normal((2, 11, 3))


def plain(function):
    return function


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("shards", [1, 4, 50])
def test_uneven_shards_give_the_whole_batchs_gradient(shards, reduction):
    w, commits = pad.Parameter(np.eye(3)), []
    w.register_hook(commits.append)

    def loss(pair, mask, power):
        return getattr(np, reduction)((np.tanh(pair["x"] @ w) - pair["y"]) ** power)

    value = pad.data_parallel(loss, [w], shards, reduction)({"x": X, "y": Y}, None, power=2)
    whole = loss({"x": X, "y": Y}, None, 2)
    whole.backward()
    np.testing.assert_allclose(value, whole.item())
    np.testing.assert_allclose(*commits)


def train(workers, inner, outer):
    pad.seed(0)
    w = pad.Parameter(np.eye(3, dtype=np.float32))
    optimizer = pad.optim.Adam([w], lr=0.1)
    loss = inner(lambda x, y: ((pad.nn.dropout(x @ w, 0.3) - y) ** 2).mean())
    sharded = pad.data_parallel(loss, [w], shards=3)

    @outer
    def step(x, y):
        value = sharded(x, y)
        optimizer.step()
        return value

    with pad.Engine(workers):
        losses = [step(X.astype(np.float32), Y.astype(np.float32)) for _ in range(4)]
    return [w.data, np.array(losses)]


@pytest.mark.parametrize(("inner", "outer"), [(plain, plain), (pad.jit, plain), (plain, pad.jit)])
def test_a_run_with_dropout_has_the_same_bits_at_any_worker_count(inner, outer):
    serial = train(1, inner, outer)
    for workers in 2, 8:
        check_bits(train(workers, inner, outer), serial, f"{workers} workers")
    for found, eager in zip(serial, train(1, plain, plain), strict=True):
        np.testing.assert_allclose(found, eager, rtol=1e-4, atol=1e-6, strict=True)


@pytest.mark.parametrize("workers", [1, 3])
def test_the_loss_runs_once_and_draws_as_it_would_unsharded(workers):
    w, seen = pad.Parameter(np.ones(3)), []

    def loss(x, rng):
        seen.append(x)
        return (pad.nn.dropout(w * x, 0.3, rng=rng) * rng.normal(size=x.shape)).mean()

    with pad.Engine(workers):
        value = pad.data_parallel(loss, [w])(X, rng=np.random.default_rng(0))
    assert len(seen) == 1 and seen[0] is X
    np.testing.assert_allclose(value, loss(X, np.random.default_rng(0)).item())


def test_large_shards_overlap(monkeypatch):
    w, both, forward = pad.Parameter(1.0), threading.Barrier(2, timeout=60), Exp.forward
    monkeypatch.setattr(Exp, "forward", lambda *args: [both.wait(), forward(*args)][1])
    with pad.Engine(2):
        value = pad.data_parallel(lambda x: np.exp(w * x).mean(), [w], 2)(np.zeros((4, 1 << 16)))
    assert value == 1


def test_a_result_that_the_loss_keeps_is_whole_afterwards():
    w, kept = pad.Parameter(np.ones(3)), [np.zeros(X.shape)]

    def loss(x):
        kept.append((y := w * x + kept[-1]).detach())
        return y.mean()

    sharded = pad.data_parallel(loss, [w])
    sharded(X), sharded(X)
    np.testing.assert_array_equal([y.data for y in kept[1:]], [X, 2 * X])


def test_a_batch_may_have_a_gradient():
    w, x = pad.Parameter(np.arange(3.0)), pad.Tensor(X.T, requires_grad=True)
    pad.data_parallel(lambda x: (x.T @ w).sum() ** 2, [w], in_axes=-1)(x)
    np.testing.assert_allclose(x.grad.T, np.broadcast_to(2 * (X @ w.data).sum() * w.data, X.shape))


def test_a_checkpoint_still_drops_what_its_shards_saved():
    w, saved = pad.Parameter(np.ones(3)), []

    def block(x):
        inner = np.exp(w * x)
        saved.extend(weakref.ref(part._data) for part in inner.pieces.parts)
        return np.sin(inner)

    def loss(x):
        y = pad.checkpoint(block)(x)
        assert [reference() for reference in saved] == [None] * 4
        return y.sum()

    pad.data_parallel(loss, [w])(X)
    np.testing.assert_allclose(w.grad, (np.cos(np.exp(X)) * np.exp(X) * X).sum(axis=0))


def test_all_shards_see_one_set_of_weights():
    w = pad.Parameter(3.0)

    def loss(x):
        w.data = 100.0
        return w * w

    assert pad.data_parallel(loss, [w])(np.ones(4)) == 9
    assert w.grad == 6


def test_gradients_reach_a_graph_made_before_the_call():
    w = pad.Parameter(np.ones(3))
    pad.data_parallel(np.sum, [], reduction="sum")(X * w)
    np.testing.assert_allclose(w.grad, X.sum(axis=0))


@pytest.mark.parametrize(
    ("loss", "batch", "error", "message"),
    [
        (np.sum, (X, Y[1:]), ValueError, r"different lengths, \[10, 11\]"),
        (np.sum, (X[:0],), ValueError, "batch is empty"),
        (np.sum, (), ValueError, "batch is empty"),
        (np.sum, (X, 0.5), TypeError, "by keyword"),
        (lambda y: y[[0, 11], [0, 0]].sum(), (X,), IndexError, "11 is out of bounds"),
        (np.abs, (X,), TypeError, "one real number"),
        (lambda y: y.sum().item(), (X,), TypeError, "returned float"),
        (lambda y: y.sum() / (1 // (11 - len(y))), (X,), ZeroDivisionError, "zero"),
    ],
)
def test_a_bad_call_changes_no_gradient(loss, batch, error, message):
    w = pad.Parameter(1.0)
    with pytest.raises(error, match=message):
        pad.data_parallel(lambda x, *_: loss(x * w), [w])(*batch)
    assert w.grad is None


@pytest.mark.parametrize(
    "bad", [{"shards": 0}, {"shards": 1.5}, {"reduction": "max"}, {"parameters": 4}, {"loss": 1}]
)
def test_bad_settings(bad):
    with pytest.raises((ValueError, TypeError), match=f"data_parallel: {next(iter(bad))} must"):
        pad.data_parallel(**{"loss": np.sum, "parameters": [], **bad})


@pytest.mark.parametrize(
    ("in_axes", "error", "message"),
    [
        ("0", TypeError, "holds '0'"),
        ((0, True), TypeError, "holds True"),
        ((0,), ValueError, r"has \(0,\) where .* tuple of 2"),
        ((0, (0, 0)), ValueError, "have a ndarray"),
        ({"x": 0}, ValueError, "tuple of 2"),
        (2, ValueError, r"axis 2 of an array of shape \(11, 3\)"),
        ((0, 1), ValueError, r"different lengths, \[3, 11\]"),
        (None, ValueError, "batch is empty"),
    ],
)
def test_axes_that_do_not_fit(in_axes, error, message):
    with pytest.raises(error, match=message):
        pad.data_parallel(np.add, [], in_axes=in_axes)(X, Y)
