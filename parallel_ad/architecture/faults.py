"""What is wrong with a file, gathered so that one run names all of it."""

from collections.abc import Hashable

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
