"""Chooses few products with a sparse matrix from which each of its entries can be read.

Columns that share no row can be added up in one product: they get one *colour*. Likewise for rows.
A dense row would give every column a colour of its own, so the entries are split in two parts, one
for columns and one for rows. In a symmetric matrix, a dense row is read from its column.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from parallel_ad.arrays import Array
from parallel_ad.ops.patterns import Pattern

# A pass of its own costs about as much as this many more colours.
_COST_OF_A_PASS = 1.0
_MOST_TRIES = 4


class Colours(NamedTuple):
    #: For each column or row, its colour, or -1 if it is in no product.
    of: Array
    total: int


class Colouring(NamedTuple):
    columns: Colours
    rows: Colours
    #: Where each entry lies in the products with the columns' colours, followed by the rows'.
    places: Array


def colouring_of(pattern: Pattern, is_symmetric: bool, only_rows: bool) -> Colouring:
    """For a pattern whose entries are in order, with none repeated."""
    rows, columns, (height, width) = pattern.rows, pattern.columns, pattern.shape
    if is_symmetric:
        return _symmetric(pattern)

    def coloured(by_rows: Array) -> tuple[Colours, Colours]:
        first = _greedy(rows[~by_rows], columns[~by_rows], height, width)
        return first, _greedy(columns[by_rows], rows[by_rows], width, height)

    def bound(by_rows: Array) -> float:
        return _cost(_most(rows[~by_rows]), _most(columns[by_rows]))

    everything = np.ones(len(rows), bool)
    splits = [everything] if only_rows else [~everything, everything]
    if not only_rows:
        splits += [dense[rows] for dense in _densest(rows, height)]
        splits += [~dense[columns] for dense in _densest(columns, width)]
    best: tuple[float, Array, Colours, Colours] | None = None
    for least, k in sorted(zip(map(bound, splits), range(len(splits)), strict=True))[:_MOST_TRIES]:
        if best is None or least < best[0]:
            first, second = coloured(splits[k])
            if (cost := _cost(first.total, second.total)) < (best[0] if best else np.inf):
                best = cost, splits[k], first, second
    assert best is not None
    _, by_rows, first, second = best
    in_second = first.total * height + second.of[rows].astype(np.intp) * width + columns
    in_first = first.of[columns].astype(np.intp) * height + rows
    return Colouring(first, second, np.where(by_rows, in_second, in_first))


def _symmetric(pattern: Pattern) -> Colouring:
    rows, columns, size = pattern.rows, pattern.columns, pattern.shape[0]

    def parts(dense: Array) -> tuple[Array, Array]:
        return dense[columns], ~(dense[columns] | dense[rows])

    def coloured(dense: Array) -> Colours:
        first, second = (_greedy(rows[x], columns[x], size, size) for x in parts(dense))
        later = np.where(second.of < 0, second.of, second.of + first.total)
        return Colours(np.where(dense, first.of, later), first.total + second.total)

    choices = [np.zeros(size, bool), *_densest(rows, size)]
    bounds = [sum(_most(rows[x]) for x in parts(dense)) for dense in choices]
    best: tuple[Colours, Array] | None = None
    for k in np.argsort(bounds, kind="stable")[:_MOST_TRIES]:
        if best is None or bounds[k] < best[0].total:
            colours = coloured(choices[k])
            best = (colours, choices[k]) if best is None or colours.total < best[0].total else best
    assert best is not None
    colours, dense = best
    # Each pair of entries is read from one place, so the result is symmetric to the last bit.
    is_own = np.where(dense[rows] == dense[columns], rows <= columns, dense[columns])
    row, column = np.where(is_own, rows, columns), np.where(is_own, columns, rows)
    places = colours.of[column].astype(np.intp) * size + row
    return Colouring(colours, Colours(np.full(size, -1, np.int32), 0), places)


def _cost(columns: int, rows: int) -> float:
    return columns + rows + _COST_OF_A_PASS * bool(columns and rows)


def _most(lines: Array) -> int:
    """The entries of the fullest line. No colouring across it has fewer colours."""
    return int(np.bincount(lines).max(initial=0))


def _densest(lines: Array, count: int) -> Iterator[Array]:
    """Masks of the lines that have more than some number of entries."""
    entries = np.bincount(lines, minlength=count)
    sizes = np.frexp(entries)[1]
    for size in np.unique(sizes[entries > 0])[:-1]:
        yield sizes > size


def _greedy(rows: Array, columns: Array, height: int, width: int) -> Colours:
    """Each column in turn takes the first colour that none of its rows has yet."""
    counts, colours = np.bincount(columns, minlength=width), np.full(width, -1, np.int32)
    (used,) = np.nonzero(counts)
    if 4 * _most(rows) > 3 * len(used):  # Too little could be saved to repay the search.
        colours[used] = np.arange(len(used))
        return Colours(colours, len(used))
    rows, ends = rows[np.argsort(columns, kind="stable")], np.cumsum(counts)[used].tolist()
    in_row, found = [0] * height, []  # A row's colours are the bits of an int.
    for start, end in zip([0, *ends], ends, strict=False):
        own, taken = rows[start:end].tolist(), 0
        for row in own:
            taken |= in_row[row]
        free = ~taken & (taken + 1)
        for row in own:
            in_row[row] |= free
        found.append(free.bit_length() - 1)
    colours[used] = found
    return Colours(colours, max(found, default=-1) + 1)
