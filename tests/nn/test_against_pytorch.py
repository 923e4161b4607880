"""Values, gradients and running statistics of every layer and loss, eager and compiled."""

import numpy as np
import pytest

import parallel_ad as pad
from parallel_ad.trees import flatten, map_leaves, unflatten

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")
rng = np.random.default_rng(0)


def normal(*shape):
    return rng.normal(size=shape)


def unit(*shape):
    return rng.uniform(0.05, 0.95, shape)


def labels(*shape):
    return rng.integers(4, size=shape)


def case(name, settings, *inputs, call=None, **options):
    described = "-".join(map(str, [name, *settings, *options, np.shape(inputs[0])]))
    label = described.replace(" ", "")
    return pytest.param(name, settings, options, inputs, call or {}, id=label)


EXTREMES = np.array([-800.0, -30.0, -1.0, 0.0, 0.5, 19.0, 21.0, 800.0])
SEQUENCE = normal(5, 2, 6)
BLOCKED = np.triu(np.ones((5, 5), bool), 1)
PADDING = np.array([[False, False, True], [False, True, True]])
CASES = [
    case("Linear", (3, 4), normal(5, 3)),
    case("Linear", (3, 3), normal(2, 5, 3), bias=False),
    case("Embedding", (4, 3), labels(5, 2)),
    case("Embedding", (4, 3), np.array([3, 0, 3, 1], np.int32), padding_idx=-1),
    case("Flatten", (), normal(2, 3, 4)),
    case("Flatten", (0, 1), normal(2, 3, 4)),
    case("Identity", (), normal(2)),
    *[case(name, (), EXTREMES) for name in ("ReLU", "GELU", "SiLU", "Softplus", "Sigmoid", "Tanh")],
    case("LeakyReLU", (0.2,), EXTREMES),
    case("GELU", ("tanh",), EXTREMES),
    case("Softplus", (2.0, 5.0), EXTREMES),
    case("Softmax", (0,), normal(3, 4)),
    case("LogSoftmax", (1,), normal(3, 4, 2)),
    case("LayerNorm", (4,), normal(3, 4)),
    case("LayerNorm", ((3, 4), 0.1), normal(2, 3, 4), bias=False),
    case("LayerNorm", (4,), normal(4), elementwise_affine=False),
    case("RMSNorm", (4,), normal(3, 4)),
    case("RMSNorm", ((3, 4), 0.1), normal(2, 3, 4)),
    case("BatchNorm1d", (3,), normal(6, 3)),
    case("BatchNorm1d", (3,), normal(2, 3, 5), momentum=None, affine=False),
    case("BatchNorm2d", (3, 0.01, 0.3), normal(2, 3, 4, 5) + 100),
    case("BatchNorm2d", (3,), normal(2, 3, 4, 5), track_running_stats=False),
    case("Conv1d", (2, 3, 3), normal(2, 2, 12)),
    case("Conv1d", (4, 6, 3, 2, 4, 2, 2), normal(4, 9)),
    case("Conv1d", (2, 3, 4), normal(2, 2, 7), padding="same"),
    case("Conv2d", (1, 3, 3), normal(2, 1, 6, 7), padding=1),
    case("Conv2d", (4, 3, 3), normal(2, 4, 6, 7), padding=1),
    case("Conv2d", (3, 2, 1), normal(2, 3, 2, 2), padding="valid"),
    case("Conv2d", (3, 2, 1, 2), normal(3, 5, 4), bias=False),
    case("Conv2d", (3, 2, (2, 3), (2, 3), (0, 2), (2, 1)), normal(2, 3, 8, 9)),
    case("Conv2d", (4, 6, 2), normal(2, 4, 3, 12), groups=2),
    case("Conv2d", (4, 8, 3), normal(2, 4, 4, 4), groups=4, bias=False),
    case("Conv2d", (2, 2, (2, 4)), normal(1, 2, 5, 6), padding="same", dilation=(3, 1)),
    case("Conv2d", (2, 2, 3), normal(0, 2, 4, 4)),
    *[
        case("Conv2d", (2, 3, 3, 1, (1, 2), 1, 1, True, mode), normal(2, 2, 4, 5))
        for mode in ("reflect", "replicate", "circular")
    ],
    case("ConvTranspose1d", (4, 6, 3, 2, 1, 1, 2), normal(2, 4, 7)),
    case("ConvTranspose1d", (2, 3, 2, 4), normal(2, 5), bias=False),
    case("ConvTranspose2d", (3, 2, 4, 2, 1), normal(2, 3, 4, 5)),
    case("ConvTranspose2d", (3, 3, (3, 2), (1, 3), (2, 0), (1, 2), 3, True, 2), normal(2, 3, 4, 5)),
    case("GroupNorm", (2, 6), normal(3, 6, 4, 5) + 10),
    case("GroupNorm", (1, 4, 0.1, False), normal(3, 4)),
    case("InstanceNorm1d", (3,), normal(3, 7)),
    case("InstanceNorm2d", (3,), normal(2, 3, 4, 5), affine=True),
    case("MaxPool1d", (3, 2, 1, 2), normal(2, 3, 11)),
    case("MaxPool2d", (2,), normal(2, 3, 5, 6)),
    case("MaxPool2d", (3, 2, 1), normal(3, 6, 7) - 9),
    case("MaxPool2d", ((4, 3),), normal(2, 2, 9, 7)),
    case("MaxPool2d", (2, 2, 1), normal(1, 2, 5, 4), ceil_mode=True),
    case("MaxPool2d", (4,), normal(1, 2, 3, 9), ceil_mode=True),
    case("AvgPool1d", (3, 2, 1), normal(2, 3, 8)),
    case("AvgPool2d", (2,), normal(2, 3, 5, 6)),
    case("AvgPool2d", (4,), normal(2, 8, 9)),
    case("AvgPool2d", (3, 2, 1, True), normal(2, 2, 6, 7)),
    case("AvgPool2d", (3, 2, 1, True, False), normal(2, 2, 6, 7)),
    case("AdaptiveAvgPool1d", (7,), normal(2, 5)),
    case("AdaptiveAvgPool2d", (1,), normal(2, 3, 4, 5)),
    case("AdaptiveAvgPool2d", ((3, 2),), normal(2, 3, 7, 5)),
    case("LSTM", (3, 4), normal(5, 2, 3)),
    case("LSTM", (3, 4, 2, False), normal(3, 3), (normal(2, 4), normal(2, 4))),
    case(
        "LSTM",
        (3, 4, 2),
        normal(2, 3, 3),
        (normal(4, 2, 4), normal(4, 2, 4)),
        batch_first=True,
        bidirectional=True,
    ),
    case("GRU", (3, 4), normal(5, 2, 3), normal(1, 2, 4)),
    case("GRU", (3, 4, 2), normal(3, 3), batch_first=True, bidirectional=True),
    case("GRU", (3, 4), normal(2, 3, 3), bias=False, batch_first=True),
    case("MultiheadAttention", (6, 2), *[SEQUENCE] * 3),
    case("MultiheadAttention", (6, 2), *[SEQUENCE] * 3, call={"attn_mask": normal(4, 5, 5)}),
    case(
        "MultiheadAttention",
        (6, 3),
        *[SEQUENCE] * 3,
        call={"attn_mask": BLOCKED, "is_causal": True, "need_weights": False},
    ),
    case(
        "MultiheadAttention",
        (6, 2),
        *(normal(2, 4, 6), normal(2, 3, 5), normal(2, 3, 2), PADDING),
        call={"average_attn_weights": False},
        kdim=5,
        vdim=2,
        batch_first=True,
    ),
    case("MultiheadAttention", (6, 2), normal(4, 6), normal(3, 6), normal(3, 6), PADDING[0]),
    case("MultiheadAttention", (6, 1, 0.0, False), SEQUENCE, normal(3, 2, 6), normal(3, 2, 6)),
    case("TransformerEncoderLayer", (6, 2, 5, 0.0), SEQUENCE, BLOCKED),
    case(
        "TransformerEncoderLayer",
        (6, 3, 6, 0.0, "gelu", 0.1, True, True, False),
        normal(2, 3, 6),
        call={"src_key_padding_mask": PADDING},
    ),
    case(
        "TransformerDecoderLayer",
        (6, 2, 4, 0.0),
        *(SEQUENCE, normal(3, 2, 6), BLOCKED),
        call={"memory_key_padding_mask": PADDING, "tgt_is_causal": True},
    ),
    case("TransformerDecoderLayer", (6, 1, 4, 0.0), normal(2, 6), normal(4, 6), norm_first=True),
    case("Upsample", (None, 2), normal(2, 3, 2, 3)),
    case("Upsample", ((5, 2), None, "bilinear", True), normal(2, 3, 3, 4)),
]
for how in ("mean", "sum", "none"):
    smoothed = {"weight": unit(4), "label_smoothing": 0.2, "reduction": how}
    CASES += [
        case("MSELoss", (), normal(3, 2), normal(3, 2), reduction=how),
        case("CrossEntropyLoss", (), 500 * normal(5, 4), labels(5), reduction=how),
        case("CrossEntropyLoss", (), normal(4), np.array(2), reduction=how),
        case("CrossEntropyLoss", (), normal(3, 4, 5), labels(3, 5), ignore_index=1, **smoothed),
        case("CrossEntropyLoss", (), normal(3, 4, 2), unit(3, 4, 2), **smoothed),
        case("BCELoss", (), unit(3, 2), unit(3, 2), weight=unit(2), reduction=how),
        case("BCEWithLogitsLoss", (), EXTREMES, unit(8), reduction=how),
        case(
            "BCEWithLogitsLoss",
            (),
            normal(3, 2),
            unit(3, 2),
            weight=unit(3, 1),
            pos_weight=unit(2),
            reduction=how,
        ),
    ]


