"""Numbers as people write them: `1.234,5`, `($1,234.50)`, `12%`, `1.2M`."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

import numpy as np

from parallel_ad.arrays import Array

# A column is judged by this many cells.
_SAMPLE = 200
_DIGITS = {
    mark: re.compile(
        rf"(?=\{mark}?\d)(\d*(\{mark}\d*)?([eE][-+]?\d+)?"
        rf"|[1-9]\d{{0,2}}([{group} ']\d{{2,3}})*[{group} ']\d{{3}}(\{mark}\d*)?)"
    )
    for mark, group in (".,", ",.")
}
_PLAIN = {mark: str.maketrans(mark, ".", " '" + group) for mark, group in (".,", ",.")}
_TYPOGRAPHY = str.maketrans(
    "\u2212\u2013\u00a0\u202f\u2009\u2019\uff0d\uff0e\uff0c\uff05", "--   '-.,%"
)
_CURRENCY = "[A-Z]{0,2}[$£¥\u20a0-\u20bf]|USD|EUR|GBP|CHF|JPY|CNY|CAD|AUD|INR"
_NUMERAL = re.compile(
    rf"(?P<sign>[-+]?) *(?P<currency>{_CURRENCY})? *(?P<inner>[-+]?)"
    r"(?P<digits>[.,]?\d(?:[\d.,' ]*[\d.,])?(?:[eE][-+]?\d+)?)(?P<scale>[kKMB]?)(?P<minus>-?)"
    rf"(?P<unit> *(?:[%‰]|°[CF]?|{_CURRENCY})| [^\W\d_]{{1,4}}(?:/[^\W\d_]{{1,3}})?)?"
)
_BRACKETS = re.compile(r"([^\d(]*)\(([^()]*\d[^()]*)\)(\D*)")
# An accountant's zero.
_NOTHING = re.compile(rf"({_CURRENCY}) *-|- *({_CURRENCY})")
_POWERS = {"": 0, "k": 3, "K": 3, "M": 6, "B": 9}
_LONGEST = 400


class Stored(str):
    """A number that a workbook holds as one, so that its decimal mark is in no doubt."""


class Numeral(NamedTuple):
    negative: bool
    digits: str
    scale: str
    unit: str
    #: The decimal marks with which the digits make a number.
    marks: str


def numeral(cell: str) -> Numeral | None:
    if len(cell) > _LONGEST:
        return None
    text = cell if cell.isascii() else cell.translate(_TYPOGRAPHY)
    if "(" in text and (brackets := _BRACKETS.fullmatch(text)):  # An accountant's minus.
        text = "-" + "".join(brackets.groups())
    if "-" in text and _NOTHING.fullmatch(text):
        text = text.replace("-", "0")
    if not (match := _NUMERAL.fullmatch(text)):
        return None
    sign, digits = match["sign"] + match["inner"] + match["minus"], match["digits"]
    marks = "".join(mark for mark, form in _DIGITS.items() if form.fullmatch(digits))
    if len(sign) > 1 or not marks:
        return None
    if match["currency"] in ("$", "£") and "." in marks:  # So placed, they come with points.
        marks = "."
    unit = (match["currency"] or "") + (match["unit"] or "").strip()
    return Numeral(sign == "-", digits, match["scale"], unit, marks)


def _value(cell: str, mark: str) -> float:
    mark = "." if isinstance(cell, Stored) else mark
    if _DIGITS[mark].fullmatch(cell):
        return float(cell.translate(_PLAIN[mark]))
    if not (parts := numeral(cell)) or not _DIGITS[mark].fullmatch(parts.digits):
        return math.nan
    digits = parts.digits.translate(_PLAIN[mark])
    if parts.scale:
        if "e" in digits.lower():
            return math.nan
        digits += f"e{_POWERS[parts.scale]}"
    return -float(digits) if parts.negative else float(digits)


def values(cells: Sequence[str], mark: str = ".") -> Array:
    """NaN where a cell is no number."""
    if mark == "." and not re.search(r"[^-+.\deE]", "".join(cells)):
        with suppress(ValueError):
            return np.array(cells, float)
    return np.array([_value(cell, mark) for cell in cells], float)


def units(cells: Sequence[str]) -> list[str]:
    return [
        parts.unit if not (cell[:1] + cell[-1:]).isdigit() and (parts := numeral(cell)) else ""
        for cell in cells
    ]


def is_currency(unit: str) -> bool:
    return bool(re.fullmatch(_CURRENCY, unit))


def sample(cells: Sequence[str]) -> list[str]:
    """Filled cells from all over a column."""
    filled = list(filter(None, cells))
    return filled[:: len(filled) // _SAMPLE + 1]


def are_numbers(cells: Sequence[str]) -> bool:
    """Mostly, and in one unit, so that one bad cell does not hide a column."""
    some = sample(cells)
    found = Counter(parts.unit for parts in map(numeral, some) if parts)
    return 2 * max(found.values(), default=0) > len(some)


def are_dressed(cells: Sequence[str]) -> bool:
    """Whether the numbers mostly come with a unit or a scale."""
    some = sample(cells)
    return 2 * sum(bool(p.unit or p.scale) for p in map(numeral, some) if p) > len(some)


def is_counter(numbers: Array) -> bool:
    """Whether these are whole numbers without a gap or a repeat, in any order."""
    return (
        len(numbers) > 1
        and float(numbers[0]).is_integer()
        and bool(np.all(np.diff(np.sort(numbers)) == 1))
    )


def _punctuated(cells: Iterable[str]) -> Iterable[tuple[str, Numeral]]:
    for cell in cells:
        if ("." in cell or "," in cell) and type(cell) is not Stored and (parts := numeral(cell)):
            yield cell, parts


def marks_shown(columns: Iterable[Sequence[str]]) -> Counter[str]:
    """How many cells, of the first that tell, are numbers with one decimal mark only."""
    shown: Counter[str] = Counter()
    for cells in columns:
        marks = (parts.marks for _, parts in _punctuated(cells))
        shown.update(islice((mark for mark in marks if len(mark) == 1), _SAMPLE))
    return shown


def first_ambiguous(cells: Sequence[str], points_are_usual: bool) -> int | None:
    """In a column that shows no decimal mark, where a cell such as `1,234` or `1.001` is."""
    found = [cell for cell, _ in _punctuated(cells)]
    if points_are_usual and found and not any("," in cell for cell in found):
        # Unless 1.001 stands among numbers such as 998.
        whole = np.abs(values([cell for cell in cells if "." not in cell]))
        if not (np.abs(values(found)).min() < 10 and np.any((whole >= 100) & (whole < 1000))):
            return None
    return cells.index(found[0]) if found else None
