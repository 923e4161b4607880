import copy
import pickle

import numpy as np
import pytest
from architecture.support import EXAMPLE, EXAMPLE_WIRING, architecture, block, operations
from numpy.testing import assert_allclose, assert_array_equal

import parallel_ad as pad
from parallel_ad.architecture import ArchitectureError, load, register, registry

ONE = [1, 1]


def column(*values):
    return np.array(values, float).reshape(-1, 1, 1)


def flat(tensor):
    return tensor.data.ravel().tolist()


def test_the_example_is_the_gru_that_numpy_gives():
    network = load(EXAMPLE, EXAMPLE_WIRING, {"columns": 2, "hidden": 3, "layers": 2})
    rng = np.random.default_rng(0)
    weights = {name: rng.normal(size=w.shape) for name, w in network.state_dict().items()}
    network.load_state_dict(weights)
    series = rng.normal(size=(4, 2, 1))

    def by_hand(w):
        states, total = [np.zeros((3, 1))] * 2, 0
        for x in series:
            below = w["We"] @ x + w["be"]
            for k, h in enumerate(states):
                z, r = (
                    pad.nn.sigmoid(w["W" + g][k] @ below + w["U" + g][k] @ h + w["b" + g][k])
                    for g in "zr"
                )
                new = np.tanh(w["Wn"][k] @ below + w["Un"][k] @ (r * h) + w["bn"][k])
                below = states[k] = (1 - z) * h + z * new
            total = total + (x + w["Wo"] @ below + w["bo"]).sum()
        return total

    results = network(series=series)
    results["forecast"].sum().backward()
    value, gradients = pad.value_and_grad(by_hand)(weights)
    assert results["state"].shape == (4, 2, 3, 1)
    assert_allclose(results["forecast"].data.sum(), value)
    for name, gradient in gradients.items():
        assert_allclose(network.gradients()[f"d{name}"], gradient, atol=1e-12)


def test_a_batch_gives_what_its_samples_give_in_either_precision():
    network = load(EXAMPLE, EXAMPLE_WIRING, {"layers": 2})
    series = np.random.default_rng(0).normal(size=(3, 5, 1, 1))
    each = np.stack([network(series=series[:, k])["state"].data for k in range(5)], axis=2)
    assert_allclose(network(series=series)["state"].data, each, atol=1e-14)
    narrow = network.astype(np.float32)(series=series)["state"].data
    assert_allclose(narrow, each.astype(np.float32), atol=1e-5, strict=True)


def test_copies_are_networks_of_their_own():
    network = load(EXAMPLE, EXAMPLE_WIRING)
    expected = network(series=column(1, 2))["forecast"].data
    for twin in (copy.deepcopy(network), pickle.loads(pickle.dumps(network))):
        y = twin(series=column(1, 2))["forecast"]
        y.backward()
        assert_array_equal(y.data, expected)
        assert twin.gradients()["dWo"].any()
        assert not network.gradients()["dWo"].any()


def test_four_stages_run_in_order_each_with_its_own_count():
    sections, bindings = {}, {}
    posts = ["postFirst", "postSecond", "postThird", "end"]
    for k, stage in reversed(list(enumerate(["first", "second", "third", "fourth"], 1))):
        sections[f"{posts[k - 1]}Operations"] = operations(f"p{k} = ReLU last{k} > out{k}")
        sections[f"{stage}Layers"] = block(f"h{k} = MatrixAdd below{k} W{k}")
        bindings[f"below{k}"] = {"from": f"h{k}", "layer": "previous", "otherwise": f"p{k - 1}"}
        bindings[f"last{k}"] = {"from": f"h{k}", "layer": "last"}
    wiring = {
        "sizes": {"layers": 2, "firstLayers": 1, "fourthLayers": 4},
        "inputs": {"x": ONE},
        "layerWeights": {f"W{k}": {"shape": ONE, "init": {"constant": 10**k}} for k in range(1, 5)},
        "bindings": bindings,
    }
    network = load(architecture("p0 = ReLU x", **sections), wiring, {"thirdLayers": 3})
    assert [len(w) for w in network.parameters()] == [1, 2, 3, 4]
    assert [y.item() for y in network(x=column(5)).values()] == [15, 215, 3215, 43215]


