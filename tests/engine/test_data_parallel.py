import threading

import numpy as np
import pytest

import parallel_ad as pad
from parallel_ad.testing.cases import check_bits
from parallel_ad.transforms.data_parallel import in_shard_order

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


def test_each_shard_and_each_call_draws_its_own_mask():
    w, masks = pad.Parameter(1.0), set()

    def loss(x):
        masks.add(pad.nn.dropout(x).tobytes())
        return w * 1

    sharded = pad.data_parallel(loss, w, shards=3)
    sharded(np.ones((3, 99))), sharded(np.ones((3, 99)))
    assert len(masks) == 6


def test_shards_overlap_yet_their_updates_follow_shard_order():
    w, order, second_done = pad.Parameter(1.0), [], threading.Event()

    def loss(x):
        assert x[0] or second_done.wait(60)
        in_shard_order(lambda: order.append(x[0]))
        second_done.set()
        return w * 1

    with pad.Engine(2):
        pad.data_parallel(loss, [w])(np.arange(2))
    assert order == [0, 1]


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
        (np.abs, (X,), TypeError, "one real number"),
        (lambda y: y.sum().item(), (X,), TypeError, "returned float"),
        (lambda y: y.sum() / (1 // (3 - len(y))), (X,), ZeroDivisionError, "zero"),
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
