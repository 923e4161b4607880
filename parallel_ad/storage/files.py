"""Named arrays in a safetensors file, which is replaced whole or not at all.

The file's "parallel_ad" metadata is a JSON object: a `checksum`, which older files lack, the
`format_version`, the `names` in their order, the `pairs` that hold complex128 as float64 with a
last axis of 2, perhaps the `foreign` square matrices whose layout is in doubt, and perhaps a
`checkpoint`.
"""

import importlib
import json
import re
import zlib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from parallel_ad import trees
from parallel_ad.arrays import Array
from parallel_ad.core.tensor import Tensor, not_replayed
from parallel_ad.state.effects import read_together
from parallel_ad.state.torch_layouts import (
    ForeignState,
    TorchState,
    as_foreign,
    is_torch_tensor,
    layout_of,
)
from parallel_ad.storage.replacing import PathLike as PathLike
from parallel_ad.storage.replacing import replacing

FORMAT_VERSION = 1
MAX_HEADER_BYTES = 32 << 20  # Escaped as a JSON string, it must fit safetensors' 100 MB.
MAX_INDEX_BYTES = 32 << 20
_KEY = "parallel_ad"
_FIELDS = {"checksum", "format_version", "names", "pairs", "foreign", "checkpoint"}
_BLANK = "--------"  # Stands where the checksum's eight digits will be.
_SEALED = re.compile(r'\{"checksum": "[0-9a-f]{8}", "format_version"')
_TORCH_MARK = {"format": "pt"}
_READABLE = {"BOOL", "BF16", "F16", "F32", "F64", "C64"} | {
    f"{sign}{bits}" for sign in "IU" for bits in (8, 16, 32, 64)
}


def save(path: PathLike, arrays: Mapping[str, ArrayLike]) -> None:
    """Write a dict of arrays, numbers or Tensors. A failure leaves the previous file whole."""
    not_replayed("saves a file")
    if not isinstance(arrays, Mapping):
        raise TypeError(
            f"save takes a path and then a dict of arrays, not {type(arrays).__name__}. "
            "For a model, pass `model.state_dict()`, or use save_checkpoint."
        )
    tensors = {name: value for name, value in arrays.items() if isinstance(value, Tensor)}
    instant = dict(zip(tensors, read_together(list(tensors.values())), strict=True))
    if instant:
        merged: dict[str, Any] = {**arrays, **instant}
        arrays = TorchState(merged) if isinstance(arrays, TorchState) else merged
    write(path, arrays)


def load(path: PathLike) -> dict[str, Array]:
    """Read a safetensors file, an index of such files, or a folder that holds one of the two.

    Nothing is unpickled or run.
    """
    if Path(path).is_dir():
        path = _entry_of(Path(path))
    if not Path(path).name.lower().endswith(".index.json"):
        return read(path)[0]
    places = _shards_of(Path(path))
    parts = {file: read(file)[0] for file in dict.fromkeys(places.values())}
    for name, file in places.items():
        if name not in parts[file]:
            raise ValueError(f"{path} puts {name!r} in {file.name}, which does not hold it.")
    arrays = {name: parts[file][name] for name, file in places.items()}
    return TorchState(arrays) if TorchState in map(type, parts.values()) else arrays


def _entry_of(folder: Path) -> Path:
    """The one index in a folder, or else its one safetensors file."""
    for ending in (".safetensors.index.json", ".safetensors"):
        found = sorted(path for path in folder.iterdir() if path.name.lower().endswith(ending))
        if len(found) == 1:
            return found[0]
        if found:
            names = ", ".join(path.name for path in found[:8])
            raise IsADirectoryError(f"{folder} holds several files ({names}). Name one.")
    raise IsADirectoryError(f"{folder} is a folder with no safetensors file in it.")


def _shards_of(index: Path) -> dict[str, Path]:
    """The file of each array. All lie beside the index."""
    if index.stat().st_size > MAX_INDEX_BYTES:
        raise ValueError(f"{index} is over {MAX_INDEX_BYTES >> 20} MiB, too large for an index.")
    try:
        places = dict(json.loads(index.read_bytes())["weight_map"].items())
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(
            f'{index} is not an index of shards, which is JSON with a "weight_map" ({error!r}).'
        ) from error
    for name, file in places.items():
        if not isinstance(file, str) or Path(file).name != file or file in ("", ".."):
            raise ValueError(f"{index} puts {name!r} in {file!r}, which is not a file beside it.")
    return {name: index.with_name(file) for name, file in places.items()}


