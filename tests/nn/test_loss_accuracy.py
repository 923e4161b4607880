"""Losses on confident logits, and on NaNs that they are told to ignore."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import parallel_ad as pad
from parallel_ad import nn

pytestmark = pytest.mark.parametrize("wrap", [lambda f: f, pad.jit], ids=["eager", "jit"])
MARGINS = [(np.float32, 12), (np.float32, 40), (np.float64, 25), (np.float64, 80)]


@pytest.mark.parametrize(("dtype", "margin"), MARGINS)
def test_confident_binary_logits(wrap, dtype, margin):
    x, target = np.array([-margin, margin], dtype), np.array([0, 1], dtype)
    tail = np.exp(-float(margin))
    value, slope = wrap(pad.value_and_grad(nn.binary_cross_entropy_with_logits))(x, target)
    assert_allclose(value, np.log1p(tail), rtol=1e-5)
    assert_allclose(slope, np.array([0.5, -0.5]) * tail / (1 + tail), rtol=1e-5)
    through_sigmoid = pad.value_and_grad(lambda x, y: nn.binary_cross_entropy(nn.sigmoid(x), y))
    found = wrap(through_sigmoid)(x[:1], target[:1])
    assert_allclose([found[0], found[1][0]], [value, 2 * slope[0]], rtol=1e-5)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize(
    "settings", [{}, {"reduction": "none"}, {"label_smoothing": 0.1, "weight": np.arange(1.0, 4)}]
)
def test_a_row_whose_label_is_ignored_may_hold_anything(wrap, settings, bad):
    x, labels = np.array([[1.0, 2, 3], [0, 0, 0], [2, 0, 1]]), np.array([2, -100, 0])
    run = wrap(pad.value_and_grad(lambda x: nn.cross_entropy(x, labels, **settings).sum()))
    expected = run(x)
    x[1, :2] = bad
    for found, clean in zip(run(x), expected, strict=True):
        assert_array_equal(found, clean)


@pytest.mark.parametrize("loss", [nn.binary_cross_entropy, nn.binary_cross_entropy_with_logits])
def test_a_nan_of_weight_zero_stays_out(wrap, loss):
    run, weight = wrap(pad.value_and_grad(loss)), np.array([2.0, 0, 0])
    expected = run(np.full(3, 0.25), np.ones(3), weight)
    found = run(np.array([0.25, np.nan, 0.25]), np.array([1, 1, np.nan]), weight)
    assert found[0] == expected[0]
    assert_array_equal(found[1], expected[1])
