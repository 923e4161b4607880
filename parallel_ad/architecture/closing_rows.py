"""Rows above and below the data that are not samples: units, totals and footnotes."""

import re
from collections.abc import Collection, Iterable

import numpy as np

from parallel_ad.architecture import numerals
from parallel_ad.architecture.cells import is_missing, is_value
from parallel_ad.architecture.dates import fold
from parallel_ad.architecture.rows import Rows, width
from parallel_ad.architecture.timelines import YEARS_IN_TEXT
from parallel_ad.arrays import Array

_SUMMARY = re.compile(
    r"((grand |sub|zwischen)?(totals?|summe)|sum|mean|average|avg|median|minimum|maximum|std|"
    r"(ins)?gesamt(summe|ergebnis)?|zusammen|mittel(wert)?|durchschnitt|total general|somme|"
    r"moyenne|ensemble|totale|totaal|suma|promedio|gemiddelde|итого|合计|合計)[:.]?"
)
_MOST_CLOSING_ROWS = 30
_FEWEST_ADDENDS = 5
_FEWEST_VALUES = 5


def drop_text(rows: Rows, named: int) -> int:
    """Leave out rows of words at both ends. Gives how many columns are `named`, here or above."""
    start = next((k for k, row in enumerate(rows.cells) if not _is_text(row)), 0)
    if named == 1 and re.search(r"\d", "".join(rows.cells[:start, 0])):
        start = 0  # A bad value, rather than a unit.
    named = max([named, *map(width, rows.cells[:start])])
    rows.leave_out(range(start), "text above the data")
    end = len(rows)
    while end > 1 and _is_text(rows.cells[end - 1]):
        end -= 1
    # In a single column, only an empty line sets a footnote apart from a bad value.
    single = width(rows.cells[0]) == 1
    if end < len(rows) and (not single or rows.lines[end] > rows.lines[end - 1] + 1):
        rows.leave_out(range(end, len(rows)), "text below the data")
    return named


def _is_text(row: Iterable[str]) -> bool:
    return not any(is_value(cell) or (cell and is_missing(cell)) for cell in row)


def drop_totals(rows: Rows, used: Collection[int], series: bool) -> None:
    if (timeline := rows.timeline) and (series or timeline.columns[0] not in used):
        _drop_unmarked(rows, timeline.dated, timeline.columns[0], series, "it has no date")
    if 0 not in used and not (timeline and 0 in timeline.columns):
        _drop_labelled(rows)
    for end in (-1, 0):
        while len(rows) > 1 and not _has_date(rows, end) and _is_summary(rows.cells, end):
            _refuse_chance_total(rows, end)
            rows.leave_out([end % len(rows)], "it sums up the others")
    if rows.timeline and not series:
        labels = rows.column(rows.timeline.columns[0])
        undated = np.flatnonzero(~rows.timeline.dated).tolist()
        rows.leave_out([k for k in undated if _SUMMARY.fullmatch(fold(labels[k]))], "a subtotal")
        if len(lines := rows.lines[~rows.timeline.dated]):
            rows.notices.append(f"Kept {len(lines)} rows with no date, from line {lines[0]} on.")


def _refuse_chance_total(rows: Rows, end: int) -> None:
    """Among small counts, one may well equal the sum of the others."""
    cells = list(filter(None, rows.cells[end]))
    if len(cells) <= 2 and all(cell.isdecimal() and len(cell) <= 2 for cell in cells):
        line, lines = rows.lines[end], rows.lines[1:] if end == 0 else rows.lines[:-1]
        raise rows.file.error(
            f"line {line} has the sum of the others, so it may be a total or a sample. Give "
            f"--rows {lines[0]}:{lines[-1]} to leave it out, or --rows {rows.lines[0]}: to keep it."
        )


