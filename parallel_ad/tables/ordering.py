"""Which way time runs in a series, and putting its rows oldest first."""

import re
from itertools import pairwise

import numpy as np

from parallel_ad.arrays import Array
from parallel_ad.tables.cells import are_numbers, listed, words
from parallel_ad.tables.columns import IDENTIFIER
from parallel_ad.tables.dates import CYCLIC
from parallel_ad.tables.rows import TableRows
from parallel_ad.tables.timelines import SORT_KEYS, TIME_NAME, Timeline

_DIRECTIONS = {
    1: ", oldest first",
    -1: "; the file has the newest first, so its order is reversed",
    0: "; the file is out of order, so its rows are sorted oldest first",
}


def check_gaps(rows: TableRows, empty_lines: Array) -> None:
    """In a series without dates, an empty line may be a missing value."""
    double_spaced = len(rows) > 2 and np.all(np.diff(rows.lines) == 2)
    if rows.timeline or double_spaced or not len(empty_lines):
        return
    columns = np.flatnonzero((rows.cells != "").any(axis=0))
    gaps = empty_lines[(empty_lines > rows.lines[0]) & (empty_lines < rows.lines[-1])]
    if len(columns) == 1 and len(gaps):
        raise rows.file.error(
            f"line {gaps[0]}, column {rows.names[columns[0]]!r}: the value is missing, which "
            "would shift the series. Fill it in, or delete the row."
        )
    more = f" and {len(empty_lines) - 1} more" * (len(empty_lines) > 1)
    rows.notices.append(f"Left out the empty line {empty_lines[0]}{more}.")


def put_oldest_first(rows: TableRows) -> str:
    """Reorder the rows, and say for the summary what was done."""
    if order := rows.reading.order:
        sign, timeline = -1 if order == "newest-first" else 1, rows.timeline
        if not rows.file.options.order and timeline and timeline.distinct > 1:
            signs = {_direction(form, t[timeline.dated]) for form, t in timeline.readings.items()}
            if signs - {0} == {-sign} and not timeline.is_cyclic:
                raise rows.file.error(
                    f"the network was trained with --order {order}, but the dates in "
                    f"{rows.names[timeline.columns[0]]!r} run the other way. Give --order here too."
                )
        rows.keep(np.arange(len(rows))[::sign])
        return f", taken as {order.replace('-', ' ')} by --order"
    if rows.timeline:
        return _DIRECTIONS[_sort_by_time(rows, rows.timeline)]
    _refuse_falling_labels(rows)
    rows.notices.append(
        "No dates were found, so the rows are taken as oldest first. If they are not, give "
        "--time or --order."
    )
    return ""


def _sort_by_time(rows: TableRows, timeline: Timeline) -> int:
    """Gives the direction that the rows had."""

    def refusal(row: int, cause: str) -> ValueError:
        return rows.error(row, timeline.columns[0], cause.format(_written(rows, timeline, row)))

    for row in np.flatnonzero(~timeline.dated).tolist():
        advice = "Mend it, delete the row, or give --date-format or --order."
        raise refusal(row, "{!r} is not a date like the others. " + advice)
    # Of day first and month first, prefer what has the rows in order, and then what training had.
    readings, trained = timeline.readings, rows.file.trained.date_style
    readings = {form: t for form, t in readings.items() if _direction(form, t)} or readings
    timeline.readings = {form: t for form, t in readings.items() if form == trained} or readings
    order, *others = (_chronological(form, t) for form, t in timeline.readings.items())
    if any(not np.array_equal(order, other) for other in others):
        advice = "Give --date-format, such as %d/%m/%Y or %m/%d/%Y."
        raise refusal(0, "the order of the rows depends on how {!r} is read. " + advice)
    direction = _direction(timeline.form, timeline.times)
    repeats = np.setdiff1d(np.arange(len(rows)), np.unique(timeline.times, return_index=True)[1])
    if not len(order):
        row, fault = (repeats[0], "comes twice") if len(repeats) else (0, "has no year")
        raise refusal(
            row,
            "the file has the newest first, but {!r} comes twice, and rows that share a time may "
            "run either way. Give --order newest-first if they do so too, or give --time."
            if direction
            else f"{{!r}} {fault}, and the rows are not in order of time. Keep one series and "
            "sort it oldest first, or give --time or --order.",
        )
    if len(repeats) and timeline.form not in CYCLIC:
        _refuse_several_series(rows, timeline)
        rows.notices.append(
            f"{len(repeats)} rows repeat the time of another, from line {rows.lines[repeats[0]]} "
            "on. All are taken as one series."
        )
    rows.keep(order)
    return direction


