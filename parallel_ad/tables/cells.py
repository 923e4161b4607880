"""What a cell holds, and what the cells of a column mostly hold."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from parallel_ad.tables import dates, numerals

_MISSING = re.compile(r"|[-+]?(nan|inf\w*)|n/?a|null|none|#\w[\w/]*[!?]?|[-.?:x]|\.\.\.?", re.I)
SAMPLE_SIZE = 200


def key(name: str) -> str:
    """What is compared when a column is looked up by name."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


def words(name: str) -> str:
    """`tradeDate` and `TRADE_DATE` give `trade date`."""
    return " ".join(re.findall(r"[^\W_]+", dates.fold(re.sub("(?<=[a-z])(?=[A-Z])", " ", name))))


def column_number(name: str) -> int:
    """2 for `2` and `column 2`, and 0 for other names."""
    match = re.fullmatch(r"(?:column ?)?([0-9]{1,6})", key(name))
    return int(match[1]) if match else 0


def is_value(cell: str) -> bool:
    return bool(cell and (numerals.marks(cell) or dates.looks_like_date(cell)))


def is_missing(cell: str) -> bool:
    return bool(_MISSING.fullmatch(cell))


def is_comment(row: Sequence[str]) -> bool:
    return row[0].startswith("#") and bool(re.match(r"#+(\s|$)", row[0]))


def width(row: Iterable[object]) -> int:
    """The length without the empty cells at the end."""
    return max((k for k, cell in enumerate(row, 1) if cell), default=0)


def sample(cells: Sequence[str]) -> list[str]:
    """Filled cells from all over a column."""
    filled = list(filter(None, cells))
    return filled[:: len(filled) // SAMPLE_SIZE + 1]


def mostly(test: Callable[[str], object] | str, cells: Sequence[str]) -> bool:
    """Whether most filled cells pass a test, or match a regular expression."""
    some, test = sample(cells), re.compile(test).fullmatch if isinstance(test, str) else test
    return 2 * sum(bool(test(cell)) for cell in some) > len(some)


def are_numbers(cells: Sequence[str]) -> bool:
    """Whether most are numbers in one unit, so that one bad cell does not make a column text."""
    units = Counter(map(numerals.unit, filter(numerals.marks, some := sample(cells))))
    return 2 * max(units.values(), default=0) > len(some)


def listed(names: Sequence[str], most: int = 12) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(repr(name[:60]) for name in names[:most]) + more
