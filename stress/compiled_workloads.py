"""What sanitize.py runs: compiled functions that many threads call and share out."""

import contextlib
import random
from functools import partial

import numpy as np

import parallel_ad as pad
from parallel_ad.native import IS_BUILT
from parallel_ad.runtime import engine as engine_module
from parallel_ad.runtime.tasks import spread
from parallel_ad.testing import concurrently
from parallel_ad.testing.cases import Case, check_bits
from parallel_ad.testing.scenarios import SCENARIOS


class Checked(pad.Operation):
    """A call back into Python from the runner, which fails on request."""

    def forward(self, x, fail):
        if fail:
            raise ArithmeticError
        return x.copy()

    def backward(self, grad):
        return grad, None


def towers(weights, x, fail):
    def tower(w):
        hidden = pad.nn.layer_norm(np.tanh(pad.nn.linear(x, w, w[0])))
        return pad.nn.softmax(pad.nn.relu(hidden @ w.T)) * pad.nn.sigmoid(hidden)

    first, *others = map(tower, weights)
    return (sum(others, Checked.apply(first, fail)) ** 2).mean()


def solve(weights, x, fail):
    factors = [pad.linalg.lu_factor(w + 3 * np.eye(len(w), dtype=w.dtype)) for w in weights]
    return Checked.apply(sum(pad.linalg.lu_solve(lu, x.T) for lu in factors), fail).max()


def look_up(weights, x, fail):
    rows = np.arange(3 * len(x)) % len(weights[0]) - 1 + (fail * np.ones(1) * 1e9).astype(np.int64)
    picked = sum(w[rows] * w[:, rows].T * w[rows, rows, None] for w in weights)
    return ((picked[:, None, :3] - x[:, :3]) ** 2).mean()


def share_one_function(loss, rows, width, dtype):
    numbers = np.random.default_rng(rows)
    weights = list((numbers.standard_normal((4, width, width)) / width).astype(dtype))
    x = numbers.standard_normal((rows, width)).astype(dtype)
    gradient = pad.jit(pad.grad(loss))
    with pad.Engine(1):
        serial = gradient(weights, x, 0.0)

    def call(repeats):
        for _ in range(repeats):
            check_bits(gradient(weights, x, 0.0), serial, loss.__name__)
            with contextlib.suppress(ArithmeticError, IndexError):
                gradient(weights, x, 1.0)

    for workers, callers in (2, 1), (4, 2), (3, 4):
        with pad.Engine(workers):
            concurrently(*[partial(call, 2)] * callers, timeout=600)


def train_from_threads():
    """Steps that are shared out, and brief calls that read the weights meanwhile."""
    model = pad.nn.Sequential(pad.nn.Linear(16, 4200), pad.nn.ReLU(), pad.nn.Linear(4200, 4))
    optimizer, x = pad.optim.Adam(model.parameters()), np.ones((33, 16), np.float32)
    act = pad.no_grad()(pad.jit(model.forward))

    def step():
        pad.nn.cross_entropy(model(x), np.arange(33) % 4).backward()
        optimizer.step()

    def play(step):
        for _ in range(4):
            act(x[0]), step()

    for workers in 2, 5:
        with pad.Engine(workers):
            concurrently(*map(partial, [play] * 3, [step, *[pad.jit(step)] * 2]), timeout=600)


def share_pieces():
    """Kernels and a loop's steps in pieces, with sums into gradients that exist already."""
    rng = np.random.default_rng(0)
    filters, points = (pad.Parameter(rng.random(shape)) for shape in ((32, 32, 3, 3), (300, 8)))
    images, optimizer = rng.random((2, 32, 12, 12)), pad.optim.SGD([filters, points], lr=1e-9)

    def pull(x, _):
        gaps = x[:100, None] - x[:100]
        return x + np.exp(-gaps * gaps).sum() * 1e-6, None

    def step():
        pooled = pad.nn.max_pool2d(pad.nn.conv2d(images, filters, padding=1), 2)
        mixed = pad.nn.attention(*[pad.scan(pull, points, None, length=3)[0]] * 3)
        factor = np.linalg.cholesky(mixed[:140] @ mixed[:140].T + np.eye(140))
        (pooled.sum() + factor.sum()).backward()

    def play(step):
        step(), step(), optimizer.step(clip_norm=1.0)

    with pad.Engine(8):
        play(step)
        concurrently(*map(partial, [play] * 2, [step, pad.jit(step)]), timeout=600)


def nest_jobs():
    """Python's tasks within each other, and native tiles within those."""
    x = pad.Tensor(np.ones((600, 300)))

    def tree(depth):
        return sum(spread([partial(tree, depth - 1)] * 3)) if depth else (x + x).sum().item()

    with pad.Engine(4):
        assert concurrently(*[partial(tree, 2)] * 3, timeout=600) == [18 * x.size] * 3


def main():
    assert IS_BUILT, "The C extension did not load."
    # So that a small machine runs as many threads at once as the engines ask for.
    engine_module.available_cores = lambda: 8
    for workload in train_from_threads, share_pieces, nest_jobs:
        print(workload.__name__, flush=True)
        workload()
    for loss in towers, solve, look_up:
        # Odd sizes reach the ragged ends of the vector kernels.
        for shape in (1, 1, np.float32), (7, 19, np.float64), (131, 101, np.float32):
            print(loss.__name__, *shape[:2], flush=True)
            share_one_function(loss, *shape)
    for scenario in (scenario for scenario in SCENARIOS if scenario.compiled):
        print(scenario.name, flush=True)
        sizes = {"nodes": 10, "side": 97, "callers": 3, "repeats": 3}
        case = Case(random.Random(0), whole=scenario.whole, compiled=True, **sizes)
        with pad.Engine(4):
            scenario.run(case)


if __name__ == "__main__":
    main()
