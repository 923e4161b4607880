"""The known name that is nearest to a mistyped one, for error messages."""

import difflib
from collections.abc import Iterable


def nearest(name: str, known: Iterable[str], cutoff: float = 0.0) -> str | None:
    folded = {candidate.casefold(): candidate for candidate in known}
    matches = difflib.get_close_matches(name.casefold()[:100], folded, 1, cutoff)
    return folded[matches[0]] if matches else None


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence to end a message with, or nothing."""
    match = nearest(name, known)
    return "" if match is None else f" The nearest is {match!r}."
