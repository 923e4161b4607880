"""A data file and how it is to be read, and the arrays of a .npz file."""

import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from parallel_ad.architecture.faults import suggestion
from parallel_ad.arrays import Array

MAX_ARRAY_BYTES = 4 * 2**30


@dataclass(frozen=True)
class Options:
    """The flags that override what would be guessed of a table. None leaves the guess."""

    encoding: str | None = None
    decimal: str | None = None
    separator: str | None = None
    sheet: str | None = None
    #: Counted from 1, or 0 if there is none.
    header_row: int | None = None
    #: The first and the last line of the data.
    rows: Sequence[int] | None = None
    time: list[str] | None = None
    date_format: str | None = None
    order: str | None = None


@dataclass(frozen=True)
class Reading:
    """How a table was understood, which settles what a later file leaves open.

    Checkpoints store these fields by name.
    """

    #: A checksum of the first line. The next three fields hold for files that share it.
    opening: int | None = None
    encoding: str | None = None
    separator: str | None = None
    header_row: int | None = None
    decimal: str | None = None
    sheet: str | None = None
    time: list[str] | None = None
    date_format: str | None = None
    #: Which of the formats in dates.py the dates turned out to have.
    date_style: str | None = None
    order: str | None = None
    columns: list[str] = field(default_factory=list)
    #: Only a resumed run keeps to these lines.
    rows: Sequence[int] | None = None
    targets: list[str] = field(default_factory=list)
    units: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class DataFile:
    path: str
    options: Options = Options()
    #: Of the file that the network was trained on.
    known: Reading = field(default_factory=Reading)

    @property
    def has_arrays(self) -> bool:
        return self.path.lower().endswith(".npz")

    def error(self, cause: str) -> ValueError:
        return ValueError(f"{self.path}: {cause}")


def read_arrays(file: DataFile) -> dict[str, Array]:
    try:
        with zipfile.ZipFile(file.path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_ARRAY_BYTES:
                raise ValueError(f"its arrays are over the limit of {MAX_ARRAY_BYTES:,} bytes.")
        with np.load(file.path, allow_pickle=False) as arrays:
            return {name: np.asarray(array) for name, array in arrays.items()}
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError, MemoryError) as error:
        raise file.error(f"cannot be read as a .npz file of numbers: {error}") from None


def numeric_array(file: DataFile, arrays: dict[str, Array], name: str) -> Array:
    if name not in arrays:
        raise file.error(f"there is no array {name!r}.{suggestion(name, arrays)}")
    if (array := arrays[name]).dtype.kind not in "biuf" or not array.ndim or not array.size:
        raise file.error(f"{name!r} must hold real numbers, not {array.dtype} {array.shape}.")
    if not np.isfinite(array).all():
        index = np.argwhere(~np.isfinite(array))[0].tolist()
        raise file.error(f"{name!r} has {array[tuple(index)]} at {index}; fill or drop it.")
    return array