def test_two_stages_and_which_run_a_name_means():
    file = architecture(
        "a = ReLU x > start",
        firstLayers=block("h = HadamardProduct start W"),
        middleOperations=operations("m = ReLU h > layerZero"),
        secondLayers=block("g = MatrixAdd h a > sameLayer"),
    )
    network = load(file, {"sizes": {"layers": 2}, "inputs": {"x": ONE}, "layerWeights": {"W": ONE}})
    network.load_state_dict({"W": column(10, 20)})
    results = network(x=column(1, 2))
    assert flat(results["layerZero"]) == [10, 20]
    assert flat(results["sameLayer"]) == [11, 21, 22, 42]


def test_nested_layers_and_stacks_of_each_axis():
    nested = {
        "startOperations": operations("s = ReLU x"),
        "layers": block("head = HadamardProduct s Q:dQ > heads"),
        "endOperations": operations("row = MatrixConcatenate allHeads"),
    }
    end = operations(
        "a = MatrixConcatenate allLayers > rows",
        "b = DeepMatrixElementwiseAdd history > total",
        "c = MatrixAdd yesterday chosen > mixed",
    )
    wiring = {
        "sizes": {"layers": 2, "nestedLayers": 3},
        "inputs": {"x": ONE},
        "nestedWeights": {"Q": ONE},
        "bindings": {
            "allHeads": {"from": "head", "nested": "all"},
            "allLayers": {"from": "row", "layer": "all"},
            "history": {"from": "x", "step": "all"},
            "yesterday": {"from": "x", "step": "previous", "otherwise": {"ones": ONE}},
            "chosen": {"from": "head", "step": "first", "layer": 1, "nested": "last"},
        },
    }
    network = load(architecture(layers=[nested], endOperations=end), wiring)
    network.load_state_dict({"Q": np.arange(6.0).reshape(2, 3, 1, 1)})
    results = network(x=column(10, 100, 1000))
    assert results["heads"].shape == (3, 2, 3, 1, 1)
    assert flat(results["rows"][0]) == [0, 10, 20, 30, 40, 50]
    assert flat(results["total"]) == [10, 110, 1110]
    assert flat(results["mixed"]) == [51, 60, 150]
    results["rows"].backward()
    assert_array_equal(network.gradients()["dQ"], np.full((2, 3, 1, 1), 1110.0), strict=True)


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "jit"])
def test_a_gradient_slot_gets_just_the_uses_that_name_it(compiled):
    file = architecture("a = HadamardProduct W:first x:dx", "b = HadamardProduct W a:da > y")
    network = load(file, {"inputs": {"x": ONE}, "weights": {"W": {"shape": ONE, "init": "ones"}}})
    network.load_state_dict({"W": [[3.0]]})

    def run(x):
        network(x=x)["y"].sum().backward()

    run = pad.jit(run) if compiled else run
    run(column(2, 5))
    run(column(1, 0))
    assert {k: g.item() for k, g in network.gradients().items()} == {
        "first": 24,
        "dx": 36,
        "da": 12,
    }
    assert [p.grad.item() for p in network.parameters()] == [48]
    network.zero_grad()
    assert not any(g.any() for g in network.gradients().values())


def test_jit_reads_a_closed_over_input_at_each_call():
    network, x = load(architecture("y = MatrixAdd x x"), {"inputs": {"x": ONE}}), np.array([[[1]]])
    compiled = pad.jit(lambda: network(x=x)["y"])
    assert compiled() == 2
    x[...] = 5
    assert compiled() == 10


