import math

import numpy as np
import pytest
from architecture import by_element
from architecture.support import architecture, full_name, needs_formats, reference
from numpy.testing import assert_allclose, assert_array_equal

import parallel_ad as pad
from parallel_ad.architecture import ArchitectureError, load, register, registry

CASES = reference("operations.json").get("operations", [])


def single(kind, *values, **settings):
    """A network of one operation, whose matrices are weights and whose numbers are constants."""
    named = {f"x{k}": value for k, value in enumerate(values)}
    weights = {name: np.array(x, float) for name, x in named.items() if np.ndim(x)}
    wiring = {
        "weights": {name: x.shape for name, x in weights.items()},
        "constants": {name: x for name, x in named.items() if name not in weights},
        "settings": settings,
    }
    inputs = " ".join(f"{name}:d{name}" for name in named)
    network = load(architecture(f"y = {kind} {inputs}"), wiring)
    network.load_state_dict(weights)
    return network


def compare(network, case, expected, compiled=False):
    def run(upstream):
        y = network()["y"][0]
        y.backward(upstream)
        return y.detach()

    y = (pad.jit(run) if compiled else run)(np.array(case["upstream"]))
    assert_allclose(y, expected["output"], rtol=0, atol=1e-12)
    exact = expected["backward_is_true_derivative"] or "Amplified" in case["type"]
    for k, gradient in enumerate(expected["backward" if exact else "finite_difference"]):
        if gradient is not None:
            assert_allclose(network.gradients()[f"dx{k}"], gradient, 0, 1e-9 if exact else 1e-7)


@needs_formats
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "jit"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["type"])
def test_matches_prad(case, compiled):
    compare(single(case["type"], *case["inputs"]), case, case, compiled)


@needs_formats
@pytest.mark.parametrize("case", [c for c in CASES if "in_1.2.23" in c], ids=lambda c: c["type"])
def test_matches_the_later_version(case):
    network = single(case["type"], *case["inputs"], pradVersion="1.2.23")
    compare(network, case, case["in_1.2.23"])


@needs_formats
def test_every_type_has_a_reference_case():
    covered = {case["type"] for case in CASES} | {full_name(case[0]) for case in by_element.CASES}
    assert set(registry.TYPES) - covered == {"ApplyDropoutOperation"}


@needs_formats
@pytest.mark.parametrize(
    "case", [case for case in CASES if "Batch" not in case["type"]], ids=lambda case: case["type"]
)
def test_a_batch_is_its_items_whichever_input_has_it(case):
    values, version = case["inputs"], {"pradVersion": case["version"]}
    for k, value in enumerate(values):
        if np.ndim(value) == 2:
            items = [[*values[:k], np.multiply(value, c), *values[k + 1 :]] for c in (1, 0.5, 0.2)]
            each = [single(case["type"], *item, **version)()["y"].data[0] for item in items]
            batched = [*values[:k], np.stack([item[k] for item in items]), *values[k + 1 :]]
            together = single("Batch" + case["type"], *batched, **version)()["y"].data[0]
            assert_allclose(together, each, atol=1e-14)


@pytest.fixture(params=by_element.CASES, ids=lambda case: case[0])
def worked(request):
    kind, function, inputs, *settings = request.param
    rng = np.random.default_rng(0)
    values = [rng.normal(size=x) if isinstance(x, tuple) else x for x in inputs]
    return kind, function, values, dict(*settings)


def test_values_and_gradients_match_those_worked_out_by_element(worked):
    kind, function, values, settings = worked
    network, rng = single(kind, *values, **settings), np.random.default_rng(1)
    expected = np.array(function(*values, **settings))
    upstream = rng.normal(size=expected.shape)
    directions, slopes = {}, {}
    for k, x in enumerate(values):
        if np.ndim(x) and x is not by_element.LABELS:
            directions[k] = rng.normal(size=x.shape)
            moved = ([*values[:k], x + h * directions[k], *values[k + 1 :]] for h in (1e-6, -1e-6))
            above, below = (np.array(function(*each, **settings)) for each in moved)
            slopes[k] = (upstream * (above - below)).sum() / 2e-6

    def run():
        y = network()["y"][0]
        y.backward(upstream)
        return y.detach()

    for call in (run, pad.jit(run)):
        network.zero_grad()
        assert_allclose(np.asarray(call()), expected, atol=1e-12, strict=True)
        found = {k: (network.gradients()[f"dx{k}"] * d).sum() for k, d in directions.items()}
        assert found == pytest.approx(slopes, rel=1e-6, abs=1e-7)
    assert network.astype(np.float32)()["y"].dtype == np.float32


