"""Losses of every kind, for threads and for ranks. Each takes `(x, y, mask)` and a `Model`."""

import numpy as np
from numpy.testing import assert_allclose

import parallel_ad as pad
from parallel_ad import nn

WEIGHT = np.array([0.2, 0.0, 3.0, 1.0])


def batch(samples, seed=0):
    rng = np.random.default_rng(seed)
    labels = np.where(rng.random((samples, 6)) < 0.4, -100, rng.integers(0, 4, (samples, 6)))
    labels[1:3] = -100  # All of a shard.
    labels[0, 0] = 2
    return rng.standard_normal((samples, 6, 3)), labels, (labels >= 0).astype(float)


class Model(nn.Module):
    def __init__(self):
        pad.seed(0)
        self.w = nn.Parameter(np.random.default_rng(1).standard_normal((3, 4)))
        self.lstm, self.gru = (
            nn.LSTM(3, 4, dtype=float),
            nn.GRU(3, 4, batch_first=True, dtype=float),
        )
        self.attention = nn.MultiheadAttention(4, 2, dtype=float)
        self.encoder = nn.TransformerEncoderLayer(4, 2, 8, 0.25, batch_first=True, dtype=float)
        self.conv, self.wide = (
            nn.Conv1d(6, 4, 2, padding=1, dtype=float),
            nn.Linear(3, 130, dtype=float),
        )
        self.norm, self.groups = nn.BatchNorm1d(4, dtype=float), nn.GroupNorm(2, 4, dtype=float)
        self.table, self.rows = (nn.Embedding(4, 4, sparse=flag, dtype=float) for flag in (0, 1))


class Centred(pad.Operation):
    def forward(self, x):
        return x - x.mean(axis=0)

    def backward(self, grad):
        return grad - grad.mean(axis=0)


def tokens(z, y, *weight, **options):
    return nn.cross_entropy(z.reshape(-1, z.shape[-1]), y.reshape(-1), *weight, **options)


def dice(x, y, mask, m):
    p = nn.sigmoid((x @ m.w)[..., 0])
    return 1 - 2 * (p * mask).sum() / (p.sum() + mask.sum())


def recurrence(x, y, mask, m):
    def step(h, row):
        return (h := np.tanh(0.5 * h + row @ m.w)), h * h

    last, squares = pad.scan(step, np.zeros((len(x), 4)), x.swapaxes(0, 1))
    return last.mean() + squares.sum()


def running_total(x, y, mask, m):
    def step(total, z):
        return total + (z * z).mean(), None

    return pad.scan(step, 0.0, (x @ m.w).swapaxes(0, 1))[0]


def contrastive(x, y, mask, m):
    return nn.cross_entropy((x[:, 0] @ m.w) @ (x[:, 1] @ m.w).T, np.arange(len(x)))


def assigning(x, y, mask, m):
    z = x @ m.w
    column, first = z[:, 1], z[0]
    z[:, 1, :2] = 0.5
    z *= z
    column += 1
    return (z * z).mean() + (column * z[:, 0]).sum() + first.sum()


def in_place(x, y, mask, m):
    z, into = x @ m.w, np.zeros_like(m.w, shape=(len(x), 2, 4))
    row = z[:, 1]
    z += np.tanh(z)
    z[..., :2] = 0.5
    into[:, 1] = row.copy()
    return (z * z).mean() + np.sin(into).sum()


def reshaped_after_a_join(x, y, mask, m):
    if len(x) < 6:  # Some rank may have one sample.
        return (x @ m.w).sum()
    z = (x @ m.w).swapaxes(0, 1)
    first, copy = z[:, 0], z.reshape(-1)
    copy += 1
    return (z * z).mean() + first.sum()


def with_memory(x, y, mask, m):
    memory = x @ m.w

    def step(h, _):
        return np.tanh(h + (memory.detach() * memory * h[:, None]).sum(1)), None

    return pad.scan(step, memory[:, 0], length=3)[0].mean()


