"""Where work is cut into tiles, eager and compiled alike.

Cuts follow from shapes alone, never from the count of workers, so all counts give the same bits.
"""

import math

#: The most tiles along one axis. More would only lengthen planning.
MAX_TILES = 64
#: The size of a block of rows, such that a chain of operations on it stays in a core's cache.
BLOCK_BYTES = 64 * 1024
_SMALLEST_BLOCK_BYTES, _FINE_BLOCKS = 4096, 16
#: In a plan, a tile that takes less time is not worth a task of its own.
TILE_NS = 40_000.0
#: The shortest piece that a kernel gives another worker. As in native/kernels/loops.h.
PIECE_NS = 5_000.0
# A tile of a product packs its strip of the right operand and reads its strip of the left one.
# With these sides, that takes a tenth of its time.
_TILE_ROWS, _TILE_COLUMNS = 320, 128
#: A product whose tiles would take longer may be cut along its sum instead.
LONG_TILE_NS = 600_000.0
_LANES, _PANEL = 16, 64


def power_of_two(limit: float) -> int:
    """The largest power of two that is at most `limit`, and at least 1."""
    return 1 << int(max(limit, 1)).bit_length() - 1


def tile_count(wanted: float) -> int:
    """A power of two, so that the tiles of one operation nest in those of the next."""
    return power_of_two(min(wanted, MAX_TILES))


def blocks_for(nbytes: int, fine: bool = False) -> int:
    """With `fine`, arrays of many sizes get the same count, so that chains of blocks stay whole."""
    small = min(nbytes / _SMALLEST_BLOCK_BYTES, _FINE_BLOCKS) if fine else 1
    return tile_count(max(1.5 * nbytes / BLOCK_BYTES, small))


def even_slices(length: int, count: int, multiple: int = 1) -> list[slice]:
    """At most `count` slices that cover `length`, each but the last a multiple of `multiple`."""
    step = math.ceil(length / count / multiple) * multiple
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]


def product_grid(
    height: int, width: int, nanoseconds: float, tile_ns: float
) -> tuple[list[slice], list[slice]]:
    """The rows and the columns of the tiles of a product, none much shorter than `tile_ns`."""
    most = min(nanoseconds / tile_ns, 2 * MAX_TILES)
    down, across = tile_count(height / _TILE_ROWS), min(width // _TILE_COLUMNS or 1, MAX_TILES)
    while down * across > max(most, 1):
        if across == 1 or (down > 1 and height / down < 2 * width / across):
            down //= 2
        else:
            across = power_of_two(across - 1)
    unit = _PANEL if width >= _TILE_COLUMNS * across else _LANES
    edges = [round(k * width / across / unit) * unit for k in range(across)]
    return even_slices(height, down, _LANES), list(map(slice, edges, [*edges[1:], width]))
