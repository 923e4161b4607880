"""What the ranks of test_ranks.py run: `ranks.py scenario [argument]`."""

import os
import signal
import sys
import threading
import time
from functools import partial
from pathlib import Path

import numpy as np

import parallel_ad as pad
from parallel_ad import distributed
from parallel_ad.distributed import exchange, world

RANK, SIZE = distributed.rank(), distributed.size()


def train(reduction, wrap, shards):
    """Ranks start apart, and batches have from one row to more than the ranks can share evenly."""
    rng = np.random.default_rng(RANK)
    w, b, unused = (pad.Parameter(rng.standard_normal(shape)) for shape in [(3, 2), (), 4])
    optimizer = pad.optim.SGD([w, b, unused], 0.01, momentum=0.9, weight_decay=0.1)

    def loss(x, y, *, power):
        return getattr(np, reduction)((np.tanh(x @ w + b) - y) ** power)

    backward = distributed.data_parallel(loss, [w, b, unused], shards, reduction)

    @wrap
    def step(x, y):
        first = backward(x, y, power=2)
        second = backward(x, -y, power=4)
        optimizer.step()
        return first + second

    data = np.random.default_rng(0)
    losses = [step(data.random((rows, 3)), data.random((rows, 2))) for rows in (7, 2, 1, 7, 1)]
    return {"w": w, "b": b, "unused": unused, "losses": np.array(losses)}