def test_layers_may_differ_in_shape():
    nested = {
        "layers": block("head = MatrixMultiply below Q:dQ"),
        "endOperations": operations("h = MatrixConcatenate heads", "g = MatrixAdd h b:db"),
    }
    wiring = {
        "sizes": {"layers": 2, "nestedLayers": 2, "n": {"byLayer": [1, 2, 4]}},
        "staticInputs": {"x": ONE},
        "layerWeights": {"b": {"shape": [1, {"product": ["n", 2]}], "init": "ones"}},
        "nestedWeights": {"Q": {"shape": ["n", "n"], "init": "ones"}},
        "bindings": {
            "below": {"from": "g", "layer": "previous", "otherwise": "x"},
            "heads": {"from": "head", "nested": "all"},
            "top": {"from": "g", "layer": "last"},
        },
    }
    file = architecture(layers=[nested], endOperations=operations("y = ReLU top"))
    network = load(file, wiring)
    y = network(x=[[3]])["y"]
    y.sum().backward()
    assert flat(y) == [9] * 4
    shapes = {name: w.shape for name, w in network.state_dict().items()}
    assert shapes == {"Q.0": (2, 1, 1), "Q.1": (2, 2, 2), "b.0": (1, 2), "b.1": (1, 4)}
    found = {slot: set(gradient.flat) for slot, gradient in network.gradients().items()}
    assert found == {"dQ.0": {12}, "dQ.1": {4}, "db.0": {4}, "db.1": {1}}
    assert "2x1x1, 2x2x2" in network.draw()

    pad.save_checkpoint("weights.safetensors", network.astype(np.float32))
    twin = load(file, wiring).astype(np.float32)
    twin.load_state_dict({name: 0 * w for name, w in twin.state_dict().items()})
    pad.load_checkpoint("weights.safetensors", twin)
    assert_array_equal(twin(x=[[3]])["y"].data, y.data.astype(np.float32), strict=True)
    assert list(load(file, wiring, {"layers": 1}).state_dict()) == ["Q", "b"]


def test_filters_start_by_their_fans():
    wiring = {"weights": {"F": [20, 10, 2, 5], "G": {"shape": [20, 10, 2, 5], "init": "he"}}}
    wiring["staticInputs"] = {"x": ONE}
    spreads = [w.std() for w in load(architecture("y = Tanh x"), wiring).state_dict().values()]
    assert_allclose(spreads, [(2 / 300) ** 0.5, (2 / 100) ** 0.5], rtol=0.05)


def test_initialisers_and_size_formulas():
    inits = ["xavier", "he", {"uniform": 3}, {"normal": 2}]
    wiring = {
        "sizes": {"rows": {"quotient": [{"sum": ["n", "n", 100]}, 3]}, "n": 100},
        "weights": {f"W{k}": {"shape": ["rows", 50], "init": init} for k, init in enumerate(inits)},
    }
    network = load({**architecture("y = Tanh W0"), "wiring": wiring})
    assert network.sizes == {"rows": 100, "n": 100}
    spreads = [w.std() for w in network.state_dict().values()]
    assert_allclose(spreads, [(2 / 150) ** 0.5, 0.2, 3**0.5, 2], rtol=0.05)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"x": column(1)}, "input 'y' is missing"),
        ({"X": column(1), "y": column(1)}, "unknown input 'X'. The nearest is 'x'"),
        ({"x": np.ones((2, 1)), "y": column(1)}, r"\(2, 1\), but must be \(steps, 1, 1\)"),
        ({"x": column(), "y": column()}, r"has shape \(0, 1, 1\)"),
        ({"x": column(1), "y": column(1, 2)}, "steps differs: 1 for 'x', 2 for 'y'"),
        ({"x": np.ones((1, 2, 1, 1)), "y": np.ones((1, 3, 1, 1))}, "batch length differs"),
    ],
)
def test_bad_inputs(inputs, message):
    network = load(architecture("z = MatrixAdd x y"), {"inputs": {"x": ONE, "y": ONE}})
    with pytest.raises(ArchitectureError, match=message):
        network(**inputs)


def test_a_pickle_keeps_its_types_whatever_is_registered_when_it_loads():
    register("Own")(np.square)
    file = architecture("a = Own x", "b = BatchOwn a", "c = ElementwiseInversion b > out")
    stored = pickle.dumps(load(file, {"sizes": {"n": 1}, "inputs": {"x": ["n", 1]}}, {"n": 2}))
    del registry.TYPES["OwnOperation"]
    register("ElementwiseInversion")(np.negative)
    assert flat(pickle.loads(stored)(x=np.array([[[2.0], [3.0]]]))["out"]) == [-15, -80]
