"""From a file to rows of text cells, through `csv` or openpyxl, within the limits on size."""

import bz2
import csv
import gzip
import io
import lzma
import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from decimal import Decimal
from pathlib import Path
from typing import IO

from parallel_ad.suggestions import suggestion
from parallel_ad.tables.files import DataError, DataFile
from parallel_ad.tables.numerals import WorkbookNumber, marks

#: The cells of each row, without their outer spaces, by the line that the row starts on.
Grid = dict[int, list[str]]

MAX_BYTES, MAX_CELLS, MAX_COLUMNS, _MAX_SHEET_ROWS = 128 * 2**20, 2**26, 2**17, 2**20
_UNREAD = (".xls", ".xlsb", ".ods", ".numbers", ".parquet", ".feather", ".npy", ".zst", ".7z")


@contextmanager
def _opened(file: DataFile, suffix: str) -> Iterator[IO[bytes]]:
    with open(file.path, "rb") as raw:
        try:
            yield raw
        except DataError:
            raise
        except Exception as error:  # Each library has exceptions of its own for a damaged file.
            raise file.error(f"it cannot be read as a {suffix} file: {error}.") from None


def _check_size(file: DataFile, size: int = 0, rows: int = 0, columns: int = 0) -> None:
    sizes = (size, MAX_BYTES, "bytes unpacked"), (rows * columns, MAX_CELLS, "cells")
    for count, limit, what in (*sizes, (columns, MAX_COLUMNS, "columns")):
        if count > limit:
            raise file.error(f"it is over the limit of {limit:,} {what}; use a .npz file.")


def _only_member(raw: IO[bytes]) -> IO[bytes]:
    archive = zipfile.ZipFile(raw)
    names = [name for name in archive.namelist() if not re.search("^__MACOSX/|/$", name)]
    if len(names) != 1:
        raise ValueError(f"it holds {len(names)} files, so unpack the one that is meant")
    return archive.open(names[0])


def read_bytes(file: DataFile) -> bytes:
    if (suffix := Path(file.path).suffix.lower()) in _UNREAD:
        raise file.error(f"{suffix} files are not read. Save it as .xlsx or .csv.")
    module = {".gz": gzip, ".bz2": bz2, ".xz": lzma}.get(suffix)
    with _opened(file, suffix) as raw:
        stream = module.open(raw) if module else _only_member(raw) if suffix == ".zip" else raw
        data: bytes = stream.read(MAX_BYTES + 1)
    _check_size(file, len(data))
    return data


def decode(file: DataFile, data: bytes, encoding: str) -> str:
    try:
        return io.TextIOWrapper(io.BytesIO(data), encoding).read().removeprefix("\ufeff").rstrip()
    except (UnicodeError, LookupError) as error:
        raise file.error(
            f"it is not {encoding} text ({error}). Save it as a UTF-8 CSV file, or give "
            "--encoding, such as cp1252 or utf-16."
        ) from None


def split(file: DataFile, text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    """The rows, with their lines. An empty row comes last, unless a quote is left open."""
    _check_size(file, rows=text.count("\n") + text.count(separator), columns=1)
    csv.field_size_limit(MAX_BYTES)  # With the wrong separator, a whole line is one field.
    reader = csv.reader(io.StringIO(text + "\n\n"), delimiter=separator, skipinitialspace=True)
    line = widest = 1
    for row in reader:
        if len(row) > widest or line * widest > MAX_CELLS:
            _check_size(file, rows=line, columns=(widest := max(widest, len(row))))
        yield line, [cell.strip() for cell in row] or [""]
        line = reader.line_num + 1


def text_grid(file: DataFile, text: str, separator: str) -> Grid:
    grid, lines = dict(split(file, text, separator)), text.split("\n")
    if (last := grid.popitem()[0]) <= len(lines):
        raise file.error(f"a quote opens in line {last} and never closes.")
    # Two stray quotes, such as ditto marks, make one cell of all the rows between them.
    for start, end in zip(grid, [*grid, last][1:], strict=True):
        if end - start > 1:
            rows = [line.split(separator) for line in lines[start - 1 : end - 1]]
            alike = len(set(map(len, rows))) == 1 < len(rows[0])
            if alike and any(all(marks(x.strip()) for x in xs) for xs in zip(*rows, strict=True)):
                raise file.error(
                    f"a quote that opens in line {start} closes in line {end - 1}, which makes one "
                    "row of them. Remove both quotes."
                )
    return grid


def sheets(file: DataFile) -> Iterator[tuple[str, Grid]]:
    """The sheet that is asked for, or else all visible ones, starting with the one trained on."""
    import openpyxl  # Slow to import, and needless for a CSV file.

    # openpyxl warns of each style or feature that it skips.
    with _opened(file, ".xlsx") as raw, warnings.catch_warnings(action="ignore"):
        _check_size(file, sum(member.file_size for member in zipfile.ZipFile(raw).infolist()))
        with closing(openpyxl.load_workbook(raw, read_only=True, data_only=True)) as book:
            chosen = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
            if (name := file.options.sheet) is not None:
                chosen = [s for s in book.worksheets if s.title.casefold() == name.casefold()]
            if name is not None and not chosen:
                raise file.error(f"there is no sheet {name!r}.{suggestion(name, book.sheetnames)}")
            for sheet in sorted(chosen, key=lambda sheet: sheet.title != file.trained.sheet):
                sheet.reset_dimensions()  # Some programs state a wrong size.
                grid, widest = {}, 1
                for line, row in enumerate(sheet.iter_rows(), 1):
                    if line > _MAX_SHEET_ROWS:
                        raise ValueError(f"a sheet is over the limit of {_MAX_SHEET_ROWS:,} rows")
                    _check_size(file, rows=line, columns=(widest := max(widest, len(row))))
                    grid[line] = [_cell_text(x.value, x.number_format) for x in row] or [""]
                yield sheet.title, grid


def _cell_text(value: object, number_format: str | None) -> str:
    if type(value) not in (int, float):
        return "" if value is None else str(value).strip().removesuffix(" 00:00:00")
    # A percentage is read as it is shown, and so as in a CSV file saved from the sheet.
    if "%" in re.sub(r'"[^"]*"|[\\_].', "", number_format or ""):
        return WorkbookNumber(f"{Decimal(repr(value)).scaleb(2):f}%")
    return WorkbookNumber(value)
