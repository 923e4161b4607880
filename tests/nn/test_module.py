import copy
import pickle

import numpy as np
import pytest

import parallel_ad as pad
from parallel_ad import nn

X = np.random.default_rng(0).normal(size=(6, 3)).astype(np.float32)


class Model(nn.Module):
    def __init__(self):
        self.blocks = [nn.Linear(3, 3), nn.Sequential(nn.BatchNorm1d(3), np.tanh, nn.Dropout())]
        self.heads = {"tied": nn.Linear(3, 3, bias=False)}
        self.heads["tied"].weight = self.blocks[0].weight
        self.gain = nn.Parameter(np.float32(2))
        self.register_buffer("offset", np.ones(3, np.float32))
        self.constant = np.zeros(3)
        self.blocks[0].owner = self

    def forward(self, x):
        return self.heads["tied"](self.blocks[1](self.blocks[0](x))) * self.gain + self.offset


def assert_same_state(first, second):
    assert list(first) == list(second)
    for name in first:
        np.testing.assert_array_equal(first[name], second[name], strict=True)


def test_members_are_found_once_in_containers_and_despite_cycles():
    model = Model()
    assert [name for name, _ in model.named_parameters()] == [
        *("blocks.0.weight", "blocks.0.bias", "blocks.1.0.weight", "blocks.1.0.bias", "gain")
    ]
    assert [name for name, _ in model.named_buffers()][-2:] == [
        *("blocks.1.0.num_batches_tracked", "offset")
    ]
    assert {"blocks.0.weight", "heads.tied.weight"} < model.state_dict().keys()
    assert "constant" not in model.state_dict()
    visited = []
    model.apply(lambda module: visited.append(type(module).__name__))
    assert visited == ["Linear", "BatchNorm1d", "Dropout", "Sequential", "Linear", "Model"]
    assert "  (blocks.1): Sequential(\n    (0): BatchNorm1d(num_features=3," in repr(model)


def test_nesting_is_limited():
    model = nn.Linear(1, 1)
    for _ in range(200):
        model = nn.Sequential(model)
    with pytest.raises(ValueError, match="more than 100 deep"):
        model.parameters()


def test_two_tensors_cannot_share_a_name():
    model = nn.Module()
    model.parts = {1: nn.Buffer(0.0), "1": nn.Buffer(1.0)}
    with pytest.raises(ValueError, match=r"'parts\.1'"):
        model.state_dict()


