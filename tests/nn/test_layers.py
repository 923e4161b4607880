"""What PyTorch cannot vouch for: our own conventions, second derivatives, and errors."""

import math

import numpy as np
import pytest

import parallel_ad as pad
from parallel_ad import nn
from parallel_ad.testing import check_grads

rng = np.random.default_rng(0)
ones = np.ones


def gradient(function, x):
    return pad.grad(lambda x: function(x).sum())(np.asarray(x))


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (nn.gelu, [(4,)]),
        (nn.silu, [(4,)]),
        (nn.softplus, [(4,)]),
        (nn.stretched_sigmoid, [(4,)]),
        (nn.rms_norm, [(2, 4), (4,)]),
        (lambda *a: nn.conv2d(*a, padding=1) ** 2, [(2, 2, 3, 4), (3, 2, 2, 2), (3,)]),
        (lambda *a: nn.conv2d(*a, padding=(0, 1)) ** 2, [(2, 3, 3, 4), (2, 3, 2, 3), (2,)]),
        (lambda *a: nn.conv2d(*a, stride=2, padding=1) ** 2, [(2, 3, 3, 4), (2, 3, 2, 3)]),
        (lambda x: nn.max_pool2d(x, 2, padding=1) ** 2, [(2, 4, 4)]),
        (lambda w: nn.embedding([1, 1, 2], w) ** 2, [(3, 2)]),
        (lambda x: nn.cross_entropy(x, [0, 2], label_smoothing=0.1), [(2, 3)]),
        (lambda x, t: nn.binary_cross_entropy(nn.sigmoid(x), t), [(3,), (3,)]),
        (nn.binary_cross_entropy_with_logits, [(3,), (3,)]),
        (nn.BatchNorm1d(2, affine=False), [(4, 2)]),
    ],
)
def test_second_derivatives(function, shapes):
    check_grads(function, [rng.normal(size=shape) for shape in shapes], order=2)


def test_softplus_is_smooth_at_zero_and_finite_far_away():
    assert pad.grad(pad.grad(nn.softplus))(0.0) == pytest.approx(0.25)
    far = np.float32([-200, 90])
    assert nn.softplus(far, threshold=math.inf).tolist() == [0, 90]
    assert gradient(lambda x: nn.softplus(x, threshold=math.inf), far).tolist() == [0, 1]


def test_the_amplified_sigmoid_differs_only_in_its_gradient():
    x = np.array([-9.0, 0.0, 2.0])
    y = 1 / (1 + (math.pi - 2) ** -x)
    np.testing.assert_allclose([nn.stretched_sigmoid(x), nn.amplified_sigmoid(x)], [y, y])
    np.testing.assert_allclose(gradient(nn.amplified_sigmoid, x), y * (1 - y))


def test_alpha_scales_the_product_and_not_the_bias():
    layer = nn.Linear(2, 1, alpha=0.5)
    layer.load_state_dict({"weight": [[2.0], [4.0]], "bias": [10.0]})
    assert layer(ones(2)).item() == 13


@pytest.mark.parametrize("size", [2, 4])
def test_ties_in_a_pool_share_the_gradient(size):
    assert (gradient(nn.MaxPool2d(size), ones((1, 4, 4))) == 1 / size**2).all()


def test_masked_classes_and_ignored_labels_poison_nothing():
    logits = np.array([[0.0, 0.0, -np.inf], [np.nan, 1.0, 2.0]])
    assert nn.cross_entropy(logits, [0, -100]) == pytest.approx(math.log(2))
    assert gradient(lambda x: nn.cross_entropy(x, [0]), logits[:1]).tolist() == [[-0.5, 0.5, 0]]
    assert nn.cross_entropy(ones((2, 3)), [-100, -100]) == 0
    assert nn.binary_cross_entropy_with_logits([np.inf, -np.inf], [1, 0]) == 0


def test_byte_labels_and_indices():
    everything = np.arange(256, dtype=np.uint8)
    assert nn.cross_entropy(ones((256, 300)), everything) == pytest.approx(math.log(300))
    assert gradient(lambda w: nn.embedding(everything, w), ones((300, 2))).sum() == 512


def test_the_padding_row_begins_at_zero():
    assert (nn.Embedding(3, 2, padding_idx=1).weight.data == 0).tolist() == [[0, 0], [1, 1], [0, 0]]


