"""A data file, the options for reading it, and the record of how it was read."""

from collections.abc import Sequence
from dataclasses import dataclass, field


class DataError(ValueError):
    """A data file cannot be used. The message starts with its path."""


@dataclass
class Options:
    """Each option overrides a guess, unless it is None."""

    encoding: str | None = None
    decimal: str | None = None
    separator: str | None = None
    sheet: str | None = None
    #: Counted from 1, or 0 if there is no header.
    header_row: int | None = None
    #: The first and the last line of the data.
    rows: Sequence[int] | None = None
    time: list[str] | None = None
    date_format: str | None = None
    order: str | None = None


@dataclass
class TableReading(Options):
    """What was given or guessed for a table. Checkpoints store these fields by name."""

    #: A checksum of the first line. A file with the same one is read with the same encoding,
    #: separator and header row.
    opening: int | None = None
    #: The name of the format that the dates had, if only one fitted.
    date_style: str | None = None
    columns: list[str] = field(default_factory=list)
    targets: list[str] = field(default_factory=list)
    units: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class DataFile:
    path: str
    options: Options = field(default_factory=Options)
    #: How the training file was read, which decides where this one is ambiguous.
    trained: TableReading = field(default_factory=TableReading)

    def error(self, cause: str) -> DataError:
        return DataError(f"{self.path}: {cause}")
