"""Where in a file the table is: its sheet or separator, and its row of names."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from parallel_ad.architecture import grids, numerals
from parallel_ad.architecture.data_files import DataFile, Reading
from parallel_ad.architecture.dates import looks_like_date
from parallel_ad.architecture.rows import width

_TOP_ROWS = 300
_MISSING = re.compile(r"[-+]?(nan|inf\w*)|n/?a|null|none|#\w[\w/]*[!?]?|[-.?:x]|\.\.\.?", re.I)


def key(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


def column_number(name: str) -> int:
    """2 for `2` and `column 2`, and 0 for other names."""
    match = re.fullmatch(r"(?:column ?)?([0-9]{1,6})", key(name))
    return int(match[1]) if match else 0


def is_value(cell: str) -> bool:
    return bool(cell) and (numerals.numeral(cell) is not None or looks_like_date(cell))


def is_missing(cell: str) -> bool:
    return not cell or bool(_MISSING.fullmatch(cell))


def is_comment(row: Sequence[str]) -> bool:
    return row[0].startswith("#") and bool(re.match(r"#+(\s|$)", row[0]))


@dataclass(frozen=True)
class Layout:
    #: Every row of the file, indexed by its line.
    grid: pd.DataFrame
    reading: Reading
    #: The line of the names, and the names. Without them, 0 and empty names.
    line: int
    header: list[str]
    #: How many of the wanted names it has.
    matches: int


def find_layout(file: DataFile, wanted: Sequence[str]) -> Layout:
    find = _in_workbook if grids.is_workbook(file) else _in_text
    return find(file, wanted)


def _in_workbook(file: DataFile, wanted: Sequence[str]) -> Layout:
    layouts = []
    for name, grid in grids.sheets(file):
        if grid.to_numpy().any():
            line = file.options.header_row
            if line is None and name == file.known.sheet:
                line = file.known.header_row
            reading = Reading(sheet=name, header_row=line)
            layouts.append(layout := _with_header(file, grid, reading, wanted))
            if wanted and layout.matches == len(set(map(key, wanted))):
                break
    if not layouts:
        raise file.error("the file is empty.")
    sheet = file.known.sheet
    return max(layouts, key=lambda one: (one.matches, one.reading.sheet == sheet, one.grid.size))


def _in_text(file: DataFile, wanted: Sequence[str]) -> Layout:
    data, options = grids.read_bytes(file), file.options
    if options.sheet:
        raise file.error("--sheet is for .xlsx files.")
    opening = grids.opening(data)
    known = file.known if file.known.opening == opening else Reading()
    encoding = options.encoding or known.encoding or "utf-8"
    header_row = known.header_row if options.header_row is None else options.header_row
    if not (text := grids.decode(file, data, encoding)):
        raise file.error("the file is empty.")
    rows = _TOP_ROWS + (header_row or 0)
    top = "\n".join(text.split("\n", 4 * rows)[: 4 * rows])
    given = options.separator or known.separator
    usual = given or _usual_separator(file, top)

    def tried(separators: str) -> Iterator[Layout]:
        for separator in separators:
            reading = Reading(opening, encoding, separator, header_row)
            try:
                yield _with_header(file, grids.split(file, top, separator, rows), reading, wanted)
            except ValueError:  # With the wrong separator, a quote may seem to stay open.
                if separator == usual:
                    raise

    # With one column they all fit, and a tab leaves decimal commas whole.
    layouts = list(tried(given or "\t,;|" + " " * (usual == " ")))
    best = max(layouts, key=lambda one: (one.matches, sum(map(bool, one.header))))
    if not best.matches:
        [best] = [layout for layout in layouts if layout.reading.separator == usual]
        if width(best.header) == 1:  # Then the commas below it are decimal.
            best = layouts[0]
    grid = grids.split(file, text, str(best.reading.separator))
    header = best.header + [""] * (grid.shape[1] - len(best.header))
    if not best.line and not given and usual == "," != file.known.separator:
        _refuse_split_decimals(file, grid)
    return replace(best, grid=grid, header=header)


def _usual_separator(file: DataFile, top: str) -> str:
    """The first that most lines have. Commas and spaces come last, as numbers have them too."""
    lines = [line.strip(" ") for line in grids.unquoted_lines(top) if line.strip()]
    mark = file.options.decimal or file.known.decimal
    for separator in "\t;|, ":
        split = [line for line in lines if separator in line]
        if separator == " " or separator == mark:
            split = [line for line in split if not numerals.numeral(line)]
        if separator == " ":
            split = [line for line in split if numerals.numeral(line.split()[-1])]
        if 2 * len(split) > len(lines):
            return separator
    return "\t"


def _refuse_split_decimals(file: DataFile, grid: pd.DataFrame) -> None:
    rows = [row for row in grid.head(_TOP_ROWS).to_numpy().tolist() if any(row)]
    joined = [",".join(row).rstrip(",") for row in rows]
    counted = len(rows) > 4 and numerals.is_counter(numerals.values([row[0] for row in rows]))
    if rows and all(map(numerals.numeral, joined)) and not counted:
        raise file.error(
            f"without a header, {joined[0]!r} may be one number or two. Give --separator , for "
            "two columns, or --separator tab for one."
        )


def _with_header(
    file: DataFile, grid: pd.DataFrame, reading: Reading, wanted: Sequence[str]
) -> Layout:
    top = grid.head(_TOP_ROWS + (reading.header_row or 0))
    rows = dict(zip(top.index, top.to_numpy().tolist(), strict=True))
    # np.savetxt writes the names as a comment.
    names = {line: [row[0].removeprefix("# "), *row[1:]] for line, row in rows.items() if any(row)}
    if reading.separator == " ":
        names = {line: [*row[1:], ""] if row[0] == "#" else row for line, row in names.items()}
    keys = set(map(key, wanted))

    def matches(line: int) -> int:
        return len(keys & set(map(key, names.get(line, []))))

    line = reading.header_row
    if line and line not in names:
        raise file.error(f"line {line} is empty, so it cannot be the --header-row.")
    if line is None:
        line = max(names, key=lambda line: (matches(line), sum(map(bool, names[line]))), default=0)
        # A name that is a number may well occur among the data.
        if not matches(line) or all(name.isdecimal() for name in wanted):
            above = _line_above_values(rows, names)
            positions = all(0 < column_number(name) <= grid.shape[1] for name in wanted)
            line = above if positions or matches(above) >= matches(line) else line
    return Layout(grid, reading, line, names.get(line, [""] * grid.shape[1]), matches(line))


def _line_above_values(rows: dict[int, list[str]], names: dict[int, list[str]]) -> int:
    lines = [line for line in names if not is_comment(rows[line])][:100]
    if not lines:
        return 0
    filled = np.array([[is_value(cell) for cell in rows[line]] for line in lines])
    numeric = 2 * filled.sum(axis=0) >= max(1, filled.any(axis=1).sum())
    first = int(np.argmax(2 * filled[:, numeric].sum(axis=1) > numeric.sum()))
    while (
        first
        and filled[first - 1, numeric].any()
        and all(map(is_missing, np.array(rows[lines[first - 1]])[numeric & ~filled[first - 1]]))
    ):
        first -= 1
    above = {line: sum(map(bool, names[line])) for line in names if line < lines[first]}
    line = max(above, key=above.__getitem__, default=0)
    if (
        line
        and above[line] > (numeric.sum() > 1)
        and 2 * above[line] >= sum(map(bool, rows[lines[first]]))
    ):
        return line
    below = rows[lines[min(first + 1, len(lines) - 1)]]
    return lines[first] if _numbers_its_columns(rows[lines[first]], below) else 0


def _numbers_its_columns(row: list[str], below: list[str]) -> bool:
    """As in `,0,1,2` or `Country,2024,2025,2026`."""
    labels = [cell for cell in row if numerals.numeral(cell)]
    if not labels or not all(map(str.isdecimal, labels)):
        return False
    numbers = numerals.values(labels)
    if len(labels) == 1:
        return row[:2] == ["", "0"]
    if not np.all(np.diff(numbers) == 1):
        return False
    alike = all(map(str.isdecimal, filter(numerals.numeral, below)))
    return bool(numbers[0] == 0 or 1800 < numbers[0] < 2100) and (len(labels) > 2 or not alike)


def listed(names: Sequence[str], most: int = 12) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(repr(name[:60]) for name in names[:most]) + more