def to_torch(tree):
    return map_leaves(lambda x: torch.tensor(x) if isinstance(x, np.ndarray) else x, tree)


def in_our_layout(name, tensor):
    array = tensor.detach().numpy()
    return (
        array.T if array.ndim == 2 and not name.endswith(("Embedding", "Norm", "Loss")) else array
    )


def weighted_sum(outputs, convert=np.asarray):
    """A loss that tells every element of every output apart."""
    ys = [y for y in flatten(outputs)[0] if y is not None]
    weights = (np.cos(np.arange(np.prod(y.shape))).reshape(y.shape) for y in ys)
    return sum((y * convert(w)).sum() for y, w in zip(ys, weights, strict=True)), ys


def assert_close(ours, theirs):
    ours = ours.data if isinstance(ours, pad.Tensor) else ours
    theirs = theirs.detach().numpy() if isinstance(theirs, torch.Tensor) else theirs
    np.testing.assert_allclose(ours, theirs, rtol=1e-8, atol=1e-10, strict=True)


@pytest.mark.parametrize("seed", range(60))
def test_convolutions_of_random_geometry(seed):
    rng = np.random.default_rng(seed)
    axes, large = 1 + seed % 2, seed % 10 == 1  # The large ones are cut into tiles.
    size, dilation, padding, stride = (
        tuple(rng.choice(choices, axes).tolist())
        for choices in ([1, 2, 3, 4], [1, 1, 2], [0, 1, 1, 3], [1, 1, 1, 1, 2, 3])
    )
    channels, outputs = rng.integers(*((16, 24) if large else (1, 7)), size=2)
    lengths = rng.integers(*((18, 24) if large else (7, 10)), size=axes)
    shapes = [(5, channels, *lengths), (outputs, channels, *size), (outputs,)][: 2 + seed % 3]
    arrays = [rng.normal(size=shape) for shape in shapes]
    name, options = f"conv{axes}d", {"stride": stride, "padding": padding, "dilation": dilation}

    tensors = [torch.tensor(array, requires_grad=True) for array in arrays]
    getattr(torch.nn.functional, name)(*tensors, **options).sin().sum().backward()
    gradient = pad.grad(lambda inputs: np.sin(getattr(pad.nn, name)(*inputs, **options)).sum())
    for function in gradient, pad.jit(gradient):
        for ours, tensor in zip(function(arrays), tensors, strict=True):
            assert_close(ours, tensor.grad)


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "jit"])
@pytest.mark.parametrize(("name", "settings", "options", "inputs", "call"), CASES)
def test_layer_matches(name, settings, options, inputs, call, compiled):
    ours = getattr(pad.nn, name)(*settings, **options).astype(np.float64)
    theirs = getattr(torch.nn, name)(*settings, **to_torch(options)).double()
    assert [key for key, _ in ours.named_parameters()] == list(dict(theirs.named_parameters()))

    leaves, structure = flatten(inputs)
    both = {
        id(x): (pad.Parameter(x), torch.tensor(x, requires_grad=True))
        if x.dtype.kind == "f"
        else (x, torch.tensor(x))
        for x in leaves
    }
    our_inputs, their_inputs = (
        unflatten(structure, [both[id(x)][side] for x in leaves]) for side in (0, 1)
    )

    def step(*inputs):
        loss, outputs = weighted_sum(ours(*inputs, **call))
        loss.backward()
        return [y.detach() for y in outputs]

    step = pad.jit(step) if compiled else step
    torch.manual_seed(0)
    for training in (True, True, False):
        # New weights each time, so that a replay of stale ones cannot pass.
        for parameter in theirs.parameters():
            torch.nn.init.normal_(parameter, std=0.5)
        weights = dict(theirs.named_parameters())
        ours.train(training).load_state_dict(weights, strict=False, layout="torch")
        loss, expected = weighted_sum(
            theirs.train(training)(*their_inputs, **to_torch(call)), torch.tensor
        )
        loss.backward()
        for y, their_y in zip(step(*our_inputs), expected, strict=True):
            assert_close(y, their_y)

    for x, their_x in both.values():
        if their_x.requires_grad:
            assert_close(x.grad, their_x.grad)
    for parameter, their_parameter in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert_close(parameter.grad, in_our_layout(name, their_parameter.grad))
    assert ours.state_dict().keys() == theirs.state_dict().keys()
    for key, tensor in theirs.state_dict().items():
        assert_close(ours.state_dict()[key], in_our_layout(name, tensor))