def test_causal_attention_needs_no_mask():
    layer, x = nn.MultiheadAttention(4, 2), rng.normal(size=(3, 4))
    masked, _ = layer(x, x, x, attn_mask=~np.tri(3, dtype=bool))
    np.testing.assert_array_equal(layer(x, x, x, is_causal=True)[0].data, masked.data)


@pytest.mark.parametrize(
    ("layer", "inputs"),
    [(nn.Dropout(), 1), (nn.GRU(4, 4, 2, dropout=0.5), 1), (nn.MultiheadAttention(4, 2, 0.5), 3)],
    ids=["Dropout", "GRU", "MultiheadAttention"],
)
def test_dropout_follows_the_seed_and_stops_in_eval(layer, inputs):
    x = rng.normal(size=(5, 6, 4))

    def run(seed):
        pad.seed(seed)
        return layer(*[x] * inputs)[0].tolist()

    assert run(0) == run(0) != run(1)
    layer.eval()
    assert run(0) == run(1)


@pytest.mark.parametrize("shape", [(3, 5), (5, 3)])
def test_orthogonal(shape):
    w = nn.init.orthogonal_(np.empty(shape), generator=np.random.default_rng(0))
    np.testing.assert_allclose(np.linalg.svd(w, compute_uv=False), 1)


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda: nn.Module()(1), NotImplementedError, "forward"),
        (lambda: nn.Module().train("no"), TypeError, "True or False"),
        (lambda: nn.Module().load_state_dict("model.safetensors"), TypeError, "pad.load"),
        (lambda: nn.Module().astype(int), TypeError, "floating-point"),
        (lambda: nn.Sequential([nn.ReLU()]), TypeError, r"\*layers"),
        (lambda: nn.Sequential(nn.ReLU), TypeError, r"ReLU\(\)"),
        (lambda: nn.Linear(0, 2), ValueError, "in_features must be at least 1"),
        (lambda: nn.Linear(2, 2.5), TypeError, "out_features must be a whole number"),
        (lambda: nn.Linear(2, 2, dtype=int), TypeError, "floating-point"),
        (lambda: nn.Linear(2, 3).load_state_dict({"weight": ones((3, 2))}), ValueError, "transp"),
        (lambda: nn.Dropout(1.5), ValueError, "from 0 to 1"),
        (lambda: nn.GELU("erf"), ValueError, "'none', 'tanh'"),
        (lambda: nn.Embedding(3, 2)([0, -1]), IndexError, "-1 is not from 0 to 2"),
        (lambda: nn.Embedding(3, 2)([3]), IndexError, "3 is not from 0 to 2"),
        (lambda: nn.Embedding(3, 2)([1.0]), TypeError, "integers"),
        (lambda: nn.Embedding(3, 2, 3), ValueError, "padding_idx"),
        (lambda: nn.LayerNorm(3)(ones((3, 1))), ValueError, r"ends in \(3,\)"),
        (lambda: nn.BatchNorm1d(3)(ones((1, 3))), ValueError, r"eval\(\)"),
        (lambda: nn.BatchNorm2d(3)(ones((2, 3))), ValueError, "batch, 3, height, width"),
        (lambda: nn.Conv2d(3, 2, 3)(ones((1, 8, 8, 3))), ValueError, "Channels come before"),
        (lambda: nn.Conv2d(1, 2, 3)(ones((8, 8))), ValueError, "batch, channels, height"),
        (lambda: nn.Conv2d(1, 2, 3)(ones((1, 2, 8))), ValueError, "kernel spans"),
        (lambda: nn.Conv2d(3, 2, 3, groups=2), ValueError, "must divide"),
        (lambda: nn.Conv2d(1, 2, (3, 3, 3)), ValueError, "kernel_size"),
        (lambda: nn.Conv1d(1, 2, 3, 2, "same"), ValueError, "stride of 1"),
        (lambda: nn.max_pool1d(ones((1, 8)), 2, padding=2), ValueError, "half"),
        (lambda: nn.avg_pool1d(ones((1, 8)), 2, 0), ValueError, "stride"),
        (lambda: nn.LSTM(2, 3)(ones((0, 1, 2))), ValueError, "at least one step"),
        (lambda: nn.LSTM(2, 3)(ones((4, 1, 2)), ones((2, 1, 3))), TypeError, "pair"),
        (lambda: nn.GRU(2, 3)(ones((4, 5, 2)), ones((5, 3))), ValueError, r"\(1, 5, 3\)"),
        (lambda: nn.MultiheadAttention(5, 2), ValueError, "must divide"),
        (lambda: nn.MultiheadAttention(4, 2)(*[ones((3, 5))] * 3), ValueError, "4 and 4 features"),
        (lambda: nn.MultiheadAttention(4, 2)(*[ones((3, 4))] * 4), ValueError, "key_padding_mask"),
        (lambda: nn.mse_loss(ones((3, 1)), ones(3)), ValueError, "same shape"),
        (lambda: nn.mse_loss(ones(3), ones(3), reduction="avg"), ValueError, "'mean'"),
        (lambda: nn.cross_entropy(ones((2, 3)), [0, 3]), IndexError, "label 3"),
        (lambda: nn.cross_entropy(ones((2, 3)), [0, -1]), IndexError, "label -1"),
        (lambda: nn.cross_entropy(ones((2, 3)), [0.0, 1.0]), ValueError, "integer labels"),
        (lambda: nn.cross_entropy(ones((2, 5, 3)), ones((2, 5), int)), ValueError, "axis 1"),
        (lambda: nn.binary_cross_entropy([1.5], [1]), ValueError, "with_logits"),
        (lambda: nn.binary_cross_entropy([0.5], [1], ones(2)), ValueError, "weight"),
        (lambda: nn.init.xavier_normal_(ones(3)), ValueError, "two or more axes"),
    ],
)
def test_mistakes_are_named(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake()


def test_many_classes_need_no_array_of_factors_as_large_as_the_logits():
    compiled = pad.jit(lambda x, y: pad.nn.cross_entropy(x, y))
    assert "[1]) -> float64[3, 1]" in compiled.plan(np.ones((3, 500)), np.arange(3))


@pytest.mark.parametrize("compiled", [False, True])
def test_adaptive_pooling_keeps_nan_and_infinity_in_their_bins(compiled):
    pool = nn.AdaptiveAvgPool2d((2, 3))
    x = np.ones((1, 4, 6))
    x[0, 0, 0], x[0, 3, 5] = np.nan, np.inf
    y = (pad.jit(pool) if compiled else pool)(x)
    np.testing.assert_array_equal(y, [[[np.nan, 1, 1], [1, 1, np.inf]]])


def test_a_bag_of_integer_rows_keeps_fractional_weights():
    options = {"mode": "sum", "per_sample_weights": [[0.5, 0.25]]}
    assert nn.embedding_bag([[0, 1]], [[2], [4]], **options).tolist() == [[2]]


@pytest.mark.parametrize("recording", [True, False])
@pytest.mark.parametrize("part", [lambda w: w[1:], lambda w: w.T[:, 1:], lambda w: w.detach()[1:]])
@pytest.mark.parametrize("make", [nn.Linear, lambda *shape: nn.Embedding(*shape, sparse=True)])
def test_an_initialiser_refills_a_part_of_a_weight(make, part, recording):
    weight = make(3, 2).weight
    expected = np.vstack([weight.data[:1], np.full((2, 2), 7)])
    nn.init.constant_((part if recording else pad.no_grad()(part))(weight), 7)
    np.testing.assert_array_equal(weight.data, expected)


def test_assigning_to_a_layers_name_replaces_it_in_a_sequential():
    model = nn.Sequential({"body": nn.Linear(2, 3), "head": nn.Linear(3, 4)})
    compiled, x = pad.jit(model), np.ones(2, np.float32)
    assert compiled(x).shape == (4,)
    model.head = nn.Linear(model.head.in_features, 5)
    assert model(x).shape == compiled(x).shape == (5,)
    assert model.state_dict()["head.bias"].shape == (5,)
    with pytest.raises(ValueError, match="two layers named '0'"):
        nn.Sequential(np.tanh, {"0": np.sin})


@pytest.mark.parametrize(("mode", "fan"), [("fan_in", 25), ("fan_out", 400)])
def test_an_embeddings_fan_in_is_the_length_of_a_row(mode, fan):
    weight = nn.Embedding(400, 25).weight
    nn.init.kaiming_normal_(weight, mode=mode, generator=np.random.default_rng(0))
    np.testing.assert_allclose(weight.data.std(), (2 / fan) ** 0.5, rtol=0.03)


def test_a_complex_sigmoid_does_not_overflow():
    assert nn.sigmoid(np.array([-800 + 1j, 800 + 1j])).tolist() == [0, 1]
