"""The wiring files of examples/wiring train their networks under jit."""

import numpy as np
import pytest
from architecture.support import (
    FORMATS,
    ROOT,
    architecture,
    block,
    needs_formats,
    operations,
    reference,
)

import parallel_ad as pad
from parallel_ad.architecture import check, load

WIRING = ROOT / "examples" / "wiring"


def assert_learns(network, x, loss_of):
    optimizer = pad.optim.Adam(network.parameters(), lr=0.01)

    @pad.jit
    def step(x):
        loss = loss_of(network(Input=x)["Output"][-1])
        loss.backward()
        optimizer.step(clip_norm=1.0)
        return loss.detach()

    eager = loss_of(network(Input=x)["Output"][-1]).item()
    losses = [float(step(x)) for _ in range(60)]
    assert losses[0] == pytest.approx(eager)
    assert max(losses[-5:]) < losses[0] / 3


@needs_formats
@pytest.mark.parametrize("name", ["convolutional", "convolutional_column"])
def test_convolutional(name):
    file, wiring = reference("public/convolutional.json"), WIRING / f"{name}.json"
    if name == "convolutional_column":  # The copy in PRAD's tests differs so.
        [end] = (v for key, v in file["timeSteps"][0].items() if key.lower() == "endoperations")
        end[-1:] = operations(
            "row = MatrixTranspose v_h_b", "p = Softmax row", "y = MatrixTranspose p > Output"
        )
    assert not check(file, wiring).notes
    rng, labels = np.random.default_rng(0), np.arange(16) % 4
    images = rng.normal(size=(4, 1, 8, 8))[labels] + rng.normal(size=(16, 1, 8, 8))
    chosen = np.arange(16), labels
    assert_learns(load(file, wiring), images, lambda p: -np.log(p.reshape(16, 4)[chosen]).mean())


@needs_formats
def test_vector_gru():
    files = FORMATS / "public" / "vector_gru.json", WIRING / "vector_gru.json"
    assert not check(*files).notes
    x = np.random.default_rng(0).uniform(0.2, 1, size=(4, 8, 2, 2))
    mean = (x[..., 0] * np.exp(1j * x[..., 1])).sum(axis=-1).mean(axis=0)
    target = np.stack([mean.real, mean.imag], axis=-1)[:, None]
    assert_learns(load(*files), x, lambda y: ((y - target) ** 2).mean())


def test_graph_attention():
    """PRAD's file is not among the reference files, so a smaller network reads the same wiring."""
    layer = {
        "startOperations": operations("keys = MatrixMultiply nodeFeatures LinearWeights"),
        "layers": block(
            "scores = GraphAttention keys AdjacencyMatrix AttentionWeights",
            "shares = Softmax scores",
            "feature_aggregation = FeatureAggregation shares keys",
        ),
        "endOperations": operations(
            "pairs = DeepConcatenate feature_aggregation_array",
            "votes = DeepPairwiseAttention pairs PairwiseAttentionWeights",
            "mixed = DeepMatrixElementWiseMultiplySum pairs votes",
            "skipped = MatrixMultiply keys ResidualWeights",
            "swiglu_act = MatrixAdd mixed skipped",
        ),
    }
    end = operations("y = MatrixAverage swiglu_act_last > Output")
    file = architecture(layers=[layer], endOperations=end)
    x = np.random.default_rng(0).normal(size=(8, 6, 4))
    target = x[..., :1] + x[..., 1:2].mean(axis=1, keepdims=True)
    assert_learns(
        load(file, WIRING / "graph_attention.json"), x, lambda y: ((y - target) ** 2).mean()
    )