@pytest.mark.parametrize(("name", "settings", "options", "inputs", "call"), CASES)
def test_float32_stays_float32(name, settings, options, inputs, call):
    inputs = map_leaves(lambda x: x.astype(np.float32) if x.dtype.kind == "f" else x, inputs)
    layer = getattr(pad.nn, name)(*settings, **options)
    for training in (True, False):
        _, outputs = weighted_sum(layer.train(training)(*inputs, **call))
        assert {y.dtype for y in outputs} == {np.dtype(np.float32)}


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("conv1d", (normal(2, 4, 9), normal(6, 2, 3), normal(6), 2, 1, 2, 2)),
        ("conv2d", (normal(2, 4, 7, 8), normal(6, 2, 3, 2), normal(6), 2, 1, 2, 2)),
        ("max_pool1d", (normal(2, 3, 10), 3, 2, 1, 2, True)),
        ("max_pool2d", (normal(2, 3, 10, 8), 3, 2, 1, 2, True)),
        ("avg_pool1d", (normal(2, 3, 10), 3, 2, 1, True, False)),
        ("avg_pool2d", (normal(2, 3, 10, 8), 3, 2, 1, True, False)),
        ("embedding", (labels(3), normal(4, 2))),
        ("binary_cross_entropy", (np.array([0.0, 0.0, 1.0, 1.0]), np.array([0.0, 1.0, 0.0, 1.0]))),
    ],
)
def test_function_matches_on_plain_arrays(name, arguments):
    result = getattr(pad.nn, name)(*arguments)
    assert not isinstance(result, pad.Tensor)
    assert_close(result, getattr(torch.nn.functional, name)(*to_torch(arguments)))