def _refuse_several_series(rows: TableRows, timeline: Timeline) -> None:
    """As when each date has a row for every station."""
    for k, name in enumerate(rows.names if timeline.distinct > 2 else ()):
        cells = rows.column(k)
        is_label = IDENTIFIER.fullmatch(words(name)) or not are_numbers(cells)
        if k not in timeline.columns and is_label:
            labels, pairs = sorted(set(cells)), set(zip(timeline.times, cells, strict=True))
            if len(pairs) == len(rows) > 0.75 * len(labels) * timeline.distinct:
                raise rows.file.error(
                    f"each time has a row for {listed(labels, 3)} in {name!r}, so it holds several "
                    "series. Keep one, or give --order if the rows do follow each other."
                )


def _refuse_falling_labels(rows: TableRows) -> None:
    """Dates in an unknown spelling may still show by their digits that they are not in order."""
    for k, name in enumerate(rows.names):
        cells, named = rows.column(k)[:1000], TIME_NAME.fullmatch(words(name))
        if name not in rows.reading.targets and (named or (k == 0 and not are_numbers(cells))):
            parts = [[int(digits) for digits in re.findall(r"\d{1,9}", cell)] for cell in cells]
            falls = sum(b < a for a, b in pairwise(parts) if named or len(a) > 1)
            # A plain number may be a duration, and so go up and down.
            if falls > max(2, (0.3 if named and not are_numbers(cells) else 0.75) * len(cells)):
                cause = (
                    "cannot be read as a date, but the newest row seems to be first, or the rows "
                    "shuffled. Give --order newest-first or oldest-first, or --date-format."
                )
                raise rows.error(0, k, f"{cells[0][:60]!r} {cause}")


def _direction(form: str, times: Array) -> int:
    """1 if the times run forwards, -1 if backwards, and 0 if neither."""
    distinct, counts = np.unique(times, return_counts=True)
    for sign in (1, -1):
        steps = sign * np.diff(times)
        back = steps < 0
        if form in CYCLIC or (form == "steps" and len(distinct) == len(times)):
            # Such times start again, after midnight, December or week 52.
            excused = steps[back] < -np.ptp(times) / 2
        elif form not in SORT_KEYS and back.sum() <= 1 + len(times) // 8000:
            # Once a year the clocks go back, and an hour comes twice.
            excused = np.isin(times[1:][back], distinct[counts > 1]) & (steps[back] >= -3600)
        else:
            excused = ~back
        if excused.all() and 3 * back.sum() <= np.sum(steps > 0):
            return sign
    return 0


def _chronological(form: str, times: Array) -> Array:
    """The positions of the rows from the oldest on, or none if the times leave that open."""
    sign = _direction(form, times)
    # Where many times repeat, the newest day may come first and yet its hours run forwards.
    if sign == 1 or (sign == -1 and np.mean(np.diff(times) == 0) < 0.2):
        return np.arange(len(times))[::sign]
    sortable = form not in CYCLIC and len(np.unique(times)) == len(times)
    return np.argsort(times) if sortable else np.arange(0)


def _written(rows: TableRows, timeline: Timeline, row: int) -> str:
    text = " ".join(rows.cells[row, timeline.columns]).strip()[:60]
    return "".join(letter if letter.isprintable() else " " for letter in text)


def span(rows: TableRows, in_order: bool) -> str:
    """The first and the last date as written, and in ISO 8601 if only one format fits them."""
    if not (timeline := rows.timeline) or not timeline.dated.any():
        return ""
    times, ends = timeline.times, []
    certain = len(timeline.readings) == 1 and timeline.form not in SORT_KEYS + CYCLIC
    for row in (0, -1) if in_order else (int(np.nanargmin(times)), int(np.nanargmax(times))):
        iso = text = _written(rows, timeline, row)
        if certain and timeline.dated[row]:
            iso = str(np.datetime64(round(times[row]), "s")).removesuffix("T00:00:00")
        ends.append(text if text.startswith(iso[:10]) else f"{iso.replace('T', ' ')} ({text})")
    return f", from {ends[0]} to {ends[1]} by {listed([rows.names[k] for k in timeline.columns])}"
