import copy
import json
import pickle

import numpy as np
import pytest

import parallel_ad as pad
from parallel_ad.trees import map_leaves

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


def through_file(write):
    def route(state, path):
        write(state, path)
        return pad.load(path)

    return route


marked_file = through_file(lambda state, path: files.save_file(state, path, {"format": "pt"}))
bare_file = through_file(files.save_file)
our_file = through_file(lambda state, path: pad.save(path, state))


def each(change, state):
    return {name: change(value) for name, value in state.items()}


KNOWN = {
    "tensors": lambda state, path: state,
    "parameters": lambda state, path: each(torch.nn.Parameter, state),
    "marked file": marked_file,
    "folder": lambda state, path: marked_file(state, path) and pad.load(path.parent),
    "pad.save": our_file,
    "saved again": lambda state, path: our_file(marked_file(state, path), path),
    "pickled": lambda state, path: pickle.loads(pickle.dumps(marked_file(state, path))),
    "copied": lambda state, path: copy.deepcopy(marked_file(state, path)),
}
IN_DOUBT = {
    "bare file": bare_file,
    "saved again": lambda state, path: our_file(bare_file(state, path), path),
    "renamed": lambda state, path: dict(marked_file(state, path)),
    "cast": lambda state, path: each(lambda x: x.astype(float), marked_file(state, path)),
    "averaged": lambda state, path: each(lambda x: (x + x) / 2, bare_file(state, path)),
    "as arrays": lambda state, path: each(torch.Tensor.numpy, state),
    "by columns": lambda state, path: each(lambda x: x.t().contiguous().t(), state),
    "mixed file": lambda state, path: our_file(
        state | {"0.weight": state["0.weight"].numpy().copy()}, path
    ),
}


@pytest.mark.parametrize("route", KNOWN)
def test_what_is_known_to_be_pytorchs_is_converted(route, path):
    ours, theirs = network(pad.nn), network(torch.nn)
    ours.load_state_dict(given := KNOWN[route](theirs.state_dict(), path))
    assert_same(ours, theirs)
    ours.load_state_dict(given, layout="native")
    np.testing.assert_array_equal(ours[1].weight.data, theirs[1].weight.detach())


@pytest.mark.parametrize("route", IN_DOUBT)
def test_a_square_matrix_of_doubtful_origin_needs_a_layout(route, path):
    ours, theirs = network(pad.nn), network(torch.nn)
    given, before = IN_DOUBT[route](theirs.state_dict(), path), ours.state_dict()
    with pytest.raises(ValueError, match=r"'1\.weight' is a square matrix.*layout="):
        ours.load_state_dict(given)
    np.testing.assert_equal(ours.state_dict(), before)
    ours.load_state_dict(given, layout="torch")
    assert_same(ours, theirs)


def test_no_layout_is_asked_for_where_it_cannot_matter(path):
    model = pad.nn.Sequential(pad.nn.Embedding(3, 3), pad.nn.Linear(3, 1), pad.nn.Linear(1, 1))
    state = each(lambda x: x + 1, model.state_dict())
    model.load_state_dict(bare_file(each(torch.tensor, state), path))
    np.testing.assert_equal(model.state_dict(), state)


def test_a_matrix_that_was_transposed_by_hand_is_not_transposed_back(path):
    theirs, ours = torch.nn.Linear(3, 3), pad.nn.Linear(3, 3)
    state = marked_file(theirs.state_dict(), path)
    ours.load_state_dict(each(lambda x: x.T.copy(), state))
    np.testing.assert_array_equal(ours.weight.data, theirs.weight.detach().T)
    state["weight"] = state["weight"].T.copy()
    for given in state, each(torch.t, theirs.state_dict()):
        with pytest.raises(ValueError, match="square matrix"):
            ours.load_state_dict(given)
    theirs, ours = torch.nn.Linear(2, 3), pad.nn.Linear(2, 3)
    for given in each(torch.t, theirs.state_dict()), theirs.state_dict():
        ours.load_state_dict(given)
        np.testing.assert_array_equal(ours.weight.data, theirs.weight.detach().T)


