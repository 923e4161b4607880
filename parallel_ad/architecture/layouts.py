"""Where in a file the table is: its sheet or separator, and its row of names."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import pandas as pd

from parallel_ad.architecture import grids, numerals
from parallel_ad.architecture.cells import is_comment, is_value
from parallel_ad.architecture.data_files import DataFile, Reading
from parallel_ad.architecture.headers import Header, Top
from parallel_ad.architecture.rows import width

_TOP_ROWS = 300


@dataclass(frozen=True)
class Layout:
    #: Every row of the file, indexed by its line.
    grid: pd.DataFrame
    reading: Reading
    header: Header
    #: In a text file, how many cells each row was written with, the empty ones too.
    counts: "pd.Series[int] | None" = None


def find_layout(file: DataFile, wanted: Sequence[str]) -> Layout:
    find = _in_workbook if grids.is_workbook(file) else _in_text
    if doubt := (layout := find(file, wanted)).header.doubt:
        raise file.error(doubt)
    return layout


def _in_workbook(file: DataFile, wanted: Sequence[str]) -> Layout:
    layouts = []
    for name, grid in grids.sheets(file):
        if grid.to_numpy().any():
            line = file.options.header_row
            if line is None and name == file.known.sheet:
                line = file.known.header_row
            reading = Reading(sheet=name, header_row=line)
            layouts.append(layout := _with_header(file, grid, reading, wanted))
            if wanted and layout.header.matches == len(set(wanted)):
                break
    if not layouts:
        raise file.error("the file is empty.")
    sheet = file.known.sheet
    return max(layouts, key=lambda x: (x.header.matches, x.reading.sheet == sheet, x.grid.size))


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
    best = max(layouts, key=lambda one: (one.header.matches, sum(map(bool, one.header.names))))
    [as_usual] = [layout for layout in layouts if layout.reading.separator == usual]
    if not best.header.matches:
        # Under a single name, the commas are decimal.
        best = layouts[0] if width(as_usual.header.names) == 1 else as_usual
    elif as_usual.header.matches == best.header.matches and _has_names_below(as_usual):
        best = as_usual  # What seemed the name of a single column is a title.
    separator = str(best.reading.separator)
    grid = grids.split(file, text, separator)
    grids.refuse_swallowed_rows(file, text, separator, grid)
    names = best.header.names + [""] * (grid.shape[1] - len(best.header.names))
    if not best.header.line and not given and usual in ",\t" and usual != file.known.separator:
        _refuse_split_numbers(file, grid, usual)
    counts = grids.cell_counts(text, separator, grid)
    return Layout(grid, best.reading, replace(best.header, names=names), counts)


def _has_names_below(layout: Layout) -> bool:
    rows = (row for row in layout.grid.loc[layout.header.line + 1 :].to_numpy() if any(row))
    row = next(rows, ())
    return width(layout.header.names) == 1 < width(row) and not any(map(is_value, row))


def _usual_separator(file: DataFile, top: str) -> str:
    """The first that most lines have. Commas and spaces come last, as numbers have them too."""
    lines = [line.strip(" ") for line in grids.unquoted_lines(top) if line.strip()]
    lines = [line for line in lines if not is_comment([line])] or lines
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


def _refuse_split_numbers(file: DataFile, grid: pd.DataFrame, separator: str) -> None:
    """`12,5` and `1 250` are each one number or two."""
    rows = [row for row in grid.head(_TOP_ROWS).to_numpy().tolist() if any(row)]
    joined = [separator.join(row).rstrip(separator) for row in rows if not is_comment(row)]
    mark = "," if separator == "," else " "
    firsts = numerals.values([line.partition(mark)[0] for line in joined])
    counted = mark == "," and len(joined) > 4 and numerals.is_counter(firsts)
    parted = mark == "," or all(mark in line for line in joined)
    if joined and all(map(numerals.numeral, joined)) and parted and not counted:
        raise file.error(
            f"without a header, {joined[0]!r} may be one number or two. Give --separator "
            f"{mark.strip() or 'space'} for two columns, or --separator tab for one."
        )


def _with_header(
    file: DataFile, grid: pd.DataFrame, reading: Reading, wanted: Sequence[str]
) -> Layout:
    line = reading.header_row
    rows = grid.head(_TOP_ROWS + (line or 0))
    rows_by_line = dict(zip(rows.index, rows.to_numpy().tolist(), strict=True))
    if line and not any(rows_by_line.get(line, ())):
        raise file.error(f"line {line} is empty, so it cannot be the --header-row.")
    top = Top(rows_by_line, reading.separator)
    return Layout(grid, reading, top.header(wanted) if line is None else top.at(line, wanted))
