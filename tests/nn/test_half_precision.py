import numpy as np
import pytest

import parallel_ad as pad
from parallel_ad import nn
from parallel_ad.kernels.attention import attend, attend_grad

LARGE = np.random.default_rng(0).normal(size=(2, 4, 256)) * 400
LAYERS = {
    "layer_norm": nn.layer_norm,
    "group_norm": lambda x: nn.group_norm(x, 2),
    "rms_norm": nn.rms_norm,
    "batch_norm": nn.BatchNorm1d(4, affine=False, track_running_stats=False),
    "instance_norm": nn.InstanceNorm1d(4),
    "avg_pool": lambda x: nn.avg_pool1d(abs(x), 256),
    "adaptive_avg_pool": nn.AdaptiveAvgPool1d(3),
    "attention": lambda x: nn.attention(x, x, x),
    "embedding_bag": lambda x: nn.embedding_bag([[0, 1] * 200], abs(x[0])),
}


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_sums_and_squares_beyond_float16_leave_results_that_fit_right(name, compiled):
    def both(x):
        y, pullback = pad.vjp(LAYERS[name], x)
        return y, pullback(np.cos(np.arange(y.size)).reshape(y.shape).astype(y.dtype))[0]

    halves = LARGE.astype(np.float16)
    found = (pad.jit(both) if compiled else both)(halves)
    for got, expected in zip(found, both(halves.astype(float)), strict=True):
        assert got.dtype == np.float16
        np.testing.assert_allclose(got, expected, atol=3e-3 * np.abs(expected).max())


def test_attention_in_numpy_has_no_cancellation_where_one_key_takes_all(monkeypatch):
    for kernel in attend, attend_grad:
        monkeypatch.setattr(kernel, "ufunc", None)
    test_sums_and_squares_beyond_float16_leave_results_that_fit_right("attention", False)


def test_softmax_over_more_classes_than_float16_counts():
    logits = np.zeros(70_000, np.float16)
    np.testing.assert_allclose(nn.softmax(logits), 1 / 70_000, rtol=5e-3)
    np.testing.assert_allclose(nn.log_softmax(logits), -np.log(70_000), rtol=1e-3)


@pytest.mark.parametrize("need_weights", [False, True])
def test_multihead_attention_with_scores_beyond_float16(need_weights):
    x = LARGE[..., :8].astype(np.float16)
    halves, wide = (nn.MultiheadAttention(8, 2, dtype=dtype) for dtype in (np.float16, float))
    for ours, theirs in zip(halves.parameters(), wide.parameters(), strict=True):
        theirs.data = ours.data.astype(float)
    found, expected = (layer(x, x, x, need_weights=need_weights)[0] for layer in (halves, wide))
    assert found.dtype == np.float16
    np.testing.assert_allclose(found.data, expected.data, atol=3e-3 * np.abs(expected.data).max())


@pytest.mark.parametrize("kind", [nn.BatchNorm1d, nn.InstanceNorm1d])
def test_running_statistics_are_used_until_they_overflow(kind):
    half, full = (kind(4, track_running_stats=True, dtype=d) for d in (np.float16, float))
    x = LARGE.astype(np.float16)
    half(x), full(x)
    np.testing.assert_allclose(half.eval()(x).tolist(), full.eval()(x).tolist(), atol=0.02)
    with np.errstate(over="ignore"):
        half.train()(x * 4)
    with pytest.raises(OverflowError, match="overflowed float16"):
        half.eval()(x)
