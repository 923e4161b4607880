"""Finds the columns of a table that tell the time."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from parallel_ad.arrays import Array
from parallel_ad.tables import dates, numerals
from parallel_ad.tables.cells import are_numbers, mostly, sample, words
from parallel_ad.tables.dates import DAY

# A short word must be the whole name, since `sales per day` is not a time.
TIME_NAME = re.compile(
    r".*\b(dates?|\w*datum|datetime|fecha|timestamp|zeitstempel|unix)\b.*|"
    r"(stich|buchungs|handels)tag|"
    r"(dt|ds|t|time|ts|epoch|zeit|zeitraum|uhrzeit|temps|day|tag|jour|week|woche|kw|month|monat|"
    r"mois|quarter|quartal|periode?|(time )?step|(open|close|start|end) time)( (s|ms|utc|gmt))?"
)
_YEAR_NAME = re.compile(r"year|yr|jahr|berichtsjahr|annee|an|ano|anno|jaar")
# The names of the columns that may refine a year or a date, with the seconds in each unit.
_PARTS = {
    "quarter|qtr|quartal|trimestre": 93 * DAY,
    "month|mon|mo|monat|mois|mes|mese|maand": 31 * DAY,
    "week|woche|kw|semaine": 7 * DAY,
    "day|dy|tag|jour|dia|giorno|dag": DAY,
    "hour|hr|stunde|heure|hora": 3600,
    "minute": 60,
}
# A sum of parts only sorts the rows, so a year is made long enough to hold all of them at once.
_LONG_YEAR = 2000 * DAY
_SERIAL_OF_1970 = 25569
_WITH_YEAR = r"(?:.*?[ ./-])??((?:1[89]|20)\d\d)(?!\d).*"
YEARS_IN_TEXT = "years in text"
#: The formats whose times are only something to sort by. The others give seconds since 1970.
SORT_KEYS = ("years", "steps", YEARS_IN_TEXT)


@dataclass
class Timeline:
    columns: list[int]
    #: For each format that fits the cells, the time of each row, or NaN where it has none.
    readings: dict[str, Array]

    @property
    def form(self) -> str:
        return next(iter(self.readings))

    @property
    def times(self) -> Array:
        return self.readings[self.form]

    @property
    def dated(self) -> Array:
        return np.asarray(np.isfinite(self.times))

    @property
    def distinct(self) -> int:
        return len(np.unique(self.times[self.dated]))

    @property
    def is_cyclic(self) -> bool:
        return self.readings.keys() <= set(dates.CYCLIC)


def candidates(
    names: Sequence[str], columns: dict[int, list[str]], date_format: str | None, chosen: bool
) -> Iterator[Timeline]:
    """A timeline for each column that is mostly times. In a `chosen` column, any numbers are."""
    for k, cells in columns.items():
        for readings in _ways_to_read(cells, words(names[k]), k == 0, date_format, chosen):
            timeline = Timeline([k], readings)
            if readings and 2 * timeline.dated.sum() >= sum(map(bool, cells)) > 0:
                yield timeline
                break


def _ways_to_read(
    cells: list[str], name: str, first: bool, date_format: str | None, chosen: bool
) -> Iterator[dict[str, Array]]:
    some, year_named = sample(cells), bool(_YEAR_NAME.fullmatch(name))
    named = not year_named and bool(chosen or TIME_NAME.fullmatch(name))
    if date_format:
        yield {date_format: dates.parse(cells, date_format)}
    if not are_numbers(some) or (named and mostly(r"\d\d?\.(19|20)\d\d|\d+ \w{3,}", some)):
        yield dates.readings(some) and dates.readings(cells)
        if (named or first or year_named) and mostly(_WITH_YEAR, some):
            # Dates in an unknown spelling can still be ordered by their years.
            years = [match[1] if (match := re.match(_WITH_YEAR, cell)) else "" for cell in cells]
            yield {YEARS_IN_TEXT: numerals.values(years)}
    elif named or year_named or mostly(r"\d{4,}([.,]\d*)?", some):
        if mostly(r"(1[89]|2[01])\d\d[01]\d([0-3]\d(\d\d){0,3})?", some):
            times = dates.parse(cells, form := "%Y%m%d%H%M%S"[: len(some[len(some) // 2]) - 2])
            if named or np.isfinite(times).sum() >= max(5, sum(map(str.isdigit, cells))):
                yield {form: times}
        bare = [re.sub(r"(?<=^\d{4})[ *].{0,3}$", "", cell) for cell in cells]  # Without footnotes.
        numbers = numerals.values(cells, ",") if mostly(r"\d+,\d+", some) else numerals.values(bare)
        numbers[np.abs(numbers) >= 1e19] = np.nan
        if np.isfinite(numbers).any():
            yield from _numeric_times(numbers, named, year_named, first)
    if chosen:
        yield {"steps": numerals.values(cells)}


def _numeric_times(
    numbers: Array, named: bool, year_named: bool, first: bool
) -> Iterator[dict[str, Array]]:
    """Numbers are times if their range fits, and their column's name or their even steps do too."""
    known = numbers[np.isfinite(numbers)]
    low, high, steps = known.min(), known.max(), np.diff(np.unique(known))
    distinct = len(steps) + 1 == len(known) >= 5

    def mostly_steps_of(*sizes: float) -> bool:
        return distinct and np.isclose(steps[:, None], sizes, rtol=1e-3).any(axis=1).mean() > 0.6

    even = distinct and mostly_steps_of(float(np.median(steps)))
    counted = (first and set(steps) == {1}) or (named and even)
    if (year_named and low >= 1000 and high < 2300) or (counted and low >= 1700 and high < 2100):
        yield {"years": numbers}
    calendar = mostly_steps_of(1 / 96, 1 / 48, 1 / 24, 1, 7, 28, 29, 30, 31, 90, 91, 92, 365, 366)
    if (named and low > 10000 and high < 80000) or (calendar and low > 20000 and high < 60000):
        yield {"serial numbers": np.round((numbers - _SERIAL_OF_1970) * DAY, 3)}
    for per_second in (1, 1e3, 1e6, 1e9):
        if low / per_second > 3e8 and high / per_second < 3e9 and (named or even):
            yield {"Unix times": numbers / per_second}
    if named and even:
        yield {"steps": numbers}


