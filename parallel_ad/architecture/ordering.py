"""Which way time runs in a series, and putting its rows oldest first."""

import re
from collections.abc import Collection
from dataclasses import replace
from itertools import pairwise

import numpy as np

from parallel_ad.architecture import dates, numerals
from parallel_ad.architecture.cells import listed
from parallel_ad.architecture.columns import is_identifier
from parallel_ad.architecture.data_files import Reading
from parallel_ad.architecture.rows import Rows
from parallel_ad.architecture.timelines import Timeline, is_time, words
from parallel_ad.arrays import Array

_DIRECTIONS = {
    1: ", oldest first",
    -1: "; the file has the newest first, so its order is reversed",
    0: "; the file is out of order, so its rows are sorted oldest first",
}


def check_gaps(rows: Rows, empty_lines: Array) -> None:
    """Where no dates show otherwise, an empty line may be a value that is missing."""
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


def put_oldest_first(rows: Rows, reading: Reading) -> str:
    """Gives the words for what was done."""
    if order := reading.order:
        if not rows.file.options.order:
            _refuse_other_order(rows, order)
        rows.keep(np.arange(len(rows))[:: -1 if order == "newest-first" else 1])
        return f", taken as {order.replace('-', ' ')} by --order"
    if not (timeline := rows.timeline):
        _refuse_falling_labels(rows, reading.targets)
        rows.notices.append(
            "No dates were found, so the rows are taken as oldest first. If they are not, give "
            "--time or --order."
        )
        return ""

    def refusal(row: int, cause: str) -> ValueError:
        written = repr(_written(rows, timeline, row))
        return rows.error(row, timeline.columns[0], cause.replace("{}", written))

    for row in np.flatnonzero(~timeline.dated).tolist():
        raise refusal(
            row,
            "{} is not a date like the others. Mend it, delete the row, or give --date-format "
            "or --order.",
        )
    readings = _likeliest(timeline, rows.file.known.date_style)
    best, *others = (_chronological(form, t, timeline.exact) for form, t in readings.items())
    form, times = next(iter(readings.items()))
    if any(not np.array_equal(np.asarray(best), np.asarray(other)) for other in others):
        raise refusal(
            0,
            "the order of the rows depends on how {} is read. Give --date-format, such as "
            "%d/%m/%Y or %m/%d/%Y.",
        )
    repeats = np.setdiff1d(np.arange(len(rows)), np.unique(times, return_index=True)[1])
    if best is None and _direction(form, times, timeline.exact):
        raise refusal(
            repeats[0],
            "the file has the newest first, but {} comes twice, and rows that share a time may "
            "run either way. Give --order newest-first if they do so too, or give --time.",
        )
    if best is None:
        fault = "comes twice" if len(repeats) else "has no year"
        raise refusal(
            repeats[0] if len(repeats) else 0,
            f"{{}} {fault}, and the rows are not in order of time. Keep one series and sort it "
            "oldest first, or give --time or --order.",
        )
    if len(repeats) and form not in dates.CYCLIC:
        _refuse_several_series(rows, timeline)
        rows.notices.append(
            f"{len(repeats)} rows repeat the time of another, from line {rows.lines[repeats[0]]} "
            "on. All are taken as one series."
        )
    rows.timeline = replace(timeline, readings=readings)
    rows.keep(best)
    return _DIRECTIONS[_direction(form, times, timeline.exact)]


def _refuse_other_order(rows: Rows, order: str) -> None:
    """The order of the file that was trained on need not be that of a later one."""
    if not (timeline := rows.timeline) or timeline.is_cyclic or timeline.distinct < 2:
        return
    dated = timeline.of_rows(timeline.dated)
    signs = {_direction(form, times, dated.exact) for form, times in dated.readings.items()}
    if signs - {0} == {1 if order == "newest-first" else -1}:
        raise rows.file.error(
            f"the network was trained with --order {order}, but the dates in "
            f"{rows.names[timeline.columns[0]]!r} run the other way. Give --order for this file."
        )