@pytest.mark.parametrize(
    "options",
    [
        {"size": 1},
        {"size": 7},
        {"scale_factor": 1.1},
        {"scale_factor": 0.6},
        {"scale_factor": 2.25},
        {"scale_factor": 2.3, "recompute_scale_factor": True},
    ],
    ids=str,
)
def test_interpolation_in_every_mode(options):
    shapes = {
        "linear": [(101,)],
        "bilinear": [(5, 7)],
        "bicubic": [(7, 11)],
        "trilinear": [(2, 3, 4)],
    }
    for mode in "nearest", "nearest-exact", "area", *shapes:
        for shape in shapes.get(mode, [(101,), (5, 7)]):
            for corners in (True, False) if mode in shapes else (None,):
                x, how = normal(2, 3, *shape), {"mode": mode, "align_corners": corners, **options}
                y = torch.nn.functional.interpolate(t := torch.tensor(x, requires_grad=True), **how)
                ours = pad.nn.interpolate(p := pad.Parameter(x), **how)
                y.sin().sum().backward(), np.sin(ours).sum().backward()
                assert_close(ours, y), assert_close(p.grad, t.grad)


@pytest.mark.parametrize("kind", ["Encoder", "Decoder"])
def test_stacks_of_transformer_layers(kind):
    ours, theirs = (
        getattr(nn, f"Transformer{kind}")(
            getattr(nn, f"Transformer{kind}Layer")(6, 2, 6, 0.0, batch_first=True),
            2,
            nn.LayerNorm(6),
        )
        for nn in (pad.nn, torch.nn)
    )
    for parameter in theirs.double().parameters():
        torch.nn.init.normal_(parameter)
    ours.astype(np.float64).load_state_dict(theirs.state_dict(), layout="torch")
    inputs = (normal(2, 5, 6), *[normal(2, 3, 6)] * (kind == "Decoder"), BLOCKED)
    assert_close(ours(*inputs), theirs(*to_torch(inputs)))


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("Linear", (80, 500)),
        ("Embedding", (50, 40)),
        ("Conv2d", (10, 500, (3, 2))),
        ("LSTM", (20, 130)),
        ("MultiheadAttention", (300, 4)),
    ],
)
def test_layers_begin_with_the_same_spread(name, settings):
    pad.seed(0), torch.manual_seed(0)
    ours = getattr(pad.nn, name)(*settings).state_dict()
    for key, tensor in getattr(torch.nn, name)(*settings).state_dict().items():
        assert ours[key].std() == pytest.approx(float(tensor.std()), rel=0.1)


