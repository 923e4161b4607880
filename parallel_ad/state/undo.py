"""The values that updates overwrote, which let a snapshot see a table as it was."""

from collections.abc import Callable, Sequence

import numpy as np

from parallel_ad.arrays import Array

# A lookup searches every record of its snapshot, so past this many the latest are merged.
_MOST_RECORDS = 16


class Undo:
    """`values` is what `rows` held before one update, once `wait` has returned."""

    def __init__(self, rows: Array, values: Array, wait: Callable[[], object]) -> None:
        self.rows, self._values, self._wait = rows, values, wait
        self._index: tuple[Array, Array] | None = None

    def values(self) -> Array:
        self._wait()
        return self._values

    def index(self) -> tuple[Array, Array]:
        """The distinct rows in order, and where each is first found."""
        if (index := self._index) is None:
            index = self._index = np.unique(self.rows, return_index=True)
        return index


def undone(values: Array, rows: Array | None, undos: Sequence[Undo]) -> Array:
    """Put back what the updates overwrote, in the values of these rows or of a whole table."""
    for undo in reversed(undos):
        if rows is None:
            values[undo.rows] = undo.values()
        elif len(undo.rows):
            saved, firsts = undo.index()
            places = np.minimum(np.searchsorted(saved, rows), len(saved) - 1)
            if (found := saved[places] == rows).any():
                values[found] = undo.values()[firsts[places[found]]]
    return values


def compacted(undos: Sequence[Undo]) -> Sequence[Undo]:
    """Merge the records from the first one that is no larger than all later ones together.

    Sizes then halve along the list, so no row is copied often, and all take at most two tables.
    """
    if len(undos) < _MOST_RECORDS:
        return undos
    later = np.cumsum([len(undo.rows) for undo in undos[:0:-1]])[::-1]
    start = next((k for k, size in enumerate(later) if len(undos[k].rows) <= size), len(undos) - 2)
    rows, firsts = np.unique(np.concatenate([x.rows for x in undos[start:]]), return_index=True)
    values = np.concatenate([undo.values() for undo in undos[start:]])[firsts]
    return (*undos[:start], Undo(rows, values, lambda: None))
