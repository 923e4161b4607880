"""From a file to rectangles of text: the ways to split a CSV file, or a workbook's sheets."""

import bz2
import gzip
import io
import lzma
import re
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from datetime import datetime
from decimal import Decimal
from itertools import pairwise
from pathlib import Path
from typing import Any

import pandas as pd

from parallel_ad.architecture.data_files import DataFile
from parallel_ad.architecture.faults import suggestion
from parallel_ad.architecture.numerals import Stored, numeral

MAX_BYTES = 128 * 2**20
MAX_CELLS = 2**26
MAX_COLUMNS = 2**17
_MAX_SHEET_ROWS = 2**20
_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_UNREAD = (".xls", ".xlsb", ".ods", ".numbers", ".parquet", ".feather", ".npy", ".zst", ".7z")
_QUOTED = re.compile(r'(?<!\w)"[^"]*"')


def is_workbook(file: DataFile) -> bool:
    return file.path.lower().endswith((".xlsx", ".xlsm"))


def read_bytes(file: DataFile) -> bytes:
    """Unpacked, and never further than the limit."""
    suffix = Path(file.path).suffix.lower()
    if suffix in _UNREAD:
        raise file.error(f"{suffix} files are not read. Save it as .xlsx or .csv.")
    with open(file.path, "rb") as raw, _unpacking(file, suffix):
        unpack = {**_OPENERS, ".zip": _only_member}.get(suffix)
        stream = unpack(raw) if unpack else raw
        data: bytes = stream.read(MAX_BYTES + 1)
    _check_bytes(file, len(data))
    return data


def _only_member(raw: io.BufferedReader) -> Any:
    archive = zipfile.ZipFile(raw)
    names = [name for name in archive.namelist() if not re.search("^__MACOSX/|/$", name)]
    if len(names) != 1:
        raise ValueError(f"it holds {len(names)} files, so unpack the one that is meant")
    return archive.open(names[0])


