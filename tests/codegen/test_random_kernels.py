"""Random programs on arrays of all kinds of shapes, with all code generated, against eager."""

import numpy as np
import pytest

import parallel_ad as pad

SHAPES = [(3,), (7,), (2, 3), (6, 6), (37,), (5, 19), (301, 3), (70, 2, 3), (3, 130), (41, 53)]
SHAPES += [(17, 4, 21), (14, 15, 16), (20_001,), (190, 203), (4099, 2, 2), (9, 1, 1100)]


def shifted(x, y, axis, k):
    widths = [(k % 3, 2) if a == axis else (a % 2, 0) for a in range(x.ndim)]
    u = np.pad(x, widths)
    window = [slice(low, low + n) for (low, _), n in zip(widths, x.shape, strict=True)]
    window[axis] = slice(2, 2 + x.shape[axis])
    return u[tuple(window)] + u[tuple(slice(n) for n in x.shape)] * y


def interior(x, y, axis, k):
    z, inner = x.copy(), (slice(None),) * axis + (slice(1, None),)
    z[inner] = y[(slice(None),) * axis + (slice(None, -1),)] * 0.5
    z[..., 0] += 1
    return z


def restacked(x, y, axis, k):
    if x.shape[axis] > 6:
        return np.concatenate(np.split(x * y, [k % 5 + 1], axis)[::-1], axis)
    parts = [np.take(x, j, axis) * np.take(y, -j, axis) for j in range(x.shape[axis])]
    return np.stack(parts[::-1], axis)


def small_product(x, y, axis, k):
    if x.ndim == 1 or x.shape[-1] > 30:
        return x * np.sum(x * y, axis=-1, keepdims=True) / x.shape[-1]
    return x @ (x.mT @ y) / (x.shape[-1] * x.shape[-2])


def solved(x, y, axis, k):
    if x.ndim == 1 or x.shape[-1] > 6:
        return x - y
    a = y.mT @ y / y.shape[-2] + np.eye(x.shape[-1], dtype=x.dtype)
    scale = np.linalg.slogdet(a)[1] + np.linalg.det(a) + np.linalg.cholesky(a)[..., -1, 0]
    return (
        np.linalg.solve(a[..., ::-1, :], x.mT).mT
        + x @ np.linalg.inv(a) / (2 + scale**2)[..., None, None]
    )


def scanned(x, y, axis, k):
    def step(h, row):
        h = pad.cond(row.sum() > 0, lambda: np.tanh(h + row), lambda: h * np.cos(row))
        return h, h * row

    rows = np.moveaxis(x, axis, 0)
    if len(rows) > 80:
        return x * y
    return np.moveaxis(pad.scan(step, np.take(y, 0, axis), rows, reverse=k % 2)[1], 0, axis)


def iterated(x, y, axis, k):
    def body(state):
        return state[0] + 1, state[1] * 0.5 + np.sin(y) * state[1].mean()

    return pad.while_loop(lambda state: state[0] < k % 4, body, (0, x))[1]


STEPS = [
    lambda x, y, axis, k: x * y + 1,
    lambda x, y, axis, k: np.tanh(x) - np.exp(-y * y),
    lambda x, y, axis, k: np.where(x > 0.3, np.log1p(abs(y)), np.sin(x)),
    lambda x, y, axis, k: np.maximum(x, 0.1) ** 1.5 / (1 + y**2),
    lambda x, y, axis, k: x - y.mean(axis, keepdims=True),
    lambda x, y, axis, k: x - y.max(axis, keepdims=True) + x.min(),
    lambda x, y, axis, k: x / np.sqrt(1 + (y * y).mean(tuple(range(axis, x.ndim)), keepdims=True)),
    lambda x, y, axis, k: x - pad.special.logsumexp(y, axis=axis, keepdims=True) / 8,
    lambda x, y, axis, k: np.roll(x, k, axis) - y,
    lambda x, y, axis, k: np.flip(x, axis) * np.cos(y),
    lambda x, y, axis, k: (x.T * 2).reshape(x.shape) + y,
    lambda x, y, axis, k: (np.tanh(x).ravel() * y.ravel()).reshape(x.shape),
    lambda x, y, axis, k: np.take(x * y, np.arange(x.shape[axis]) * 3 % x.shape[axis], axis) + x,
    lambda x, y, axis, k: np.tanh(x[..., None] - y.ravel()[: 3 + k * 3]).mean(-1),
    lambda x, y, axis, k: x * (np.arange(x.shape[-1]) % 3 + (y > 0)).astype(x.dtype),
    lambda x, y, axis, k: np.arctan(x) + np.logaddexp(x, y),
    shifted,
    interior,
    restacked,
    small_product,
    solved,
    scanned,
    iterated,
]


def random_program(seed):
    rng = np.random.default_rng(seed)
    shape, dtype = SHAPES[seed % len(SHAPES)], np.float32 if rng.random() < 0.3 else np.float64
    choices = [rng.integers([len(STEPS), k + 2, k + 2, len(shape), 7]).tolist() for k in range(4)]

    def loss(x, y):
        values = [x, y]
        for step, first, second, axis, k in choices:
            values.append(STEPS[step](values[~min(first, 1)], values[~second], axis, k))
        return np.sin(values[-1] + values[-2]).sum(), values[-1]

    inputs = [rng.standard_normal(shape).astype(dtype) for _ in range(2)]
    inputs[1] = np.asfortranarray(inputs[1]) if rng.random() < 0.2 else inputs[1]
    return pad.value_and_grad(loss, (0, 1), has_aux=True), inputs


@pytest.mark.parametrize("seed", range(len(SHAPES)))
def test_generated_code_gives_what_eager_gives(seed, always):
    function, inputs = random_program(seed)
    compiled, results = pad.jit(function), []
    for workers in 1, 2, 5:
        with pad.Engine(workers):
            (value, aux), gradients = compiled(*inputs)
            results.append([value, aux, *gradients])
    (value, aux), gradients = function(*inputs)
    assert "fused(" in compiled.plan(*inputs)
    for expected, first, *others in zip([value, aux, *gradients], *results, strict=True):
        scale = (2e-4 if aux.dtype == np.float32 else 1e-11) * (1 + np.abs(expected).max())
        np.testing.assert_allclose(first, expected, atol=scale)
        for other in others:
            np.testing.assert_array_equal(other, first)