def test_the_callers_batch_may_be_on_any_input(worked):
    kind, _, values, settings = worked
    arrays = {f"x{k}": x for k, x in enumerate(values) if np.ndim(x)}
    wiring = {
        "staticInputs": {name: x.shape for name, x in arrays.items()},
        "constants": {f"x{k}": x for k, x in enumerate(values) if not np.ndim(x)},
        "settings": settings,
    }
    names = " ".join(f"x{k}" for k in range(len(values)))
    network = load(architecture(f"y = {kind} {names}"), wiring)
    for batched in (*([name] for name in arrays), arrays):
        items = [arrays | {name: c * arrays[name] for name in batched} for c in (1, 0.5)]
        together = arrays | {name: np.stack([item[name] for item in items]) for name in batched}
        each = [network(**item)["y"].data[0] for item in items]
        assert_allclose(network(**together)["y"].data[0], each, atol=1e-12)


@pytest.mark.parametrize(
    ("kind", "shapes", "message"),
    [
        ("DeepConvolution", [(2, 4, 4), (2, 3, 3), (1, 1)], "2x3x3 is not a list of stacks"),
        ("DeepConvolution", [(2, 4, 4), (1, 3, 2, 2), (1, 1)], "`c` is both 2 and 3"),
        ("DeepConvolution", [(1, 1, 1), (1, 1, 6, 6), (1, 1)], "would be empty"),
        ("DeepMaxPool", [(1, 4, 5)], "5 is not a multiple of 2"),
        ("DeepConcatenate", [(1, 2, 2)], "would be empty"),
        ("ElementwiseVectorScaling", [(2, 6), (1, 3)], "weights must be at least 2x3"),
        ("ElementwiseVectorConstituentMultiply", [(1, 6), (3, 4), (2, 2)], "at least 3x2"),
        ("ElementwiseVectorConstituentMonoMultiply", [(1, 2), (4, 2), (2, 1)], "at least 1x4"),
        ("ElementwiseVectorConstituentTiledMultiply", [(8, 32), (32, 16), (8, 8)], "tile the w"),
        ("ElementwiseVectorCartesianRotationAndSum", [(64, 2), (15, 15)], "labels, not 225"),
        ("VectorProjection", [(1, 2), (4, 4), (4, 2)], "at least 2x4"),
        ("GravitationalInfluence", [(2, 2), (1, 2), (1, 1), (1, 1)], "distances must be at"),
        ("MatrixVerticalConcatenate", [(1, 2), (1, 2)], "1 input, not 2.*`stack` binding"),
        ("Internal", [(1, 1)], "PRAD does not define it either"),
    ],
)
def test_inputs_that_do_not_fit_are_refused_on_loading(kind, shapes, message):
    with pytest.raises(ArchitectureError, match=message):
        single(kind, *map(np.ones, shapes))


def test_zeros_give_finite_values_and_gradients():
    for network, expected in [
        (single("CosineScaling", [[0, 3], [0, 4]], [[1, 0], [1, 0]]), [[0, 3], [0, 4]]),
        (single("GravitationalInfluence", [[2, 3]], [[0, 2]], [[2]], 1), [[1.5, 0]]),
    ]:
        y = network()["y"][0]
        y.backward(np.ones(y.shape))
        assert y.tolist() == expected
        assert all(np.isfinite(gradient).all() for gradient in network.gradients().values())


def test_a_program_keeps_its_own_type_under_a_replaceable_name():
    register("DeepMaxPool")(lambda x: -x)
    assert single("DeepMaxPool", [[3]])()["y"].item() == -3


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("MatrixConcatenate", np.hstack),
        ("MatrixVerticalConcatenate", np.vstack),
        ("DeepMatrixElementWiseAdd", sum),
        ("Flatten", lambda parts: np.reshape(parts, (-1, 1))),
    ],
)
def test_stacks_keep_the_batch_first(kind, expected):
    wiring = {
        "staticInputs": {"x": [1, 3]},
        "constants": {"shared": {"values": [[7, 8, 9]]}},
        "bindings": {"both": {"stack": ["x", "shared"]}},
    }
    x = np.arange(12.0).reshape(4, 1, 3)
    y = load(architecture(f"y = Batch{kind} both"), wiring)(x=x)["y"].data[0]
    assert_array_equal(y, [expected([item, np.array([[7, 8, 9]])]) for item in x])