@contextmanager
def _unpacking(file: DataFile, suffix: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Each library has exceptions of its own for a damaged file.
        if str(error).startswith(f"{file.path}: "):
            raise
        raise file.error(f"it cannot be read as a {suffix} file: {error}.") from None


def _check_bytes(file: DataFile, count: int) -> None:
    if count > MAX_BYTES:
        raise file.error(f"it is over the limit of {MAX_BYTES:,} bytes unpacked; use a .npz file.")


def _check_cells(file: DataFile, rows: int, columns: int) -> None:
    if rows * columns > MAX_CELLS or columns > MAX_COLUMNS:
        raise file.error(
            f"{rows:,} rows of up to {columns:,} cells are over the limit of {MAX_CELLS:,} cells "
            f"or {MAX_COLUMNS:,} columns; use a .npz file."
        )


def opening(data: bytes) -> int:
    return zlib.crc32(data[:4096].split(b"\n")[0])


def decode(file: DataFile, data: bytes, encoding: str) -> str:
    try:
        text = io.TextIOWrapper(io.BytesIO(data), encoding).read()
    except (UnicodeError, LookupError) as error:
        raise file.error(
            f"it is not {encoding} text ({error}). Save it as a UTF-8 CSV file, or give "
            "--encoding, such as cp1252 or utf-16."
        ) from None
    # pandas would end a cell at a NUL, and so could cut a number short.
    return text.removeprefix("\ufeff").replace("\0", "\ufffd").rstrip()


def unquoted_lines(text: str) -> list[str]:
    return _QUOTED.sub("q", text).split("\n")


def split(file: DataFile, text: str, separator: str, rows: int | None = None) -> pd.DataFrame:
    """Cells without their outer spaces, indexed by the line that the row starts on."""
    _check_cells(file, text.count("\n") + 1, 1 + (separator in text))  # Before lines are made.
    lines = unquoted_lines(text)
    width = 1 + max(line.count(separator) for line in lines)
    _check_cells(file, len(lines), width)
    try:
        # pandas only warns where it would drop cells.
        with warnings.catch_warnings(action="error", category=pd.errors.ParserWarning):
            grid = pd.read_csv(
                io.StringIO(text),
                sep=separator,
                header=None,
                names=range(width),
                index_col=False,
                nrows=rows,
                dtype=object,
                na_filter=False,
                skip_blank_lines=False,
                skipinitialspace=True,
                low_memory=False,
            )
    except (pd.errors.ParserError, pd.errors.ParserWarning) as error:
        raise file.error(f"{str(error).strip().rstrip('.')}. Is a quote open?") from None
    grid.index += 1
    if rows is not None or len(grid) <= text.count("\n"):
        breaks = pd.Series(["".join(row).count("\n") for row in grid.to_numpy()])
        grid.index += (breaks.cumsum() - breaks).to_numpy()
    cells = [[cell.strip() for cell in row] for row in grid.to_numpy().tolist()]
    return pd.DataFrame(cells, grid.index, dtype=object)


def cell_counts(text: str, separator: str, grid: pd.DataFrame) -> "pd.Series[int] | None":
    """For each row of `split`. None if stray quotes leave them in doubt."""
    counts = [1 + line.count(separator) for line in unquoted_lines(text)]
    return pd.Series(counts, grid.index) if len(counts) == len(grid) else None


def refuse_swallowed_rows(file: DataFile, text: str, separator: str, grid: pd.DataFrame) -> None:
    """Two stray quotes, such as ditto marks, make one cell of all the rows between them."""
    if len(grid) > text.count("\n"):
        return
    lines = text.split("\n")
    for start, end in pairwise([*grid.index, len(lines) + 1]):
        if end - start > 1:
            rows = [line.split(separator) for line in lines[start - 1 : end - 1]]
            alike = len(set(map(len, rows))) == 1 < len(rows[0])
            if alike and any(all(numeral(x.strip()) for x in xs) for xs in zip(*rows, strict=True)):
                raise file.error(
                    f"a quote that opens in line {start} closes in line {end - 1}, which makes one "
                    "row of them. Remove both quotes."
                )


def sheets(file: DataFile) -> Iterator[tuple[str, pd.DataFrame]]:
    """The sheet that is asked for, or all that are visible, the one trained on first."""
    import openpyxl  # Slow to import, and needless for a CSV file.

    with open(file.path, "rb") as raw, _unpacking(file, ".xlsx"):
        _check_bytes(file, sum(member.file_size for member in zipfile.ZipFile(raw).infolist()))
        with warnings.catch_warnings(action="ignore"):  # Of styles and the like that it skips.
            book = openpyxl.load_workbook(raw, read_only=True, data_only=True)
        with closing(book):
            chosen = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
            if (name := file.options.sheet) is not None:
                chosen = [s for s in book.worksheets if s.title.casefold() == name.casefold()]
                if not chosen:
                    hint = suggestion(name, book.sheetnames)
                    raise file.error(f"there is no sheet {name!r}.{hint}")
            for sheet in sorted(chosen, key=lambda sheet: sheet.title != file.known.sheet):
                yield sheet.title, _sheet_grid(file, sheet)


def _sheet_grid(file: DataFile, sheet: Any) -> pd.DataFrame:
    sheet.reset_dimensions()  # Some programs state a wrong size.
    rows: list[list[str]] = []
    width = 1
    with warnings.catch_warnings(action="ignore"):
        for row in sheet.iter_rows():
            if len(rows) == _MAX_SHEET_ROWS:
                raise ValueError(f"a sheet is over the limit of {_MAX_SHEET_ROWS:,} rows")
            width = max(width, len(row))
            _check_cells(file, len(rows) + 1, width)
            rows.append([_cell_text(cell) for cell in row])
    padded = [row + [""] * (width - len(row)) for row in rows]
    return pd.DataFrame(padded, range(1, len(rows) + 1), range(width), dtype=object)


def _cell_text(cell: Any) -> str:
    if type(value := cell.value) in (int, float):
        # A percentage reads as it is shown, and so as in a CSV file saved from the sheet.
        if "%" in re.sub(r'"[^"]*"|[\\_].', "", cell.number_format or ""):
            return Stored(f"{Decimal(repr(value)).scaleb(2):f}%")
        return Stored(value)
    if isinstance(value, datetime):
        return str(value).removesuffix(" 00:00:00")
    return "" if value is None else str(value).strip()
