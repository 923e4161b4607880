"""Layers and weights that a Module holds where its search for members does not go."""

import copy
import functools
import logging
from collections import UserDict, deque
from dataclasses import dataclass
from types import MappingProxyType, SimpleNamespace

import numpy as np
import pytest

import parallel_ad as pad
from parallel_ad import nn


@dataclass(slots=True)
class Helper:
    part: object


def in_array(part):
    array = np.empty(1, object)
    array[0] = part
    return array


HOLDERS = {
    "set": lambda part: {part},
    "deque": lambda part: [deque([part])],
    "mapping": lambda part: UserDict(part=part),
    "proxy": lambda part: MappingProxyType({"part": part}),
    "namespace": lambda part: SimpleNamespace(parts=[part]),
    "helper": lambda part: Helper(Helper(part)),
    "array": in_array,
    "method": lambda part: part.forward,
    "partial": functools.partial,
    "closure": lambda part: lambda x: x + part(x),
    "jit": pad.jit,
    "checkpoint": pad.checkpoint,
}


class Holding(nn.Module):
    def __init__(self, held):
        self.layer, self.held = nn.Linear(2, 2), held


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_layer_that_would_be_left_out_is_reported(holder, tmp_path):
    model = nn.Sequential(Holding(HOLDERS[holder](nn.Linear(2, 2))))
    save = functools.partial(pad.save_checkpoint, tmp_path / "run", model)
    for use in model.parameters, model.state_dict, save:
        with pytest.raises(TypeError, match=r"holds a Linear at '0\.held.*neither trained nor"):
            use()
    model[0].excluded_attributes = ("held",)
    assert list(model.state_dict()) == ["0.layer.weight", "0.layer.bias"]


@pytest.mark.parametrize("holder", HOLDERS)
def test_one_that_is_found_elsewhere_is_not(holder):
    model = Holding(None)
    model.held = HOLDERS[holder](model.layer)
    assert list(model.state_dict()) == ["layer.weight", "layer.bias"]


def test_a_checkpoint_may_name_it_beside_the_model(tmp_path):
    scale = nn.Parameter([2.0])
    pad.save_checkpoint(tmp_path / "run", {"net": Holding(Helper(scale)), "scale": scale})
    assert pad.load(tmp_path / "run")["model.scale"] == 2


def test_class_attributes_and_slots():
    class Shared(nn.Module):
        gain = nn.Parameter([1.0])

    class Slotted(nn.Module):
        __slots__ = ("mean",)

        def __init__(self):
            self.mean = nn.Buffer([0.0])

    for model, name in (Shared(), "gain"), (Slotted(), "mean"):
        with pytest.raises(TypeError, match=f"'{name}', on its class or in a slot"):
            model.state_dict()


def test_what_is_no_part_of_the_model_passes():
    teacher, parent = nn.Linear(2, 2).requires_grad_(False).eval(), nn.Module()
    parent.gain, parent.child = nn.Parameter([1.0]), Holding(None)
    optimizer = pad.optim.SGD(parent.parameters())
    parent.child.held = [lambda x: teacher(x), parent.eval, optimizer, logging.getLogger(), Helper]
    assert len(parent.child.train().parameters()) == 2
    assert not teacher.training


@pytest.mark.parametrize("holder", HOLDERS)
def test_the_mode_reaches_a_layer_without_weights(holder):
    model = Holding(HOLDERS[holder](dropout := nn.Dropout()))
    assert len(model.eval().parameters()) == 2
    assert not dropout.training


def test_such_a_model_can_still_be_copied_and_printed():
    twin = copy.deepcopy(model := Holding(Helper(nn.Linear(2, 2))))
    assert twin.held.part.bias.tolist() == model.held.part.bias.tolist()
    assert "(layer): Linear" in repr(twin)


def test_an_excluded_layer_is_not_trained_or_switched():
    model = Holding(nn.Linear(2, 2))
    model.excluded_attributes = ("held",)
    assert len(model.eval().parameters()) == 2 and model.held.training
    model.excluded_attributes = "held"
    with pytest.raises(TypeError, match="tuple of names"):
        model.parameters()


@pytest.mark.filterwarnings("error")
def test_the_search_does_not_disturb_jit():
    model = Holding(np.random.default_rng(0))
    step = pad.jit(lambda: sum(p.sum() for p in model.parameters()) * model.held.random())
    total = sum(p.sum().item() for p in model.parameters())
    expected = total * np.random.default_rng(0).random(3)
    np.testing.assert_allclose([step().item() for _ in range(3)], expected, rtol=1e-5)


def test_pytorchs_layers_and_parameters():
    torch = pytest.importorskip("torch")
    for held in torch.nn.GRU(1, 1), [torch.nn.Parameter(torch.ones(1))], Helper(torch.nn.PReLU()):
        with pytest.raises(TypeError, match=r"PyTorch's \w+ at 'held.*pad\.nn's"):
            Holding(held).parameters()
    model = Holding([torch.ones(2), torch.nn.Dropout()])
    assert len(model.eval().parameters()) == 2 and not model.held[1].training