def classify(wrap):
    """Steps come first, labels are ignored or weighted, and a rank may have none or no sample."""
    data = np.random.default_rng(0)
    w = pad.Parameter(data.standard_normal((3, 4)))

    def loss(x, y, weight):
        z = (x @ w).reshape(-1, 4)
        terms = pad.nn.cross_entropy(z, y.ravel()), pad.nn.cross_entropy(-z, y.ravel(), weight)
        return terms[0] + w[0, 0] * terms[1] + (w * w).sum()

    backward = wrap(distributed.data_parallel(loss, [w], 2, in_axes=(1, 1, None)))
    for samples in 7, 2, 7:
        y = np.where(data.random((5, samples)) < 0.3, -100, data.integers(0, 4, (5, samples)))
        y[:, : samples // 2] = -100
        batch = data.random((5, samples, 3)), y, data.random(4)
        (whole := loss(*batch)).backward()
        expected, w.grad = w.grad, None
        np.testing.assert_allclose(backward(*batch), whole.item(), rtol=1e-12)
        np.testing.assert_allclose(w.grad, expected, atol=1e-13)
        w.grad = None


def embed(wrap):
    """One table has only rows, one is also used whole, and one becomes a table at its first use."""
    data = np.random.default_rng(0)
    table, tied = (pad.nn.Embedding(50, 3, sparse=True, dtype=float) for _ in "ab")
    weights = [table.weight, tied.weight, pad.Parameter(data.random((50, 3)))]

    def loss(rows):
        found = table(rows) * tied(rows) * pad.nn.embedding(rows, weights[2], sparse=True)
        return np.tanh(found @ tied.weight.T).mean()

    backward = wrap(distributed.data_parallel(loss, weights, 2))
    for samples in 5, 1:
        rows = data.integers(50, size=(samples, 2))
        backward(rows)
        found = [weight.grad for weight in weights]
        for weight in weights:
            weight.grad = None
        loss(rows).backward()
        for weight, gradient in zip(weights, found, strict=True):
            assert type(gradient) is type(weight.grad)
            np.testing.assert_allclose(gradient, weight.grad, atol=1e-15)
            weight.grad = None
        np.testing.assert_array_equal(found[0].rows, np.unique(rows))


def overlap(wrap):
    """Each rank stops in mid-pass until the sum of its last layer's gradient has come back."""
    layers, sent = [pad.Parameter(np.eye(3)) for _ in range(3)], []
    job = world.current_world()
    start_sum = job.start_sum

    class Midway(pad.Operation):
        def forward(self, x):
            return x.copy()

        def backward(self, grad):
            deadline = time.monotonic() + 20
            while not (sent and np.allclose(sent[0], SIZE / 2 + 0.5)):
                assert time.monotonic() < deadline, "No sum arrived during the pass."
                time.sleep(0.001)
            return grad

    def loss(x):
        return (layers[2] @ (layers[1] @ (Midway.apply(layers[0]) @ x.T))).sum() / len(x)

    backward = wrap(distributed.data_parallel(loss, layers))
    hooked = []
    layers[2].register_hook(hooked.append)
    job.start_sum = lambda values, attended: sent.append(values) or start_sum(values, attended)
    backward(np.arange(1.0, SIZE + 1)[:, np.newaxis] * np.ones(3))
    del job.start_sum
    np.testing.assert_allclose([*(w.grad for w in layers), *hooked], SIZE / 2 + 0.5)
    assert (len(sent), len(hooked)) == (3, 1)

    layers[0].grad = np.full((3, 3), float(RANK))
    backward(np.zeros((SIZE, 3)))
    np.testing.assert_allclose(layers[0].grad, (SIZE - 1) / 2)


def training(folder, mode):
    pad.set_workers(2)
    wrap = pad.jit if mode == "jit" else lambda step: step
    exchange.BUCKET_BYTES = 40
    classify(wrap)
    embed(wrap)
    if SIZE > 1:
        overlap(wrap)
    for reduction, shards in [("mean", 1), ("sum", 2)]:
        results = train(reduction, wrap, shards)
        pad.save(f"{folder}/{reduction}-{RANK}-of-{SIZE}", results)


def limit_messages(limit):
    """Stands for the most that a count of MPI's can hold."""
    world._MESSAGE_BYTES, requests = limit, world.current_world()._requests
    start = requests.start

    def checked(call, *arguments):
        arrays = [x for x in pad.trees.flatten(arguments)[0] if isinstance(x, np.ndarray)]
        assert max(x.nbytes for x in arrays) <= limit
        return start(call, *arguments)

    requests.start = checked


def losses(way):
    sys.path.insert(0, str(Path(__file__).parents[1]))
    from sharding.sharded_losses import LOSSES, WAYS, assert_like_unsharded

    pad.set_workers(2)
    shard = partial(distributed.data_parallel, shards=2)
    for name in LOSSES:
        if way == "eager":
            assert_like_unsharded(name, shard, sizes=(13, 2))
        else:
            assert_like_unsharded(name, shard, *WAYS[way])


def agreement(mode):
    """Whatever would part the ranks raises on all of them, and they can then go on."""
    wrap = pad.jit if mode == "jit" else lambda step: step
    raises, x = np.testing.assert_raises_regex, np.arange(4.0)
    w, unlisted, twin, own = (
        pad.Parameter([value]) for value in (1.0 + RANK, 2.0, 2.0, 1.0 * RANK)
    )
    buffer = pad.nn.Buffer(np.array([1.0 * RANK]))

    def with_factor(factor):
        return wrap(distributed.data_parallel(lambda x: (w * x * factor).mean(), [w]))

    for factor in own, buffer:
        with raises(ValueError, "not among its parameters, and differs on ranks 0 and 1"):
            with_factor(factor)(x)
    with raises(ValueError, "used different Parameters"):
        with_factor([unlisted, twin][RANK])(x)
    backward = with_factor(unlisted)
    with raises(ValueError, "rank 1 was given another batch"):
        backward(x + RANK)
    w.data = [1.0 + RANK]
    with raises(ValueError, r"parameters\[0\] of rank 1 is not rank 0's"):
        backward(x)
    with raises(ValueError, r"average_gradients: parameters\[1\] of rank 1"):
        distributed.average_gradients([twin, w])
    w.data = [1.0]
    norm = pad.nn.BatchNorm1d(1, affine=False)
    norm.running_mean.data = np.full(1, RANK, np.float32)
    for inner in pad.jit, lambda loss: loss:
        normalized = inner(lambda x: norm(w * x[:, None]).sum())
        with raises(ValueError, "a Buffer of shape"):
            wrap(distributed.data_parallel(normalized, [w]))(x)
    each = pad.nn.InstanceNorm1d(1, track_running_stats=True).eval()
    each.running_mean.data = np.full(1, RANK, np.float32)
    with raises(ValueError, "a Buffer of shape"):
        wrap(distributed.data_parallel(lambda x: each(w * x[:, None, None]).sum(), [w]))(x)
    if mode == "eager":
        table = pad.Parameter(np.ones((3, 1)))
        lookup = distributed.data_parallel(lambda rows: table[rows].sum(), [table])
        with raises(*[(RuntimeError, "Rank 1 raised an error"), (IndexError, "7")][RANK]):
            lookup(np.array([0, 1, 2, 7]))
        assert table.grad is None
    wide, images = pad.Parameter(np.ones((300, 200))), np.ones((4, 300))
    product = wrap(distributed.data_parallel(lambda x: (x @ wide).sum(), [wide]))
    images[2, 171] += RANK
    with raises(ValueError, "rank 1 was given another batch"):
        product(images)
    wide.data[123, 45] += 0.1 * RANK
    with raises(ValueError, r"parameters\[0\] of rank 1 is not rank 0's"):
        product(np.ones((4, 300)))

    def assigning(x):
        z = w * x
        z.reshape(-1)[0] = 0
        return z.sum()

    with raises(ValueError, "a rank has one sample"):
        wrap(distributed.data_parallel(assigning, [w]))(np.ones((3, 2)))
    twice = distributed.data_parallel(lambda x: (w * x).sum().backward() or w.sum(), [w])
    with raises(pad.GraphError, "cannot call backward"):
        wrap(twice)(x)
    assert [p.grad for p in (w, unlisted, twin, own)] == [None] * 4
    assert (backward(x), w.grad, unlisted.grad) == (3, 3, 1.5)


def collectives(folder):
    equal = np.testing.assert_array_equal
    exchange.BUCKET_BYTES = 64
    limit_messages(24)
    kinds = [((3, 5), "f4"), ((), "f8"), ((2,), "c16"), ((40,), "f4"), ((0,), "f4"), ((3,), "f2")]
    weights = [pad.Parameter(np.zeros(shape, dtype)) for shape, dtype in kinds]
    patterns = [np.arange(w.size, dtype=w.dtype).reshape(w.shape[::-1]).T for w in weights]
    some, unused = pad.Parameter(0.0), pad.Parameter(0.0)
    for w, pattern in zip(weights, patterns, strict=True):
        w.grad = pattern * [4, 8, np.nan][RANK]
    some.grad = 8.0 if RANK == 0 else None
    distributed.average_gradients([*weights, some, unused], weight=[1, 3, 0][RANK])
    for w, pattern in zip(weights, patterns, strict=True):
        equal(w.grad, np.asarray(pattern * 7), strict=True)
    assert (some.grad, unused.grad) == (2.0, None)

    rows, mixed = (pad.Parameter(np.zeros((size, 1), "f2")) for size in (10**7, 3))
    rows.grad = pad.SparseGradient([5, 9 + RANK], [[4.0], [8.0]], rows.shape) if RANK else None
    mixed.grad = pad.SparseGradient([1], [[4.0]], (3, 1)) if RANK else np.full((3, 1), 4)
    distributed.average_gradients([rows, mixed], weight=[2, 1, 1][RANK])
    equal([rows.grad.rows, rows.grad.values[:, 0]], [[5, 10, 11], [2, 2, 2]])
    equal(mixed.grad, np.array([[2], [4], [2]], "f2"), strict=True)

    equal(distributed.mean([RANK, 1], weight=[1, 1, 2][RANK]), [1.25, 1])
    with np.testing.assert_raises_regex(ValueError, "weight of 0"):
        distributed.mean(1.0, weight=0)

    pad.seed(RANK)
    model, data = pad.nn.Linear(2, 3), np.random.default_rng(RANK)
    model.register_buffer("seen", RANK)
    optimizer = pad.optim.Adam(model.parameters(), lr=0.1 + RANK)
    schedule = pad.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    if RANK == 0:
        model(np.ones(2, np.float32)).sum().backward()
        optimizer.step()
        schedule.step()
    run = {"optimizer": optimizer, "scheduler": schedule, "generators": {"data": data}}
    assert distributed.broadcast(model, **run, metadata={"from": RANK}) == {"from": 0}
    pad.save_checkpoint(f"{folder}/state-{RANK}", model, **run)

    pad.save(f"{folder}/own-{RANK}", {"workers": pad.get_workers()})
    distributed.barrier()


def failure(how):
    w = pad.Parameter(np.zeros(3 if RANK and how in ("shapes", "model") else 2))
    if how == "model":
        distributed.broadcast([w])
    if how in ("hang", "stall"):
        distributed.barrier()
        distributed.init(timeout=0.5)
    if RANK == 1:
        if how == "hang":
            threading.Event().wait()
        if how == "stall":
            world.current_world().total = lambda _: threading.Event().wait()
        if how == "exception":
            raise KeyError("the cause")
        if how == "thread":
            threading.Thread(target=lambda: {}["the cause"]).start()
            threading.Event().wait()
        if how == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if how in ("exit", "return"):
            sys.exit(3 if how == "exit" else 0)
        if how == "order":
            distributed.barrier()
    distributed.average_gradients([w])
    print("went on")


globals()[sys.argv[1]](*sys.argv[2:])
