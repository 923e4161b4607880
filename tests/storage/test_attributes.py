"""The state that Modules keep in plain attributes, in a checkpoint."""

import copy
import enum
import itertools
import logging
import random
import threading
from collections import Counter, defaultdict, deque, namedtuple
from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_equal

import parallel_ad as pad
from parallel_ad import nn
from parallel_ad.state.randomness import default_generator

X = np.array([1.0, 2.0])
Pair = namedtuple("Pair", "first second")
Phase = enum.Enum("Phase", "WARM HOT")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


class Smoother(nn.Module):
    def __init__(self, rate=0.5, p=0.0, size=2):
        self.rate, self.options = rate, {"names": ["a"]}
        self.options["p"] = p
        self.average, self.calls, self.previous = np.zeros(size), 0, None
        self.noise = [np.random.default_rng()]
        self.gain, self.dropout = nn.Parameter(np.ones(2)), nn.Dropout(p)

    def forward(self, x):
        self.average += self.rate * (x - self.average)
        self.calls += 1
        y = self.average * self.gain / self.calls + self.noise[0].random()
        self.previous = x * 2
        return y


class Holding(nn.Module):
    def __init__(self, held=None):
        self.held = held

    def hold(self, value):
        self.held = value
        return self


@dataclass(slots=True)
class Tally:
    count: int = 0
    seen: list = field(default_factory=list)


def moved(path, source, target):
    pad.save_checkpoint(path, source)
    pad.load_checkpoint(path, target)
    return target