def write(path: PathLike, arrays: Mapping[str, Any], **entries: Any) -> None:
    stored = {name: _storable(name, value) for name, value in arrays.items()}
    pairs = [name for name, array in stored.items() if array.dtype == np.complex128]
    stored |= {name: stored[name][..., np.newaxis].view(np.float64) for name in pairs}
    header = {"format_version": FORMAT_VERSION, "names": list(stored), "pairs": pairs, **entries}
    from_torch, foreign = _origin(arrays)
    text = to_json({"checksum": _BLANK, **header} | ({"foreign": foreign} if foreign else {}))
    with replacing(path) as draft:
        try:
            save_file(stored, draft, {_KEY: text} | (_TORCH_MARK if from_torch else {}))
        except SafetensorError as error:
            raise OSError(f"Cannot save {path}, which is left as it was: {error}") from error
        _seal(draft, text)


def _origin(arrays: Mapping[str, Any]) -> tuple[bool, list[str]]:
    """Whether all the matrices have PyTorch's layout, and if not, the names of those that may."""
    layouts = {name: layout_of(value, arrays) for name, value in arrays.items()}
    matrices = {name: layout for name, layout in layouts.items() if np.ndim(arrays[name]) == 2}
    if set((matrices or layouts).values()) == {"torch"}:
        return True, []
    return False, [name for name, layout in matrices.items() if layout != "native"]


def read(path: PathLike) -> tuple[dict[str, Array], dict[str, Any]]:
    """The arrays, and the header that `write` gave them: empty if another program wrote them."""
    with open(path, "rb") as start:  # `open` has clearer errors than safetensors.
        magic = start.read(9)
    try:
        with safe_open(path, framework="np") as file:
            metadata = file.metadata() or {}
            header = _header(path, metadata)
            names = file.keys()
            for name in names:
                if (dtype := file.get_slice(name).get_dtype()) not in _READABLE:
                    raise ValueError(
                        f"{path}: {name!r} is {dtype}, which NumPy lacks. Save it as float32."
                    )
                if dtype == "BF16":
                    importlib.import_module("ml_dtypes")  # It teaches NumPy the name bfloat16.
            arrays = {name: file.get_tensor(name) for name in names}
    except SafetensorError as error:
        raise ValueError(f"{path} {_diagnosis(magic)} ({error}).") from error
    is_sealed = "checksum" in header
    if is_sealed and header["checksum"] != _checksum(metadata[_KEY], arrays, arrays.__getitem__):
        raise ValueError(
            f"{path} is damaged: its contents no longer match their checksum. Use another copy."
        )
    for name in arrays.keys() & header.get("pairs", ()):
        if arrays[name].dtype != np.float64 or arrays[name].shape[-1:] != (2,):
            raise ValueError(f"{path} is damaged: {name!r} does not hold complex pairs.")
        arrays[name] = arrays[name].view(np.complex128)[..., 0]
    in_order = {name: arrays[name] for name in header.get("names", ()) if name in arrays}
    return _with_origin(in_order | arrays, metadata, header), header


def _with_origin(
    arrays: dict[str, Array], metadata: Mapping[str, str], header: Mapping[str, Any]
) -> dict[str, Array]:
    """The arrays, with what the file says of their layout and of their other names."""
    from_torch = _TORCH_MARK.items() <= metadata.items()
    if header and not from_torch:
        foreign = set(header.get("foreign", ()))
        return {name: as_foreign(x) if name in foreign else x for name, x in arrays.items()}
    arrays = {name: as_foreign(array) for name, array in arrays.items()}
    # `safetensors.torch.save_model` stores a tied array under the first of its sorted names, and
    # the others as metadata, among the user's own. Writers that mark the file may keep any name.
    # So only a name that looks like a weight's is trusted to be a tied array.
    aliases = {
        name: kept
        for name, kept in sorted(metadata.items())
        if kept in arrays and name not in arrays and name not in _TORCH_MARK
        if from_torch or kept < name
    }
    tied = {name: arrays[kept] for name, kept in aliases.items() if _are_weights(name, kept)}
    state = (TorchState if from_torch or tied else ForeignState)(arrays | tied)
    state.aliases = aliases
    return state


def _are_weights(name: str, other: str) -> bool:
    owner, _, last = name.rpartition(".")
    return bool(owner) and (last in ("weight", "bias") or other.endswith(f".{last}"))


