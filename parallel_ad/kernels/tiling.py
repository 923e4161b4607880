"""Runs one eager call of a C kernel in tiles, which the engine's helpers share without the GIL."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from parallel_ad.arrays import Array, DType, Shape
from parallel_ad.kernels.kernel import Kernel, core_dimensions
from parallel_ad.kernels.memory import recycling
from parallel_ad.native import BASE_BITS, extension
from parallel_ad.runtime.observing import spread_observer
from parallel_ad.runtime.pool import current_crew
from parallel_ad.runtime.scheduler import spread
from parallel_ad.runtime.tiles import MAX_TILES, even_slices, power_of_two, tile_count

#: For each operand, the axis that is cut, or None if every tile gets all of it.
Axes = tuple[int | None, ...]
#: One dimension of a grid of tiles.
Cut = tuple[Axes, Sequence[slice]]
_ROW_TILE_BYTES = 128 * 1024
_TILE_NS = 30_000.0
#: A model on sentences of every length needs a dozen for each length.
PLANS_KEPT = 2048
_FEWEST_REDUCED_TILES = 8  # A reduction only reads, so it takes more bytes to repay a helper.


def cut(operands: Sequence[Array], *cuts: Cut) -> list[list[Array]]:
    tiles = [list(operands)]
    for axes, parts in cuts:
        tiles = [
            [
                x if axis is None else x[(*[slice(None)] * axis, part)]
                for x, axis in zip(tile, axes, strict=True)
            ]
            for tile in tiles
            for part in parts
        ]
    return tiles


def run_in_tiles(kernel: Kernel, operands: Sequence[Array], *cuts: Cut) -> None:
    """The last operand is the output. All are float32 or all float64, and already broadcast."""
    if spread_observer.get() or not all(x.flags.aligned for x in operands):
        tiles = cut(operands, *cuts)
        spread([functools.partial(kernel, *tile[:-1], out=(tile[-1],)) for tile in tiles])
        return
    layouts = tuple([(x.shape, x.strides) for x in operands])
    grid = tuple([(axes, tuple([(x.start, x.stop) for x in parts])) for axes, parts in cuts])
    plan, count = _plan(kernel, operands[0].dtype, layouts, grid)
    plan.run(tuple(operands), current_crew().team, count, count * _TILE_NS)


@functools.lru_cache(maxsize=PLANS_KEPT)
def _plan(
    kernel: Any,
    dtype: DType,
    layouts: tuple[tuple[Shape, Shape], ...],
    grid: tuple[tuple[Axes, tuple[tuple[int, int], ...]], ...],
) -> tuple[Any, int]:
    """One task for each tile, in the form that native/plan.c reads, and how many there are."""
    cores = core_dimensions(kernel.signature)
    loops = len(layouts[-1][0]) - len(cores[-1])
    loop = kernel.ufunc.types.index(f"{dtype.char * (len(layouts) - 1)}->{dtype.char}")
    reaches = [[(n - 1) * step for n, step in zip(*layout, strict=True)] for layout in layouts]
    spans = [sum(map(abs, reach)) + dtype.itemsize for reach in reaches]
    strides = [step for _, steps in layouts for step in (0, *steps)]
    # Each tile's lengths along the cuts, and the addresses of its operands.
    origins = [
        -sum(min(x, 0) for x in reach) << BASE_BITS | k for k, reach in enumerate(reaches, 1)
    ]
    tiles: list[tuple[Shape, list[int]]] = [((), origins)]
    for axes, bounds in grid:
        pairs = zip(layouts, axes, strict=True)
        moves = [0 if axis is None else steps[axis] << BASE_BITS for (_, steps), axis in pairs]
        tiles = [
            ((*lengths, stop - start), [x + start * m for x, m in zip(places, moves, strict=True)])
            for lengths, places in tiles
            for start, stop in bounds
        ]

    def form(lengths: Shape) -> list[int]:
        sizes: dict[str, int] = {}
        for position, (shape, _) in enumerate(layouts):
            for (axes, _), length in zip(grid, lengths, strict=True):
                if (axis := axes[position]) is not None:
                    shape = (*shape[:axis], length, *shape[axis + 1 :])
            sizes.update(zip(cores[position], shape[loops:], strict=True))
        return [loop, loops + 1, 1, *shape[:loops], *sizes.values(), *strides]

    forms: dict[Shape, int] = {}
    code: list[int] = []
    tasks = []
    for lengths, places in tiles:
        tasks += [len(code), len(code) + 1 + len(places), 0, 0, -1]
        code += forms.setdefault(lengths, len(forms)), *places
    ufuncs, no_edges = (kernel.ufunc,) * len(forms), np.empty(0, np.int64)
    plan = extension.Plan(ufuncs, tuple(map(form, forms)), code, tasks, no_edges, [0, *spans])
    return plan, len(tiles)


def reduced(kernel: Kernel, x: Array, axes: tuple[int, ...], keepdims: bool) -> Array | None:
    """`kernel` over adjacent axes of a large block. None leaves it to the caller."""
    if x.nbytes < _FEWEST_REDUCED_TILES * _ROW_TILE_BYTES or kernel.ufunc is None:
        return None
    if x.dtype.char not in "fd" or not (x.flags.c_contiguous and x.dtype.isnative and axes):
        return None
    first, end, count = axes[0], axes[-1] + 1, tile_count(x.nbytes / _ROW_TILE_BYTES)
    if end - first != len(axes):
        return None
    outer, length = math.prod(x.shape[:first]), math.prod(x.shape[first:end])
    rows = x.reshape(outer, length, -1).swapaxes(1, 2)
    if outer >= _FEWEST_REDUCED_TILES or length < 16 * _FEWEST_REDUCED_TILES:
        axis = int(outer < _FEWEST_REDUCED_TILES)
        out = np.empty(rows.shape[:2], x.dtype)
        parts = even_slices(out.shape[axis], count, 64 if axis else 1)
        run_in_tiles(kernel, [rows, out], ((axis, axis), parts))
    else:  # A partial result for each block of the reduced axes, and one for what is left.
        count = min(count, power_of_two(length / 16))
        whole = length // count * count
        partial = np.empty((outer, count + (whole < length), rows.shape[1]), x.dtype)
        blocks = rows[..., :whole].reshape(outer, -1, count, whole // count).swapaxes(1, 2)
        run_in_tiles(kernel, [blocks, partial[:, :count]], ((1, 1), even_slices(count, count)))
        with np.errstate(all="ignore"):
            if whole < length:
                partial[:, count] = kernel(rows[..., whole:])
            out = kernel(partial.swapaxes(1, 2))
    if not np.isfinite(out).all():  # NumPy may have to warn or raise.
        return None
    return out.reshape(x.shape[:first] + (1,) * (len(axes) * keepdims) + x.shape[end:])


def by_rows(kernel: Kernel, *inputs: Array) -> Any:
    """`kernel(*inputs)`, for a kernel along the last axis whose result has the first's shape."""
    x = inputs[0]
    if x.nbytes < 2 * _ROW_TILE_BYTES or x.size == x.shape[-1] or kernel.ufunc is None:
        return kernel(*inputs)
    if x.dtype.char not in "fd" or any(
        y.dtype != x.dtype or y.shape not in (x.shape, ()) for y in inputs
    ):
        return kernel(*inputs)
    with recycling():
        out = np.empty(x.shape, x.dtype)
    operands = [y if y.ndim else np.broadcast_to(y, x.shape[:-1]) for y in inputs] + [out]
    axis = max(range(x.ndim - 1), key=lambda axis: min(x.shape[axis], 8))
    parts = even_slices(x.shape[axis], min(x.nbytes // _ROW_TILE_BYTES, MAX_TILES))
    run_in_tiles(kernel, operands, ((axis,) * len(operands), parts))
    return out