@pytest.mark.parametrize("prefix", ["Gpu", "Cuda", "NewGpu", "BatchGpu", "BatchCuda"])
def test_aliases(prefix):
    assert single(f"{prefix}MatrixMultiply", [[1, 2]], [[3], [4]])()["y"].item() == 11


def test_layer_normalization_of_a_constant_row():
    network = single("LayerNormalization", [[2, 2, 2, 2]], layerNormEpsilon=0.5)
    network()["y"].backward(np.array([[[4.0, 0, 0, 0]]]))
    assert_allclose(network.gradients()["dx0"], [[6, -2, -2, -2]])


def test_vectors_that_cancel_have_a_finite_gradient():
    network = single("ElementwiseVectorAdd", [[0, 1]], [[0, 2]])
    network()["y"].backward()
    assert np.isfinite(list(network.gradients().values())).all()


def test_vectorize_gives_like_entries_the_first_angle():
    network = single("Vectorize", [[1, 2, 1, 2, 1]], [[10, 20, 30, 40, 50]])
    y = network()["y"]
    y.backward()
    assert y.data[0, 0, 5:].tolist() == [10, 20, 30, 20, 50]
    assert network.gradients()["dx1"].tolist() == [[1, 2, 1, 0, 1]]


def test_quirks_of_the_forward_pass():
    assert single("TakeLeft", [[1, 2], [3, 4]])()["y"].tolist() == [[[1]]]
    assert single("MatrixBroadcast", [[1, 2]], 1, 3)()["y"].tolist() == [[[1, 2, 1]]]
    assert single("LeakyReLU", [[-2]], leakySlope=0.25)()["y"].item() == -0.5
    capped = single("MultiRowModifiedSoftmax", [[20, 30]])()["y"].data
    assert_allclose(capped, math.sqrt(2) / 2)


def test_dropout_does_not_rescale_and_evaluates_to_its_mean():
    network = single("ApplyDropout", np.ones((40, 50)), dropoutRate=0.25)
    y = network()["y"]
    y.backward()
    assert set(y.data.flat) == {0, 1}
    assert 0.7 < y.data.mean() < 0.8
    assert_array_equal(network.gradients()["dx0"], y.data[0])
    compiled = pad.jit(lambda: network()["y"].detach())
    assert (compiled() != compiled()).any()
    network.eval()
    assert_array_equal(compiled(), 0.75)


@pytest.mark.parametrize("index", [-1, 2, math.nan])
def test_embedding_refuses_a_row_that_it_lacks(index):
    wiring = {"staticInputs": {"i": [1, 1]}, "weights": {"W": [2, 3]}}
    with pytest.raises(ArchitectureError, match=r"'y' at step 0.*rows, 0 to 1"):
        load(architecture("y = Embedding i W"), wiring)(i=[[index]])


def test_a_registered_function_gets_a_batch_form():
    @register("PairSumOperation2", "(m,2*h)->(m,h)")
    def pair_sum(x):
        assert x.ndim == 2
        return x[:, ::2] + x[:, 1::2]

    file = architecture("y = BatchPairSumOperation2 x")
    x = pad.Parameter(np.arange(8.0).reshape(2, 1, 4))
    y = load(file, {"staticInputs": {"x": [1, 4]}})(x=x)["y"]
    y.backward()
    assert y.tolist() == [[[[1, 5]], [[9, 13]]]]
    assert_array_equal(x.grad, 1)


def test_a_registered_operation_class_keeps_its_rule():
    @register("Reversal")
    class Reversal(pad.Operation):
        def forward(self, x):
            return x.copy()

        def backward(self, grad):
            return -grad

    network = single("Reversal", [[3]])
    network()["y"].backward()
    assert network.gradients()["dx0"] == -1


def test_bad_registrations():
    with pytest.raises(ValueError, match="built in"):
        register("BatchTanh")
    with pytest.raises(ValueError, match="not a signature"):
        register("Grow", "(m,n)->(m,k)")
    register("Liar")(lambda x: x.T)
    with pytest.raises(ArchitectureError, match=r"'y' at step 0.*gave shape \(2, 1\)"):
        single("Liar", [[1, 2]])()
