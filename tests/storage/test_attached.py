"""Trainers, callbacks and optimizers among a Module's attributes."""

import copy
import inspect
from dataclasses import dataclass

import numpy as np
import pytest
from numpy.testing import assert_equal

import parallel_ad as pad
from parallel_ad import nn

X = np.ones((2, 3), np.float32)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


class Net(nn.Module):
    def __init__(self, trainer=None):
        self.layer, self.trainer, self.callbacks = nn.Linear(3, 3), trainer, []

    def attach(self, trainer):
        self.trainer = trainer


class Trainer:
    def __init__(self, size, how):
        self.data, self.batches, self.critic = np.arange(size), iter(range(9)), nn.Linear(3, 1)
        self.models = {"net": (net := Net(self if how == "argument" else None))}
        if how == "method":
            net.attach(self)
        elif how == "callback":
            net.callbacks.append(self.report)

    def report(self):
        return len(self.data)


@pytest.mark.parametrize("how", ["argument", "method", "callback"])
def test_a_trainer_is_no_part_of_its_model(path, how):
    first, second = Trainer(3, how), Trainer(5, how)
    assert len(first.models["net"].parameters()) == 2
    pad.save_checkpoint(path, first.models["net"])
    pad.load_checkpoint(path, second.models["net"])
    assert_equal(second.models["net"].state_dict(), first.models["net"].state_dict())
    assert second.report() == 5


class Average:
    def __init__(self, model, part=None):
        self.model, self.total, self.part = model, 0, part


class Averaged(nn.Module):
    def __init__(self, part=None):
        self.averages = [Average(self, part)]
        self.average = Average(self)


def test_a_helper_that_the_model_made_is_part_of_it(path):
    (model := Averaged()).average.total = 4
    pad.save_checkpoint(path, copy.deepcopy(model))
    pad.load_checkpoint(path, resumed := Averaged())
    assert resumed.average.total == 4
    with pytest.raises(TypeError, match="neither trained nor saved"):
        Averaged(nn.Linear(2, 2)).parameters()


class Patience:
    def __init__(self):
        self.waited = 0

    def wait(self):
        self.waited += 1


def test_callbacks_are_restored_where_they_are_attached_again(path):
    model, resumed, bare = Net(), Net(), Net()
    model.callbacks += Patience(), print
    resumed.callbacks += Patience(), print
    model.callbacks[0].wait()
    pad.save_checkpoint(path, model)
    pad.load_checkpoint(path, resumed)
    pad.load_checkpoint(path, bare)
    assert (resumed.callbacks[0].waited, resumed.callbacks[1], bare.callbacks) == (1, print, [])


def test_objects_that_the_model_made_later_are_refused(path):
    class Growing(Net):
        def forward(self):
            self.callbacks.append(Patience())

    (model := Growing())()
    with pytest.raises(TypeError, match="cannot hold 'callbacks'"):
        pad.save_checkpoint(path, model)


class Agent(nn.Module):
    def __init__(self):
        self.layer, self.scale = nn.Linear(3, 3), nn.Parameter(np.ones(3))
        self.optimizer = pad.optim.Adam(self.layer.parameters(), lr=0.1)
        self.schedules = [pad.optim.lr_scheduler.StepLR(self.optimizer, 2)]
        self.layer.shared = pad.optim.SGD(self.parameters())

    def learn(self, outer):
        for _ in range(3):
            ((self.layer(X) * self.scale) ** 2).sum().backward()
            for part in self.optimizer, outer, *self.schedules:
                part.step()
        return self.state_dict()


@pytest.mark.parametrize("saved_by_hand", [False, True])
def test_a_models_own_optimizer_and_schedule_resume(path, saved_by_hand):
    model, resumed = Agent(), Agent()
    outer, other = (pad.optim.RMSprop([m.scale]) for m in (model, resumed))
    model.learn(outer)
    pad.save_checkpoint(path, model, [outer, model.optimizer][: 1 + saved_by_hand])
    pad.load_checkpoint(path, resumed, [other, resumed.optimizer][: 1 + saved_by_hand])
    assert_equal(resumed.learn(other), model.learn(outer))
    pad.load_checkpoint(path, alone := Agent())
    assert alone.schedules[0].last_epoch == 3
    pad.save_checkpoint(path, model.layer)  # Its optimizer trains more than this layer.
    pad.load_checkpoint(path, alone.layer)
    assert_equal(alone.layer.state_dict(), model.layer.state_dict())


def test_copies_keep_slots():
    @dataclass(slots=True)
    class Counting(nn.Module):
        calls: int = 0

    assert copy.deepcopy(Counting(3)).calls == copy.copy(Counting(3)).calls == 3


def test_the_constructor_keeps_its_signature():
    Net()
    assert inspect.getfullargspec(Net.__init__).args == ["self", "trainer"]
    assert list(inspect.signature(Net).parameters) == ["trainer"]
