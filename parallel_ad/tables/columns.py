"""Which columns of a table are features, and the numbers in them."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from itertools import islice

import numpy as np

from parallel_ad.arrays import Array
from parallel_ad.tables import numerals
from parallel_ad.tables.cells import (
    SAMPLE_SIZE,
    are_numbers,
    is_missing,
    listed,
    mostly,
    sample,
    words,
)
from parallel_ad.tables.rows import TableRows
from parallel_ad.tables.timelines import TIME_NAME

IDENTIFIER = re.compile(r"unnamed \d+( \d+)?|(.* )?(id|uuid)|id .*|rowid")
# These may also name a quantity, so they count only if no value repeats.
_ROW_NUMBER = re.compile(r"|index|idx|level 0|key|obs|rows?(names?)?|no|(.* )?nr|.*nummer")
_CURRENCY_CODES = {"$": "USD", "US$": "USD", "€": "EUR", "£": "GBP"}


def choose_features(
    rows: TableRows, targets: Collection[int], ruled_out: dict[int, str], count: int | None
) -> list[int]:
    """The columns that measure something. Doubtful ones are taken or left so as to give `count`."""
    others = {k: rows.column(k) for k in range(len(rows.names)) if k not in targets}
    reasons = {k: _why_no_feature(rows.names[k], x, ruled_out.get(k)) for k, x in others.items()}
    usable = {k for k in others if not reasons[k]}
    counters = {k for k in usable if _counts_rows(rows.names[k], others[k])}
    # Whole numbers that a spreadsheet would show as days from 1995 to 2036.
    serial = {k for k in usable if _all(r"(3[5-9]|4\d)([.,]?\d{3}|\d{3}\.0)", others[k])}
    calendar = serial | usable.intersection(rows.timeline.columns if rows.timeline else ())
    units = {k for k in usable if mostly(numerals.has_unit_or_scale, others[k])}
    choices = [counters, counters | serial, counters | calendar, counters | units, set(), units]
    for k in next((drop for drop in choices if len(usable - drop) == count), counters):
        reasons[k] = "more than the network takes" if k in units else "counts rows or time"
    for reason in dict.fromkeys(filter(None, reasons.values())):
        names = listed([rows.names[k] for k in others if reasons[k] == reason])
        rows.notices.append(f"Left out of the features: {names} ({reason}).")
    return [k for k in others if not reasons[k]]


def _all(pattern: str, cells: list[str]) -> bool:
    return all(re.fullmatch(pattern, cell) for cell in sample(cells))


def _counts_rows(name: str, cells: list[str]) -> bool:
    if len(cells) < 10 or not all(map(str.isdecimal, cells)):
        return False
    numbered = words(name).endswith((" no", " number")) and len(set(cells)) == len(cells)
    return numbered or numerals.is_counter(numerals.values(cells))


def _why_no_feature(name: str, cells: list[str], ruled_out: str | None) -> str | None:
    if ruled_out or not are_numbers(cells):
        return (ruled_out or "text") if any(cells) else "empty"
    numbered = _ROW_NUMBER.fullmatch(words(name)) and len(set(cells)) == len(cells)
    if (numbered or IDENTIFIER.fullmatch(words(name))) and _all(r"-?\d+(\.0)?", cells):
        return "identifies the rows"
    return None


def decimal_mark(rows: TableRows, used: Sequence[int], dates: Collection[int]) -> str | None:
    """The mark that the `used` columns show, or else that of training or of the other columns."""
    if shown := _marks_shown(map(rows.column, used)):
        return max(".,", key=shown.__getitem__)
    trained, single, separator = rows.file.trained, len(rows.names) == 1, rows.reading.separator
    if trained.decimal and trained.opening == rows.reading.opening:
        return trained.decimal
    # The points in dates such as 24.12 and 12.2026 are not decimal marks.
    times = {*dates, *(k for k, name in enumerate(rows.names) if TIME_NAME.fullmatch(words(name)))}
    others = (rows.column(k) for k in range(len(rows.names)) if k not in used and k not in times)
    if len(shown := _marks_shown(filter(are_numbers, others))) == 1:
        return next(iter(shown))
    if trained.decimal and (single or trained.separator == separator):
        return trained.decimal
    for k in used:
        if not (found := list(_with_marks(cells := rows.column(k)))):
            continue
        if (single or separator in (",", " ")) and "," not in "".join(found):
            # In such a file a point is decimal, unless 1.001 stands among numbers such as 998.
            whole = np.abs(numerals.values([cell for cell in cells if "." not in cell]))
            has_hundreds = any((whole >= 100) & (whole < 1000))
            if min(np.abs(numerals.values(found))) >= 10 or not has_hundreds:
                continue
        cause = f"{found[0]!r} is ambiguous. Give --decimal . or --decimal ,"
        raise rows.error(cells.index(found[0]), k, cause)
    return None


def _with_marks(cells: list[str]) -> Iterable[str]:
    """The numbers, written as text, that have a point or a comma."""
    return (x for x in cells if ("." in x or "," in x) and type(x) is str and numerals.marks(x))


def _marks_shown(columns: Iterable[list[str]]) -> Counter[str]:
    """How many cells are numbers with only one of the decimal marks."""
    each = ((m for m in map(numerals.marks, _with_marks(x)) if len(m) == 1) for x in columns)
    return Counter(mark for marks in each for mark in islice(marks, SAMPLE_SIZE))


def read_numbers(rows: TableRows, column: int, mark: str) -> Array:
    values = numerals.values(cells := rows.column(column), mark)
    if faults := np.flatnonzero(~np.isfinite(values)).tolist():
        cell = cells[row := min(faults, key=rows.lines.__getitem__)]
        cause = (
            "is too large" if np.isinf(values[row]) else f"is not a plain number such as -12{mark}5"
        )
        if is_missing(cell) and "inf" not in cell.lower():
            count = sum(map(is_missing, cells))
            which = f" ({cell[:40]!r})" * bool(cell) + f", one of {count}" * (count > 1)
            advice = "Fill it in, delete the row, or give --rows."
            raise rows.error(row, column, f"the value is missing{which}. {advice}")
        raise rows.error(row, column, f"{cell[:40]!r} {cause}.")
    _check_unit(rows, column, values)
    if example := next(filter(numerals.has_unit_or_scale, sample(cells)), None):
        value = values[cells.index(example)]
        rows.notices.append(f"In {rows.names[column]!r}, {example} is read as {value:.12g}.")
    return values


def _check_unit(rows: TableRows, column: int, values: Array) -> None:
    """A column has one unit, which is the one that it had in training."""
    cells, name = rows.column(column), rows.names[column]
    units = list(map(numerals.unit, cells))
    unit = rows.reading.units[name] = Counter(units).most_common(1)[0][0]
    # Accounts put their currency on some rows only, and zero needs no unit.
    if not re.fullmatch(f"|{numerals.CURRENCY}", " ".join(set(units) - {""})):
        for row in (k for k, other in enumerate(units) if other != unit and values[k]):
            like = cells[units.index(unit)]
            raise rows.error(row, column, f"{cells[row]!r} is not in the unit of {like!r}.")
    trained = rows.file.trained.units.get(name, unit)
    if len(both := {_CURRENCY_CODES.get(one, one) for one in (trained, unit)}) > 1:
        differs = f"has {unit or 'no unit'} here, but had {trained or 'none'} in training."
        # A unit may be left unwritten, but 12% without its sign may be 12 or 0.12.
        if "" not in both or both & {"%", "‰"}:
            advice = "Write its numbers as they were written there."
            raise rows.error(units.index(unit), column, f"it {differs} {advice}")
        rows.notices.append(f"{name!r} {differs} Its numbers are taken as they stand.")
