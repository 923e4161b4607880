"""The one place that reads data: columns of numbers from a CSV file, or arrays from a .npz."""

import csv
import io
import itertools
import os
import re
import unicodedata
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime

import numpy as np

from parallel_ad.architecture.faults import suggestion
from parallel_ad.arrays import Array

MAX_CSV_BYTES = 128 * 2**20
MAX_ARRAY_BYTES = 4 * 2**30
_LINES_BEFORE_HEADER = 100
# With one column they all fit, and the first leaves decimal commas whole.
_DELIMITERS = "\t,;|"
_NUMBER = {
    point: re.compile(
        rf"[-+]?(?=\{point}?\d)(\d*|[1-9]\d{{0,2}}([{group} ']\d{{2,3}})*[{group} ']\d{{3}})"
        rf"(\{point}\d*)?([eE][-+]?\d+)?"
    )
    for point, group in (".,", ",.")
}
_TYPOGRAPHY = str.maketrans("\u2212\u00a0\u202f\u2009\u2019", "-   '")
_TOTAL = re.compile(r"(grand |sub)?totals?:?|sum:?|mean:?|average:?", re.IGNORECASE)


@dataclass(frozen=True)
class DataFile:
    path: str
    encoding: str = "utf-8"
    #: "." or ",", or None to tell from the numbers.
    decimal: str | None = None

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


