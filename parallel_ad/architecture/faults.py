"""What is wrong with a file, gathered so that one run names all of it."""

from collections.abc import Hashable

MAX_FAULTS = 200


class ArchitectureError(ValueError):
    """An architecture or its wiring cannot be run. The message has one line for each fault."""


class Fault(Exception):
    """The cause of one fault. The code that catches it adds the place."""


class Findings:
    """Faults stop a file from loading. Notes point out what runs but may be a mistake."""

    def __init__(self) -> None:
        self.faults: dict[Hashable, str] = {}
        self.notes: dict[str, None] = {}

    def fault(self, message: str, key: Hashable = None) -> None:
        """Keep only the first fault for each `key`, so that a loop does not repeat one."""
        self.faults.setdefault(key or message, message)
        if len(self.faults) >= MAX_FAULTS:
            self.faults["too many"] = f"Stopped after {MAX_FAULTS} faults."
            self.raise_faults()

    def note(self, message: str) -> None:
        self.notes[message] = None

    def raise_faults(self) -> None:
        if self.faults:
            raise ArchitectureError("\n".join(self.faults.values()))
