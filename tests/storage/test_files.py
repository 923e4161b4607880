"""pad.save and pad.load."""

import json
import os
import pickle
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import parallel_ad as pad
from parallel_ad.storage import files

BLOCK = np.arange(24.0).reshape(2, 3, 4)
LAYOUTS = {
    "plain": BLOCK,
    "fortran": np.asfortranarray(BLOCK),
    "transposed": BLOCK.transpose(1, 0, 2),
    "strided": BLOCK[::-1, :, ::2],
    "broadcast": np.broadcast_to(BLOCK[0, 0], (3, 4)),
    "0-d": np.array(7.0),
    "empty": np.zeros((0, 3)),
}
DTYPES = ["?", "i1", "u2", "i4", "u8", "f2", "f4", "f8", ">f8", "c8", "c16", ">c16"]
posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX files and signals")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "arrays.safetensors"


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_and_layout_comes_back(path, dtype):
    block = (BLOCK * (1 + 2j) if "c" in dtype else BLOCK).astype(dtype)
    arrays = {name: array.astype(dtype, copy=False) for name, array in LAYOUTS.items()}
    arrays |= {"view": block[::-1, :, 1::2].T, "element": block[1, 1, 1], 'é "x"\n': block}
    pad.save(path, arrays)
    loaded = pad.load(path)
    assert list(loaded) == list(arrays)
    for name, array in arrays.items():
        native = array.astype(array.dtype.newbyteorder("="))
        np.testing.assert_array_equal(loaded[name], native, strict=True)
        assert type(loaded[name]) is np.ndarray and loaded[name].flags.writeable


def test_tensors_numbers_and_nothing(path):
    pad.save(str(path), {"w": pad.Parameter([1.0, 2.0]), "step": 3, "list": [1, 2]})
    assert {k: v.tolist() for k, v in pad.load(path).items()} == {
        "w": [1.0, 2.0],
        "step": 3,
        "list": [1, 2],
    }
    pad.save(path, {})
    assert pad.load(path) == {}


def test_pytorch_opens_our_files_and_we_open_its(path):
    torch = pytest.importorskip("torch")
    from safetensors.torch import load_file, save_file

    complex_arrays = {"single": (BLOCK * 1j).astype("c8"), "double": BLOCK.T * (1 + 2j)}
    pad.save(path, LAYOUTS | complex_arrays)
    tensors = load_file(path)
    tensors["double"] = torch.view_as_complex(tensors["double"])
    for name, array in (LAYOUTS | complex_arrays).items():
        np.testing.assert_array_equal(tensors[name].numpy(), array, strict=True)

    save_file({"w": torch.arange(3)}, path)
    assert pad.load(path)["w"].tolist() == [0, 1, 2]
    save_file({"w": torch.ones(3).to(torch.float8_e5m2)}, path)
    with pytest.raises(ValueError, match=r"'w' is F8_E5M2.*float32"):
        pad.load(path)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ([BLOCK], "dict of arrays"),
        ({1: BLOCK}, "1 is no name"),
        ({"__metadata__": BLOCK}, "is no name"),
        ({"a": {"b": BLOCK}}, "'a' is dict"),
        ({"a": "text"}, "'a' is str"),
        ({"a": np.ma.masked_less(BLOCK, 3)}, "mask of 'a'"),
    ],
)
def test_refused_arrays_leave_the_old_file(path, arrays, message):
    pad.save(path, {"old": 1})
    with pytest.raises(TypeError, match=message):
        pad.save(path, arrays)
    assert list(pad.load(path)) == ["old"]


def test_bad_paths(tmp_path):
    with pytest.raises(FileNotFoundError, match="no folder"):
        pad.save(tmp_path / "absent" / "a", {})
    with pytest.raises(OSError, match="is a folder"):
        pad.save(tmp_path, {})
    with pytest.raises(FileNotFoundError, match="absent"):
        pad.load(tmp_path / "absent")


def test_every_truncation_is_noticed(path):
    pad.save(path, {"a": np.arange(3.0)})
    whole = path.read_bytes()
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match="truncated"):
            pad.load(path)