@pytest.mark.parametrize("wrap", [lambda f: f, pad.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(("before", "warmed"), [(0, 0), (0, 3), (3, 0), (3, 5)])
def test_a_resumed_module_goes_on_as_the_saved_one(path, wrap, before, warmed):
    saved, resumed = Smoother(), Smoother()
    first, second = wrap(saved), wrap(resumed)
    for function, count in (first, before), (second, warmed):
        for k in range(count):
            function(X + k)
    moved(path, {"net": saved}, {"net": resumed})
    assert_equal((resumed.calls, resumed.previous), (before, saved.previous))
    for _ in range(3):
        assert_equal(second(X).data, first(X).data)


def test_settings_are_those_of_the_loading_program(path):
    (saved := Smoother(rate=0.5, p=0.1))(X)
    resumed = Smoother(rate=0.9, p=0.2)
    resumed.dropout.p = 0.3
    moved(path, copy.deepcopy(saved), resumed)
    assert (resumed.rate, resumed.options["p"], resumed.dropout.p) == (0.9, 0.2, 0.3)
    assert resumed.calls == 1
    resumed.rate = 0.7
    assert moved(path, saved, resumed).rate == 0.7


def test_a_setting_that_changed_during_the_run_is_state(path):
    saved = Smoother()
    saved.dropout.p, saved.epoch = 0.4, 7
    resumed = moved(path, saved, Smoother())
    assert (resumed.dropout.p, resumed.epoch) == (0.4, 7)


def test_a_dataclass_and_a_subclass_have_settings_too(path):
    @dataclass
    class Scaled(nn.Module):
        scale: float

    class Halved(Smoother):
        def __init__(self, rate):
            super().__init__(rate)
            self.rate /= 2

    assert moved(path, Scaled(1.0), Scaled(2.0)).scale == 2
    assert moved(path, Halved(1.0), Halved(4.0)).rate == 2


def test_constructors_keep_their_order_and_their_errors():
    class Plain(Holding):
        pass

    class Marked(Holding):
        def __init__(self):
            super().__init__("marked")

    class Both(Plain, Marked):
        pass

    assert (Plain().held, Both().held) == (None, "marked")
    with pytest.raises(TypeError, match="takes no arguments"):
        nn.Module(3)


VALUES = [
    True,
    2**80,
    float("inf"),
    1 + 2j,
    "é",
    b"\xff",
    np.float32(0.1),
    np.array(["a", "bc"]),
    np.arange(6, dtype=np.int8).reshape(2, 3).T,
    np.array(1j),
    [1, (2.0, None), {"a": np.ones(1)}],
    {(1, 2): 3, 4: {5}, "6": frozenset("ab")},
    deque([1, 2], maxlen=3),
    Counter("aab"),
    defaultdict(list, a=[1]),
]


@pytest.mark.parametrize("value", VALUES, ids=range(len(VALUES)))
def test_values_come_back_with_their_types(path, value):
    held = moved(path, Holding().hold(value), Holding()).held
    assert type(held) is type(value)
    assert repr(held) == repr(value) or held == value


def test_objects_that_the_constructor_made(path):
    def made():
        return Holding([Tally(), SimpleNamespace(x=0), Pair(np.zeros(1), 0), Phase.WARM, np.tanh])

    saved, resumed = made(), made()
    tally = resumed.held[0]
    saved.held[0].count, saved.held[0].seen, saved.held[1].x = 2, [3], 4
    saved.held[2:4] = Pair(np.ones(1), 5), Phase.HOT
    assert moved(path, saved, resumed).held == saved.held
    assert resumed.held[0] is tally and resumed.held[2].second == 5


@pytest.mark.parametrize("kind", [np.random.default_rng, np.random.RandomState, random.Random])
@pytest.mark.parametrize("at_first", [False, True])
def test_generators(path, kind, at_first):
    saved = Holding(kind(0)) if at_first else Holding().hold(kind(0))
    saved.held.random()
    resumed = moved(path, saved, Holding(kind(1) if at_first else None))
    assert resumed.held.random() == saved.held.random()


def test_tensors_lose_their_graph_but_tied_views_stay_tied(path):
    def made():
        model = Holding()
        model.weight = nn.Parameter(np.random.default_rng().random((2, 3)))
        model.tied = model.weight.T
        return model

    saved = made()
    resumed = moved(path, saved.hold(saved.weight * 2), made())
    assert isinstance(resumed.held, pad.Tensor) and not resumed.held.requires_grad
    assert_equal(resumed.held.data, saved.weight.data * 2)
    resumed.tied.sum().backward()
    assert_equal(resumed.weight.grad, np.ones((2, 3)))


def test_a_leaf_stays_the_one_that_its_optimizer_trains(path):
    saved, resumed = (Holding(pad.Tensor(X * k, requires_grad=True)) for k in (1, 2))
    leaf = resumed.held
    assert moved(path, saved, resumed).held is leaf
    assert_equal(leaf.data, X)


def test_what_was_shared_is_shared_again(path):
    def made():
        table, log = np.zeros(4), []
        return nn.Sequential(*map(Holding, (table[:1:-1], table, table, log, log)))

    saved = made()
    saved[1].held += np.arange(4)
    saved[3].held.append(1)
    view, table, same, log, same_log = (part.held for part in moved(path, saved, made()))
    table += 1
    assert view.tolist() == [4, 3] and same is table and same_log is log == [1]


def test_the_users_data_is_not_written_to(path):
    data, samples, constant = np.arange(4.0), [[1], [2]], np.ones(3)
    saved = [Holding().hold(data[:2]), Holding().hold(samples[0]), Holding(constant)]
    resumed = [Holding().hold(data[2:]), Holding().hold(samples[1]), Holding(constant)]
    moved(path, saved, resumed)
    assert (resumed[0].held.tolist(), resumed[1].held) == ([0, 1], [1])
    assert (data.tolist(), samples) == ([0, 1, 2, 3], [[1], [2]]) and resumed[2].held is constant


def test_what_a_method_has_added_since_the_save_goes(path):
    class Lazy(nn.Module):
        calls = 0

        def __init__(self):
            self.register_buffer("mean", None)

        def forward(self, x):
            self.calls += 1
            self.mean = x

    model = Lazy()
    pad.save_checkpoint(path, model)
    model(None)
    pad.load_checkpoint(path, model)
    assert model.calls == 0
    model(X)
    resumed = moved(path, model, Lazy())
    assert_equal((resumed.calls, resumed.state_dict()), (1, {"mean": X}))


def test_an_array_of_another_size_changes_nothing(path):
    (saved := Smoother())(X)
    resumed = Smoother(size=3)
    with pytest.raises(ValueError, match=r"'average' was saved with the shape \(2,\)"):
        moved(path, saved, resumed)
    assert resumed.calls == 0


def changed_matrix():
    model = Holding(scipy.sparse.csr_array(np.eye(2)))
    model.held.data *= 2
    return model


def counted_by_layer():
    model = Holding({(layer := nn.ReLU()): 0})
    model.held[layer] += 1
    return model


@pytest.mark.parametrize(
    ("made", "message"),
    [
        (lambda: Holding(itertools.count()), "iterator"),
        (lambda: Holding().hold(Tally()), "Tally"),
        (lambda: Holding([]).hold([Pair(1, 2)]), "Pair"),
        (lambda: Holding({nn.ReLU(): X}), "keys are objects"),
        (changed_matrix, "csr_array"),
        (counted_by_layer, "dict"),
    ],
)
def test_saving_says_what_it_cannot_hold(path, made, message):
    with pytest.raises(TypeError, match=f"cannot hold 'held'.*{message}.*excluded_attributes"):
        pad.save_checkpoint(path, model := made())
    assert not path.exists()
    model.excluded_attributes = ("held",)
    pad.save_checkpoint(path, model)


def test_equipment_is_left_as_it_is(path):
    def made():
        matrix = scipy.sparse.csr_array(np.eye(2))
        model = Holding([threading.Lock(), logging.getLogger(), np.dtype(float), path, matrix])
        model.tokenizer = Tally()
        return model

    saved, resumed = made(), made()
    saved.held[-1].sort_indices()
    held = resumed.held
    del resumed.tokenizer
    assert moved(path, saved, resumed).held is held


def test_only_a_run_that_resumes_takes_the_random_state(path):
    pad.seed(0)
    pad.save_checkpoint(path, model := Holding(default_generator()))
    pad.seed(1)
    pad.load_checkpoint(path, model)
    assert default_generator().random() == np.random.default_rng(1).random()
    pad.load_checkpoint(path, model, generators={})
    assert default_generator().random() == np.random.default_rng(0).random()


def test_jit_follows_what_a_constructor_reads():
    scale = 2

    class Scaling(nn.Module):
        def __init__(self):
            self.scale = scale

    compiled = pad.jit(lambda x: x * Scaling().scale)
    for scale in 2, 3, 4:
        assert_equal(compiled(X), X * scale)
