"""PRAD's own architecture files, unchanged."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from architecture.support import FORMATS, needs_formats, reference
from numpy.testing import assert_allclose

import parallel_ad as pad
from parallel_ad.architecture import load

pytestmark = needs_formats
WIRING = Path(__file__).parent / "wiring"
LSTM = FORMATS / "lstm_attention.json", FORMATS / "lstm_attention.wiring.json"


def differentiate(network, x, compiled, workers):
    def run(x):
        results = network(inputSequence=x)
        results["output"].sum().backward()
        return {name: results[name].detach() for name in ("output", "h", "c")}

    run = pad.jit(run) if compiled else run
    with pad.Engine(workers=workers):
        for _ in range(1 + compiled):  # The second call is a replay.
            network.zero_grad()
            results = run(x)
    return {name: np.asarray(y) for name, y in results.items()} | network.gradients()


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "jit"])
def test_lstm_matches_the_reference(compiled):
    expected = reference("lstm_attention_reference.json")
    network = load(*LSTM, sizes={"input": 3, "hidden": 6, "layers": 2})
    network.load_state_dict(expected["weights"])
    found = differentiate(network, np.array(expected["inputs"]["inputSequence"]), compiled, 2)
    for name in ("output", "h", "c"):
        assert_allclose(found.pop(name), expected[name], rtol=0, atol=1e-12, strict=True)
    for name, gradient in expected["amplified_gradients"].items():
        assert_allclose(found.pop(f"d{name}"), gradient, rtol=0, atol=1e-9, strict=True)
    assert not found


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "jit"])
@pytest.mark.parametrize("shape", [(4, 3, 1), (2, 12, 3, 1)], ids=["small", "large"])
def test_lstm_has_the_same_bits_at_any_worker_count(compiled, shape):
    network = load(*LSTM, sizes={"input": 3, "hidden": 6 if len(shape) == 3 else 96})
    x = np.random.default_rng(0).normal(size=shape)
    runs = [differentiate(network, x, compiled, workers) for workers in (1, 2, 5)]
    first, *others = ({name: y.tobytes() for name, y in run.items()} for run in runs)
    assert all(other == first for other in others)


def test_every_public_file_is_covered():
    covered = {path.stem for path in WIRING.iterdir()} | {"convolutional", "vector_gru", "swin"}
    assert {path.stem for path in (FORMATS / "public").iterdir()} == covered


def test_check_says_where_the_swin_file_disagrees_with_prad(command):
    text = command("check", FORMATS / "public" / "swin.json", status=1)
    assert re.search(r"'WindowAttentionOperation'.*takes 7 inputs, not 2", text)
    assert len(re.findall(r"there it takes \d inputs, not \d", text)) == text.count("fault: ")


@pytest.mark.parametrize("wiring", sorted(WIRING.iterdir()), ids=lambda path: path.stem)
def test_public_file_runs_forward_and_backward(wiring, command):
    path, rng = FORMATS / "public" / wiring.name, np.random.default_rng(0)
    assert "no faults" in command("check", path)
    assert "note" not in command("check", path, "--wiring", wiring)
    network, declared = load(path, wiring), json.loads(wiring.read_text())
    inputs = {
        name: rng.uniform(0, 3, [*leading, *(network.sizes.get(n, n) for n in shape)])
        for section, leading in (("inputs", (3, 2)), ("staticInputs", (2,)))
        for name, shape in declared.get(section, {}).items()
    }

    def loss():
        *_, y = network(**inputs).values()
        return (y * np.random.default_rng(1).normal(size=y.shape)).sum()

    loss().backward()
    gradients, weights = network.gradients(), network.state_dict()
    assert all(np.isfinite(g).all() and g.any() for g in gradients.values())
    by_weight = {slot[1:]: gradient for slot, gradient in gradients.items()}
    assert by_weight.keys() >= weights.keys()

    # AmplifiedSigmoid's slope is not the derivative, so there only what follows it is compared.
    moved = ["V", "b"] if wiring.stem == "batch_lstm" else list(weights)
    direction = {name: rng.normal(size=weights[name].shape) for name in moved}
    ends = []
    for step in (1e-6, -1e-6):
        network.load_state_dict(weights | {k: weights[k] + step * d for k, d in direction.items()})
        ends.append(loss().item())
    slope = sum((by_weight[name] * d).sum() for name, d in direction.items())
    assert slope == pytest.approx((ends[0] - ends[1]) / 2e-6, rel=1e-5)
