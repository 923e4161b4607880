"""What a single cell of a table holds: a name, a value, or nothing."""

import re
import unicodedata
from collections.abc import Sequence

from parallel_ad.architecture import numerals
from parallel_ad.architecture.dates import looks_like_date

_MISSING = re.compile(r"[-+]?(nan|inf\w*)|n/?a|null|none|#\w[\w/]*[!?]?|[-.?:x]|\.\.\.?", re.I)


def key(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


def column_number(name: str) -> int:
    """2 for `2` and `column 2`, and 0 for other names."""
    match = re.fullmatch(r"(?:column ?)?([0-9]{1,6})", key(name))
    return int(match[1]) if match else 0


def is_value(cell: str) -> bool:
    return bool(cell) and (numerals.numeral(cell) is not None or looks_like_date(cell))


def is_missing(cell: str) -> bool:
    return not cell or bool(_MISSING.fullmatch(cell))


def is_comment(row: Sequence[str]) -> bool:
    return row[0].startswith("#") and bool(re.match(r"#+(\s|$)", row[0]))


def listed(names: Sequence[str], most: int = 12) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(repr(name[:60]) for name in names[:most]) + more
