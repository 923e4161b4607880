import copy
import json
import pickle

import numpy as np
import pytest

import parallel_ad as pad
from parallel_ad.graph.trees import map_leaves

torch = pytest.importorskip("torch")
files = pytest.importorskip("safetensors.torch")
pytestmark = pytest.mark.filterwarnings("error")
TOKENS = np.array([0, 3, 1])


def network(nn):
    """Every matrix is square, so that only the right layout gives the right values."""
    return nn.Sequential(nn.Embedding(4, 4), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))


def assert_same(ours, theirs):
    expected = theirs(torch.tensor(TOKENS)).detach()
    np.testing.assert_allclose(ours(TOKENS).data, expected, atol=1e-5)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize(
    "made", [lambda m: m, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_weights_go_both_ways(made, path):
    ours, theirs = made(network(pad.nn)), network(torch.nn)
    pad.save(path, ours.state_dict(layout="torch"))
    theirs.load_state_dict(files.load_file(path))
    assert_same(ours, theirs)
    with files.safe_open(path, "pt") as file:
        assert file.metadata()["format"] == "pt"
    files.save_file((theirs := network(torch.nn)).state_dict(), path)
    ours.load_state_dict(pad.load(path), layout="torch")
    assert_same(ours, theirs)


def test_pytorchs_state_is_not_loaded_as_ours_without_a_word(path):
    ours, state = network(pad.nn), network(torch.nn).state_dict()
    files.save_file(state, path, {"format": "pt"})
    for given in state, pad.load(path), pad.load(path.parent):
        with pytest.warns(UserWarning, match='layout="torch"'):
            ours.load_state_dict(given)
        ours.load_state_dict(given, layout="native")
    with pytest.raises(ValueError, match='layout="torch"'):
        pad.nn.Linear(2, 3).load_state_dict(torch.nn.Linear(2, 3).state_dict())
    with pytest.raises(ValueError, match="layout must be"):
        ours.load_state_dict(state, layout="pt")


def test_bfloat16_is_read_loaded_and_written(path):
    ours, theirs = network(pad.nn), network(torch.nn).bfloat16()
    files.save_file(state := theirs.state_dict(), path)
    pad.save(path, pad.load(path))
    assert pad.load(path)["1.weight"].dtype.name == "bfloat16"
    assert all(x.equal(state[name]) for name, x in files.load_file(path).items())
    for given in pad.load(path), state:
        (ours := network(pad.nn)).load_state_dict(given, layout="torch")
        assert_same(ours, copy.deepcopy(theirs).float())


def test_tied_tensors(path):
    ours, theirs = network(pad.nn), network(torch.nn)
    theirs[3].weight = theirs[0].weight
    files.save_model(theirs, path)
    ours.load_state_dict(pad.load(path), layout="torch")
    assert_same(ours, theirs)

    ours[3].weight, theirs[3].weight = ours[1].weight, theirs[1].weight
    once = {name: x for name, x in theirs.state_dict().items() if name != "1.weight"}
    assert ours.load_state_dict(once, layout="torch") == ([], [])
    assert_same(ours, theirs)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_shards(tmp_path, encoding):
    ours, theirs = network(pad.nn), network(torch.nn)
    state, index = theirs.state_dict(), tmp_path / "model.safetensors.index.json"
    places = {name: f"part{name[0]}.safetensors" for name in state}
    for file in places.values():
        files.save_file({k: state[k] for k in state if places[k] == file}, tmp_path / file)
    index.write_text(json.dumps({"metadata": {}, "weight_map": places}), encoding)
    assert list(pad.load(index)) == list(state)
    ours.load_state_dict(pad.load(tmp_path), layout="torch")
    assert_same(ours, theirs)
    index.unlink()
    with pytest.raises(IsADirectoryError, match="several files"):
        pad.load(tmp_path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[]", "not an index"),
        ("[" * 100_000, "not an index"),
        ('{"weight_map": {"w": "../model.safetensors"}}', "not a file beside it"),
        ('{"weight_map": {"v": "model.safetensors"}}', "does not hold it"),
        ('{"weight_map": {"w": "gone.safetensors"}}', "gone.safetensors"),
    ],
    ids=range(5),
)
def test_a_bad_index_is_named(path, text, message):
    pad.save(path, {"w": 1.0})
    (index := path.with_suffix(".index.json")).write_text(text)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        pad.load(index)


@pytest.mark.parametrize(("name", "options"), [("AdamW", {}), ("SGD", {"momentum": 0.9})])
def test_training_moves_across_and_back(name, options):
    ours, theirs = network(pad.nn), network(torch.nn)
    our_optimizer = getattr(pad.optim, name)(ours.parameters(), lr=0.05, **options)
    their_optimizer = getattr(torch.optim, name)(theirs.parameters(), lr=0.05, **options)

    def step(model, optimizer, tokens):
        optimizer.zero_grad()
        (model(tokens) ** 2).sum().backward()
        optimizer.step()

    step(theirs, their_optimizer, torch.tensor(TOKENS[:2]))
    ours.load_state_dict(theirs.state_dict(), layout="torch")
    with pytest.warns(UserWarning, match='layout="torch"'):
        our_optimizer.load_state_dict(their_optimizer.state_dict())
    our_optimizer.load_state_dict(their_optimizer.state_dict(), layout="torch")
    for _ in range(2):
        step(ours, our_optimizer, TOKENS), step(theirs, their_optimizer, torch.tensor(TOKENS))
        assert_same(ours, theirs)
        state = our_optimizer.state_dict(layout="torch")
        their_optimizer.load_state_dict(
            map_leaves(lambda x: torch.tensor(x) if isinstance(x, np.ndarray) else x, state)
        )
