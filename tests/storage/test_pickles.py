"""Pickles of commit a0170d9 still load, and new ones name only public paths."""

import copy
import io
import pickle
import pkgutil
import subprocess
import sys
import zipfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal
from storage.pickled_objects import CASES, made, public_objects, used

import parallel_ad as pad
from parallel_ad.old_names import OLD_NAMES
from parallel_ad.optim.schedule import Schedule

ARCHIVE = Path(__file__).with_name("a0170d9") / "pickles.zip"  # It is never to be written again.
with zipfile.ZipFile(ARCHIVE) as archive:
    STORED = {name: archive.read(name) for name in archive.namelist()}
PUBLIC = public_objects()
PICKLED_KINDS = pad.nn.Module, pad.optim.Optimizer, Schedule


def assert_close(results, expected):
    for result, number in zip(results, expected, strict=True):
        assert_allclose(result, number, rtol=2e-4, atol=1e-5)


@pytest.mark.parametrize("entry", [x for x in STORED if "/" in x and not x.endswith("/results")])
def test_an_old_pickle_goes_on_as_it_did(entry):
    name, protocol = entry.split("/")
    if not protocol.isdigit():
        pytest.importorskip("cloudpickle")
        if protocol != sys.implementation.cache_tag:
            pytest.skip("it holds another Python's bytecode")
    assert_close(used(name, pickle.loads(STORED[entry])), pickle.loads(STORED[f"{name}/results"]))


def test_the_old_path_of_every_public_object_leads_to_it():
    def is_found(path, stored):
        now = pkgutil.resolve_name(path)
        with suppress(AttributeError, ImportError):
            loaded = pickle.loads(stored)
            return loaded is now if hasattr(now, "__qualname__") else type(loaded) is type(now)

    lost = [
        x for x, stored in pickle.loads(STORED["public_objects"]).items() if not is_found(x, stored)
    ]
    assert lost == []


def test_all_that_an_old_network_may_hold_loads():
    assert all(map(callable, pickle.loads(STORED["network_parts"])))


def test_the_table_hides_no_module():
    package = Path(pad.__file__).parent
    paths = [package.joinpath(*old.split(".")) for old in OLD_NAMES]
    assert [x for x in paths if x.with_suffix(".py").exists() or any(x.glob("*.py"))] == []


def test_a_new_process_needs_only_pickle_and_gains_no_attribute():
    code = f"""
import pickle, zipfile
frozen, *_ = pickle.loads(zipfile.ZipFile({str(ARCHIVE)!r}).read("tensors/0"))
import parallel_ad, parallel_ad.graph.tensor
assert type(frozen) is parallel_ad.Parameter and not hasattr(parallel_ad, "graph")
assert not hasattr(__import__("sys").modules["parallel_ad.graph.tensor"], "wrap")
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def private_names_in(stored):
    names = []

    class Listing(pickle.Unpickler):
        def find_class(self, module, name):
            names.append(f"{module}:{name}")
            return super().find_class(module, name)

    Listing(io.BytesIO(stored)).load()
    return [x for x in names if x.startswith("parallel_ad") and x not in PUBLIC]


@pytest.mark.parametrize("name", CASES)
def test_a_new_pickle_names_only_public_paths_and_goes_on_as_its_original(name):
    stored, twin = pickle.dumps(thing := made(name)), copy.deepcopy(thing)
    expected = used(name, thing)
    assert_equal(used(name, pickle.loads(stored)), expected)
    assert_equal(used(name, twin), expected)
    assert private_names_in(stored) == []


@pytest.mark.parametrize("how", ["old", "new", "state_dict"])
def test_a_resumed_run_has_the_dtype_objects_that_fast_paths_look_for(how):
    model, optimizer, _ = run = made("StepLR")
    if how == "state_dict":
        for part in model, optimizer:
            part.load_state_dict(pickle.loads(pickle.dumps(part.state_dict())))
    else:
        model, optimizer, _ = pickle.loads(
            STORED["StepLR/4"] if how == "old" else pickle.dumps(run)
        )
    buffer = pickle.loads(pickle.dumps(pad.nn.Buffer(1.0)))
    running = [x for slot in optimizer._slots() for x in slot.history[1].values()]
    assert running and all(x.dtype.isbuiltin for x in [*model.parameters(), *running, buffer])


@pytest.mark.parametrize("shape", [(1, 4, 1), (2, 2, 1), (1, 4, 4), (4, 4, 1)])
def test_an_unpickled_input_gives_the_same_bits(shape):
    generator = np.random.default_rng(0)
    weight = pad.Parameter(generator.normal(size=shape[1:]))
    for x in generator.normal(size=(20, *shape[:2])):
        assert_equal((pickle.loads(pickle.dumps(x)) @ weight).data, (x @ weight).data)


def test_an_old_network_can_be_pickled_again():
    network = pickle.loads(pickle.dumps(pickle.loads(STORED["Network/4"])))
    assert_close(used("Network", network), pickle.loads(STORED["Network/results"]))


@pytest.mark.parametrize("name", pad.stats.__all__)
def test_a_distribution_is_pickled_by_its_name(name):
    family = getattr(pad.stats, name)
    assert pickle.loads(pickle.dumps(family)) is family


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_what_distributions_and_sparse_matrices_share_stays_shared(duplicate):
    scale, matrix = pad.Parameter(1.0), made("SparseArray")
    things = scale, pad.stats.norm(0, scale=scale), matrix, 2 * matrix
    scale, frozen, matrix, double = duplicate(things)
    scale.data = np.array(3.0)
    assert frozen.pdf(1.0).item() == pad.stats.norm.pdf(1.0, 0, 3.0)
    assert (matrix + double).nnz == matrix.nnz


def test_every_public_class_and_function_pickles_by_a_public_path():
    named = {x: value for x, value in PUBLIC.items() if hasattr(value, "__qualname__")}
    assert [x for x, value in named.items() if private_names_in(pickle.dumps(value))] == []


def test_every_layer_optimizer_and_schedule_has_a_case():
    stored = b"".join(pickle.dumps(made(name), 2) for name in CASES).decode("latin-1")
    kinds = [x for x in PUBLIC.values() if isinstance(x, type) and issubclass(x, PICKLED_KINDS)]
    missing = {x.__name__ for x in kinds if f"\n{x.__name__}\n" not in stored}
    assert missing == {"Module", "Optimizer", "SGD"}  # The cases have users' subclasses of these.