def combine(
    names: Sequence[str], columns: dict[int, list[str]], found: Sequence[Timeline], chosen: bool
) -> Timeline | None:
    """The column that tells the most rows apart, with those that add a month, a day or a clock.

    One that does about as well and is in order wins: a bank sorts by one of its two dates.
    """
    cyclic = {t.columns[0]: t for t in found if t.is_cyclic}
    dated = [_refined(names, columns, t, cyclic) for t in found if not t.is_cyclic]
    # One date on every row, such as that of the export, orders nothing.
    dated = [t for t in dated if t.distinct > 1 or t.dated.sum() == 1]
    # By itself, 1:23 may be a duration, and a month a person's name.
    clocks = [
        t for k, t in cyclic.items() if chosen or not k or TIME_NAME.fullmatch(words(names[k]))
    ]
    most = max((t.distinct for t in dated), default=0)

    def merit(t: Timeline) -> tuple[bool, bool, int]:
        steps = (np.diff(times[np.isfinite(times)]) for times in t.readings.values())
        in_order = any(np.all(step >= 0) or np.all(step <= 0) for step in steps)
        return t.form != "steps", 2 * t.distinct > most and in_order, t.distinct

    return max(dated or clocks, key=merit, default=None)


def _refined(
    names: Sequence[str], columns: dict[int, list[str]], base: Timeline, cyclic: dict[int, Timeline]
) -> Timeline:
    """Add the other columns' parts to years or whole days that repeat."""
    yearly, parts = base.form == "years", dict[str, tuple[int, Array]]()
    daily = base.form not in SORT_KEYS and not np.nanmax(base.times % DAY)
    if base.distinct == len(base.times) or not (yearly or daily):
        return base
    for k, timeline in cyclic.items():
        if timeline.form == "clock":
            parts.setdefault("clock", (k, timeline.times))
        elif yearly:
            parts.setdefault("season", (k, timeline.times - dates.parse(["2000"], "%Y")))
    for pattern, seconds in _PARTS.items():
        for k, cells in columns.items():
            if (yearly or seconds < DAY) and re.fullmatch(pattern, words(names[k])):
                counts = numerals.values(cells)
                if are_numbers(cells) and np.all(np.nan_to_num(counts) % 1 == 0):
                    parts.setdefault(pattern, (k, counts * seconds))
    readings = base.readings
    if yearly and parts:
        # A year is often written once, beside its first month.
        filled = np.flatnonzero(np.array(columns[base.columns[0]], object) != "")
        above = np.maximum(np.searchsorted(filled, range(len(base.times)), "right") - 1, 0)
        readings = {"years": base.times[filled[above]] * _LONG_YEAR}
    within = sum(times for _, times in parts.values())
    used = base.columns + [k for k, _ in parts.values()]
    return Timeline(used, {form: times + within for form, times in readings.items()})
