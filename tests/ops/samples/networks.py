import numpy as np
from ops.records import bools, call, over_axes, real, record
from scipy import special

from parallel_ad import nn


def layer_norm(x, weight=1, bias=0, eps=1e-5):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + eps) * weight + bias


def attention(q, k, v, mask=None, causal=False):
    scores = q @ k.mT / q.shape[-1] ** 0.5
    seen = np.tri(*scores.shape[-2:], dtype=bool) | (not causal)
    if mask is not None:
        scores, seen = (scores, seen & mask) if mask.dtype == bool else (scores + mask, seen)
    weights = np.exp(scores) * seen
    return weights / np.maximum(weights.sum(-1, keepdims=True), 1e-30) @ v


record(nn.sigmoid, call(real(2, 3)), reference=lambda x: 1 / (1 + np.exp(-x)), complex=True)
record(nn.relu, call(real(2, 3)), call(real()), reference=lambda x: np.maximum(x, 0))
record(
    nn.leaky_relu,
    *(call(real(2, 3), slope) for slope in (0.01, -0.5, 2, real())),
    reference=lambda x, slope: np.where(x > 0, x, slope * x),
)
for ours, theirs in ((nn.softmax, special.softmax), (nn.log_softmax, special.log_softmax)):
    record(
        ours,
        *(call(real(2, 3, 4), axis=axis) for axis in (-1, 0, (0, 2), None)),
        reference=theirs,
        varied=over_axes(keepdims=False),
    )
record(
    nn.layer_norm,
    call(real(2, 3, 4), real(4), real(4)),
    call(real(5), eps=0.1),
    reference=layer_norm,
)
record(
    nn.linear,
    call(real(4, 3), real(3, 2), real(2)),
    call(real(2, 4, 3), real(3, 2), real(2), alpha=0.5),
    call(real(3), real(3, 4), alpha=real()),
    call(real(4, 3), real(3, 2), real(4, 1)),
    call(real(0, 3), real(3, 2), real(2)),
    reference=lambda x, w, b=0, alpha=1: alpha * (x @ w) + b,
    complex=True,
)
record(
    nn.attention,
    call(real(2, 3, 4), real(2, 5, 4), real(2, 5, 2)),
    call(real(2, 3, 4), real(3, 4), real(3, 2), causal=True),
    call(real(4, 2), real(2, 2), real(2, 3), bools(4, 2)),
    call(real(2, 3, 2), real(2, 3, 2), real(2, 3, 2), real(3, 3), True),
    reference=attention,
)
