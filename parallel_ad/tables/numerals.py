"""Numbers such as `1.234,5`, `($1,234.50)`, `12%` and `1.2M`. Babel parses the digits."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache

import numpy as np
from babel import Locale
from babel.numbers import parse_decimal

from parallel_ad.arrays import Array

CURRENCY = "[A-Z]{0,2}[$£¥\u20a0-\u20bf]|USD|EUR|GBP|CHF|JPY|CNY|CAD|AUD|INR"
# By decimal mark. India groups digits as in 12,34,567.
_LOCALES = {".": [Locale("en"), Locale("en", "IN")], ",": [Locale("de")]}
_TYPOGRAPHY = str.maketrans(
    "\u2212\u2013\u00a0\u202f\u2009\u2019\uff0d\uff0e\uff0c\uff05", "--   '-.,%"
)
_NUMERAL = re.compile(
    rf"(?P<sign>[-+]?) *(?P<currency>{CURRENCY})? *(?P<inner>[-+]?)"
    r"(?P<digits>[.,]?\d(?:[\d.,' ]*[\d.,])?(?:[eE][-+]?\d+(?![kKMB]))?)(?P<scale>[kKMB]?)"
    rf"(?P<minus>-?)(?P<unit> *(?:[%‰]|°[CF]?|{CURRENCY})| [^\W\d_]{{1,4}}(?:/[^\W\d_]{{1,3}})?)?"
)
_POWERS = {"k": 3, "K": 3, "M": 6, "B": 9}
_ONES = str.maketrans("23456789", "1" * 8)
_MAX_LENGTH = 400


class WorkbookNumber(str):
    """A number that a workbook stores as a number. Its decimal mark is always a point."""


def _parts(cell: str) -> re.Match[str] | None:
    if len(cell) > _MAX_LENGTH:
        return None
    text = cell if cell.isascii() else cell.translate(_TYPOGRAPHY)
    # Accountants write (5) for -5, and a currency with a dash for 0.
    if "(" in text:
        text = re.sub(r"^([^\d(]*)\(([^()]*\d[^()]*)\)(\D*)$", r"-\1\2\3", text)
    if "-" in text and re.fullmatch(rf"({CURRENCY}) *-|- *({CURRENCY})", text):
        text = text.replace("-", "0")
    return _NUMERAL.fullmatch(text)


def _value(cell: str, mark: str) -> float:
    if not (parts := _parts(cell)):
        return math.nan
    mark = "." if isinstance(cell, WorkbookNumber) else mark
    sign, group = parts["sign"] + parts["inner"] + parts["minus"], "," if mark == "." else "."
    digits = sign + parts["digits"].replace(" ", group).replace("'", group)
    digits += "0" * digits.endswith(mark)
    for locale in _LOCALES[mark] if len(sign) < 2 else ():
        with suppress(ValueError, ArithmeticError):
            # Unless it is strict, Babel drops group marks wherever they are: 1,5 would be 15.
            number = parse_decimal(digits.removeprefix("+"), locale, strict=True)
            return float(number.scaleb(_POWERS[parts["scale"]]) if parts["scale"] else number)
    return math.nan


def values(cells: Sequence[str], mark: str = ".") -> Array:
    """The numbers, read with the decimal `mark`. NaN where a cell is not a number."""
    if not re.search(rf"[^-+{mark}\deE]", "".join(cells)):  # Plain numbers are read far faster.
        with suppress(ValueError):
            return np.array([cell.replace(",", ".") or "nan" for cell in cells], float)
    return np.array([_value(cell, mark) for cell in cells], float)


@lru_cache(maxsize=2**14)
def _marks_and_unit(pattern: str) -> tuple[str, str]:
    """`pattern` is a cell with 1 for each digit but 0, so that most of a column hits the cache."""
    found = "".join(mark for mark in ".," if not math.isnan(_value(pattern, mark)))
    if not (parts := _parts(pattern)) or not found:
        return "", ""
    # Where a dollar or pound sign leads, the decimal mark is a point.
    found = "." if parts["currency"] in ("$", "£") and "." in found else found
    return found, (parts["currency"] or "") + (parts["unit"] or "").strip()


def marks(cell: str) -> str:
    """The decimal marks with which the cell is a number, so "" if it is not one."""
    return _marks_and_unit(cell.translate(_ONES))[0]


def unit(cell: str) -> str:
    return "" if (cell[:1] + cell[-1:]).isdigit() else _marks_and_unit(cell.translate(_ONES))[1]


def has_unit_or_scale(cell: str) -> bool:
    return bool(marks(cell) and (unit(cell) or cell.rstrip(")-")[-1] in _POWERS))


def is_counter(numbers: Array) -> bool:
    """Whether these are whole numbers without a gap or a repeat, in any order."""
    return bool(len(numbers) > 1 and numbers[0] % 1 == 0 and all(np.diff(np.sort(numbers)) == 1))
