"""Rows above and below the data that are not samples: units, totals and footnotes."""

import re
from collections.abc import Collection, Iterable

import numpy as np

from parallel_ad.arrays import Array
from parallel_ad.tables import numerals
from parallel_ad.tables.cells import is_missing, is_value, sample, width
from parallel_ad.tables.dates import fold
from parallel_ad.tables.rows import TableRows
from parallel_ad.tables.timelines import YEARS_IN_TEXT

_SUMMARY = re.compile(
    r"((grand |sub|zwischen)?(totals?|summe)|sum|mean|average|avg|median|minimum|maximum|std|"
    r"(ins)?gesamt(summe|ergebnis)?|zusammen|mittel(wert)?|durchschnitt|total general|somme|"
    r"moyenne|ensemble|totale|totaal|suma|promedio|gemiddelde|итого|合计|合計)[:.]?"
)
_MAX_CLOSING_ROWS = 30
# Fewer values than this say too little about a column.
_MIN_VALUES = 5


def drop_text(rows: TableRows, named: int) -> int:
    """Leave out rows of words at both ends. Gives the most columns named here or in the header."""
    start = next((k for k, row in enumerate(rows.cells) if not _is_text(row)), 0)
    if named == 1 and re.search(r"\d", "".join(rows.cells[:start, 0])):
        start = 0  # A bad value, rather than a unit.
    named = max([named, *map(width, rows.cells[:start])])
    rows.leave_out(range(start), "text above the data")
    end = next((k for k in range(len(rows), 1, -1) if not _is_text(rows.cells[k - 1])), 1)
    # In a single column, only an empty line sets a footnote apart from a bad value.
    if end < len(rows) and (width(rows.cells[0]) > 1 or rows.lines[end] > rows.lines[end - 1] + 1):
        rows.leave_out(range(end, len(rows)), "text below the data")
    return named


def _is_text(row: Iterable[str]) -> bool:
    return not any(is_value(cell) or (cell and is_missing(cell)) for cell in row)


def drop_totals(rows: TableRows, used: Collection[int], series: bool) -> None:
    if (timeline := rows.timeline) and (series or timeline.columns[0] not in used):
        _drop_unmarked(rows, timeline.dated, timeline.columns[0], series, "it has no date")
    if 0 not in used and not (timeline and 0 in timeline.columns):
        marked = np.isfinite(numbers := numerals.values(rows.column(0)))
        some = sample(rows.column(0))
        # A row with a date is a sample, even without its number.
        if not timeline and marked.sum() > 2 and numerals.is_counter(numbers[marked]):
            _drop_unmarked(rows, marked, 0, False, "it has no row number")
        elif sum(map(is_value, some)) >= max(len(some) / 2, _MIN_VALUES):
            # A label is a word of three letters or more, unlike a code such as 2A.
            others = rows.cells[~marked, 0]
            marked[~marked] = [not (re.search(r"[^\W\d_]{3}", x) and _is_text([x])) for x in others]
            _drop_unmarked(rows, marked, 0, False, "it has a label where the others have a value")
    for end in (-1, 0):
        while len(rows) > 1 and _is_summary(rows, end % len(rows)):
            rows.leave_out([end % len(rows)], "it sums up the others")
    if timeline and not series:
        labels, undated = rows.column(timeline.columns[0]), np.flatnonzero(~timeline.dated).tolist()
        rows.leave_out([k for k in undated if _SUMMARY.fullmatch(fold(labels[k]))], "a subtotal")
        if len(lines := rows.lines[~timeline.dated]):
            rows.notices.append(f"Kept {len(lines)} rows with no date, from line {lines[0]} on.")


def _drop_unmarked(rows: TableRows, marked: Array, column: int, series: bool, reason: str) -> None:
    """Leave out rows at either end that lack the date, or the number, that all the others have."""
    first, last = np.flatnonzero(marked)[[0, -1]]
    ends = [*range(first), *range(last + 1, len(marked))]
    labels = rows.cells[ends, column].tolist()
    if series:
        # A mistyped date stays, to be refused. So do several rows of values with no date at all.
        forms = set(map(_form, sample(rows.cells[marked, column].tolist())))
        mistyped = any(re.fullmatch(r"\d[\d\W]+|\d\S*\d\S{3,}", x) for x in labels)
        unlabelled = [row[row != ""] for row in rows.cells[ends] if not row[column]]
        bare = sum(all(map(is_value, filled)) for filled in unlabelled)
        closing = not mistyped and forms.isdisjoint(map(_form, labels)) and bare < 2
    else:  # Outside a series, many samples may lack a date.
        closing = bool(marked[first:last].all()) and len(set(labels)) == len(labels)
    if closing and len(ends) <= _MAX_CLOSING_ROWS:
        rows.leave_out(ends, reason)


def _form(label: str) -> str:
    """`3 Jan 2026` gives `0 a 0`. A label without digits stays, as all would give the same."""
    form = re.sub(r"\d+", "0", re.sub(r"[^\W\d_]+", "a", label))
    return form if "0" in form else label


def _is_summary(rows: TableRows, end: int) -> bool:
    """Whether the first or the last row is a total or the like, by its label or its numbers."""
    if rows.timeline and rows.timeline.form != YEARS_IN_TEXT and rows.timeline.dated[end]:
        return False
    rest = slice(1, None) if end == 0 else slice(-1)
    row, others, lines = rows.cells[end].tolist(), rows.cells[rest], rows.lines[rest]
    label, *_ = filled = list(filter(None, row))
    if _SUMMARY.fullmatch(fold(label)):
        return not np.any(others[:, row.index(label)] == label)
    # One column among many may add up by chance, so half of them must.
    votes = [
        any(_sums_up(fold(label).rstrip(":."), cell, others[:, k], mark) for mark in marks)
        for k, cell in enumerate(row)
        if (marks := numerals.marks(cell))
    ]
    found = 2 * sum(votes) >= len(votes) > 0
    # Among small counts, one may well equal the sum of the others.
    if found and re.fullmatch(r"\d\d?( \d\d?)?", " ".join(filled)):
        raise rows.file.error(
            f"line {rows.lines[end]} has the sum of the others, so it may be a total or a sample. "
            f"Give --rows {lines[0]}:{lines[-1]} to leave it out, or --rows {rows.lines[0]}: to "
            "keep it."
        )
    return found


def _sums_up(label: str, cell: str, column: Array, mark: str) -> bool:
    [value], first = numerals.values([cell], mark), numerals.values(column[:20].tolist(), mark)
    if label not in ("min", "max") and not value * 1.01 >= np.nansum(first) > 0:
        return False  # The first rows decide most cases, without parsing the whole column.
    numbers = numerals.values(column.tolist(), mark)
    numbers = numbers[np.isfinite(numbers)]
    if label in ("min", "max"):  # These are also people's names, so the number must agree.
        return len(numbers) > 0 and bool(value == (min if label == "min" else max)(numbers))
    # In a series that doubles, each term is about the sum of those before it.
    doubles = np.isclose(numbers[[0, -1]], value / 2, rtol=0.05).any()
    many = np.sum(numbers > 0) >= _MIN_VALUES and numbers.min() >= 0
    return bool(many and not doubles and np.isclose(numbers.sum(), value, rtol=1e-4))
