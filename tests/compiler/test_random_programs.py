"""Random programs, compiled with each pass alone and with all, against eager."""

import numpy as np
import pytest

import parallel_ad as pad
from parallel_ad.compiler.buffers import passes, plan

nn = pad.nn


def assigned(x, y, w, b):
    z = x.copy()
    z[1::2] = y[1::2] * 2
    z[:, 0] += 1
    return z


def recurrence(x, y, w, b):
    state, states = y[0], []
    for row in x[:5]:
        state = np.tanh(w.T @ row + w @ state + nn.linear(row[None], w, b)[0])
        states.append(state)
    return np.concatenate([np.stack(states), x[5:]])


def heads(x, y, w, b):
    q, k = (z.reshape(2, len(x) // 2, 2, -1).swapaxes(1, 2) for z in (x, y))
    return nn.attention(q, k, k, causal=True).swapaxes(1, 2).reshape(x.shape)


STEPS = [
    lambda x, y, w, b: x + y,
    lambda x, y, w, b: x * np.tanh(y),
    lambda x, y, w, b: x / (2 + y * y) - b,
    lambda x, y, w, b: nn.linear(x, w, b),
    lambda x, y, w, b: x @ w.T + y,
    lambda x, y, w, b: (w @ x.T).T + y @ w,
    lambda x, y, w, b: nn.leaky_relu(nn.sigmoid(x) + 0.5, 0.1),
    lambda x, y, w, b: nn.softmax(x, axis=0) + nn.log_softmax(y),
    lambda x, y, w, b: nn.softmax((w @ x.T * 0.5).T),
    lambda x, y, w, b: nn.layer_norm(x, b, b, eps=0.1),
    lambda x, y, w, b: x - y.mean(axis=0) + y.mean(axis=1, keepdims=True) + x.mean(),
    lambda x, y, w, b: x + y.reshape(2, -1, 2, len(b) // 2).sum(axis=(0, 2)).mean(),
    lambda x, y, w, b: np.concatenate([x[:, 2:], y[::-1, :2]], axis=1),
    lambda x, y, w, b: np.where(np.arange(len(b)) % 2 == 0, x, y[0]),
    lambda x, y, w, b: x[np.arange(len(x)) // 2],
    lambda x, y, w, b: x.T.reshape(x.shape) * 0.5,
    lambda x, y, w, b: x @ (x.T @ y) / x.size,
    lambda x, y, w, b: np.outer(x @ b, b) * 0.1,
    lambda x, y, w, b: x[:, np.arange(len(b))[::-1] // 2] + y[np.arange(len(x)) // 3, -1, None],
    lambda x, y, w, b: x * np.exp(-((x[:, None, :3] - y[:100, :3]) ** 2).sum(-1)).mean(1)[:, None],
    lambda x, y, w, b: x + np.tanh(np.broadcast_to(b, x.shape)),
    lambda x, y, w, b: np.linalg.solve(w + 4 * np.eye(len(w)), x.T).T,
    assigned,
    recurrence,
    heads,
]
SHAPES = [(6, 4), (10, 26), (256, 64), (390, 50), (32, 272), (1024, 32), (1998, 22)]


def random_program(seed):
    rng = np.random.default_rng(seed)
    rows, width = SHAPES[seed % len(SHAPES)]
    choices = [(rng.integers(len(STEPS)), *rng.integers(min(k, 3) + 2, size=2)) for k in range(7)]

    def loss(p):
        values = [p["x"], p["y"]]
        for step, first, second in choices:
            values.append(STEPS[step](values[~first], values[~second], p["w"], p["b"]))
        return (values[-1] * values[-2]).mean() + np.tanh(values[-3]).sum(), values[-1].T

    def arguments():
        shapes = {"x": (rows, width), "y": (rows, width), "w": (width, width), "b": (width,)}
        scales = {"w": width**-0.5}
        return {k: rng.standard_normal(shape) * scales.get(k, 1) for k, shape in shapes.items()}

    return pad.value_and_grad(loss, has_aux=True), arguments


def flat(result):
    (value, aux), gradients = result
    return [value, aux, *gradients.values()]


def assert_matches_eager(seed, worker_counts):
    function, arguments = random_program(seed)
    compiled = pad.jit(function)
    compiled(arguments())
    fresh, results = arguments(), []
    for workers in worker_counts:
        with pad.Engine(workers):
            results.append(flat(compiled(fresh)))
    for expected, first, *others in zip(flat(function(fresh)), *results, strict=True):
        np.testing.assert_allclose(first, expected, atol=1e-10 * (1 + np.abs(expected).max()))
        for other in others:
            np.testing.assert_array_equal(other, first)


@pytest.mark.parametrize("seed", range(70))
def test_all_passes(seed, request):
    if seed % 4:
        request.getfixturevalue("no_generated_code")
    assert_matches_eager(seed, [1, 2, 3, 8])


@pytest.mark.parametrize(
    "only", [(), *((rewrite,) for rewrite in passes.EARLY_PASSES + passes.PASSES)]
)
def test_each_pass_alone(only, monkeypatch, no_generated_code):
    monkeypatch.setattr(plan, "EARLY_PASSES", ())
    monkeypatch.setattr(plan, "PASSES", only)
    for seed in range(100, 112):
        assert_matches_eager(seed, [1, 3])
