"""What commit a0170d9 stored. The files are never to be written again."""

import pickle
from pathlib import Path

import numpy as np
import pytest

import parallel_ad as pad
from parallel_ad import nn
from parallel_ad.state.randomness import default_generator

FOLDER = Path(__file__).with_name("a0170d9")
WEIGHT = [[1, 2], [3, 4]]


def fresh():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Dropout(0.25))
    model._noise, model.average, model.calls = np.random.default_rng(), np.zeros(2), 0
    return model


@pytest.mark.parametrize("name", ["weights", "for_pytorch"])
def test_weights_need_no_layout(name):
    (model := fresh()).load_state_dict(pad.load(FOLDER / f"{name}.safetensors"))
    assert model[0].weight.tolist() == WEIGHT and model[1].num_batches_tracked.item() == 1


def test_a_checkpoint_restores_what_it_holds_and_leaves_the_rest():
    model, path = fresh(), FOLDER / "checkpoint.safetensors"
    optimizer = pad.optim.Adam(model.parameters())
    assert pad.load_checkpoint(path, model, optimizer) == {"step": 1}
    assert model[0].weight.tolist() == WEIGHT
    assert optimizer.state_dict()["state"][0]["step"] == 1
    assert model._noise.random() == np.random.default_rng(5).random()
    assert default_generator().random() == np.random.default_rng(7).random()
    assert (model.average.tolist(), model.calls) == ([0, 0], 0)
    with pytest.raises(ValueError, match=r"saved loaders are \[\]"):
        pad.load_checkpoint(path, model, loader=pad.DataLoader(np.arange(3)))


def test_pickles_open_and_can_be_checkpointed(tmp_path):
    objects = pickle.loads((FOLDER / "objects.pickle").read_bytes())
    model, loader = objects["model"], objects["loader"]
    assert objects["for_pytorch"]["0.weight"].T.tolist() == model[0].weight.tolist() == WEIGHT
    pad.save_checkpoint(tmp_path / "run", model, loader=loader)
    assert [batch.tolist() for batch in loader] == [[1, 5], [2, 0], [3, 4]]
    pad.load_checkpoint(tmp_path / "run", resumed := fresh())
    assert (resumed.average.tolist(), resumed.calls) == ([1, 1], 3)