def test_a_foreign_square_computes_as_any_array(path):
    plain = np.arange(4.0).reshape(2, 2)
    square = bare_file({"w": torch.tensor(plain)}, path)["w"]
    for function in np.sum, np.linalg.det, lambda w: w @ w[0], pad.jit(lambda w: w.T @ w[0]):
        assert type(function(square)) is type(function(plain))
        np.testing.assert_array_equal(function(square), function(plain))


def test_a_layout_that_does_not_fit_is_named():
    with pytest.raises(ValueError, match='layout="native"'):
        pad.nn.Linear(2, 3).load_state_dict(torch.nn.Linear(3, 2).state_dict())
    with pytest.raises(ValueError, match="layout must be"):
        pad.nn.Linear(2, 3).load_state_dict({}, layout="pt")


def test_pad_save_takes_any_of_pytorchs_tensors(path):
    weight = torch.nn.Parameter(torch.arange(6.0).reshape(2, 3).bfloat16())
    given = {"leaf": weight, "view": weight.T, "one": weight[0, 1], "z": torch.tensor(1j).conj()}
    pad.save(path, given)
    for name, tensor in files.load_file(path).items():
        assert tensor.dtype == given[name].dtype and tensor.equal(given[name])


def test_a_note_in_the_metadata_is_no_tied_tensor(path):
    notes = {"largest": "weight", "stats.frozen": "bias"}
    files.save_file(torch.nn.Linear(2, 2).state_dict(), path, notes)
    state = pad.load(path)
    assert sorted(state) == ["bias", "weight"]
    with pytest.raises(ValueError, match="square matrix"):  # Nor does it show whose file this is.
        pad.nn.Linear(2, 2).load_state_dict(state)
    assert pad.nn.Linear(2, 2).load_state_dict(state, layout="torch") == ([], [])


def test_a_tie_between_names_of_any_form_reaches_the_model(path):
    theirs, ours = torch.nn.Module(), pad.nn.Module()
    theirs.first = theirs.second = torch.nn.Parameter(torch.ones(2))
    ours.first, ours.second = pad.Parameter(np.zeros(2)), pad.Parameter(np.zeros(2))
    files.save_model(theirs, path)
    ours.load_state_dict(pad.load(path))
    assert ours.first.tolist() == ours.second.tolist() == [1, 1]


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
    assert pad.load(path).keys() == theirs.state_dict().keys()
    ours.load_state_dict(pad.load(path))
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
    our_optimizer.load_state_dict(their_optimizer.state_dict())
    with pytest.raises(ValueError, match="of Parameter 1 is a square matrix"):
        our_optimizer.load_state_dict(our_optimizer.state_dict(layout="torch"))
    for _ in range(2):
        step(ours, our_optimizer, TOKENS), step(theirs, their_optimizer, torch.tensor(TOKENS))
        assert_same(ours, theirs)
        state = our_optimizer.state_dict(layout="torch")
        their_optimizer.load_state_dict(
            map_leaves(lambda x: torch.tensor(x) if isinstance(x, np.ndarray) else x, state)
        )


@pytest.mark.parametrize("view", [np.asarray, np.ascontiguousarray, pad.Tensor, lambda x: x[:]])
def test_a_plain_view_of_pytorchs_matrix_is_still_in_doubt(view, path):
    state = network(torch.nn).state_dict()
    pad.save(path, state)
    for arrays in pad.load(path), {name: x.numpy() for name, x in state.items()}:
        with pytest.raises(ValueError, match="which way round"):
            network(pad.nn).load_state_dict({name: view(x) for name, x in arrays.items()})


def test_an_npz_file_needs_its_layout(tmp_path, path):
    ours, theirs = network(pad.nn), network(torch.nn)
    np.savez(tmp_path / "w.npz", **{name: x.numpy() for name, x in theirs.state_dict().items()})
    with np.load(tmp_path / "w.npz") as archive:
        pad.save(path, archive)
        for state in archive, pad.load(path):
            with pytest.raises(ValueError, match="which way round"):
                ours.load_state_dict(state)
        ours.load_state_dict(archive, layout="torch")
    assert_same(ours, theirs)


def test_a_note_that_save_model_would_not_write_is_no_tie(path):
    files.save_file({"y.weight": torch.ones(2)}, path, {"x.weight": "y.weight"})
    assert list(pad.load(path)) == ["y.weight"]