def test_a_pickle_is_not_run(path, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    path.write_bytes(pickle.dumps(MakesFolder()))
    with pytest.raises(ValueError, match="not a safetensors file"):
        pad.load(path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("header", "message"),
    [
        (json.dumps({"format_version": 2}), "version 2.*Upgrade"),
        (json.dumps({"format_version": 1, "names": [[]], "pairs": []}), "damaged"),
        (json.dumps({"format_version": 1, "names": [], "pairs": ["a"]}), "complex pairs"),
        ("[" * 100_000, "damaged"),
        ("3", "damaged"),
    ],
    ids=["newer", "names", "pairs", "deep", "number"],
)
def test_unreadable_headers(path, header, message):
    safetensors.numpy.save_file({"a": BLOCK}, path, {"parallel_ad": header})
    with pytest.raises(ValueError, match=message):
        pad.load(path)


@posix
@pytest.mark.parametrize("action", ["SIG_DFL", "SIG_IGN"], ids=["killed", "write fails"])
def test_a_save_that_stops_halfway_leaves_the_old_file(path, action):
    pad.save(path, {"old": 1})
    script = f"""
import resource, signal, sys, numpy, parallel_ad.storage as storage
signal.signal(signal.SIGXFSZ, signal.{action})
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
storage.save(sys.argv[1], {{"new": numpy.ones(100_000)}})
"""
    result = subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True)
    if action == "SIG_DFL":
        assert result.returncode == -signal.SIGXFSZ
    else:
        assert "left as it was" in result.stderr
        assert os.listdir(path.parent) == [path.name]
    assert list(pad.load(path)) == ["old"]


@posix
def test_permissions_and_links_are_those_of_a_plain_write(path, tmp_path):
    (plain := tmp_path / "plain").touch()
    pad.save(path, {"a": 1})
    assert path.stat().st_mode == plain.stat().st_mode
    path.chmod(0o640)
    (link := tmp_path / "latest").symlink_to(path)
    pad.save(link, {"b": 2})
    assert link.is_symlink() and list(pad.load(path)) == ["b"]
    assert path.stat().st_mode & 0o777 == 0o640


@posix
@pytest.mark.parametrize("name", ["arrays.safetensors", "latest"])
def test_a_write_protected_file_is_kept(path, name):
    pad.save(path, {"old": 1})
    path.with_name("latest").symlink_to(path)
    path.chmod(0o444)
    for save in pad.save, pad.save_checkpoint:
        with pytest.raises(PermissionError, match=f"{name}: it is write-protected"):
            save(path.with_name(name), {})
    assert list(pad.load(path)) == ["old"] and len(os.listdir(path.parent)) == 2


def test_a_file_that_is_protected_during_the_save_is_kept(path, monkeypatch):
    pad.save(path, {"old": 1})

    def protect_meanwhile(*arguments):
        safetensors.numpy.save_file(*arguments)
        path.chmod(0o444)

    monkeypatch.setattr(files, "save_file", protect_meanwhile)
    with pytest.raises(PermissionError):
        pad.save(path, {"new": 1})
    assert list(pad.load(path)) == ["old"]


def test_a_header_that_could_not_be_read_back_is_refused(path, monkeypatch):
    monkeypatch.setattr(files, "MAX_HEADER_BYTES", 1000)
    with pytest.raises(ValueError, match="metadata take over"):
        pad.save(path, {"a" * 1000: 1})


def test_no_changed_byte_goes_unnoticed(path):
    arrays = {"b": np.arange(3, dtype="i4"), "a": np.array([[1j]])}
    files.write(path, arrays, checkpoint={"rate": 0.5})
    whole, expected = path.read_bytes(), files.read(path)
    for position, byte in enumerate(whole):
        for other in {byte ^ 1, byte ^ 0x1C}:  # The second makes a uint32 of an int32.
            path.write_bytes(whole[:position] + bytes([other]) + whole[position + 1 :])
            with pytest.raises(ValueError, match=r"damaged|not a safetensors file|Upgrade"):
                files.read(path)
    path.write_bytes(whole)
    np.testing.assert_equal(files.read(path), expected)


def test_an_array_that_changes_during_the_save_does_not_spoil_the_checksum(path, monkeypatch):
    array = np.zeros(3)

    def save_amid_changes(*arguments):
        array[0] += 1
        safetensors.numpy.save_file(*arguments)
        array[1] += 1

    monkeypatch.setattr(files, "save_file", save_amid_changes)
    pad.save(path, {"a": array})
    assert pad.load(path)["a"].tolist() == [1, 0, 0]


def test_a_stored_checksum_still_holds():
    """The file is never to be written again: it stands for those on users' disks."""
    arrays, header = files.read(Path(__file__).with_name("version1_checksum.safetensors"))
    np.testing.assert_equal(arrays, {"é": [[0, 1, 2]], "a": 1 + 2j})
    assert "checksum" in header
