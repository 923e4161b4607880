"""The data rows of a table, while they are filtered and sorted."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from parallel_ad.arrays import Array
from parallel_ad.tables.files import DataError, DataFile, TableReading
from parallel_ad.tables.timelines import Timeline

_MAX_NOTICES = 30


@dataclass
class TableRows:
    file: DataFile
    reading: TableReading
    #: (rows, columns) of text.
    cells: Array
    #: Where each row is in the file.
    lines: Array
    names: list[str] = field(default_factory=list)
    timeline: Timeline | None = None
    #: What the user is told of the guesses.
    notices: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.lines)

    def column(self, position: int) -> list[str]:
        return list(self.cells[:, position])

    def error(self, row: int, column: int, cause: str) -> DataError:
        return self.file.error(f"line {self.lines[row]}, column {self.names[column]!r}: {cause}")

    def keep(self, chosen: Array) -> None:
        self.cells, self.lines = self.cells[chosen], self.lines[chosen]
        if timeline := self.timeline:
            timeline.readings = {form: times[chosen] for form, times in timeline.readings.items()}
        if not len(self):
            raise self.file.error("there are no rows of data under the header.")

    def leave_out(self, chosen: Sequence[int], reason: str) -> None:
        for row in chosen[:_MAX_NOTICES]:
            label = next(filter(None, self.cells[row]))
            self.notices.append(f"Left out line {self.lines[row]} ({label[:40]!r}): {reason}.")
        if rest := chosen[_MAX_NOTICES:]:
            self.notices.append(f"Left out {len(rest)} more such lines.")
        if chosen:
            self.keep(np.delete(np.arange(len(self)), chosen))