def test_state_is_copied_out_and_in():
    source, target = Model(), Model()
    source(X)
    state = source.state_dict()
    target.load_state_dict(
        {name: array.astype(array.dtype.kind + "8") for name, array in state.items()}
    )
    assert_same_state(target.state_dict(), state)
    target.load_state_dict(state)
    state["offset"] += 1
    assert source.offset.data[0] == target.offset.data[0] == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"offset": None}, "missing 'offset'"),
        ({"extra": np.ones(1)}, "unexpected 'extra'"),
        ({"offset": np.ones(4)}, r"'offset' has shape \(4,\), not \(3,\)"),
        ({"offset": np.ones(3) * 1j}, "'offset' has dtype complex128"),
        ({"offset": np.array(["a", "b", "c"])}, "'offset' has dtype"),
        ({"heads.tied.weight": np.ones((3, 3))}, "tied"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(change, message):
    model = Model()
    before = model.state_dict()
    state = {k: v for k, v in (Model().state_dict() | change).items() if v is not None}
    with pytest.raises(ValueError, match=message):
        model.load_state_dict(state)
    assert_same_state(model.state_dict(), before)


def test_a_lenient_load_skips_unmatched_names():
    model = Model()
    model.load_state_dict({"gain": 5.0, "extra": 1.0}, strict=False)
    assert model.gain.item() == 5


def test_a_graph_in_flight_keeps_the_weights_it_used():
    layer, x = nn.Linear(100, 100), pad.Parameter(np.ones(100, np.float32))
    expected, y = layer.weight.data.sum(axis=1), layer(x)
    layer.load_state_dict(nn.Linear(100, 100).state_dict())
    y.backward()
    np.testing.assert_allclose(x.grad, expected, atol=1e-5)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_is_independent_and_keeps_ties(clone):
    model = Model().eval()
    before, twin = model.state_dict(), clone(model)
    assert_same_state(twin.state_dict(), before)
    assert twin.heads["tied"].weight is twin.blocks[0].weight
    assert twin.blocks[0].owner is twin
    assert not twin.blocks[1].training
    twin.train()(X).sum().backward()
    twin.gain.data += 1
    assert all(p.grad is not None for p in twin.parameters())
    assert all(p.grad is None for p in model.parameters())
    assert_same_state(model.state_dict(), before)


def test_a_pickle_holds_each_weight_once():
    model = nn.Sequential(nn.Sequential(nn.Linear(200, 200)))
    assert len(pickle.dumps(model)) < 1.1 * 200 * 200 * 4


def test_a_shallow_copy_shares_parameters():
    layer = nn.Linear(2, 2)
    assert copy.copy(layer).weight is layer.weight


def test_astype_and_zero_grad():
    model = Model()
    model(X).sum().backward()
    model.astype(np.float64)(X).sum().backward()
    assert {p.grad.dtype.name for p in model.parameters()} == {"float64"}
    assert {a.dtype.name for a in model.state_dict().values()} == {"float64", "int64"}
    model.zero_grad()
    assert all(p.grad is None for p in model.parameters())


def test_sequential_acts_like_a_list():
    first, last = nn.Linear(3, 4), nn.Linear(4, 2)
    model = nn.Sequential({"first": first, "squash": nn.Tanh()}).append(last)
    assert len(model) == 3
    assert model["first"] is model[0] is first
    np.testing.assert_array_equal(model[1:](first(X)).data, model(X).data)
    assert len(model[1:].append(nn.ReLU())) == 3
    model[-1] = nn.Identity()
    assert list(model.state_dict()) == ["first.weight", "first.bias"]
    assert list(nn.ModuleList([nn.ReLU(), last]).state_dict()) == ["1.weight", "1.bias"]


def test_a_loose_load_says_what_it_skipped():
    model = nn.Linear(3, 1)
    report = model.load_state_dict({"bias": [2.0], "module.weight": [1.0]}, strict=False)
    assert (report.missing_keys, report.unexpected_keys) == (["weight"], ["module.weight"])
    assert model.bias.item() == 2
    assert model.load_state_dict(model.state_dict()) == ([], [])


@pytest.mark.parametrize("at_first", [None, np.ones(5)])
def test_an_assigned_buffer_stays_in_the_state(at_first):
    model = nn.Identity()
    model.register_buffer("average", at_first)
    model.average = np.zeros(2)
    earlier = model.average
    model.average = model.average + 1
    model.average += 2
    assert model.state_dict()["average"].tolist() == [3, 3] and earlier.tolist() == [0, 0]
    model.average = None
    assert not model.state_dict()
    model.average = 4.0
    assert model.state_dict() == {"average": 4}


@pytest.mark.parametrize(
    ("state", "hint"),
    [
        ({"module.0.bias": [1.0]}, "remove 'module.'"),
        ({"bias": [1.0]}, "into the part '0'"),
        ({}, "missing '0.weight'"),
    ],
)
def test_even_a_loose_load_must_match_a_name(state, hint):
    with pytest.raises(ValueError, match=f"no name matches.*{hint}"):
        nn.Sequential(nn.Linear(3, 1)).load_state_dict(state, strict=False)
    assert nn.ReLU().load_state_dict({}) == ([], [])


@pytest.mark.parametrize(
    ("dtype", "fits", "too_large"),
    [
        (np.int32, np.int64(-(2**31)), np.int64(2**31)),
        (np.int64, np.uint64(2**63 - 1), np.uint64(2**63)),
        (np.uint8, np.uint16(255), np.uint16(256)),
        (np.float32, -np.inf, 1e39),
        (np.float16, 2048, 70_000),
        (np.complex64, 1 + 2j, 1e39j),
    ],
)
def test_a_value_must_fit_its_dtype(dtype, fits, too_large):
    model = nn.Module()
    model.seen = nn.Buffer(np.zeros((), dtype))
    model.load_state_dict({"seen": fits})
    with pytest.raises(ValueError, match=f"'seen' holds .* does not fit {np.dtype(dtype)}"):
        model.load_state_dict({"seen": too_large})
    assert model.seen.item() == fits


def test_batch_normalisation_needs_all_but_its_counter():
    model = nn.Sequential(nn.BatchNorm1d(3))
    model(X)
    state = nn.Sequential(nn.BatchNorm1d(3)).state_dict()
    del state["0.num_batches_tracked"]
    assert model.load_state_dict(state) == ([], [])
    assert model[0].running_var.tolist() == [1, 1, 1] and model[0].num_batches_tracked.item() == 1
    del state["0.running_var"]
    with pytest.raises(ValueError, match=r"missing '0\.running_var'\.$"):
        model.load_state_dict(state)
