"""Where work is cut into tiles, eager and compiled alike.

Cuts follow from shapes alone, never from the count of workers, so all counts give the same bits.
"""

import math

#: Along one axis. More would only lengthen planning.
MAX_TILES = 64
#: A block of rows of one operand: a chain of operations on it stays in a core's cache.
BLOCK_BYTES = 64 * 1024
#: A shorter tile of a plan does not repay being a task.
TILE_NS = 40_000.0
# A tile of a product reads a whole strip of both operands, and needs this side to repay that.
_TILE_SIDE = 128
# A tile of a product that takes longer is cut the other way too, but to no less than this side.
LONG_TILE_NS, _SECOND_SIDE = 600_000.0, 192
_LANES = 16


def power_of_two(limit: float) -> int:
    """The largest that is at most `limit`, and at least 1."""
    return 1 << int(max(limit, 1)).bit_length() - 1


def tile_count(wanted: float) -> int:
    """A power of two, so that the tiles of one operation nest in those of the next."""
    return power_of_two(min(wanted, MAX_TILES))


def blocks_for(nbytes: int) -> int:
    return tile_count(1.5 * nbytes / BLOCK_BYTES)


def even_slices(length: int, count: int, multiple: int = 1) -> list[slice]:
    """At most `count` slices that cover `length`, each but the last a multiple of `multiple`."""
    step = math.ceil(length / count / multiple) * multiple
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]


def product_grid(
    height: int, width: int, nanoseconds: float, tile_ns: float
) -> tuple[list[slice], list[slice]]:
    """The rows and the columns of the tiles of a product, none much shorter than `tile_ns`."""
    tall = height > 2 * width or width < _TILE_SIDE <= height
    first, second = (height, width) if tall else (width, height)
    # Narrower tiles are a little slower, but better than too few to share.
    count = tile_count(min(nanoseconds / tile_ns, max(first / _TILE_SIDE, min(first / 48, 4))))
    across = min(nanoseconds / count / LONG_TILE_NS, second / _SECOND_SIDE, 2 * MAX_TILES / count)
    cuts = even_slices(first, count, _LANES), even_slices(second, tile_count(across), _LANES)
    return cuts if tall else (cuts[1], cuts[0])
