"""The examples' models at toy sizes, from a folder. checks/ has them on their real weights."""

import importlib
import json
from pathlib import Path

import numpy as np
import pytest

import parallel_ad as pad

TOKENS = np.random.default_rng(0).integers(30, size=(2, 7))


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples" / "pretrained")
    pad.seed(0)
    return importlib.import_module


def test_gpt2_learns_in_its_adapters_alone_and_decodes_from_a_cache(example, tmp_path):
    gpt2 = example("gpt2_lora")
    config = {"n_embd": 8, "n_head": 2, "n_layer": 1, "n_positions": 9, "vocab_size": 30}
    config["layer_norm_epsilon"] = 1e-5
    (tmp_path / "config.json").write_text(json.dumps(config))
    state = gpt2.GPT2(config).state_dict()
    pad.save(tmp_path / "model.safetensors", {f"transformer.{k}": x for k, x in state.items()})
    model = gpt2.load(tmp_path)
    before = gpt2.perplexity(model, TOKENS)
    step = gpt2.make_step(model, pad.optim.AdamW(gpt2.adapt(model).values(), lr=0.02))
    for _ in range(5):
        step(TOKENS)
    assert gpt2.perplexity(model, TOKENS) < 0.9 * before
    np.testing.assert_array_equal(model.wte.weight.data, state["wte.weight"])

    cached, _ = model(TOKENS[:, -1:], model(TOKENS[:, :-1])[1])
    np.testing.assert_allclose(cached.data, model(TOKENS)[0].data[:, -1:], atol=1e-4)
    assert len(gpt2.generate(model, [1, 2], 3, np.random.default_rng(0))) == 5


def test_the_sentence_encoder_ignores_padding(example):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "max_position_embeddings": 8}
    counts = {"num_attention_heads": 2, "num_hidden_layers": 1, "type_vocab_size": 2}
    others = {"vocab_size": 30, "layer_norm_eps": 1e-12, "hidden_act": "gelu"}
    model = example("minilm_routing").Encoder(sizes | counts | others)
    padding = np.tile(np.arange(7) >= 4, (2, 1))
    short = model(TOKENS[:, :4], padding[:, :4])
    np.testing.assert_allclose(model(TOKENS, padding).data, short.data, atol=1e-5)


def test_resnet_takes_small_grey_images(example):
    resnet = example("resnet_head")
    transform = resnet.as_photographs({"mean": [0, 0.5, 1], "std": [0.5] * 3})
    images, _ = transform((np.ones((1, 8, 8), np.float32), None), None)
    np.testing.assert_allclose(images.mean(axis=(0, 2, 3)), [2, 1, 0], atol=1e-6)
    assert resnet.resnet18(10).eval()(images).shape == (1, 10)