def to_json(value: object) -> str:
    trees.flatten(value)  # Raises for nesting too deep to be read back.
    text = json.dumps(value, default=_plain)
    if len(text) > MAX_HEADER_BYTES:
        raise ValueError(
            f"The names and metadata take over {MAX_HEADER_BYTES >> 20} MiB. "
            "Put large data in a file of its own, with pad.save."
        )
    return text


def _plain(value: object) -> object:
    if isinstance(value, np.ndarray | np.generic | Tensor) and value.dtype.kind in "biufU":
        return value.tolist()
    raise TypeError(
        "Metadata and settings are stored as JSON: numbers, strings, None, lists and dicts. "
        f"Convert this {type(value).__name__} to one of those."
    )


def _storable(name: object, value: Any) -> Array:
    if not isinstance(name, str) or name == "__metadata__":
        raise TypeError(f'save: {name!r} is no name. Use any string but "__metadata__".')
    if np.ma.is_masked(value):
        raise TypeError(f"save would lose the mask of {name!r}; store the mask as an array too.")
    array = _from_torch(value) if is_torch_tensor(value) else np.asarray(value)
    if array.dtype.name == "bfloat16":
        return np.asarray(array, order="C")
    if array.dtype.kind not in "biufc" or array.real.itemsize > 8:
        raise TypeError(
            f"save needs arrays of numbers of at most 64 bits, but {name!r} is "
            f"{type(value).__name__} of dtype {array.dtype}. Give nested dicts dotted names, and "
            "put text in save_checkpoint's metadata."
        )
    # safetensors copies the buffer as it lies, whatever the strides say.
    return np.asarray(array, array.dtype.newbyteorder("="), order="C")


def _from_torch(tensor: Any) -> Array:
    if str(tensor.dtype) != "torch.bfloat16":
        return np.asarray(tensor.numpy(force=True))
    bits = tensor.detach().view(importlib.import_module("torch").int16).numpy(force=True)
    return np.asarray(bits.view(importlib.import_module("ml_dtypes").bfloat16))


def _checksum(text: str, names: Iterable[str], array_of: Callable[[str], Array]) -> str:
    """The CRC-32 of the header after its first field, and of each array with its description."""
    crc = zlib.crc32(text.partition(",")[2].encode())
    for name in sorted(names):
        array = array_of(name)
        array = array.astype(array.dtype.newbyteorder("<"), copy=False)
        crc = zlib.crc32(json.dumps([name, array.dtype.name, array.shape]).encode(), crc)
        crc = zlib.crc32(array.reshape(-1).view(np.uint8).data, crc)
    return f"{crc:08x}"


def _seal(draft: Path, text: str) -> None:
    """Fill in the checksum of what was written: another thread may be changing the arrays."""
    with safe_open(draft, framework="np") as file:
        checksum = _checksum(text, file.keys(), file.get_tensor)
    with draft.open("r+b") as raw:
        start = raw.read(int.from_bytes(raw.read(8), "little"))
        raw.seek(8 + start.index(_BLANK.encode(), start.index(b'"__metadata__":')))
        raw.write(checksum.encode())


def _header(path: PathLike, metadata: Mapping[str, str]) -> dict[str, Any]:
    if (text := metadata.get(_KEY)) is None:
        if any(map(_SEALED.match, metadata.values())):
            raise ValueError(f"{path} is damaged: its header has lost the name {_KEY!r}.")
        return {}
    try:
        header: dict[str, Any] = json.loads(text)
        newer = header["format_version"] > FORMAT_VERSION
        if not newer:
            names = header["names"] + header["pairs"] + header.get("foreign", [])
            if not all(type(name) is str for name in names):
                raise TypeError("a name is not a string")
            if unknown := header.keys() - _FIELDS:  # It may be a damaged "checksum".
                raise KeyError(min(unknown))
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise ValueError(f"{path} is damaged: its header cannot be read ({error!r}).") from error
    if newer:
        raise ValueError(
            f"{path} has format version {header['format_version']}, and this parallel_ad reads "
            f"up to version {FORMAT_VERSION}. Upgrade parallel_ad."
        )
    return header


def _diagnosis(magic: bytes) -> str:
    if len(magic) < 9 or magic.endswith(b"{"):
        return "is a truncated or damaged safetensors file"
    return (
        "is not a safetensors file. Pickles, torch.save's files and .npz files are not read: "
        "open it with the program that wrote it, and pass its arrays to pad.save"
    )
