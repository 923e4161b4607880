"""Checks that each cell of a table stands under its own name."""

from collections import Counter
from collections.abc import Collection

import numpy as np

from parallel_ad.architecture import numerals
from parallel_ad.architecture.layouts import Layout
from parallel_ad.architecture.rows import Rows, width
from parallel_ad.arrays import Array


def check_spans(rows: Rows, layout: Layout, used: Collection[int]) -> None:
    """A name over several columns, as a title or a merged cell is, stands for none of them."""
    names, line = layout.header.names, layout.header.line
    if not line or rows.file.options.header_row:
        return
    between = layout.grid.loc[line + 1 : rows.lines.min() - 1]
    for k in used:
        if (
            k + 1 < len(rows.names)
            and not names[k + 1]
            and numerals.are_numbers(rows.column(k + 1))
        ):
            for lower in between.index[(between[k] != "") & (between[k + 1] != "")]:
                raise rows.file.error(
                    f"{names[k]!r} in line {line} stands over several columns, which line {lower} "
                    f"names. Give --header-row {lower} and one of its names, or a column's number."
                )


def check_widths(rows: Rows, layout: Layout, named: int) -> None:
    """In a text file, a cell too many or too few shifts those after it."""
    if not (separator := layout.reading.separator):
        return
    filled = rows.cells != ""
    widths = filled.shape[1] - filled[:, ::-1].argmax(axis=1)
    named = named if layout.header.line else _commonest(widths)

    def refuse(faulty: Array, counts: Array, advice: str) -> None:
        for row in np.flatnonzero(faulty).tolist():
            found = f"line {rows.lines[row]} has {counts[row]} cells"
            raise rows.file.error(f"{found}, but the table has {named}. {advice}")

    quote = f"Put quotes around a value that contains {separator!r}."
    refuse(widths > named, widths, quote)
    if separator == " ":
        # Only a last column of words, such as flags, shows which of the cells is left out.
        worded = [k for k in range(named) if _has_words(rows, k)]
        needed = width(k not in worded for k in range(named))
        refuse(widths < needed, widths, "Write NA for an empty cell, and no spaces in a name.")
        return
    names = layout.header.names[:named]
    if separator == "\t" and layout.header.line and sum(map(bool, names)) == widths.max() < named:
        refuse(widths < named, widths, "Put one tab between the names, and between the values.")
    if layout.counts is not None and (widths < named).any():
        # Here the cell that is pushed out of the table may be an empty one.
        counts = layout.counts.loc[rows.lines].to_numpy()
        refuse(counts > max(_commonest(counts), named), counts, quote)


def _commonest(counts: Array) -> int:
    return int(Counter(counts[:100].tolist()).most_common(1)[0][0])


def _has_words(rows: Rows, column: int) -> bool:
    cells = rows.column(column)
    return any(cells) and not numerals.are_numbers(cells)
