"""Routines that follow indices. Those that read or write rows take what `place` gives."""

import functools
import math
from typing import Any

import numpy as np

from parallel_ad.arrays import Array
from parallel_ad.errors import NumberError
from parallel_ad.kernels.blocks import Strided
from parallel_ad.kernels.kernel import Kernel, kernel
from parallel_ad.kernels.sums import WIDER
from parallel_ad.kernels.tiling import CUTS_KEPT, Tiles
from parallel_ad.runtime.tiles import TILE_NS

# `add_at` widens the table only for this many values, and if it is at most so many times larger.
_MANY_VALUES, _SPARSEST = 1024, 16
_NS_PER_ROW, _NS_PER_BYTE = 2.0, 0.036


@kernel()
def place(index: Array, lowest: Array, length: Array) -> Array:
    """`index`, checked, and with a negative one counted from the end."""
    index, lowest, length = np.broadcast_arrays(index, lowest, length)
    if (bad := (index < lowest) | (index >= length)).any():
        raise IndexError(
            f"index {index[bad][0]} is not from {lowest[bad][0]} to {length[bad][0] - 1}."
        )
    return np.where(index < 0, index + length, index)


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
    if routine.ufunc is None or not values.dtype == out.dtype or out.dtype.char not in "fd":
        out[...] = routine.definition(values, rows, given)
        return
    cost = rows_cost(values) + (given is not out) * out.nbytes * _NS_PER_BYTE
    operands = values, rows, given, out
    if cost < 2 * TILE_NS or not _whole(routine, cost // TILE_NS).run_in_c(operands, True):
        routine.ufunc(*operands)


@functools.lru_cache(maxsize=CUTS_KEPT)
def _whole(routine: Kernel, tiles: float) -> Tiles:
    return Tiles(routine, [{}], cost=tiles * TILE_NS)


@kernel("(),(),(k)->()")
def unless_failed(x: Array, failed: Array, letters: Array) -> Array:
    return _unless(x, failed, letters, RuntimeError)


@kernel("(),(),(k)->()")
def unless_unlike_python(x: Array, failed: Array, letters: Array) -> Array:
    return _unless(x, failed, letters, NumberError)


def _unless(x: Array, failed: Array, letters: Array, error: type[Exception]) -> Array:
    if failed.any():
        raise error(letters[(0,) * (letters.ndim - 1)].tobytes().decode())
    return np.broadcast_to(x, np.broadcast_shapes(x.shape, failed.shape)).copy()
