"""The rows of a table while they are sifted and sorted, and the notices of what was done."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from parallel_ad.architecture.data_files import DataFile
from parallel_ad.architecture.timelines import Timeline
from parallel_ad.arrays import Array

_MOST_NOTICES = 30


@dataclass
class Rows:
    file: DataFile
    #: (rows, columns) of text.
    cells: Array
    #: Where each row is in the file.
    lines: Array
    names: list[str] = field(default_factory=list)
    timeline: Timeline | None = None
    notices: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.lines)

    def column(self, position: int) -> list[str]:
        cells: list[str] = self.cells[:, position].tolist()
        return cells

    def error(self, row: int, column: int, cause: str) -> ValueError:
        return self.file.error(f"line {self.lines[row]}, column {self.names[column]!r}: {cause}")

    def keep(self, chosen: Array) -> None:
        self.cells, self.lines = self.cells[chosen], self.lines[chosen]
        self.timeline = self.timeline and self.timeline.of_rows(chosen)
        if not len(self):
            raise self.file.error("there are no rows of data under the header.")

    def leave_out(self, chosen: Sequence[int], reason: str) -> None:
        for row in chosen[:_MOST_NOTICES]:
            label = next(filter(None, self.cells[row]))
            self.notices.append(f"Left out line {self.lines[row]} ({label[:40]!r}): {reason}.")
        if rest := chosen[_MOST_NOTICES:]:
            self.notices.append(f"Left out {len(rest)} more such lines.")
        if chosen:
            self.keep(np.delete(np.arange(len(self)), chosen))


def width(row: Iterable[object]) -> int:
    """Without the empty cells at the end."""
    return max((k for k, cell in enumerate(row, 1) if cell), default=0)
