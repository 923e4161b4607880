"""Dates as people write them, as seconds since 1970. pandas parses them, once they are tidied."""

import re
import unicodedata
from collections.abc import Sequence

import numpy as np
import pandas as pd

from parallel_ad.arrays import Array

DAY = 86400
_SECOND = np.timedelta64(1, "s")
#: Dates that come round again, since they lack a year.
CYCLIC = ("%b %d", "%d %b", "%m %d", "%d %m", "%b", "clock")
_FORMATS = (
    *("%Y %m %d", "%m %d %Y", "%d %m %Y", "%m %d %y", "%d %m %y", "%y %m %d"),
    *("%b %d %Y", "%d %b %Y", "%Y %b %d", "%b %d %y", "%d %b %y"),
    *("%Y %m", "%m %Y", "%b %Y", "%Y %b", "%b %y", "%G w %V", "w %V %G"),
    *CYCLIC[:-1],
)
# In English, German, French, Spanish, Italian, Portuguese and Dutch.
_MONTHS = {
    "jan": "january januar janner janvier enero gennaio janeiro januari",
    "feb": "february februar fevrier febrero febbraio fevereiro februari",
    "mar": "march marz maerz mrz mars marzo marco maart mrt",
    "apr": "april avril abril aprile",
    "may": "may mai mayo maggio maio mei",
    "jun": "june juni juin junio giugno junho",
    "jul": "july juli juillet julio luglio julho",
    "aug": "august aout agosto augustus",
    "sep": "september septembre septiembre settembre setembro",
    "oct": "october oktober octobre octubre ottobre outubro",
    "nov": "november novembre noviembre novembro",
    "dec": "december dezember decembre diciembre dicembre dezembro",
}
_WEEKDAYS = (
    "monday tuesday wednesday thursday friday saturday sunday montag dienstag mittwoch donnerstag "
    "freitag samstag sonntag lundi mardi mercredi jeudi vendredi samedi dimanche"
)
_FILLERS = "st nd rd th er e eme de of at a um uhr m t 年 月 日 년 월 일"
_WORDS = {
    **{day[:n]: "" for day in _WEEKDAYS.split() for n in (2, 3, None)},
    **dict.fromkeys(_FILLERS.split(), ""),
    **dict.fromkeys(["w", "kw", "week", "woche", "semaine"], "w"),
    **{n[:k]: month for month, names in _MONTHS.items() for n in names.split() for k in (3, 4, 99)},
}
_ISO = re.compile(r"\d{4}-\d\d-\d\d")
_CLOCK = re.compile(
    r"(?<![\d:])(\d\d?)[:h](\d\d)(?::(\d\d(?:[.,]\d+)?))?(?: ?([ap])\.?m\b\.?)?"
    r"(?: ?(?:z|utc|gmt|[a-z]{1,3}[tz])\b)?(?: ?([-+])(\d\d):?(\d\d)$)?"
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


def _first_month(quarter: str) -> str:
    return f" {list(_MONTHS)[3 * int(quarter) - 3]} "


def _tidy(cell: str) -> tuple[str, float]:
    """`Do., 24. Dez. 2026 4:00 PM` gives `24 dec 2026` and 57600, which is NaN without a clock."""
    text, seconds = _FOOTNOTE.sub("", fold(cell[:80])), np.nan
    if clock := _CLOCK.search(text):
        hour, minute, second, half, sign, zone_hour, zone_minute = clock.groups()
        hours = int(hour) % 12 + 12 * (half == "p") if half else int(hour)
        seconds = hours * 3600 + int(minute) * 60 + float((second or "0").replace(",", "."))
        if sign:
            seconds -= int(sign + "1") * (int(zone_hour) * 3600 + int(zone_minute) * 60)
        text = text.replace(clock[0], " ")
    text = _QUARTER.sub(lambda match: _first_month(match[1] or match[2]), text)
    words = [_WORDS.get(word, word) for word in re.findall(r"\d+|[^\W\d_]+", text)]
    if words[:1] == ["mar"] and _MONTHS.keys() & words[1:]:  # The French Tuesday.
        del words[0]
    return " ".join(filter(None, words)), seconds


def looks_like_date(cell: str) -> bool:
    text, seconds = _tidy(cell)
    words = text.split()
    numeric = len(words) > 1 and all(word.isdigit() or word in (*_MONTHS, "w") for word in words)
    return bool(_ISO.match(cell)) or numeric or (not words and not np.isnan(seconds))


def parse(cells: Sequence[str], form: str) -> Array:
    """With a `strptime` format or "ISO8601". NaN where a cell does not fit."""
    stamps = pd.to_datetime(pd.Series(cells, dtype=object), format=form, errors="coerce", utc=True)
    if "%y" in form and stamps.dt.year.nunique() > 1:
        # Two digits leave the century open: take the one that keeps the years together.
        years = np.unique(stamps.dt.year.dropna())
        if (gaps := np.diff(years)).max() > 100 - np.ptp(years):
            late = stamps.dt.year > years[gaps.argmax()]
            stamps = stamps.mask(late, stamps - pd.DateOffset(years=100))
    return np.asarray((stamps.dt.tz_localize(None).to_numpy() - np.datetime64(0, "s")) / _SECOND)


def readings(cells: Sequence[str]) -> dict[str, Array]:
    """By format, the ways to read the most cells: two for `01/02/2026`, none for other text."""
    # A lone span of dates is rather the label of a total.
    if 2 * sum(bool(_END_OF_SPAN.search(cell)) for cell in cells[:50]) > len(cells[:50]):
        cells = [_END_OF_SPAN.sub("", cell) for cell in cells]
    iso = parse([cell if _ISO.match(cell) else "" for cell in cells], "ISO8601")
    found = {"ISO8601": iso}
    rest = np.flatnonzero(np.isnan(iso)).tolist()
    texts, clocks = np.full(len(cells), "", object), np.full(len(cells), np.nan)
    for k in rest:
        texts[k], clocks[k] = _tidy(cells[k])
    if rest:
        found["clock"] = np.where(texts == "", clocks, np.nan)
        codes, distinct = pd.factorize(texts)
        some = distinct[:: len(distinct) // 50 + 1].tolist()
        # Nobody writes 12.24.2026.
        day_first = 2 * sum(bool(re.match(r"\d\d?\.\d\d?\.", cell)) for cell in cells) > len(cells)
        for form in _FORMATS:
            if not (day_first and form[:2] in ("%m", "%y")) and _fits_any(some, form):
                times = _parse_tidy(distinct.tolist(), form)[codes] + np.nan_to_num(clocks)
                found[form] = np.where(np.isnan(iso), times, iso)
                if form.startswith(("%d %m %", "%m %d %")) and np.isfinite(iso).any():
                    # A spreadsheet makes dates of the cells that it can read its own way round.
                    swapped = parse([cell[:10] for cell in cells], "%Y-%d-%m") + iso % DAY
                    found[f"{form}, swapped"] = np.where(np.isnan(iso), times, swapped)
    counts = {form: np.isfinite(times).sum() for form, times in found.items()}
    most = max(1, *counts.values())
    best = {form: times for form, times in found.items() if counts[form] == most}
    return {"ISO8601": iso} if "ISO8601" in best else best


def _fits_any(texts: list[str], form: str) -> bool:
    shape = re.sub(r"%\w", lambda m: "[a-z]{3}" if m[0] == "%b" else r"\d+", form)
    return any(re.fullmatch(shape, text) for text in texts)


def _parse_tidy(texts: list[str], form: str) -> Array:
    if form in CYCLIC:
        return parse([f"{text} 2000" for text in texts], f"{form} %Y")  # A leap year.
    if "%V" in form:
        return parse([f"{text} 1" for text in texts], f"{form} %u")
    return parse(texts, form)


def iso_text(seconds: float) -> str:
    return str(np.datetime64(round(seconds), "s")).replace("T", " ").removesuffix(" 00:00:00")
