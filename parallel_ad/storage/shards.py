"""Models that are published as a folder, or as several files with an index."""

import json
from pathlib import Path

MAX_INDEX_BYTES = 32 << 20


def entry_of(folder: Path) -> Path:
    """The one index in a folder, or else its one safetensors file."""
    for ending in (".safetensors.index.json", ".safetensors"):
        found = sorted(path for path in folder.iterdir() if path.name.lower().endswith(ending))
        if len(found) == 1:
            return found[0]
        if found:
            names = ", ".join(path.name for path in found[:8])
            raise IsADirectoryError(f"{folder} holds several files ({names}). Name one.")
    raise IsADirectoryError(f"{folder} is a folder with no safetensors file in it.")


def is_index(path: Path) -> bool:
    return path.name.lower().endswith(".index.json")


def shards_of(index: Path) -> dict[str, Path]:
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
