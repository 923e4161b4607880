"""Dates as seconds since 1970. Babel names the months, pandas parses days, and dateutil clocks."""

import re
import unicodedata
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import lru_cache

import numpy as np
import pandas as pd
from babel.dates import get_day_names, get_month_names
from dateutil import parser

from parallel_ad.arrays import Array

DAY = 86400
#: Formats without a year, whose times start again. Checkpoints store the names of formats.
CYCLIC = ("%b %d", "%d %b", "%m %d", "%d %m", "%b", "clock")
_FORMATS = (
    *("%Y %m %d", "%m %d %Y", "%d %m %Y", "%m %d %y", "%d %m %y", "%y %m %d"),
    *("%b %d %Y", "%d %b %Y", "%Y %b %d", "%b %d %y", "%d %b %y"),
    *("%Y %m", "%m %Y", "%b %Y", "%Y %b", "%b %y", "%G w %V", "w %V %G", *CYCLIC[:-1]),
)
_LOCALES = ("en", "de", "de_AT", "fr", "es", "it", "pt", "nl")
_ISO = re.compile(r"\d{4}-\d\d-\d\d")
_CLOCK = re.compile(
    r"(?<![\d:])(\d\d?)[:h](\d\d(?::\d\d(?:[.,]\d+)?)?(?: ?[ap]\.?m\b\.?)?)"
    r"(?: ?(?:z|utc|gmt|[a-z]{1,3}[tz])\b)?(?: ?([-+]\d\d:?\d\d)$)?"
)
_QUARTER_WORD = r"(?:q|t|qtr|quarter|quartal|trim|trimestre|vj|vierteljahr)"
_QUARTER = re.compile(
    rf"(?<![a-z]){_QUARTER_WORD}\.? ?([1-4])(?!\d)"
    rf"|(?<!\d)([1-4])(?:\.|st|nd|rd|th|er|e|eme)? ?{_QUARTER_WORD}(?![a-z])"
)
_FOOTNOTE = re.compile(r"(\*+| \(?[pr]\)?| \(?\d\))$")
_END_OF_SPAN = re.compile(r"(?<=\S{5}) (-|\u2013|to|bis) \S{5}.*")


def fold(text: str) -> str:
    """In lower case, and without accents."""
    if not text.isascii():
        text = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", text))
    return unicodedata.normalize("NFC", text).casefold()


_MONTHS = [name.lower() for name in get_month_names("abbreviated", locale="en").values()]
_WEEKDAYS = [fold(day) for code in _LOCALES for day in get_day_names(locale=code).values()]
# What `_normalise` puts for each word of a date. German also writes ä as ae, or leaves it out.
_WORDS = {
    **{day[:length]: "" for day in _WEEKDAYS for length in (2, 3, None)},
    **dict.fromkeys(
        re.split(" ", "st nd rd th er e eme de of at a um uhr m t 年 月 日 년 월 일"), ""
    ),
    **dict.fromkeys(["w", "kw", "week", "woche", "semaine"], "w"),
    **{
        fold(name.replace("ä", umlaut)).rstrip(".")[:length]: _MONTHS[month - 1]
        for code in _LOCALES
        for width in ("wide", "abbreviated")
        for month, name in get_month_names(width, locale=code).items()
        for umlaut in ("a", "ae", "")
        for length in (3, 4, None)
    },
}


@lru_cache(maxsize=DAY)
def _seconds(hour: str, rest: str, zone: str | None) -> float:
    days, hours = divmod(int(hour), 24)  # For 24:00, and for the time since a start.
    hours %= 12 if "m" in rest else 24  # dateutil refuses 13:00 PM.
    try:
        clock = parser.parse(f"{hours}:{rest} {zone or ''}", default=datetime.fromtimestamp(0, UTC))
        return days * DAY + clock.timestamp()
    except ValueError:
        return np.nan


