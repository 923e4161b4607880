"""Products with a sparse matrix. Each kernel loops over rows or entries, so it can be tiled."""

import math
from functools import partial

import numpy as np

from parallel_ad.arrays import Array
from parallel_ad.kernels.blocks import Strided
from parallel_ad.kernels.elementwise import mutual_chain
from parallel_ad.kernels.kernel import Kernel, core_dimensions, kernel
from parallel_ad.runtime.tasks import spread
from parallel_ad.runtime.tiles import MAX_TILES, even_slices

_TILE_NS = 150_000


def entry_cost(dense: Strided) -> float:
    """The nanoseconds that one stored entry takes, with rows as long as those of `dense`."""
    return 1.5 + 0.03 * dense.shape[-1] * dense.dtype.itemsize


@kernel("(v),(p),(k),(m,n),(),(),()->(n)")
def sparse_row(
    values: Array,
    places: Array,
    columns: Array,
    dense: Array,
    start: Array,
    stop: Array,
    zero_wins: Array,
) -> Array:
    """The sum of `values[places[j]] * dense[columns[j]]` for `j` in `range(start, stop)`.

    Empty `places` stand for `j` itself. The last loop axis runs over neighbouring rows.
    """
    from scipy.sparse import csr_array

    out = np.zeros((*start.shape, dense.shape[-1]), dense.dtype)
    for index in np.ndindex(start.shape[:-1] if out.size else (0,)):
        first = (*index, 0)
        bounds, x = np.append(start[index], stop[index][-1]), dense[first]
        span = slice(bounds[0], bounds[-1])
        entries = values[first][places[first][span] if places.shape[-1] else span]
        picked, shape = columns[first][span], (len(bounds) - 1, len(x))
        wide = entries.astype(np.float32) if entries.dtype == np.float16 else entries
        out[index] = csr_array((wide, picked, bounds - bounds[0]), shape) @ x
        if zero_wins[first] and np.isnan(out[index]).any():
            out[index] = 0
            rows = np.repeat(np.arange(shape[0]), np.diff(bounds))
            np.add.at(out[index], rows, mutual_chain(entries[:, None], x[picked]))
    return out


@kernel("(m,n),(p,n),(),()->()")
def row_dot(a: Array, b: Array, row: Array, column: Array) -> Array:
    """`a[row] @ b[column]`, where a zero wins."""
    loops = np.indices(row.shape, sparse=True)
    return np.asarray(mutual_chain(a[(*loops, row)], b[(*loops, column)]).sum(-1))


def over_indices(routine: Kernel, inputs: list[Array], out: Array, nanoseconds: float) -> Array:
    """Fill `out` in tiles of the last loop axis, for a call that takes about this long."""
    cores = [len(names) for names in core_dimensions(routine.signature)]
    loops = out.shape[: out.ndim - cores[-1]]
    count = min(math.floor(nanoseconds / _TILE_NS), MAX_TILES)
    if not out.size:
        return out
    if count < 2 and routine.ufunc is not None and out.dtype.char in "fd":
        routine.ufunc(*inputs, out=out)
        return out
    pairs = zip(inputs, cores, strict=False)
    operands = [np.broadcast_to(x, loops + x.shape[x.ndim - core :]) for x, core in pairs]
    before = [slice(None)] * (len(loops) - 1)
    tiles = [(*before, part) for part in even_slices(loops[-1], max(count, 1))]
    spread([partial(routine, *(x[tile] for x in operands), out=(out[tile],)) for tile in tiles])
    return out