def _key(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def _tidy(cell: str) -> str:
    cell = cell.translate(_TYPOGRAPHY)
    return f"-{cell[1:-1]}" if cell[:1] + cell[-1:] == "()" else cell  # An accountant's minus.


class Table:
    """The rows under the first line that names all the `wanted` columns."""

    def __init__(self, file: DataFile, wanted: Sequence[str]) -> None:
        self.file = file
        if os.path.getsize(file.path) > MAX_CSV_BYTES:
            raise file.error(f"it is over the limit of {MAX_CSV_BYTES:,} bytes; use a .npz file.")
        try:
            with open(file.path, encoding=file.encoding) as stream:
                self._text = stream.read().removeprefix("\ufeff")
        except (UnicodeError, LookupError) as error:
            raise file.error(
                f"it is not {file.encoding} text ({error}). Save it as a UTF-8 CSV file, or give "
                "--encoding, such as cp1252 or utf-16."
            ) from None
        self.delimiter, start, self.header = self._find_header(wanted)
        self.rows = [
            (line, cells)
            for line, cells in self._parse(self.delimiter)
            if line > start and cells != self.header and not re.match(r"#+(\s|$)", cells[0])
        ]
        while self.rows and self._is_footnote(self.rows[-1][1]):
            self.rows.pop()
        self._check_rows()

    def _parse(self, delimiter: str) -> Iterator[tuple[int, list[str]]]:
        """The rows that are not blank, without their empty cells at the end."""
        reader = csv.reader(io.StringIO(self._text), delimiter=delimiter, skipinitialspace=True)
        try:
            for row in reader:
                cells = [cell.strip() for cell in row]
                while cells and not cells[-1]:
                    cells.pop()
                if cells:
                    yield reader.line_num, cells
        except csv.Error as error:
            raise self.file.error(f"line {reader.line_num}: {error}. Is a quote open?") from None

    def _find_header(self, wanted: Sequence[str]) -> tuple[str, int, list[str]]:
        candidates = [
            (delimiter, line, [cells[0].removeprefix("# "), *cells[1:]])  # As np.savetxt writes.
            for delimiter in _DELIMITERS
            for line, cells in itertools.islice(self._parse(delimiter), _LINES_BEFORE_HEADER)
        ]
        if not candidates:
            raise self.file.error("the file is empty.")
        keys = set(map(_key, wanted))
        best = max(candidates, key=lambda c: (len(keys & set(map(_key, c[2]))), len(c[2]), -c[1]))
        for name in wanted:
            if _key(name) not in map(_key, best[2]):
                raise self.file.error(
                    f"there is no column {name!r}.{suggestion(name, best[2])} The columns need "
                    "a row of names, separated by commas, semicolons, tabs or bars."
                )
        return best

    def _is_footnote(self, cells: list[str]) -> bool:
        alone = sum(map(bool, cells)) == 1 < len(self.header)
        return alone and bool(re.search(r"^\D+$|[^\W\d]{3}:? ", cells[-1]))

    def _check_rows(self) -> None:
        if not self.rows:
            raise self.file.error("there are no rows under the header.")
        for line, cells in self.rows:
            if len(cells) > len(self.header):
                raise self.file.error(
                    f"line {line} has {len(cells)} cells, but the header has {len(self.header)}. "
                    f"Put quotes around a value that contains {self.delimiter!r}."
                )
        line, cells = self.rows[-1]
        label = next(filter(None, cells))
        if _TOTAL.fullmatch(label) and sum(label in other for _, other in self.rows) == 1:
            raise self.file.error(f"line {line} is a {label!r} row, not a sample; delete it.")

    def _cells(self, position: int) -> list[str]:
        return [cells[position] if position < len(cells) else "" for _, cells in self.rows]

    def _position(self, name: str) -> int:
        found = [k for k, other in enumerate(self.header) if other == name]
        found = found or [k for k, other in enumerate(self.header) if _key(other) == _key(name)]
        if len(found) > 1:
            raise self.file.error(f"{len(found)} columns are named {name!r}; rename one.")
        return found[0]

    def numeric_columns(self, besides: Sequence[str]) -> list[str]:
        """Named columns that are mostly numbers, so that one bad cell does not hide a column."""
        skipped = set(map(self._position, besides))

        def is_numeric(position: int) -> bool:
            cells = [_tidy(cell) for cell in self._cells(position) if cell]
            numbers = sum(any(form.fullmatch(cell) for form in _NUMBER.values()) for cell in cells)
            return 2 * numbers > len(cells)

        return [n for k, n in enumerate(self.header) if n and k not in skipped and is_numeric(k)]

    def numbers(self, names: Sequence[str]) -> Array:
        """(rows, names). One decimal mark holds for all of them."""
        columns = [self._cells(self._position(name)) for name in names]
        cells = [_tidy(cell) for row in zip(*columns, strict=True) for cell in row]

        def error(k: int, cause: str) -> ValueError:
            row, column = divmod(k, len(names))
            return self.file.error(f"line {self.rows[row][0]}, column {names[column]!r}: {cause}")

        misfits = {
            point: [k for k, cell in enumerate(cells) if not _NUMBER[point].fullmatch(cell)]
            for point in self.file.decimal or ".,"
        }
        point = min(misfits, key=lambda point: len(misfits[point]))
        for k in misfits[point]:
            if not cells[k]:
                raise error(k, "the value is missing. Fill it in, or delete the row.")
            raise error(k, f"{cells[k][:40]!r} is not a plain number such as -12{point}5.")
        if len(misfits) > 1 and not misfits[","]:
            # Both marks fit. A point is taken as decimal, except where semicolons hint otherwise.
            for k, cell in enumerate(cells):
                if point == "." and ("," in cell or ("." in cell and self.delimiter == ";")):
                    raise error(k, f"{cell!r} is ambiguous. Give --decimal . or --decimal ,")
        plain = str.maketrans(point, ".", " '" + ".,".replace(point, ""))
        values = np.array([float(cell.translate(plain)) for cell in cells])
        for k in np.flatnonzero(~np.isfinite(values)).tolist():
            raise error(k, f"{cells[k][:40]!r} is too large.")
        return values.reshape(-1, len(names))

    def check_oldest_first(self) -> None:
        """Refuse a series whose first column of ISO dates runs backwards, clock changes aside."""
        for position, name in enumerate(self.header):
            cells = self._cells(position)
            try:
                pairs = list(itertools.pairwise(map(datetime.fromisoformat, cells)))
                back = [k for k, (before, after) in enumerate(pairs, 1) if after < before]
            except (ValueError, TypeError):
                continue
            if len(back) > len(cells) // 100 and "-" in cells[0]:
                raise self.file.error(
                    f"line {self.rows[back[0]][0]}, column {name!r}: {cells[back[0]]} is earlier "
                    "than the row above. Sort the series oldest first."
                )
            return
