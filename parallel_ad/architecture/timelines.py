"""Which columns of a table tell the time, and which way it runs."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np

from parallel_ad.architecture import dates, numerals
from parallel_ad.architecture.dates import DAY
from parallel_ad.arrays import Array

# Only a whole name counts for the short words, since `sales per day` is no time.
_TIME_NAME = re.compile(
    r".*\b(dates?|\w*datum|datetime|fecha|timestamp|zeitstempel|unix)\b.*|"
    r"(stich|buchungs|handels)tag|"
    r"(dt|ds|t|time|ts|epoch|zeit|zeitraum|uhrzeit|temps|day|tag|jour|week|woche|kw|month|monat|"
    r"mois|quarter|quartal|periode?|(time )?step|(open|close|start|end) time)( (s|ms|utc|gmt))?"
)
YEARS_IN_TEXT = "years in text"
_YEAR_NAME = re.compile(r"(year|yr|jahr|berichtsjahr|annee|an|ano|anno|jaar)")
# The names of the columns that may follow a year or a date, with the seconds in each unit.
_PARTS = {
    "quarter|qtr|quartal|trimestre": 93 * DAY,
    "month|mon|mo|monat|mois|mes|mese|maand": 31 * DAY,
    "week|woche|kw|semaine": 7 * DAY,
    "day|dy|tag|jour|dia|giorno|dag": DAY,
    "hour|hr|stunde|heure|hora": 3600,
    "minute": 60,
}
# Such sums only sort the rows, so a year is made long enough to hold all of its parts at once.
_LONG_YEAR = 2000 * DAY
_SERIAL_OF_1970 = 25569
_WITH_YEAR = r"(?:.*?[ ./-])??((?:1[89]|20)\d\d)(?!\d).*"


@dataclass(frozen=True)
class Timeline:
    columns: tuple[int, ...]
    #: A time for each row, NaN where it has none, for each format that fits the cells.
    readings: dict[str, Array]
    #: Whether the times are seconds since 1970, and not just something to sort by.
    exact: bool = True

    @property
    def times(self) -> Array:
        return next(iter(self.readings.values()))

    @property
    def dated(self) -> Array:
        return np.asarray(np.isfinite(self.times))

    @property
    def distinct(self) -> int:
        return len(np.unique(self.times[self.dated]))

    @property
    def is_sorted(self) -> bool:
        steps = (np.diff(times[np.isfinite(times)]) for times in self.readings.values())
        return any(np.all(step >= 0) or np.all(step <= 0) for step in steps)

    @property
    def is_calendar(self) -> bool:
        """Whether it holds dates, rather than years or steps, which can be features too."""
        return self.exact or YEARS_IN_TEXT in self.readings

    @property
    def is_cyclic(self) -> bool:
        return self.readings.keys() <= set(dates.CYCLIC)

    def of_rows(self, rows: Array) -> "Timeline":
        return replace(self, readings={form: t[rows] for form, t in self.readings.items()})


def words(name: str) -> str:
    """`tradeDate` and `TRADE_DATE` give `trade date`."""
    return " ".join(re.findall(r"[^\W_]+", dates.fold(re.sub("(?<=[a-z])(?=[A-Z])", " ", name))))


def candidates(
    names: Sequence[str], columns: dict[int, list[str]], date_format: str | None, certain: bool
) -> list[Timeline]:
    """What each column tells of time by itself. If it is `certain` to, any numbers will do."""
    found = []
    for k, cells in columns.items():
        name = words(names[k])
        name = "time" if certain and not _YEAR_NAME.fullmatch(name) else name
        last_resort = [({"steps": numerals.values(cells)}, False)] if certain else []
        for readings, exact in chain(_ways_to_read(k, name, cells, date_format), last_resort):
            timeline = Timeline((k,), readings, exact)
            if readings and 2 * timeline.dated.sum() >= sum(map(bool, cells)) > 0:
                found.append(timeline)
                break
    return found


def _ways_to_read(
    position: int, name: str, cells: list[str], date_format: str | None
) -> Iterator[tuple[dict[str, Array], bool]]:
    some, named = numerals.sample(cells), is_time(name)

    def mostly(pattern: str) -> bool:
        return 2 * sum(bool(re.fullmatch(pattern, cell)) for cell in some) > len(some)

    if date_format:
        yield {date_format: dates.parse(cells, date_format)}, True
    if not numerals.are_numbers(some) or (named and mostly(r"\d\d?\.(19|20)\d\d|\d+ \w{3,}")):
        if dates.readings(some):
            yield dates.readings(cells), True
        if (named or position == 0 or _YEAR_NAME.fullmatch(name)) and mostly(_WITH_YEAR):
            # A spelling that we do not know still shows its years.
            years = [match[1] if (match := re.match(_WITH_YEAR, cell)) else "" for cell in cells]
            yield {YEARS_IN_TEXT: numerals.values(years)}, False
        return
    if mostly(r"(1[89]|2[01])\d\d[01]\d([0-3]\d(\d\d){0,3})?"):
        digits = len(some[len(some) // 2])
        times = dates.parse(cells, form := "%Y%m%d%H%M%S"[: digits - 2])
        if named or np.isfinite(times).sum() >= max(5, sum(map(str.isdigit, cells))):
            yield {form: times}, True
    year_named = bool(_YEAR_NAME.fullmatch(name))
    if named or year_named or mostly(r"\d{4,}([.,]\d*)?"):
        numbers = numerals.values([re.sub(r"(?<=^\d{4})[ *].{0,3}$", "", c) for c in cells])
        if mostly(r"\d+,\d+"):
            numbers = numerals.values(cells, ",")
        yield from _counted_times(numbers, named, year_named, position == 0)


def _counted_times(
    numbers: Array, named: bool, year_named: bool, first: bool
) -> Iterator[tuple[dict[str, Array], bool]]:
    """Numbers are times if their name and range say so, or their range and even steps."""
    numbers = np.where(np.abs(numbers) < 1e19, numbers, np.nan)
    known = numbers[np.isfinite(numbers)]
    if not len(known):
        return
    low, high, steps = known.min(), known.max(), np.diff(np.unique(known))
    distinct = len(steps) + 1 == len(known) >= 5

    def mostly_steps_of(*sizes: float) -> bool:
        return distinct and np.isclose(steps[:, None], sizes, rtol=1e-3).any(axis=1).mean() > 0.6

    even = distinct and mostly_steps_of(float(np.median(steps)))
    consecutive = len(steps) > 0 and bool(np.all(steps == 1))
    if (year_named and low >= 1000 and high < 2300) or (
        low >= 1700 and high < 2100 and ((first and consecutive) or (named and even))
    ):
        yield {"years": numbers}, False
    calendar = mostly_steps_of(1 / 96, 1 / 48, 1 / 24, 1, 7, 28, 29, 30, 31, 90, 91, 92, 365, 366)
    if (named and low > 10000 and high < 80000) or (calendar and low > 20000 and high < 60000):
        yield {"serial numbers": np.round((numbers - _SERIAL_OF_1970) * DAY, 3)}, True
    for per_second in (1, 1e3, 1e6, 1e9):
        if low / per_second > 3e8 and high / per_second < 3e9 and (named or even):
            yield {"Unix times": numbers / per_second}, True
    if named and even:
        yield {"steps": numbers}, False


def combine(
    names: Sequence[str], columns: dict[int, list[str]], found: Sequence[Timeline], certain: bool
) -> Timeline | None:
    """The column that tells the most rows apart, with those that add a month, a day or a clock.

    One that does about as well and is in order comes first: a bank sorts by one of its two dates.
    """
    cyclic = {t.columns[0]: t for t in found if t.is_cyclic}
    anchors = [_refined(names, columns, t, cyclic) for t in found if not t.is_cyclic]
    # One date on every row, such as that of the export, orders nothing.
    anchors = [t for t in anchors if t.distinct > 1 or t.dated.sum() == 1]
    # By itself, 1:23 may be a duration, and May a name.
    clocks = [t for k, t in cyclic.items() if certain or not k or is_time(words(names[k]))]
    most = max((t.distinct for t in anchors), default=0)

    def merit(t: Timeline) -> tuple[bool, bool, int]:
        return "steps" not in t.readings, 2 * t.distinct > most and t.is_sorted, t.distinct

    return max(anchors or clocks, key=merit, default=None)


def is_time(name: str) -> bool:
    return bool(_TIME_NAME.fullmatch(name))


def _refined(
    names: Sequence[str], columns: dict[int, list[str]], base: Timeline, cyclic: dict[int, Timeline]
) -> Timeline:
    yearly = "years" in base.readings
    parts: dict[str, tuple[int, Array]] = {}
    if base.distinct == len(base.times) or not (
        yearly or (base.exact and not np.nanmax(base.times % DAY))
    ):
        return base
    for k, timeline in cyclic.items():
        if "clock" in timeline.readings:
            parts.setdefault("clock", (k, timeline.readings["clock"]))
        elif yearly:
            parts.setdefault("season", (k, timeline.times - dates.parse(["2000"], "%Y")))
    for pattern, seconds in _PARTS.items():
        for k, cells in columns.items():
            if (yearly or seconds < DAY) and re.fullmatch(pattern, words(names[k])):
                counts = numerals.values(cells)
                if numerals.are_numbers(cells) and np.all(np.nan_to_num(counts) % 1 == 0):
                    parts.setdefault(pattern, (k, counts * seconds))
    if not parts:
        return base
    readings = base.readings
    if yearly:
        # A year is often written once, beside its first month.
        filled = np.where([bool(cell) for cell in columns[base.columns[0]]])[0]
        above = filled[np.maximum(np.searchsorted(filled, range(len(base.dated)), "right") - 1, 0)]
        readings = {"years": readings["years"][above] * _LONG_YEAR}
    within = sum(times for _, times in parts.values())
    used = (*base.columns, *(k for k, _ in parts.values()))
    return Timeline(used, {form: times + within for form, times in readings.items()}, base.exact)
