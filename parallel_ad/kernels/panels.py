"""A matrix that many short products share, packed once and not by each of them.

The C product reads its right operand in panels: strips of a few columns, each contiguous. It skips
packing an operand that is one such panel, so a packed matrix is just a batch of them.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from parallel_ad.arrays import Array, DType, Shape, broadcast
from parallel_ad.kernels.channels import relay
from parallel_ad.kernels.kernel import Kernel
from parallel_ad.kernels.products import (
    IN_C,
    NS_PER_MULTIPLY_ADD,
    WITH_ADDEND,
    matmul,
    product,
)
from parallel_ad.kernels.tiling import along
from parallel_ad.native import extension
from parallel_ad.runtime.tiles import tile_count

# One row reads the matrix where it lies. For many rows, packing is a small share of the work.
_FEWEST_ROWS, _MOST_ROWS = 2, 96
FEWEST_USES = 4
_SHALLOWEST = 48
# A smaller matrix is packed in no time, and a larger one is not worth holding twice.
_FEWEST_BYTES, _MOST_BYTES = 32 << 10, 32 << 20
_TILE_NS = 10_000.0
_LINE_BYTES = 64


def panel_width(dtype: DType) -> int:
    """In elements. It is 0 where products do not run in C."""
    return int(extension.panel_bytes // dtype.itemsize) if dtype in IN_C else 0


def panel_count(columns: int, dtype: DType) -> int:
    """How many panels to pack. A single leftover column would be summed in another order."""
    count, rest = divmod(columns, panel_width(dtype))
    return count - (rest == 1)


def gains_from_panels(rows: int, shape: Shape, dtype: DType) -> bool:
    """Whether packing speeds up the product of so many rows with a matrix of this shape."""
    depth, columns = shape
    return (
        _FEWEST_ROWS <= rows <= _MOST_ROWS
        and depth >= _SHALLOWEST
        and 0 < 2 * panel_width(dtype) <= columns
        and _FEWEST_BYTES <= depth * columns * dtype.itemsize <= _MOST_BYTES
    )


def are_panels(shape: Shape, strides: Shape, dtype: DType) -> bool:
    width, size = panel_width(dtype), dtype.itemsize
    return shape[-2] >= _SHALLOWEST and shape[-1] == width and strides[-2:] == (width * size, size)


def _as_panels(x: Array) -> Array:
    """The whole panels among the columns, as (panels, rows, width)."""
    count, width = panel_count(x.shape[1], x.dtype), panel_width(x.dtype)
    return x[:, : count * width].reshape(-1, count, width).swapaxes(0, 1)


def packed_panels(matrix: Array) -> Array:
    source = _as_panels(matrix)
    # A row of a panel that began inside a cache line would take two of them.
    room = np.empty(source.nbytes + _LINE_BYTES, np.uint8)
    panels = np.ndarray(source.shape, matrix.dtype, room.data, -room.ctypes.data % _LINE_BYTES)
    relay(source, out=(panels,))
    return panels


def times_panels(
    matrix: Array, panels: Array, kind: Kernel, a: Array, addend: Array | None = None
) -> Array:
    """`a @ matrix + addend`, where all have one dtype, and `panels` are the matrix's."""
    out = np.empty((len(a), matrix.shape[1]), matrix.dtype)
    addends = [] if addend is None else [broadcast(addend, out.shape)]
    pieces = tile_count(min(len(a) * matrix.nbytes / 4 * NS_PER_MULTIPLY_ADD / _TILE_NS, 8))
    tiles = along(WITH_ADDEND[kind] if addends else kind, 0, len(panels), pieces)
    tiles.run((a, panels, *map(_as_panels, addends), _as_panels(out)), reports=True)
    if (whole := len(panels) * panels.shape[2]) < out.shape[1]:
        rest = addends[0][:, whole:] if addends else None
        out[:, whole:] = product(a, matrix[:, whole:], rest, kind)
    return out


def times_matrix(
    matrix: Array, rows: int, uses: int, kind: Kernel = matmul
) -> Callable[..., Array]:
    """The function `(a, addend=None) -> a @ matrix + addend`, for so many `uses` on `rows` rows."""
    if uses < FEWEST_USES or not gains_from_panels(rows, matrix.shape, matrix.dtype):
        matrix = np.ascontiguousarray(matrix)
        return lambda a, addend=None: product(a, matrix, addend, kind)
    return partial(times_panels, matrix, packed_panels(matrix), kind)