def _drop_labelled(rows: Rows) -> None:
    """Rows at either end with a label in a first column of numbers or dates."""
    cells = rows.column(0)
    numbers = numerals.values(cells)
    counted = numbers[np.isfinite(numbers)]
    # A row with a date is a sample, even without its number.
    if not rows.timeline and len(counted) > 2 and numerals.is_counter(counted):
        _drop_unmarked(rows, np.isfinite(numbers), 0, False, "it has no row number")
    elif sum(map(is_value, some := numerals.sample(cells))) >= max(len(some) / 2, _FEWEST_VALUES):
        marked = np.isfinite(numbers)
        marked[~marked] = [not _is_label(cell) for cell in rows.cells[~marked, 0]]
        _drop_unmarked(rows, marked, 0, False, "it has a label where the others have a value")


def _is_label(cell: str) -> bool:
    """A word, unlike a code such as `2A`."""
    return bool(re.search(r"[^\W\d_]{3}", cell)) and _is_text([cell])


def _has_date(rows: Rows, row: int) -> bool:
    timeline = rows.timeline
    return bool(timeline and YEARS_IN_TEXT not in timeline.readings and timeline.dated[row])


def _drop_unmarked(rows: Rows, marked: Array, column: int, series: bool, reason: str) -> None:
    """Rows at either end that lack the date, or the number, that all the others have."""
    first, last = np.flatnonzero(marked)[[0, -1]]
    ends = [*range(first), *range(last + 1, len(marked))]
    labels = rows.cells[ends, column].tolist()
    if series:  # A mistyped date stays, to be refused.
        forms = set(map(_form, numerals.sample(rows.cells[marked, column].tolist())))
        mistyped = any(
            re.fullmatch(r"\d[\d\W]+|\d\S*\d\S{3,}", x) or _form(x) in forms for x in labels
        )
        # So do several rows that have only values: their dates were not filled in.
        bare = [k for k in ends if all(is_value(cell) or not cell for cell in rows.cells[k])]
        closing = not mistyped and sum(not rows.cells[k, column] for k in bare) < 2
    else:  # In a table, many samples may lack a date.
        closing = bool(marked[first:last].all()) and len(set(labels)) == len(labels)
    if closing and len(ends) <= _MOST_CLOSING_ROWS:
        rows.leave_out(ends, reason)


def _form(label: str) -> str:
    """`3 Jan 2026` gives `0 a 0`. Words alone have no form, since any label would share it."""
    form = re.sub(r"\d+", "0", re.sub(r"[^\W\d_]+", "a", label))
    return form if "0" in form else label


def _is_summary(cells: Array, end: int) -> bool:
    """Whether the first or the last row (`end` is 0 or -1) sums up the others."""
    row, others = cells[end].tolist(), cells[1:] if end == 0 else cells[:-1]
    label = next(filter(None, row))
    if _SUMMARY.fullmatch(fold(label)):
        return not np.any(others[:, row.index(label)] == label)
    # Max and Min are also people's names.
    extreme = {"min": np.min, "max": np.max}.get(fold(label).rstrip(":."))

    def sums_up(cell: str, column: Array, mark: str) -> bool:
        [value] = numerals.values([cell], mark)
        few = np.nansum(numerals.values(column[:20].tolist(), mark))
        if not (extreme or value * 1.01 >= few > 0):  # The first few rows settle most cases.
            return False
        numbers = numerals.values(column.tolist(), mark)
        if not len(numbers := numbers[np.isfinite(numbers)]):
            return False
        return bool(value == extreme(numbers)) if extreme else _adds_up(numbers, value)

    # One column among many may add up by chance.
    votes = [
        any(sums_up(cell, others[:, k], mark) for mark in parts.marks)
        for k, cell in enumerate(row)
        if (parts := numerals.numeral(cell))
    ]
    return 2 * sum(votes) >= len(votes) > 0


def _adds_up(numbers: Array, total: float) -> bool:
    """To rounding. So does each term of a series that doubles, which is no total."""
    many = np.sum(numbers > 0) >= _FEWEST_ADDENDS and numbers.min() >= 0
    doubles = np.any(np.isclose(numbers[[0, -1]], total / 2, rtol=0.05))
    return bool(many and not doubles and np.isclose(numbers.sum(), total, rtol=1e-4))
