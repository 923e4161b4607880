"""Steps that rounding or a narrow dtype could turn into NaN."""

from functools import partial

import numpy as np
import pytest

import parallel_ad as pad
from parallel_ad.optim import SGD, Adam, AdamW, RMSprop


def trained(make, dtype, gradients):
    w = pad.Parameter(np.zeros(len(gradients[0]), dtype))
    optimizer = make([w])
    for gradient in gradients:
        w.grad = np.asarray(gradient, dtype)
        optimizer.step()
    assert w.dtype == dtype
    return w.data


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_centred_rmsprop_on_a_steady_gradient(dtype):
    make = partial(RMSprop, lr=1e-6, alpha=0.9, centered=True)
    w = trained(make, dtype, [np.linspace(0.1, 7, 50)] * 400)
    # No step divides by less than the rounding of the mean square.
    assert (w < 0).all() and (w > -400e-6 / np.finfo(np.result_type(dtype, "f")).eps ** 0.5).all()


@pytest.mark.parametrize(
    "make",
    [Adam, AdamW, partial(Adam, amsgrad=True), partial(RMSprop, momentum=0.5), SGD],
)
def test_float16_follows_float32(make):
    gradient = [0, 1e-3, 0.25, -3, 6e4]
    half, single = (trained(make, dtype, [gradient] * 5) for dtype in (np.float16, np.float32))
    np.testing.assert_allclose(half, single, rtol=0.01, atol=3e-7, equal_nan=False)


@pytest.mark.parametrize("make", [Adam, partial(RMSprop, lr=1e-4)])
def test_float16_squares_that_are_out_of_range(make):
    w = trained(make, np.float16, [[1e-6, 1e-3, 6e4]] * 3 + [[0, 0, 0]] * 3)
    assert ((w < 0) & (w > -0.05)).all()
