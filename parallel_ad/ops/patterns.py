"""Where a sparse matrix has entries. Each pattern is analysed once, however often it is used."""

import weakref
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from parallel_ad.arrays import Array, read_only

#: The kernels take 32-bit indices.
MAX_ENTRIES = 2**31 - 1


class CompressedRows(NamedTuple):
    """The entries in CSR form. Within a row they keep the order in which they are stored."""

    #: The position of each entry among the stored values. Empty if they are in row order already.
    places: Array
    columns: Array
    #: Where each row begins, and where the last one ends.
    bounds: Array


class Pattern:
    """The row and the column of each stored value. Values that share a place add up."""

    def __init__(self, rows: Array, columns: Array, shape: tuple[int, int]) -> None:
        self.rows, self.columns, self.shape = rows, columns, shape
        #: A key for the values that were last factorised, and SuperLU's factors of them.
        self.factored: tuple[object, Any] | None = None
        self._joined: weakref.WeakKeyDictionary[Pattern, Pattern] = weakref.WeakKeyDictionary()

    def __repr__(self) -> str:
        return f"<{len(self.rows)} entries in {self.shape[0]} x {self.shape[1]}>"

    @cached_property
    def by_rows(self) -> CompressedRows:
        bounds = np.zeros(self.shape[0] + 1, np.int32)
        np.cumsum(np.bincount(self.rows, minlength=self.shape[0]), out=bounds[1:])
        if (self.rows[1:] >= self.rows[:-1]).all():
            return CompressedRows(np.empty(0, np.int32), self.columns, bounds)
        places = np.argsort(self.rows, kind="stable").astype(np.int32)
        return CompressedRows(places, self.columns[places], bounds)

    @cached_property
    def transposed(self) -> "Pattern":
        # The transpose does not refer back to this, since a reference cycle would delay freeing.
        return Pattern(self.columns, self.rows, self.shape[::-1])

    def followed_by(self, other: "Pattern") -> "Pattern":
        """Our entries, then the other's: the pattern of a sum."""
        if (joined := self._joined.get(other)) is None:
            pairs = (self.rows, other.rows), (self.columns, other.columns)
            rows, columns = map(np.concatenate, pairs)
            joined = self._joined[other] = _checked("coo", _indices(rows), columns, self.shape)
        return joined


def pattern_of(form: str, first: Array, second: Array, shape: tuple[int, int]) -> Pattern:
    """From `(indices, indptr)` for the forms "csr" and "csc", or `(rows, columns)` for "coo".

    The result is cached for as long as the array that owns the memory of `first` lives.
    """
    owner = first
    while isinstance(owner.base, np.ndarray):
        owner = owner.base
    if (known := _KNOWN.get(id(owner))) is None:
        known = _KNOWN[id(owner)] = {}
        weakref.finalize(owner, _KNOWN.pop, id(owner), None).atexit = False
    key = form, shape, first.__array_interface__["data"][0] - owner.__array_interface__["data"][0]
    found = known.get(key)
    if found and np.array_equal(found[0], first) and np.array_equal(found[1], second):
        return found[2]
    first, second = _indices(first), _indices(second)
    if len(known) >= _MOST_FOR_ONE_ARRAY:
        known.clear()
    found = known[key] = first, second, _checked(form, first, second, shape)
    return found[2]


# Keyed by the id of an owning array: copies of the index arrays in it, and the Pattern they gave.
_KNOWN: dict[int, dict[object, tuple[Array, Array, Pattern]]] = {}
_MOST_FOR_ONE_ARRAY = 8


def _indices(given: Array) -> Array:
    if given.ndim != 1 or (given.size and given.dtype.kind not in "iu"):
        raise TypeError(
            f"The indices of a sparse matrix must be vectors of integers, not {given.dtype} of "
            f"shape {given.shape}."
        )
    if len(given) > MAX_ENTRIES or given.max(initial=0) > MAX_ENTRIES:
        raise ValueError(f"A sparse matrix has at most {MAX_ENTRIES:,} rows, columns and entries.")
    if (lowest := given.min(initial=0)) < 0:
        raise ValueError(f"The indices of a sparse matrix must not be negative, as {lowest} is.")
    return read_only(given.astype(np.int32))


def _checked(form: str, first: Array, second: Array, shape: tuple[int, int]) -> Pattern:
    if len(shape) != 2 or not 0 <= min(shape) <= max(shape) <= MAX_ENTRIES:
        raise ValueError(
            f"A sparse matrix has two axes, each from 0 to {MAX_ENTRIES:,} long, not shape {shape}."
        )
    if form != "coo":
        count, lengths = shape[form == "csc"], np.diff(second)
        if len(second) != count + 1 or second[0] or second[-1] != len(first) or (lengths < 0).any():
            raise ValueError(
                f"indptr must have {count + 1} numbers for shape {shape}, which rise from 0 to "
                f"the number of indices, {len(first)}."
            )
        second = np.repeat(np.arange(count, dtype=np.int32), lengths)
    rows, columns = (second, first) if form == "csr" else (first, second)
    if len(rows) != len(columns):
        raise ValueError(f"There are {len(rows)} row indices, but {len(columns)} column indices.")
    for name, indices, length in zip(("Row", "Column"), (rows, columns), shape, strict=True):
        if (highest := indices.max(initial=-1)) >= length:
            raise ValueError(f"{name} {highest} lies outside a sparse matrix of shape {shape}.")
    return Pattern(rows, columns, shape)