def doubling(x, y, mask, m):
    state = pad.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, np.sin(2 * s[1])), (0, x @ m.w))
    return state[1].mean()


#: They need nothing of other shards but sums.
APART = {
    "masked mean": lambda x, y, mask, m: ((x @ m.w) ** 2 * mask[..., None]).sum() / mask.sum(),
    "sum and regulariser": lambda x, y, mask, m: np.tanh(x @ m.w).sum() + (m.w * m.w).sum(),
    "over len": lambda x, y, mask, m: np.tanh(x @ m.w).sum() / len(x) / x.shape[0],
    "rmse": lambda x, y, mask, m: np.sqrt(((x @ m.w) ** 2).mean()),
    "dice": dice,
    "variance": lambda x, y, mask, m: np.tanh(x @ m.w).var(axis=0).sum(),
    "covariance": lambda x, y, mask, m: (((z := x[:, 0] @ m.w).T @ z) ** 2).sum(),
    "ignored": lambda x, y, mask, m: tokens(x @ m.w, y),
    "weighted": lambda x, y, mask, m: tokens(x @ m.w, y, WEIGHT, label_smoothing=0.1) ** 2,
    "classes second": lambda x, y, mask, m: nn.cross_entropy((x @ m.w).swapaxes(1, 2), y, WEIGHT),
    "many classes": lambda x, y, mask, m: tokens(m.wide(x), y),
    "by position": lambda x, y, mask, m: ((x @ m.w).sum((1, 2)) * np.arange(len(x))).sum(),
    "flattened first": lambda x, y, mask, m: np.tanh(x.reshape(-1, 3) / 2 @ m.w).mean(),
    "lstm": lambda x, y, mask, m: tokens(m.lstm(x.swapaxes(0, 1))[0] @ m.w.T @ m.w, y.T),
    "gru": lambda x, y, mask, m: (m.gru(x)[1] ** 2).mean(),
    "transformer": lambda x, y, mask, m: tokens(m.encoder(x @ m.w), y),
    "convolution": lambda x, y, mask, m: nn.max_pool1d(m.groups(m.conv(x)), 2).std(),
    "batch norm": lambda x, y, mask, m: np.tanh(m.norm(m.conv(x)) + 1).mean(),
    "embeddings": lambda x, y, mask, m: np.tanh(m.table(y % 4) * m.rows(y % 3)).mean(),
    "indexed table": lambda x, y, mask, m: np.tanh(m.w[y % 3][:, ::2, [0, 0, 3]]).mean(),
    "dropout": lambda x, y, mask, m: (nn.dropout(x @ m.w, 0.3) ** 2).mean(),
    "detached": lambda x, y, mask, m: ((z := x @ m.w) * (z > 0) / z.detach().std()).mean(),
    "stacked": lambda x, y, mask, m: (
        np.stack([np.concatenate([x @ m.w, x], -1)] * 2).prod(-1).sum()
    ),
    "checkpoint": lambda x, y, mask, m: tokens(pad.checkpoint(lambda x: np.tanh(x @ m.w))(x), y),
    "checkpointed loss": lambda x, y, mask, m: pad.checkpoint(dice)(x, y, mask, m),
    "in place": in_place,
    "scan": recurrence,
    "scan with a constant": with_memory,
    "while": doubling,
    "cond": lambda x, y, mask, m: pad.cond(m.w.sum() > 0, np.sin, np.cos, x @ m.w).mean(),
    "picked": lambda x, y, mask, m: (x[:, 0] @ m.w)[np.arange(len(x)), y[:, 0] % 4].mean(),
    "picked along": lambda x, y, mask, m: np.take_along_axis(x @ m.w, y[..., None] % 4, 2).std(),
    "picked from others": lambda x, y, mask, m: np.tanh((x @ m.w)[[-1, 0, 0], :, [1, 2, 2]]).sum(),
    "picked when flat": lambda x, y, mask, m: np.tanh(
        (x @ m.w).swapaxes(0, 1).reshape(-1, 4)[np.arange(y.size), y.ravel() % 4]
    ).sum(),
    "padded": lambda x, y, mask, m: np.cos(np.pad(x @ m.w, [(0, 0), (1, 2), (0, 1)]) + 1).mean(),
    "vmap": lambda x, y, mask, m: pad.vmap(lambda z: np.tanh(z).std())(x @ m.w).mean(),
}
MIXING = {
    "steps of an lstm": lambda x, y, mask, m: (m.lstm(x)[0] ** 2).mean(),
    "attention": lambda x, y, mask, m: (m.attention(*[x @ m.w] * 3)[0] ** 2).mean(),
    "contrastive": contrastive,
    "cumsum": lambda x, y, mask, m: (np.cumsum(x @ m.w, axis=0) ** 2).mean(),
    "hardest": lambda x, y, mask, m: np.sort((x @ m.w).sum((1, 2)))[-2:].sum(),
    "max": lambda x, y, mask, m: (x @ m.w).max() + (x @ m.w).argmax(),
    "softmax": lambda x, y, mask, m: (nn.softmax(x @ m.w, 0) ** 2).sum(),
    "neighbours": lambda x, y, mask, m: (((z := x @ m.w)[1:] - z[:-1]) * z[::-1][1:]).mean(),
    "shuffled": lambda x, y, mask, m: ((x @ m.w)[np.arange(len(x))[::-1]] * x[..., :1]).mean(),
    "reshaped after a join": reshaped_after_a_join,
    "own operation": lambda x, y, mask, m: (Centred.apply(x @ m.w) ** 3).mean(),
    "scan over samples": lambda x, y, mask, m: pad.scan(
        lambda h, z: (np.tanh(h + z), None), np.zeros((6, 4)), x @ m.w
    )[0].sum(),
    "running total": running_total,
    "gradient penalty": lambda x, y, mask, m: (
        pad.grad(lambda z: np.tanh(z * z.mean()).sum())(x @ m.w) ** 2
    ).mean(),
    "assigning": assigning,
    "compiled part": lambda x, y, mask, m: (COMPILED(x @ m.w) * x[..., :1]).sum(),
}
COMPILED = pad.jit(lambda z: np.tanh(z) / z.std())
#: They look at values in Python.
BY_VALUE = {
    "selected": lambda x, y, mask, m: nn.cross_entropy((x @ m.w)[y >= 0], y[y >= 0]),
    "branch": lambda x, y, mask, m: (z := x @ m.w).sum() ** (2 if z.mean() > 0 else 3),
    "item": lambda x, y, mask, m: (z := x @ m.w).sum() / (z * z).sum().item() / z.data.max(),
    "counted": lambda x, y, mask, m: (x @ m.w).sum() / np.bincount(y[y >= 0]).max(),
    "sample by sample": lambda x, y, mask, m: sum(map(tokens, x @ m.w, y)) / len(x),
}
LOSSES = APART | MIXING | BY_VALUE


def plain(function):
    return function


WAYS = {
    "eager": (plain, plain),
    "compiled loss": (pad.jit, plain),
    "compiled step": (plain, pad.jit),
}


def assert_like_unsharded(name, shard, inner=plain, outer=plain, sizes=(9, 9, 9)):
    """`shard(loss, parameters)` makes the function under test."""
    model, reference = Model(), Model()
    sharded = outer(shard(inner(lambda *arrays: LOSSES[name](*arrays, model)), model.parameters()))
    for seed, samples in enumerate(sizes):
        pad.seed(seed)
        value = sharded(*batch(samples, seed))
        pad.seed(seed)
        (expected := LOSSES[name](*batch(samples, seed), reference)).backward()
        assert_allclose(value, expected.item(), rtol=1e-10, err_msg=name)
        for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
            assert type(ours.grad) is type(theirs.grad), name
            if ours.grad is not None:
                assert_allclose(ours.grad, theirs.grad, rtol=1e-9, atol=1e-11, err_msg=name)
        assert_allclose(model.norm.running_var.data, reference.norm.running_var.data)
