"""Which columns of a table are features, and the numbers in them."""

import re
from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np

from parallel_ad.architecture import numerals
from parallel_ad.architecture.cells import is_missing, listed
from parallel_ad.architecture.data_files import Reading
from parallel_ad.architecture.rows import Rows
from parallel_ad.architecture.timelines import is_time, words
from parallel_ad.arrays import Array

_IDENTIFIER = re.compile(r"unnamed \d+( \d+)?|(.* )?(id|uuid)|id .*|rowid")
# These may also name a quantity, so they count only if no value repeats.
_ROW_NUMBER = re.compile(r"|index|idx|level 0|key|obs|rows?(names?)?|no|(.* )?nr|.*nummer")
_CURRENCY_CODES = {"$": "USD", "US$": "USD", "€": "EUR", "£": "GBP"}


def choose_features(
    rows: Rows, besides: Collection[int], ruled_out: dict[int, str], count: int | None
) -> list[int]:
    """The columns that measure something. The `count` that is needed settles doubtful ones."""
    others = [k for k in range(len(rows.names)) if k not in besides]
    reasons = {k: _why_no_feature(rows, k, ruled_out.get(k)) for k in others}
    usable = {k for k in others if not reasons[k]}
    counters = {k for k in usable if _counts_rows(rows.names[k], rows.column(k))}
    calendar = usable.intersection(rows.timeline.columns if rows.timeline else ())
    dressed = {k for k in usable if numerals.are_dressed(rows.column(k))}
    calendar |= (serial := {k for k in usable if _may_be_serial_dates(rows.column(k))})
    choices = [counters, counters | serial, counters | calendar, counters | dressed, set(), dressed]
    for k in next((drop for drop in choices if len(usable - drop) == count), counters):
        reasons[k] = "more than the network takes" if k in dressed else "counts rows or time"
    for reason in dict.fromkeys(filter(None, reasons.values())):
        names = listed([rows.names[k] for k in others if reasons[k] == reason])
        rows.notices.append(f"Left out of the features: {names} ({reason}).")
    return [k for k in others if not reasons[k]]


def is_identifier(name: str) -> bool:
    return bool(_IDENTIFIER.fullmatch(words(name)))


def _counts_rows(name: str, cells: list[str]) -> bool:
    if len(cells) < 10 or not all(map(str.isdecimal, cells)):
        return False
    numbered = words(name).endswith((" no", " number")) and len(set(cells)) == len(cells)
    return numbered or numerals.is_counter(numerals.values(cells))


def _may_be_serial_dates(cells: list[str]) -> bool:
    """Whole numbers that a spreadsheet would show as days from 1995 to 2036."""
    some = [re.sub(r"[.,](?=\d{3}$)", "", cell) for cell in numerals.sample(cells)]
    return all(re.fullmatch(r"(3[5-9]|4\d)\d{3}(\.0)?", cell) for cell in some)


def _why_no_feature(rows: Rows, column: int, ruled_out: str | None) -> str | None:
    cells, name = rows.column(column), words(rows.names[column])
    some = numerals.sample(cells)
    if not some or ruled_out:
        return ruled_out if some else "empty"
    if not numerals.are_numbers(some):
        return "text"
    if all(re.fullmatch(r"-?\d+(\.0)?", cell) for cell in some) and (
        is_identifier(rows.names[column])
        or (_ROW_NUMBER.fullmatch(name) and len(set(cells)) == len(cells))
    ):
        return "identifies the rows"
    return None


def decimal_mark(
    rows: Rows, used: Sequence[int], dates: Collection[int], reading: Reading
) -> str | None:
    """As the columns in use show it. Failing that, the file trained on or the other columns."""
    if shown := numerals.marks_shown(map(rows.column, used)):
        return max(".,", key=shown.__getitem__)
    known, single, separator = rows.file.known, len(rows.names) == 1, reading.separator
    if known.decimal and known.opening == reading.opening:
        return known.decimal
    # The points in 24.12 and 12.2026 are no decimal marks.
    times = {*dates, *(k for k, name in enumerate(rows.names) if is_time(words(name)))}
    others = (rows.column(k) for k in range(len(rows.names)) if k not in used and k not in times)
    if len(shown := numerals.marks_shown(filter(numerals.are_numbers, others))) == 1:
        return next(iter(shown))
    if known.decimal and (single or known.separator == separator):
        return known.decimal
    for k in used:
        cells = rows.column(k)
        if (row := numerals.first_ambiguous(cells, single or separator in (",", " "))) is not None:
            cause = f"{cells[row]!r} is ambiguous. Give --decimal . or --decimal ,"
            raise rows.error(row, k, cause)
    return None


def read_numbers(rows: Rows, column: int, mark: str) -> tuple[Array, str]:
    """The values and their unit."""
    cells, name = rows.column(column), rows.names[column]
    values = numerals.values(cells, mark)
    if faults := np.flatnonzero(~np.isfinite(values)).tolist():
        row = min(faults, key=rows.lines.__getitem__)
        cause = f"{cells[row][:40]!r} is not a plain number such as -12{mark}5."
        if is_missing(cells[row]) and "inf" not in cells[row].lower():
            written = f" ({cells[row][:40]!r})" * bool(cells[row])
            count = sum(map(is_missing, cells))
            cause = f"the value is missing{written}" + f", one of {count}" * (count > 1)
            cause += ". Fill it in, delete the row, or give --rows."
        elif np.isinf(values[row]):
            cause = f"{cells[row][:40]!r} is too large."
        raise rows.error(row, column, cause)
    units = numerals.units(cells)
    unit = Counter(units).most_common(1)[0][0]
    # Zero needs no unit, and accounts put their currency on some rows only.
    if len(found := set(units) - {""}) > 1 or not all(map(numerals.is_currency, found)):
        odd = (k for k, other in enumerate(units) if other != unit and values[k])
        for row in odd:
            like = cells[units.index(unit)]
            raise rows.error(row, column, f"{cells[row]!r} is not in the unit of {like!r}.")
    trained = rows.file.known.units.get(name, unit)
    if len(both := {_CURRENCY_CODES.get(one, one) for one in (trained, unit)}) > 1:
        # A unit may be left unwritten, but 12% without its sign may be 12 or 0.12.
        if "" not in both or both & {"%", "‰"}:
            raise rows.error(
                units.index(unit),
                column,
                f"it has {unit or 'no unit'} here, but had {trained or 'none'} in training. "
                "Write its numbers as they were written there.",
            )
        rows.notices.append(
            f"{name!r} has {unit or 'no unit'} here, but had {trained or 'none'} in training. "
            "Its numbers are taken as they stand."
        )
    if example := next((c for c in numerals.sample(cells) if numerals.are_dressed([c])), None):
        rows.notices.append(
            f"In {name!r}, {example} is read as {values[cells.index(example)]:.12g}."
        )
    return values, unit
