"""Kernels share a call among idle workers, and no count of pieces changes a bit."""

import numpy as np
import pytest
from many_cores import check_same_bits, engine_with_cores, piece_counts

import parallel_ad as pad
from parallel_ad import nn
from parallel_ad.kernels.products import chain_matmul, product
from parallel_ad.native import IS_BUILT

pytestmark = pytest.mark.skipif(not IS_BUILT, reason="Only C makes pieces.")
DTYPES = pytest.mark.parametrize("dtype", ["f4", "f8"])
SPOILT = pytest.mark.parametrize("spoilt", [False, True])


def draw(dtype, *shapes, spoilt=False):
    """If `spoilt`, the first has a few values that are not finite, and the others a few zeros."""
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal(shape).astype(dtype) for shape in shapes]
    for k, x in enumerate(arrays if spoilt else ()):
        x.flat[rng.integers(x.size, size=3)] = [0, 0, 0] if k else [np.inf, np.nan, -np.inf]
    return arrays


def with_gradients(function, *inputs):
    """A call that gives the value and every gradient, some of whose seeds are zero."""

    def call():
        with np.errstate(all="ignore"):
            value, pull = pad.vjp(function, *inputs)
            return value, pull(np.maximum(draw(value.dtype, value.shape)[0], 0))

    return call


@pytest.mark.parametrize(("dtype", "spoilt"), [("f4", False), ("f8", True)])
@pytest.mark.parametrize("transposed", ["", "a", "b", "ab"])
@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((301, 530), (530, 205)),
        ((700, 1100), (1100, 40)),  # Its strips are worth packing once.
        ((13, 700), (700, 1030)),
        ((1, 900), (900, 1203)),
        ((1203, 2900), (2900, 1)),
        ((3, 150, 200), (3, 200, 90)),
        ((700, 15, 20), (700, 20, 17)),
    ],
)
def test_products(a, b, transposed, spoilt, dtype):
    left, right = draw(dtype, a, b, spoilt=spoilt)
    left = left.mT.copy().mT if "a" in transposed else left
    right = right.mT.copy().mT if "b" in transposed else right

    def call():
        with np.errstate(all="ignore"):
            return product(left, right, kind=chain_matmul)

    found = check_same_bits(call)
    assert piece_counts(call) and not piece_counts(call, workers=1)
    if not spoilt:
        np.testing.assert_allclose(found, left @ right, atol=3e3 * np.finfo(dtype).eps)


def test_a_deep_operand_is_packed_once_for_all_pieces():
    """That takes a round of its own."""
    deep, shallow = (draw("f4", (600, k), (k, 64)) for k in (4000, 100))
    rounds = [len(piece_counts(lambda x=x: product(*x))) for x in (deep, shallow)]
    tiles = [len(piece_counts(lambda x=x: product(*x), workers=16)) for x in (shallow,)]
    assert rounds[0] >= 2 * rounds[1] == 2 * tiles[0]


def test_an_overflow_in_any_piece_is_reported():
    a, b = draw("f4", (300, 400), (400, 200))
    a[-1], b[:, -1] = 1e30, 1e30
    with engine_with_cores(16), np.errstate(over="raise"), pytest.raises(FloatingPointError):
        product(a, b)


@DTYPES
@SPOILT
@pytest.mark.parametrize(
    ("images", "filters", "options"),
    [
        ((3, 70, 15, 13), (50, 70, 3, 3), {"padding": 1}),  # By Winograd's method.
        ((2, 150, 9, 9), (40, 150, 3, 3), {"padding": 1, "stride": 2}),
        ((3, 3, 41, 37), (35, 3, 7, 7), {"padding": 3, "stride": 2}),
        ((2, 40, 60, 60), (3, 40, 3, 3), {"dilation": 2}),
        ((2, 72, 33, 31), (72, 1, 3, 3), {"padding": 1, "groups": 72}),
        ((2, 60, 19, 17), (54, 20, 2, 3), {"groups": 3}),
    ],
)
def test_convolutions(images, filters, options, spoilt, dtype):
    inputs = draw(dtype, images, filters, filters[:1], spoilt=spoilt)
    call = with_gradients(lambda *x: nn.conv2d(*x, **options), *inputs)
    check_same_bits(call)
    assert len(piece_counts(call)) >= 3


@DTYPES
@SPOILT
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("heads", "queries", "keys"), [(1, 330, 900), (3, 700, 530), (40, 70, 70)])
def test_attention(heads, queries, keys, causal, spoilt, dtype):
    shapes = (heads, keys, 20), (heads, queries, 20), (heads, keys, 24)
    k, q, v = draw(dtype, *shapes, spoilt=spoilt)
    mask = np.random.default_rng(1).random((queries, keys)) < 0.9
    mask[:, 256:512] = False
    call = with_gradients(lambda *x: nn.attention(*x, mask, causal), q, k, v)
    check_same_bits(call)
    assert len(piece_counts(call)) >= 2


@DTYPES
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("activation", [nn.relu, nn.silu])
def test_normalisation_and_pooling(activation, channels_last, dtype):
    (x,) = draw(dtype, (8, 70, 37, 35))
    x = np.moveaxis(np.moveaxis(x, 1, 3).copy(), 3, 1) if channels_last else x
    norm = nn.BatchNorm2d(70, affine=False, track_running_stats=False, dtype=dtype)
    layers = pad.jit(lambda x: nn.max_pool2d(activation(norm(x)), 3, 2, 1))
    call = with_gradients(layers, x)
    check_same_bits(call)
    assert len(piece_counts(call)) >= 6 * 8


def test_tiles_that_fill_the_workers_stay_whole():
    a, b = draw("f4", (2600, 200), (200, 1024))
    assert not piece_counts(lambda: product(a, b), workers=2)
