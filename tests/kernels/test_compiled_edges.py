"""Inputs that a compiled kernel or a pass could mistake."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import parallel_ad as pad
from parallel_ad.backends.cpu import passes, plan
from parallel_ad.kernels import products
from parallel_ad.ops.matmul import chain_matmul


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "function",
    [
        lambda x, mask: x * mask,
        lambda x, mask: x[::2] + mask[::2],
        lambda x, mask: x * ~mask + (mask & (x > 0)) + (mask ^ (x > 0)) + (mask == (x > 0)),
        lambda x, mask: np.where(mask, x, -x),
        lambda x, mask: x @ mask + mask.sum() + mask.max() + mask.astype(int),
        lambda x, mask: np.concatenate([x, mask]),
        lambda x, mask: pad.grad(lambda x: (x * mask).sum())(x),
    ],
)
def test_any_nonzero_byte_is_true(function, dtype):
    raw, x = np.tile(np.uint8([255, 0, 1, 2, 128]), 9), np.arange(45, dtype=dtype)
    expected = function(x, raw != 0)
    assert_array_equal(function(pad.Tensor(x), pad.Tensor(raw.view(bool))).data, expected)
    assert_array_equal(pad.jit(function)(x, raw.view(bool)), expected)


@pytest.mark.parametrize(
    "part",
    [
        lambda x: x[:, :0] * x[0, 0],
        lambda x: x[:, :0].reshape(200, 0) * 2,
        lambda x: x[:0] @ x,
        lambda x: x[:, :0] @ x[:0],
    ],
)
def test_an_empty_part_of_a_large_array(part):
    function = pad.jit(pad.value_and_grad(lambda x: (part(x) ** 2).sum() + x.sum()))
    value, gradient = function(np.ones((200, 200)))
    assert value == 40_000 and (gradient == 1).all()


def test_the_passes_treat_gradient_products_as_they_treat_others(monkeypatch):
    def planned(multiply):
        def function(x, rows, w):
            return multiply(x, w) + x, [multiply(row[None], w) for row in rows]

        steps = []
        monkeypatch.setattr(
            plan, "LATE_PASSES", [*passes.LATE_PASSES, lambda x: steps.extend(x) or x]
        )
        pad.jit(function)(np.ones((1024, 64)), np.ones((5, 64)), np.ones((64, 64)))
        return [str(step) for step in steps if step.routine in products.BARE]

    plain = planned(np.matmul)
    assert sum("matmul_add" in step for step in plain) > 1 and "[5, 64]" in plain[-1]
    assert planned(chain_matmul) == [f"chain_{step}" for step in plain]


@pytest.mark.parametrize("function", [np.argmax, np.argmin, np.any, np.all])
@pytest.mark.parametrize("dtype", [np.float32, np.float64, bool])
def test_positions_and_truths_with_ties_and_nans(function, dtype):
    values = [0, 0, 1, 1, -2, 1e-30, np.inf, -np.inf, np.nan]
    x = np.random.default_rng(0).choice(values, (4, 9, 3)).astype(dtype).transpose(2, 0, 1)

    def along_each_axis(x):
        return [function(x, axis, keepdims=axis == 1) for axis in (None, 0, 1, 2)]

    for found, expected in zip(pad.jit(along_each_axis)(x), along_each_axis(x), strict=True):
        np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize(("dtype", "width"), [("f", 4), ("d", 8), ("i", 4), ("q", 8)])
def test_negation_of_short_strided_rows(dtype, width):
    x = np.arange(9 * width, dtype=dtype).reshape(9, width)
    np.testing.assert_array_equal(pad.jit(lambda x: -x[:, :3])(x), -x[:, :3].copy())


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("ufunc", [np.isnan, np.isinf, np.isfinite, np.signbit, np.negative])
def test_a_loop_whose_result_is_strided(ufunc, dtype, no_generated_code):
    """Short rows make the long axis the inner one."""
    x = np.random.default_rng(0).choice([np.nan, np.inf, -np.inf, -0.0, 0.0, 1, -2], (60, 6))
    x, compiled = x.astype(dtype), pad.jit(lambda x: ufunc(x[:, :5]))
    np.testing.assert_array_equal(compiled(x), ufunc(x[:, :5].copy()))
