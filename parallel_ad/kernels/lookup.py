"""Routines that follow indices. Those that read or write rows take what `place` gives."""

import math
from typing import Any

import numpy as np

from parallel_ad.arrays import Array
from parallel_ad.errors import NumberError
from parallel_ad.kernels.blocks import Strided
from parallel_ad.kernels.kernel import Kernel, kernel
from parallel_ad.kernels.sums import WIDER
from parallel_ad.kernels.tiling import for_pieces
from parallel_ad.runtime.tiles import TILE_NS

# `add_at` widens the table only for this many values, and if it is at most so many times larger.
_MANY_VALUES, _SPARSEST = 1024, 16
_NS_PER_ROW, _NS_PER_BYTE = 2.0, 0.036
_FEWEST_SHARED = 16_384


@kernel()
def place(index: Array, lowest: Array, length: Array) -> Array:
    """`index`, checked, and with a negative one counted from the end."""
    index, lowest, length = np.broadcast_arrays(index, lowest, length)
    if (bad := (index < lowest) | (index >= length)).any():
        raise IndexError(
            f"index {index[bad][0]} is not from {lowest[bad][0]} to {length[bad][0] - 1}."
        )
    return np.where(index < 0, index + length, index)


def placed(index: Array, lowest: int, length: int) -> Array:
    """An eager call of `place`. Many indices are quicker to check than to copy."""
    index = index.astype(np.int64, copy=False)
    if index.size >= _MANY_VALUES and index.view(np.uint64).max() < length:
        return index
    return np.asarray((place.ufunc or place)(index, lowest, length))


@kernel("(m,n),()->(n)")
def take_row(table: Array, row: Array) -> Array:
    return np.asarray(table[(*np.indices(table.shape[:-2], sparse=True), row)])


@kernel("(k,n),(k),(m,n)->(m,n)", makes_pieces=True)
def add_rows(values: Array, rows: Array, total: Array) -> Array:
    """`total`, plus each of `values` at its row."""
    total = total.copy()
    add_at(total, (*np.indices(rows.shape, sparse=True)[:-1], rows), values)
    return total


def add_at(total: Array, index: Any, values: Array) -> None:
    """`np.add.at`, without the rounding that builds up where many narrow values meet."""
    wider = WIDER.get(total.dtype.char)
    if wider is None or values.size < _MANY_VALUES or total.size > _SPARSEST * values.size:
        np.add.at(total, index, values)
    else:
        wide: Array = total.astype(wider)
        np.add.at(wide, index, values.astype(wider))
        total[...] = wide


@kernel("(k,n),(k),(m,n)->(m,n)", makes_pieces=True)
def put_rows(values: Array, rows: Array, table: Array) -> Array:
    """`table`, with each of `values` at its row. Of two for one row, the later stays."""
    table = table.copy()
    table[(*np.indices(rows.shape, sparse=True)[:-1], rows)] = values
    return table


@kernel("(k,n),(k),(m,n)->(m,n)", makes_pieces=True)
def max_rows(values: Array, rows: Array, total: Array) -> Array:
    """`total`, raised to each of `values` at its row."""
    total = total.copy()
    np.maximum.at(total, (*np.indices(rows.shape, sparse=True)[:-1], rows), values)
    return total


def rows_cost(rows: Strided) -> float:
    """The nanoseconds that it takes to read these rows from a table, or to fold them into one."""
    row_bytes = rows.shape[-1] * rows.dtype.itemsize
    return math.prod(rows.shape[:-1]) * (_NS_PER_ROW + row_bytes * _NS_PER_BYTE)


def fold_rows(routine: Kernel, values: Array, rows: Array, given: Array, out: Array) -> None:
    """An eager call of `add_rows` or its kin on matrices. The workers share a long one."""
    if routine.ufunc is None or values.dtype != out.dtype or out.dtype.char not in "fd":
        out[...] = routine.definition(values, rows, given)
        return
    operands = values, rows, given, out
    if values.size + out.size >= _FEWEST_SHARED:
        work = (rows_cost(values) + (given is not out) * out.nbytes * _NS_PER_BYTE) // TILE_NS
        if work >= 2 and for_pieces(routine, (), work).run_in_c(operands, reports=True):
            return
    routine.ufunc(*operands)


@kernel("(),(),(k)->()")
def unless_failed(x: Array, failed: Array, letters: Array) -> Array:
    return _unless(x, failed, letters, RuntimeError)


@kernel("(),(),(k)->()")
def unless_unlike_python(x: Array, failed: Array, letters: Array) -> Array:
    return _unless(x, failed, letters, NumberError)


@kernel("(),(),(k)->()")
def unless_invalid(x: Array, failed: Array, letters: Array) -> Array:
    return _unless(x, failed, letters, ValueError)


def _unless(x: Array, failed: Array, letters: Array, error: type[Exception]) -> Array:
    if failed.any():
        raise error(letters[(0,) * (letters.ndim - 1)].tobytes().decode())
    return np.broadcast_to(x, np.broadcast_shapes(x.shape, failed.shape)).copy()
