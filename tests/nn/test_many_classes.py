"""Cross-entropy over so many classes that only the labels are looked up."""

import numpy as np
import pytest

import parallel_ad as pad
from parallel_ad import nn


def plain_cross_entropy(x, labels):
    return -(nn.log_softmax(x) * (labels[:, None] == np.arange(x.shape[1]))).sum()


def many_classes(rows, dtype=np.float64):
    rng = np.random.default_rng(0)
    return rng.standard_normal((rows, 131)).astype(dtype), rng.integers(131, size=rows)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_many_classes_store_no_log_probabilities(dtype):
    x, labels = many_classes(900, dtype)
    run = pad.grad(lambda x, labels: nn.cross_entropy(x, labels, reduction="sum"))
    expected = pad.grad(plain_cross_entropy)(x.astype(float), labels)
    for logits in x, np.asfortranarray(x):
        for found in run(logits, labels), pad.jit(run)(logits, labels.astype(np.uint8)):
            np.testing.assert_allclose(found, expected, atol=4 * np.finfo(dtype).eps)
    assert "LogSoftmax" not in pad.jit(run).graph(x, labels)


def test_many_classes_under_transforms():
    x, labels = many_classes(2)
    pad.testing.check_grads(lambda x: nn.cross_entropy(x, labels) ** 2, [x], 2)
    each = pad.vmap(pad.grad(nn.cross_entropy))(x, labels)
    np.testing.assert_allclose(each, pad.grad(plain_cross_entropy)(x, labels), atol=1e-15)


def test_many_classes_with_confident_masked_and_ignored_rows():
    x, labels = np.zeros((4, 200), np.float32), np.array([3, 3, -100, 3])
    x[0, 3], x[1, 100:], x[2], x[3, 3] = 30, -np.inf, np.nan, -1e4
    losses = nn.cross_entropy(x, labels, reduction="none")
    tiny = 199 * np.exp(-30)
    np.testing.assert_allclose(losses, [tiny, np.log(100), 0, 1e4 + np.log(199)], rtol=1e-5)
    slopes = pad.grad(lambda x: nn.cross_entropy(x, labels, reduction="sum"))(x)
    np.testing.assert_allclose(slopes[:, 3], [-tiny, -0.99, 0, -1], rtol=1e-5)
    assert not slopes[2].any()
    assert not slopes[1, 100:].any()