@pytest.mark.parametrize("shape", [(60, 200), (40, 20, 3, 5)])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("uniform_", {"a": -1, "b": 3}),
        ("normal_", {"mean": 2, "std": 3}),
        ("trunc_normal_", {"mean": 1, "std": 2}),
        ("xavier_uniform_", {"gain": 2}),
        ("xavier_normal_", {}),
        ("kaiming_uniform_", {"a": 1}),
        ("kaiming_normal_", {"mode": "fan_out", "nonlinearity": "tanh"}),
        ("orthogonal_", {"gain": 2}),
    ],
)
def test_initialisers_draw_from_the_same_distribution(name, options, shape):
    pad.seed(0), torch.manual_seed(0)
    ours = getattr(pad.nn.init, name)(pad.Parameter(np.zeros(shape)), **options).data
    their_shape = shape[::-1] if len(shape) == 2 else shape
    theirs = getattr(torch.nn.init, name)(torch.zeros(their_shape), **options).numpy()
    levels = [0.05, 0.25, 0.5, 0.75, 0.95]
    np.testing.assert_allclose(
        np.quantile(ours, levels), np.quantile(theirs, levels), atol=0.08 * theirs.std()
    )


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("shape", [(200,), (4, 200), (2, 200, 3)])
def test_cross_entropy_of_many_classes(shape, reduction):
    x, weight = normal(*shape), unit(200)
    target = np.asarray(rng.integers(200, size=shape[:1] + shape[2:] if shape[1:] else ()))
    target.flat[1:2] = -100
    arguments = to_torch((target, weight))
    t = torch.tensor(x, requires_grad=True)
    (
        expected := torch.nn.functional.cross_entropy(t, *arguments, reduction=reduction).sum()
    ).backward()
    f = pad.value_and_grad(
        lambda x, y: pad.nn.cross_entropy(x, y, weight, reduction=reduction).sum()
    )
    for function in f, pad.jit(f):
        value, gradient = function(x, target)
        assert_close(value, expected), assert_close(gradient, t.grad)
        with pytest.raises(IndexError, match="label 200 is neither"):
            function(x, np.full_like(target, 200))
