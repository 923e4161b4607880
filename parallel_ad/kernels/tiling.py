"""One call of a kernel in tiles, which in eager mode the engine's helpers share without the GIL."""

import functools
import itertools
import math
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from parallel_ad.arrays import Array
from parallel_ad.kernels.kernel import Kernel, core_dimensions
from parallel_ad.kernels.memory import recycling
from parallel_ad.native import extension
from parallel_ad.runtime.tasks import spread
from parallel_ad.runtime.tiles import TILE_NS, even_slices, power_of_two, tile_count

#: The part of some dimensions that a tile covers. It covers the others whole. A core dimension
#: goes by its name in the kernel's signature, and a loop axis by its number, as in "0".
Box: TypeAlias = Mapping[str, slice]
_ALL = slice(None)
_ROW_TILE_BYTES = 64 * 1024
_TILE_NS = 30_000.0
#: The size of each cache of Tiles. A text model needs a dozen for each length of sentence.
CUTS_KEPT = 2048
_FEWEST_REDUCED_TILES = 8  # A reduction only reads, so it takes more bytes to repay a helper.


def cuts(lengths: Mapping[str, int], count: int, multiple: int = 1) -> dict[str, list[slice]]:
    """About `count` pieces: of the first dimension, and of the next if that is too short."""
    pieces = {}
    for name, length in lengths.items():
        pieces[name] = even_slices(length, count, multiple) if length else [slice(0, 0)]
        count = max(count // len(pieces[name]), 1)
    return pieces


def boxes_of(pieces: Mapping[str, Sequence[slice]]) -> list[dict[str, slice]]:
    return [dict(zip(pieces, box, strict=True)) for box in itertools.product(*pieces.values())]


@dataclass(eq=False)
class Tiles:
    """One call of a kernel, cut by shape alone, so that all worker counts give the same bits."""

    kernel: Kernel
    #: One for each tile. All name the same dimensions.
    boxes: Sequence[Box]
    #: A row for each tile, which a kernel that has settings takes as its last input.
    settings: Array | None = None
    #: The length of the dimension `t`, along which tiles leave parts of a sum.
    parts: int = 1
    #: Of all tiles, in nanoseconds, if the kernel makes pieces of them for more workers.
    cost: float = 0.0

    def indices(self, number: int, loops: int = 0) -> list[tuple[int | slice, ...]]:
        """For each operand, the index of this tile's part."""
        box, axes = self.boxes[number], list(map(str, range(loops)))
        return [
            (number,) if names == ["s"] else tuple([box.get(name, _ALL) for name in axes + names])
            for names in core_dimensions(self.kernel.signature)
        ]

    def shares(self, operands: Sequence[Array]) -> list[list[Array]]:
        """Each tile's operands. An input may lack leading axes."""
        loops = operands[-1].ndim - len(core_dimensions(self.kernel.signature)[-1])
        return [
            [
                x[(*index[max(len(index) - x.ndim, 0) :], ...)]
                for x, index in zip(operands, self.indices(number, loops), strict=True)
            ]
            for number in range(len(self.boxes))
        ]

    @functools.cached_property
    def _encoded(self) -> tuple[int, tuple[int, ...], bytes]:
        cores = list(dict.fromkeys(itertools.chain(*core_dimensions(self.kernel.signature))))
        numbers = {
            len(cores) + int(name) if name.isdigit() else cores.index(name): name
            for name in self.boxes[0]
            if name.isdigit() or name in cores
        }
        parts = [box[numbers[k]] for box in self.boxes for k in sorted(numbers)]
        bounds = struct.pack(f"{2 * len(parts)}q", *[n for x in parts for n in (x.start, x.stop)])
        return len(self.boxes), tuple(sorted(numbers)), bounds

    def run_in_c(self, operands: tuple[Array, ...], reports: bool = False) -> bool:
        """False if C cannot run it. With `reports`, floating-point errors go to `np.errstate`."""
        if (ufunc := self.kernel.ufunc) is None:
            return False
        cost = max(self.cost, len(self.boxes) * _TILE_NS)
        return extension.in_tiles(ufunc, operands, *self._encoded, cost, reports)

    def run(self, operands: tuple[Array, ...], outputs: int = 1, reports: bool = False) -> None:
        if not self.run_in_c(operands, reports):
            kernel, shares = self.kernel, self.shares(operands)
            spread([functools.partial(kernel, *x[:-outputs], out=(*x[-outputs:],)) for x in shares])


@functools.lru_cache(maxsize=CUTS_KEPT)
def along(kernel: Kernel, axis: int, length: int, count: int, multiple: int = 1) -> Tiles:
    return Tiles(kernel, boxes_of({str(axis): even_slices(length, count, multiple)}))


@functools.lru_cache(maxsize=CUTS_KEPT)
def for_pieces(kernel: Kernel, outer: tuple[int, ...], work: float) -> Tiles:
    """For a kernel that makes pieces of all but these loop axes. Its `work` is in `TILE_NS`."""
    lengths = {str(axis): length for axis, length in enumerate(outer)}
    return Tiles(kernel, boxes_of(cuts(lengths, tile_count(work))), cost=work * TILE_NS)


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
        along(kernel, axis, out.shape[axis], count, 64 if axis else 1).run((rows, out))
    else:  # A partial result for each block of the reduced axes, and one for what is left.
        count = min(count, power_of_two(length / 16))
        whole = length // count * count
        partial = np.empty((outer, count + (whole < length), rows.shape[1]), x.dtype)
        blocks = rows[..., :whole].reshape(outer, -1, count, whole // count).swapaxes(1, 2)
        along(kernel, 1, count, count).run((blocks, partial[:, :count]))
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
    if x.nbytes < 4 * _ROW_TILE_BYTES or x.size == x.shape[-1] or kernel.ufunc is None:
        return kernel(*inputs)
    if x.dtype.char not in "fd" or any(
        y.dtype != x.dtype or y.shape not in (x.shape, ()) for y in inputs
    ):
        return kernel(*inputs)
    with recycling():
        out = np.empty(x.shape, x.dtype)
    axis = max(range(x.ndim - 1), key=lambda axis: min(x.shape[axis], 8))
    count = tile_count(x.nbytes / _ROW_TILE_BYTES)
    along(kernel, axis, x.shape[axis], count).run((*map(np.asarray, inputs), out))
    return out