def _normalise(cell: str) -> tuple[str, float]:
    """`Do., 24. Dez. 2026 4:00 PM` gives `24 dec 2026` and 57600, which is NaN without a clock."""
    text, seconds = _FOOTNOTE.sub("", fold(cell[:80])), np.nan
    if (clock := _CLOCK.search(text)) and not np.isnan(seconds := _seconds(*clock.groups())):
        text = text.replace(clock[0], " ")
    text = _QUARTER.sub(lambda match: f" {_MONTHS[3 * int(match[1] or match[2]) - 3]} ", text)
    words = [_WORDS.get(word, word) for word in re.findall(r"\d+|[^\W\d_]+", text)]
    if words and words[0] in _MONTHS and any(word in _MONTHS for word in words[1:]):
        del words[0]  # A weekday that is shortened as a month is, such as the French Tuesday.
    return " ".join(filter(None, words)), seconds


def looks_like_date(cell: str) -> bool:
    text, seconds = _normalise(cell)
    words = text.split()
    numeric = len(words) > 1 and all(word.isdigit() or word in (*_MONTHS, "w") for word in words)
    return bool(_ISO.match(cell)) or numeric or (not words and not np.isnan(seconds))


def parse(cells: Sequence[str], form: str) -> Array:
    """Parse with a `strptime` format or "ISO8601". NaN where a cell does not fit."""
    stamps = pd.to_datetime(pd.Series(cells, dtype=object), format=form, errors="coerce", utc=True)
    if "%y" in form and len(years := np.unique(stamps.dt.year.dropna())) > 1:
        # Two digits leave the century open: take the one that keeps the years together.
        gaps = np.diff(years)
        late = (stamps.dt.year > years[gaps.argmax()]) & (gaps.max() > 100 - np.ptp(years))
        stamps = stamps.mask(late, stamps - pd.DateOffset(years=100))
    since = stamps.dt.tz_localize(None).to_numpy() - np.datetime64(0, "s")
    return np.asarray(since / np.timedelta64(1, "s"))


def readings(cells: Sequence[str]) -> dict[str, Array]:
    """The times by each format that fits the most cells: two for `01/02/2026`, none for words."""
    # A span counts as its first date, unless spans are rare: then one is the label of a total.
    if 2 * sum(bool(_END_OF_SPAN.search(cell)) for cell in cells[:50]) > len(cells[:50]):
        cells = [_END_OF_SPAN.sub("", cell) for cell in cells]
    iso = parse([cell if _ISO.match(cell) else "" for cell in cells], "ISO8601")
    texts, clocks = np.full(len(cells), "", object), np.full(len(cells), np.nan)
    for k in np.flatnonzero(other := np.isnan(iso)).tolist():
        texts[k], clocks[k] = _normalise(cells[k])
    found = {"ISO8601": iso, "clock": np.where(texts == "", clocks, np.nan)}
    codes, distinct = pd.factorize(texts)
    # With points, as in 01.02.2026, the day always comes first.
    day_first = 2 * sum(bool(re.match(r"\d\d?\.\d\d?\.", cell)) for cell in cells) > len(cells)
    for form in _FORMATS:
        shape = re.sub(r"%\w", lambda code: "[a-z]{3}" if code[0] == "%b" else r"\d+", form)
        fits = any(re.fullmatch(shape, text) for text in distinct[:: len(distinct) // 50 + 1])
        if fits and not (day_first and form[:2] in ("%m", "%y")):
            # A date without a year gets a leap year, and a week gets its Monday.
            added, code = (
                (" 2000", " %Y") if form in CYCLIC else (" 1", " %u") if "%V" in form else ("", "")
            )
            times = parse(list(distinct + added), form + code)[codes] + np.nan_to_num(clocks)
            found[form] = np.where(other, times, iso)
            if form.startswith(("%d %m %", "%m %d %")) and not other.all():
                # A spreadsheet in another locale converts the cells whose day fits as a month.
                swapped = parse([cell[:10] for cell in cells], "%Y-%d-%m") + iso % DAY
                found[f"{form}, swapped"] = np.where(other, times, swapped)
    most = max(1, *(np.isfinite(times).sum() for times in found.values()))
    best = {form: times for form, times in found.items() if np.isfinite(times).sum() == most}
    return {"ISO8601": iso} if "ISO8601" in best else best
