"""Attention, convolution, pooling and normalisation, in tiles and with ragged vectors."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import parallel_ad as pad
from parallel_ad import nn
from parallel_ad.kernels import attention, blocks, channels, convolution, layer_norm, pooling
from parallel_ad.native import IS_BUILT
from parallel_ad.ops.attention import attention_weights
from parallel_ad.runtime.cores import available_cores
from parallel_ad.testing import check_grads

KERNELS = [
    value
    for module in (attention, channels, convolution, layer_norm, pooling)
    for value in vars(module).values()
    if isinstance(value, blocks.BlockKernel)
]


def draw(*shapes, dtype=np.float64, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.standard_normal(shape).astype(dtype) for shape in shapes]


def channels_last(x):
    return np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1)


def with_gradients(function):
    def loss(*arrays):
        y = function(*arrays)
        return (y * np.cos(np.arange(y.size, dtype=y.dtype)).reshape(y.shape)).sum(), y.detach()

    def run(*arrays):
        gradients, y = pad.grad(loss, tuple(range(len(arrays))), has_aux=True)(*arrays)
        return [y, *gradients]

    return run


def assert_all_close(found, expected):
    for ours, theirs in zip(map(np.asarray, found), map(np.asarray, expected), strict=True):
        scale = 200 * np.finfo(ours.dtype).eps * np.abs(theirs).max(initial=1)
        assert_allclose(ours, theirs, rtol=0, atol=scale)


def check(function, arrays, monkeypatch, reference=None):
    """In C, eager and compiled and at two worker counts, and then by the NumPy definitions."""
    run = with_gradients(function)
    with pad.Engine(1):
        found = run(*arrays)
    with pad.Engine(3):
        for alone, shared in zip(found, run(*arrays), strict=True):
            assert_array_equal(alone, shared)
        compiled = pad.jit(run)
        compiled(*arrays)
        assert_all_close(compiled(*arrays), found)
    if reference:
        assert_all_close(found, with_gradients(reference)(*arrays))
    with monkeypatch.context() as patch:
        for kernel in KERNELS:
            patch.setattr(kernel, "ufunc", None)
        assert_all_close(run(*arrays), found)


def by_taps(x, w, stride=1, padding=0, dilation=1, groups=1):
    (sy, sx), (py, px), (dy, dx) = (np.broadcast_to(n, 2) for n in (stride, padding, dilation))
    x = np.pad(x, [(0, 0), (0, 0), (py, py), (px, px)])
    rows, columns = x.shape[2] - (w.shape[2] - 1) * dy, x.shape[3] - (w.shape[3] - 1) * dx
    x, w = x.reshape(len(x), groups, -1, *x.shape[2:]), w.reshape(groups, -1, *w.shape[1:])
    y = 0
    for p, q in np.ndindex(w.shape[3:]):
        seen = x[..., p * dy : p * dy + rows : sy, q * dx : q * dx + columns : sx]
        y = y + w[..., p, q] @ seen.reshape(*seen.shape[:3], -1)
    return y.reshape(len(x), -1, *seen.shape[3:])


@pytest.mark.parametrize("seed", range(24))
def test_convolutions_of_random_geometry(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    size, stride, dilation = (rng.integers(1, 4, 2) for _ in range(3))
    groups, inputs, outputs = [(1, 3, 21), (1, 35, 70), (3, 2, 5), (37, 1, 1)][seed % 4]
    padding = rng.integers(0, 4, 2)
    lengths = np.maximum((size - 1) * dilation + 1 - 2 * padding, 1) + rng.integers(0, 7, 2)
    shapes = (2, groups * inputs, *lengths), (groups * outputs, inputs, *size)
    x, w = draw(*shapes, dtype="fd"[seed // 4 % 2])
    x, w = (channels_last(x), w) if seed % 3 else (x, np.asfortranarray(w))
    settings = *(tuple(n.tolist()) for n in (stride, padding, dilation)), groups
    check(
        lambda x, w: nn.conv2d(x, w, None, *settings),
        [x, w],
        monkeypatch,
        lambda x, w: by_taps(x, w, *settings),
    )


@pytest.mark.parametrize(
    "x, w, options",
    [
        ((8, 24, 20, 20), (40, 24, 3, 3), {"padding": 1}),
        ((1, 16, 70, 66), (24, 16, 3, 3), {"padding": 2, "stride": 2}),
        ((4, 150, 4, 4), (140, 150, 3, 3), {"padding": 1}),
        ((1, 16, 1, 4000), (32, 16, 1, 5), {"padding": (0, 3), "stride": (1, 2)}),
        ((2, 160, 24, 24), (160, 1, 3, 3), {"padding": 1, "groups": 160}),
        ((3, 2, 19, 23), (270, 2, 7, 5), {"padding": 3, "stride": 2}),
        ((2, 37, 9, 11), (1, 37, 3, 2), {"padding": 1}),
        ((2, 70, 9, 11), (4, 35, 2, 3), {"padding": 2, "groups": 2, "dilation": 2}),
        ((2, 3, 12, 9), (45, 3, 4, 4), {"padding": 1, "stride": 2}),
        ((2, 4, 7, 9), (33, 4, 1, 1), {}),
    ],
)
def test_convolutions_in_tiles(x, w, options, monkeypatch):
    check(
        lambda x, w, b: nn.conv2d(x, w, b, **options),
        draw(x, w, w[:1], dtype=np.float32),
        monkeypatch,
        lambda x, w, b: by_taps(x, w, **options) + b[:, None, None],
    )


@pytest.mark.parametrize(
    "x, w, options, dtype",
    [
        ((2, 35, 13, 11), (43, 35, 3, 3), {"padding": 1}, "f"),
        ((1, 140, 15, 14), (150, 140, 3, 3), {}, "f"),
        ((3, 64, 9, 12), (80, 32, 3, 3), {"padding": (2, 0), "groups": 2}, "d"),
        ((1, 33, 37, 30), (32, 33, 3, 3), {"padding": (4, 1)}, "d"),
    ],
)
def test_convolutions_by_squares(x, w, options, dtype, monkeypatch):
    check(
        lambda x, w, b: nn.conv2d(x, w, b, **options),
        draw(x, w, w[:1], dtype=dtype),
        monkeypatch,
        lambda x, w, b: by_taps(x, w, **options) + b[:, None, None],
    )


def padded_convolution(x, w):
    return nn.conv2d(x, w, padding=1)


@pytest.mark.skipif(not IS_BUILT, reason="the C extension is not built")
@pytest.mark.parametrize("filters", [2, 32])
def test_a_quick_convolution_leaves_infinities_to_the_direct_one(filters):
    """The two round differently, which shows that the quick one is used."""
    x, w = draw((1, 32, 12, 12), (filters, 32, 3, 3), dtype=np.float32)
    y, _, in_w = with_gradients(padded_convolution)(x, w)
    x[0, 0, 0, 0] = np.inf
    with np.errstate(invalid="ignore"):
        spoilt, _, spoilt_in_w = with_gradients(padded_convolution)(x, w)
    assert_array_equal(spoilt[0, :, :2, :2], w[:, 0, 1::-1, 1::-1] * np.inf)
    pairs = [(y[..., 2:], spoilt[..., 2:]), (in_w[:, 1:], spoilt_in_w[:, 1:])]
    for quick, direct in pairs[: 1 + (filters > 2)]:
        assert_all_close([quick], [direct])
        assert (np.asarray(quick) != np.asarray(direct)).any()


def test_a_convolution_sees_only_its_window_and_not_what_a_mask_hides():
    x, w = draw((1, 32, 16, 16), (32, 32, 3, 3), dtype=np.float32)
    for mask in np.ones((3, 3), bool), np.arange(9).reshape(3, 3) < 5:
        for row, column in (6, 6), (7, 9):
            changed, seen = x.copy(), np.zeros((16, 16), bool)
            changed[..., row, column] = 1e6
            seen[row - 1 : row + 2, column - 1 : column + 2] = mask[::-1, ::-1]
            before, after = (padded_convolution(z, w * mask) for z in (x, changed))
            assert_array_equal((before != after).any(axis=(0, 1)), seen)


def test_a_flat_background_stays_exactly_flat_so_that_maxima_tie():
    colour, x, w = draw((32, 1, 1), (1, 32, 16, 16), (32, 32, 3, 3), dtype=np.float32)
    x[..., :9, :10] = colour
    flat = padded_convolution(x, w)[..., 1:8, 1:9]
    assert (flat == flat[..., :1, :1]).all()


@pytest.mark.parametrize("dtype", ["f", "d"])
@pytest.mark.parametrize("pool", [nn.max_pool2d, nn.avg_pool2d])
def test_pooling_with_ties(pool, dtype, monkeypatch):
    (x,) = draw((2, 70, 41, 30), dtype=dtype)
    check(lambda x: pool(x, (3, 2), (2, 1), 1, ceil_mode=True), [x.round()], monkeypatch)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("shape", [(3, 37, 9, 9), (70, 600, 1, 1), (2, 40, 40, 41), (5, 3, 2, 3)])
def test_batch_normalisation_in_both_layouts(shape, training, monkeypatch):
    layer = nn.BatchNorm2d(shape[1], momentum=0, affine=False).train(training)

    def plainly(x):
        centred = x - x.mean((0, 2, 3), keepdims=True) * training
        variance = (centred**2).mean((0, 2, 3), keepdims=True) if training else 1
        return centred / np.sqrt(variance + 1e-5)

    (x,) = draw(shape, dtype=np.float32)
    for laid_out in x + 3, channels_last(x):
        check(layer, [laid_out], monkeypatch, plainly)


@pytest.mark.parametrize("shape, dtype", [((3, 300, 77), "f"), ((5,), "d"), ((40, 16), "d")])
def test_layer_normalisation_with_its_weight_and_bias(shape, dtype, monkeypatch):
    x, weight, bias = draw(shape, shape[-1], shape[-1], dtype=dtype)
    for laid_out in x + 3, np.asfortranarray(x):
        arrays = [laid_out, weight[::-1], bias]
        check(nn.layer_norm, arrays, monkeypatch, lambda x, w, b: nn.layer_norm(x) * w + b)


@pytest.mark.skipif(not IS_BUILT, reason="the C extension is not built")
def test_an_eager_layer_norm_is_one_operation_and_leaves_out_the_rows_that_nothing_uses():
    layer, x = nn.LayerNorm(4), np.array([[1, 2, 3, 5], [np.nan] * 4], np.float32)
    y = layer(given := pad.Parameter(x))
    assert y._node.edges == (given._node, layer.weight._node, layer.bias._node)
    (y[0] ** 2).sum().backward()
    assert np.isfinite([layer.weight.grad, layer.bias.grad, *given.grad]).all()


@pytest.mark.parametrize(
    "heads, queries, keys, depth, width, mask, causal, dtype",
    [
        ((2, 3), 70, 131, 20, 9, None, False, "f"),
        ((), 200, 200, 32, 70, None, True, "f"),
        ((3,), 67, 40, 5, 16, "keys", True, "d"),
        ((2, 1, 2), 33, 150, 8, 8, "pairs", False, "f"),
        ((2,), 70, 70, 8, 8, "added", True, "d"),
    ],
)
def test_attention(heads, queries, keys, depth, width, mask, causal, dtype, monkeypatch):
    shapes = (*heads, queries, depth), (*heads[1:], keys, depth), (*heads, keys, width)
    *arrays, noise = draw(*shapes, (queries, keys), dtype=dtype)
    noise[5], noise[:, 64:128] = -np.inf, -np.inf
    masks = {None: [], "keys": [noise[0] > 0], "pairs": [noise > 0], "added": []}[mask]
    check(
        lambda q, k, v, *bias: nn.attention(q, k, v, *masks, *bias, causal=causal),
        arrays + [noise] * (mask == "added"),
        monkeypatch,
        lambda q, k, v, *bias: attention_weights(q, k, [*masks, *bias], causal) @ v,
    )


def test_a_huge_finite_mask_on_every_key_leaves_the_weights_even():
    q, k, v = draw(*[(5, 4)] * 3, dtype=np.float32)
    found = with_gradients(lambda v: nn.attention(q, k, v, np.full(5, -1e30, np.float32)))(v)
    assert_all_close(found, with_gradients(lambda v: np.full((5, 5), 0.2, np.float32) @ v)(v))


@pytest.mark.parametrize("compiled", [False, True])
def test_attention_never_holds_its_square(compiled):
    arrays = draw(*[(1500, 4)] * 3, dtype=np.float32)
    run = with_gradients(lambda *x: nn.attention(*x, causal=True))
    tracemalloc.start()
    try:
        with pad.Engine(1):
            (pad.jit(run) if compiled else run)(*arrays)
        assert tracemalloc.get_traced_memory()[1] < 1500 * 1500 * 4 / 2
    finally:
        tracemalloc.stop()


def test_a_network_keeps_its_channels_last_and_normalises_backward_in_one_pass():
    network = nn.Sequential(
        *(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.SiLU(), nn.MaxPool2d(2)),
        nn.Conv2d(8, 8, 3, groups=8),
    )
    (x,) = draw((2, 8, 8, 8), dtype=np.float32)
    step = pad.jit(lambda x: (network(x) ** 2).sum().backward())
    step(x)
    listing = str(step.plan(x))
    assert listing.count("channel_blend") == 1
    assert listing.count("relay") <= 2  # The image, for the first layer and for its gradient.


def test_tiled_values_outlive_the_effects_between_them():
    network = nn.Sequential(
        *(nn.Conv2d(3, 32, 3, padding=1), nn.BatchNorm2d(32), nn.SiLU()),
        *(nn.Conv2d(32, 64, 1), nn.BatchNorm2d(64), nn.SiLU()),
    )
    (x,) = draw((8, 3, 32, 32), dtype=np.float32)

    def step(x):
        (y := network(x)).sum().backward()
        return [y.detach()]

    compiled = pad.jit(step)
    compiled(x)
    assert_all_close(compiled(x), step(x))


@pytest.mark.parametrize("activation", [nn.relu, nn.silu, nn.gelu, nn.sigmoid])
def test_large_activations_are_shared_out_and_keep_their_layout(activation):
    (x,) = draw((3, 40, 41, 30), dtype=np.float32)
    x = channels_last(x)
    with pad.Engine(3) as engine:
        y = activation(x)
        assert bool(engine._pool._executor) == bool(IS_BUILT and available_cores() > 1)
    assert y.strides == x.strides or not IS_BUILT
    assert_array_equal(y, [activation(sample) for sample in x])


@pytest.mark.parametrize("pool", [nn.max_pool2d, nn.avg_pool2d])
def test_pooling_swapped_unaligned_and_empty_arrays(pool):
    (x,) = draw((2, 3, 4, 4))
    unaligned = np.moveaxis(
        np.zeros(x.nbytes + 1, np.uint8)[1:].view(float).reshape(2, 4, 4, 3), 3, 1
    )
    unaligned[...] = x
    for odd in x.astype(x.dtype.newbyteorder()), unaligned:
        assert_array_equal(pool(odd, 2), pool(x, 2))
    assert pool(x[:, :0], 2).shape == (2, 0, 2, 2)


SMALL = {
    "convolution": (
        lambda x, w, b: nn.conv2d(x, w, b, 2, 1, groups=2),
        (2, 4, 4, 3),
        (2, 2, 3, 2),
        2,
    ),
    "depthwise": (lambda x, w: nn.conv1d(x, w, padding=1, groups=3), (2, 3, 5), (3, 1, 3)),
    "maxima": (lambda x: nn.max_pool2d(x * x, 3, 2, 1), (1, 2, 5, 4)),
    "normalisation": (nn.BatchNorm1d(2, affine=False, track_running_stats=False), (2, 2, 64)),
    "attention": (lambda *x: nn.attention(*x, causal=True), (2, 4, 3), (5, 3), (2, 5, 2), (4, 5)),
    "silu": (nn.silu, 5),
    "layer norm": (nn.layer_norm, (2, 3, 4), 4, 4),
}


@pytest.mark.parametrize("name", SMALL)
def test_second_derivatives(name):
    function, *shapes = SMALL[name]
    check_grads(function, draw(*shapes), 2)


@pytest.mark.parametrize("name", SMALL)
def test_batches_of_gradients(name):
    function, *shapes = SMALL[name]
    run = pad.grad(lambda *x: np.sin(function(*x)).sum(), tuple(range(len(shapes))))
    members = [draw(*shapes, seed=seed) for seed in range(3)]
    for varied in {(0,), (len(shapes) - 1,), tuple(range(len(shapes)))}:
        axes = tuple(0 if k in varied else None for k in range(len(shapes)))
        each = [[x if k in varied else members[0][k] for k, x in enumerate(m)] for m in members]
        stacks = [
            np.stack(xs) if k in varied else xs[0] for k, xs in enumerate(zip(*each, strict=True))
        ]
        expected = [np.stack(parts) for parts in zip(*(run(*m) for m in each), strict=True)]
        assert_all_close(pad.vmap(run, axes)(*stacks), expected)


@pytest.mark.skipif(not IS_BUILT, reason="the C extension is not built")
@pytest.mark.parametrize("settings", [[0, 1, 0, 1, 1, 0, 0], [1, 1, np.nan, 1, 1, 0, 0], [1, 1]])
def test_a_kernel_refuses_settings_that_would_lead_it_astray(settings):
    x, w, y = (np.ones((1, 1, 1, 3, 3)) for _ in range(3))
    with pytest.raises(ValueError, match="the kernel needs"):
        convolution.convolve(x, w, np.zeros((1, 1)), np.array(settings, float), out=(y,))
