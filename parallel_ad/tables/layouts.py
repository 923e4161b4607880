"""Finds where in a file the table is: its sheet or separator, and its header."""

import re
import zlib
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from parallel_ad.tables import grids, numerals
from parallel_ad.tables.cells import is_comment, is_value, width
from parallel_ad.tables.files import DataFile, TableReading
from parallel_ad.tables.headers import Header

# The header is looked for among this many rows.
_TOP_ROWS = 300


class TableLayout(NamedTuple):
    grid: grids.Grid
    header: Header
    reading: TableReading


def find_layout(file: DataFile, wanted: Sequence[str]) -> TableLayout:
    find = _in_workbook if file.path.lower().endswith((".xlsx", ".xlsm")) else _in_text
    grid, header, reading = layout = find(file, wanted)
    if reading.header_row and not any(grid.get(reading.header_row, ())):
        raise file.error(f"line {reading.header_row} is empty, so it cannot be the --header-row.")
    if header.doubt:
        raise file.error(header.doubt)
    return layout


def _in_workbook(file: DataFile, wanted: Sequence[str]) -> TableLayout:
    layouts, trained = dict[tuple[int, bool, int], TableLayout](), file.trained
    for name, grid in grids.sheets(file):
        if any(map(any, grid.values())):
            line = file.options.header_row
            line = trained.header_row if line is None and name == trained.sheet else line
            header = Header(dict(islice(grid.items(), _TOP_ROWS + (line or 0))), None, wanted, line)
            merit = header.matches, name == trained.sheet, len(grid) * max(map(len, grid.values()))
            reading = TableReading(sheet=name, header_row=line)
            layouts.setdefault(merit, TableLayout(grid, header, reading))
            if wanted and header.matches == len(set(wanted)):
                break
    if not layouts:
        raise file.error("the file is empty.")
    return layouts[max(layouts)]


def _in_text(file: DataFile, wanted: Sequence[str]) -> TableLayout:
    data, options = grids.read_bytes(file), file.options
    if options.sheet:
        raise file.error("--sheet is for .xlsx files.")
    opening = zlib.crc32(data[:4096].split(b"\n")[0])
    trained = file.trained if file.trained.opening == opening else TableReading()
    encoding = options.encoding or trained.encoding or "utf-8"
    line = trained.header_row if options.header_row is None else options.header_row
    if not (text := grids.decode(file, data, encoding)):
        raise file.error("the file is empty.")
    count, given = _TOP_ROWS + (line or 0), options.separator or trained.separator
    top = "\n".join(text.split("\n", 4 * count)[: 4 * count])
    lines = [x.strip(" ") for x in re.sub(r'(?<!\w)"[^"]*"', "q", top).split("\n") if x.strip()]
    lines = [x for x in lines if not is_comment([x])] or lines
    usual = given or _usual_separator(lines, options.decimal or file.trained.decimal)
    # A tab comes first, since for a single column all fit, and a tab leaves decimal commas whole.
    marks = given or "\t,;|" + " " * (usual == " ")
    tops = {mark: dict(islice(grids.split(file, top, mark), count)) for mark in marks}
    headers = {mark: Header(rows, mark, wanted, line) for mark, rows in tops.items()}
    best = max(marks, key=lambda x: (headers[x].matches, sum(map(bool, headers[x].names))))
    single = width(headers[usual].names) == 1
    below = (row for k, row in tops[usual].items() if k > headers[usual].line)
    under = next(filter(any, below), [])
    if not headers[best].matches:
        best = marks[0] if single else usual
    elif single and headers[usual].matches and width(under) > 1 and not any(map(is_value, under)):
        best = usual  # The single name is a title, since a row of names follows it.
    if not headers[best].line and not given and usual in ",\t" and usual != file.trained.separator:
        _refuse_split_numbers(file, lines[:_TOP_ROWS], "," if usual == "," else " ")
    reading = TableReading(opening=opening, encoding=encoding, separator=best, header_row=line)
    return TableLayout(grids.text_grid(file, text, best), headers[best], reading)


def _usual_separator(lines: list[str], decimal: str | None) -> str:
    """The first that most lines have. Commas and spaces come last, as numbers have them too."""
    for separator in "\t;|, ":
        split = [line for line in lines if separator in line]
        if separator in (" ", decimal):
            split = [line for line in split if not numerals.marks(line)]
        if separator == " ":
            split = [line for line in split if numerals.marks(line.split()[-1])]
        if 2 * len(split) > len(lines):
            return separator
    return "\t"


def _refuse_split_numbers(file: DataFile, lines: list[str], mark: str) -> None:
    """`12,5` and `1 250` are each one number or two, unless the first parts count the rows."""
    lines = [line.rstrip(",\t") for line in lines if line.rstrip(",\t")]
    firsts = numerals.values([line.partition(mark)[0] for line in lines])
    counted = len(lines) > 4 and numerals.is_counter(firsts)
    splits = not counted if mark == "," else all(mark in line for line in lines)
    if lines and splits and all(map(numerals.marks, lines)):
        raise file.error(
            f"without a header, {lines[0]!r} may be one number or two. Give --separator "
            f"{mark.strip() or 'space'} for two columns, or --separator tab for one."
        )
