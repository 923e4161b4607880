"""What is wrong with a file, gathered so that one run names all of it."""

import difflib
from collections.abc import Hashable, Iterable

MAX_FAULTS = 200


class ArchitectureError(ValueError):
    """An architecture or its wiring cannot be run. The message has one line for each fault."""


class Fault(Exception):
    """One cause. Whoever catches it knows the place."""


class Findings:
    """Faults stop a file from loading. Notes tell of what runs, but may not be meant."""

    def __init__(self) -> None:
        self.faults: dict[Hashable, str] = {}
        self.notes: dict[str, None] = {}

    def fault(self, message: str, key: Hashable = None) -> None:
        """Of the faults with one `key`, as from every step of one operation, keep the first."""
        self.faults.setdefault(key or message, message)
        if len(self.faults) >= MAX_FAULTS:
            self.faults["too many"] = f"Stopped after {MAX_FAULTS} faults."
            self.raise_faults()

    def note(self, message: str) -> None:
        self.notes[message] = None

    def raise_faults(self) -> None:
        if self.faults:
            raise ArchitectureError("\n".join(self.faults.values()))


def nearest(name: str, known: Iterable[str], cutoff: float = 0.0) -> str | None:
    folded = {candidate.casefold(): candidate for candidate in known}
    matches = difflib.get_close_matches(name.casefold()[:100], folded, 1, cutoff)
    return folded[matches[0]] if matches else None


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence to end a message with, or nothing."""
    match = nearest(name, known)
    return "" if match is None else f" The nearest is {match!r}."
