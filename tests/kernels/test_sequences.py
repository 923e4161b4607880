import numpy as np
import pytest

import parallel_ad as pad
from parallel_ad.kernels.sequences import dropout_scale
from parallel_ad.native import IS_BUILT

RNG = np.random.default_rng(0)
TIED = RNG.integers(-4, 5, (40, 700)).astype(float)
TIED[::3, 5], TIED[::4, 9] = np.nan, -np.inf


def natively(function, *args):
    compiled = pad.jit(function)
    assert not IS_BUILT or "in Python" not in compiled.plan(*args)
    return compiled(*args)


@pytest.mark.parametrize("dtype", ["f", "d"])
def test_dropout_draws_what_numpys_generator_draws(dtype):
    key = RNG.integers(2**32, size=4, dtype=np.uint32)
    kept = np.random.default_rng(key).random((7, 33), np.float32) >= np.float32(0.3)
    found = dropout_scale(key, np.array(0.3), (7, 33), np.dtype(dtype))
    np.testing.assert_array_equal(found, (kept / 0.7).astype(dtype), strict=True)


@pytest.mark.parametrize("shape", [(), (5,), (999, 301), (64, 32, 64)])
def test_a_compiled_dropout_has_eagers_mask_in_every_tile(shape):
    x = np.ones(shape, np.float32)
    pad.seed(1)
    found = natively(lambda x: pad.nn.dropout(x, 0.25), x)
    pad.seed(1)
    np.testing.assert_array_equal(found, pad.nn.dropout(x, 0.25))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.sort(x, 0),
        lambda x: np.argsort(x),
        lambda x: np.argsort(x, 0, kind="stable"),
        lambda x: np.searchsorted(np.sort(x[0]), x[1:]),
        lambda x: np.searchsorted(np.sort(x[0]), x[1:], side="right"),
        lambda x: np.cumsum(x > 0, 0) + (x > 1).sum(0) + np.cumprod(1 + (x > 3), 0).max(0),
        pad.grad(lambda x: np.nansum(np.sort(x) * np.arange(700))),
    ],
)
def test_ties_nans_and_whole_numbers_come_out_as_in_eager_mode(function, no_generated_code):
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(natively(function, TIED), function(TIED), strict=True)


@pytest.mark.parametrize("norm", [None, "ortho", "forward"])
@pytest.mark.parametrize("n", [None, 33, 50])
def test_a_spectral_filter_and_its_gradient(norm, n):
    def loss(x):
        spectrum = np.fft.rfft(x, n, 0, norm) * np.exp(1j * x[:1])
        back = np.fft.ifft(np.fft.fft(spectrum, norm=norm) / (2 + abs(spectrum)), norm=norm)
        return np.sum(np.fft.irfft(back, n, 0, norm) ** 2) + back.imag.sum()

    x = RNG.standard_normal((40, 90))
    np.testing.assert_allclose(natively(pad.grad(loss), x), pad.grad(loss)(x), atol=1e-9)


def test_an_integer_loop_can_raise():
    function = pad.jit(lambda a, b: a**b)
    assert function(np.arange(3), np.arange(3)).tolist() == [1, 1, 4]
    with pytest.raises(ValueError, match="negative integer powers"):
        function(np.arange(3), -np.arange(3))
