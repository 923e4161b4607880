"""Time steps that are alike run through `scan`, and give what the unrolled steps give."""

import numpy as np
import pytest
from architecture.support import EXAMPLE, EXAMPLE_WIRING, architecture, block, operations
from numpy.testing import assert_allclose

import parallel_ad as pad
from parallel_ad.architecture import ArchitectureError, load, register
from parallel_ad.architecture.unrolling import Unroller

ROW, STEPS = [1, 2], 40


def previous(name, otherwise=None, **indices):
    return {"from": name, "step": "previous", "otherwise": otherwise or {"ones": ROW}, **indices}


def wired(file, **bindings):
    wiring = {
        "sizes": {"layers": 2},
        "inputs": {"x": ROW},
        "weights": {"W": [2, 2], "b": ROW},
        "bindings": bindings,
    }
    return load(file, wiring)


NETWORKS = {
    "gru": lambda: load(EXAMPLE, EXAMPLE_WIRING, {"columns": 2, "hidden": 3, "layers": 2}),
    "no recurrence": lambda: wired(architecture("y = MatrixMultiply x W:dW")),
    "no input": lambda: wired(
        architecture("s = MatrixMultiply p W:dW", "y = Tanh s"), p=previous("y")
    ),
    "the batch reaches the state late": lambda: wired(
        architecture("s = MatrixAdd p:dp old:dx", "y = MatrixMultiply s:ds W:dW"),
        p=previous("y", "b"),
        old=previous("x"),
    ),
    "fixed steps": lambda: wired(
        architecture("h = MatrixMultiply x W:dW", "y = MatrixAddThree h0 x0 ends"),
        h0={"from": "h", "step": "first"},
        x0=previous("x", {"from": "x", "step": 0}),
        ends={"from": "x", "step": "last"},
    ),
    "all layers of the step before": lambda: wired(
        architecture(
            "m = DeepMatrixElementwiseAdd p",
            layers=block("g = MatrixAddThree m x b:db", "h = Tanh g > h"),
            endOperations=operations("y = MatrixMultiply h W:dW > y"),
        ),
        p=previous("h", {"stack": ["x", "b"]}, layer="all"),
    ),
    "shapes that settle": lambda: wired(
        architecture("a = Tanh p", "c = MatrixMultiply x W:dW", "s = MatrixSum a > y"),
        p=previous("c", {"ones": [1, 5]}),
    ),
}


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "jit"])
@pytest.mark.parametrize("batch", [(), (3,)], ids=["single", "batch"])
@pytest.mark.parametrize("name", NETWORKS)
def test_scan_gives_what_unrolling_gives(name, batch, compiled, monkeypatch):
    def outcome(compiled):
        pad.seed(0)
        network = NETWORKS[name]()
        [(key, form)] = network._inputs.items()
        x = pad.Parameter(np.random.default_rng(0).normal(size=(STEPS, *batch, *form.shape)))

        def run():
            results = network(**{key: x})
            sum(np.sin(y).sum() for y in results.values()).backward()
            return {slot: y.detach() for slot, y in results.items()}

        run = pad.jit(run) if compiled else run
        run()
        found = {slot: np.asarray(y) for slot, y in run().items()} | network.gradients()
        return found | {"x": np.zeros(x.shape) if x.grad is None else x.grad}, network._plan(STEPS)

    scanned, short = outcome(compiled)
    monkeypatch.setattr(Unroller, "_repeat", lambda *_: None)
    unrolled, long = outcome(False)
    assert 5 * len(short.instructions) < len(long.instructions)
    assert scanned.keys() == unrolled.keys()
    for slot, expected in unrolled.items():
        assert_allclose(scanned[slot], expected, rtol=1e-9, atol=1e-12, strict=True)


def test_the_first_compiled_call_does_not_grow_with_the_window():
    register("Squashed", vectorized=True)(lambda x: np.tanh(x))
    network = wired(architecture("s = MatrixAdd x p", "y = Squashed s"), p=previous("y"))

    def traced(steps):
        compiled = pad.jit(lambda x: network(x=x)["y"].detach())
        return compiled.graph(np.ones((steps, *ROW))).count("Tanh(")

    assert 0 < traced(50) == traced(500) < 10


def test_a_state_that_grows_is_unrolled():
    file = architecture("wide = MatrixHorizontalConcatenate p x", "y = MatrixSum wide")
    y = wired(file, p=previous("wide"))(x=np.ones((STEPS, *ROW)))["y"]
    assert y.data.ravel().tolist() == list(range(4, 2 * STEPS + 4, 2))


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "jit"])
def test_dropout_draws_a_mask_for_each_step(compiled):
    wiring = {"inputs": {"x": [1, 64]}, "settings": {"dropoutRate": 0.5}}
    network = load(architecture("y = ApplyDropout x"), wiring)
    x = pad.Parameter(np.ones((STEPS, 1, 64)))

    def run():
        y = network(x=x)["y"]
        y.sum().backward()
        return y.detach()

    run = pad.jit(run) if compiled else run
    masks = np.array([np.asarray(run()) for _ in range(2)])
    assert len(np.unique(masks.reshape(-1, 64), axis=0)) == 2 * STEPS
    assert_allclose(x.grad, masks.sum(axis=0))


def test_a_bad_value_in_a_late_step_names_its_operation():
    network = load(
        architecture("y = Embedding i W"), {"inputs": {"i": [1, 1]}, "weights": {"W": [30, 2]}}
    )
    with pytest.raises(ArchitectureError, match=r"'y' at step .*index 30 is not"):
        network(i=np.arange(STEPS).reshape(-1, 1, 1))