def _refuse_several_series(rows: Rows, timeline: Timeline) -> None:
    """As when each date has a row for every station."""
    if timeline.distinct < 3:
        return
    for k, name in enumerate(rows.names):
        cells = rows.column(k)
        if k in timeline.columns or (numerals.are_numbers(cells) and not is_identifier(name)):
            continue
        labels = sorted(set(cells))
        pairs = set(zip(timeline.times.tolist(), cells, strict=True))
        if len(pairs) == len(rows) > 0.75 * len(labels) * timeline.distinct:
            raise rows.file.error(
                f"each time has a row for {listed(labels, 3)} in {name!r}, so it holds several "
                "series. Keep one, or give --order if the rows do follow each other."
            )


def _refuse_falling_labels(rows: Rows, learnt: Collection[str]) -> None:
    """Dates in a spelling that we cannot read may still show that they do not count up."""
    for k, name in enumerate(rows.names):
        cells, named = rows.column(k)[:1000], is_time(words(name))
        if (k and not named) or name in learnt:
            continue
        plain = numerals.are_numbers(cells)
        parts = [[int(digits) for digits in re.findall(r"\d{1,9}", cell)] for cell in cells]
        falls = sum((named or len(a) > 1) and b < a for a, b in pairwise(parts))
        # A plain number may be a duration, and so go up and down.
        share = 0.3 if named and not plain else 0.75
        if (named or not plain) and falls > max(2, share * len(cells)):
            raise rows.error(
                0,
                k,
                f"{cells[0][:60]!r} cannot be read as a date, but the newest row seems to be "
                "first, or the rows shuffled. Give --order newest-first or oldest-first, or "
                "--date-format.",
            )


def _likeliest(timeline: Timeline, trained: str | None) -> dict[str, Array]:
    """Of day first and month first: those that put the rows in order, then as in training."""
    readings = timeline.readings
    readings = {f: t for f, t in readings.items() if _direction(f, t, timeline.exact)} or readings
    return {trained: readings[trained]} if trained and trained in readings else readings


def _direction(form: str, times: Array, exact: bool) -> int:
    """1 if the times run forwards, -1 if backwards, and 0 if neither."""
    for sign in (1, -1):
        steps = sign * np.diff(times)
        back = steps < 0
        if form in dates.CYCLIC or (form == "steps" and not len(_repeated(times))):
            # They start again, after midnight, December or week 52.
            excused = steps[back] < -np.ptp(times) / 2
        elif exact and back.sum() <= 1 + len(times) // 8000:
            # Once a year the clocks go back, and an hour comes twice.
            twice = np.isin(times[1:][back], _repeated(times))
            excused = twice & (steps[back] >= -3600)
        else:
            excused = ~back
        if excused.all() and 3 * back.sum() <= np.sum(steps > 0):
            return sign
    return 0


def _repeated(times: Array) -> Array:
    distinct, counts = np.unique(times, return_counts=True)
    return np.asarray(distinct[counts > 1])


def _chronological(form: str, times: Array, exact: bool) -> Array | None:
    """The rows from the oldest on, or None if the times leave that open."""
    sign = _direction(form, times, exact)
    # The newest day may come first, and yet its hours run forwards.
    if sign == 1 or (sign == -1 and np.mean(np.diff(times) == 0) < 0.2):
        return np.arange(len(times))[::sign]
    return None if form in dates.CYCLIC or len(_repeated(times)) else np.argsort(times)


def _written(rows: Rows, timeline: Timeline, row: int) -> str:
    text = " ".join(rows.cells[row, list(timeline.columns)]).strip()[:60]
    return "".join(letter if letter.isprintable() else " " for letter in text)


def span(rows: Rows, in_order: bool) -> str:
    """The first and the last date. They are put as in ISO 8601 if they read only one way."""
    if not (timeline := rows.timeline) or not timeline.dated.any():
        return ""
    times, ends = timeline.times, []
    certain = timeline.exact and not timeline.is_cyclic and len(timeline.readings) == 1
    for row in (0, -1) if in_order else (int(np.nanargmin(times)), int(np.nanargmax(times))):
        text = _written(rows, timeline, row)
        iso = dates.iso_text(times[row]) if certain and timeline.dated[row] else text
        ends.append(text if text.startswith(iso[:10]) else f"{iso} ({text})")
    return f", from {ends[0]} to {ends[1]} by {listed([rows.names[k] for k in timeline.columns])}"
