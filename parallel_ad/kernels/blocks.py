"""Kernels that work on whole blocks of their operands.

A computation is written once, against a `Workspace`. `EAGER` does it now, on ndarrays. The
compiler's workspace turns the same steps into instructions over views.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np

from parallel_ad.arrays import Array, DType, Shape, broadcast
from parallel_ad.kernels import sums
from parallel_ad.kernels.kernel import Kernel, core_dimensions
from parallel_ad.kernels.memory import recycling
from parallel_ad.kernels.products import NS_PER_MULTIPLY_ADD
from parallel_ad.kernels.tiling import Tiles
from parallel_ad.runtime.tiles import tile_count

_TILE_NS = 60_000.0
_NS_PER_BYTE = 0.08


class Strided(Protocol):
    """An ndarray, or the compiler's view of one."""

    @property
    def shape(self) -> Shape: ...
    @property
    def strides(self) -> Shape: ...
    @property
    def dtype(self) -> DType: ...


Block = TypeVar("Block", bound=Strided)


class BlockKernel(Kernel):
    """A kernel without loop axes. Its definition gets the inputs, and then outputs to fill.

    `work` names the dimensions whose product is its count of multiply-adds.
    """

    def __init__(
        self, definition: Callable[..., None], signature: str, name: str, work: str = ""
    ) -> None:
        super().__init__(definition, signature, name)
        self.work, self.makes_pieces = work, self.ufunc is not None

    def __call__(self, *arrays: Any, out: Any = None) -> None:
        if self.ufunc is not None and out[0].dtype.char in "fd":
            self.ufunc(*arrays, out=out)
        else:
            with np.errstate(all="ignore"):  # As in C.
                self.definition(*arrays, *out)

    def cost(self, operands: Sequence[Strided]) -> float:
        """Nanoseconds, roughly."""
        cores = zip(core_dimensions(self.signature), operands, strict=True)
        sizes = {name: n for names, x in cores for name, n in zip(names, x.shape, strict=True)}
        moved = max(math.prod(x.shape) * x.dtype.itemsize for x in (operands[0], operands[-1]))
        return cost_of(math.prod(sizes[name] for name in self.work), moved)


def block_kernel(signature: str, work: str = "") -> Callable[[Callable[..., None]], BlockKernel]:
    return lambda definition: BlockKernel(definition, signature, definition.__name__, work)


def cost_of(multiply_adds: int, nbytes: int) -> float:
    return max(multiply_adds * NS_PER_MULTIPLY_ADD, nbytes * _NS_PER_BYTE)


def tiles_worth(multiply_adds: int, nbytes: int) -> int:
    """How many tiles to cut this much work into: a power of two."""
    return tile_count(cost_of(multiply_adds, nbytes) / _TILE_NS)


class Workspace(Protocol[Block]):
    def empty(self, shape: Shape, dtype: DType, order: Sequence[int] | None = None) -> Block:
        """`order` lists the axes from the slowest in memory to the fastest."""

    def full(self, shape: Shape, value: float, dtype: DType) -> Block: ...

    def reshaped(self, x: Block, shape: Shape) -> Block: ...

    def broadcast(self, x: Block, shape: Shape) -> Block: ...

    def total(self, parts: Block) -> Block:
        """The sum along the first axis."""

    def run(self, tiles: Tiles, inputs: Sequence[Block], *outputs: Block) -> None: ...


class _EagerWorkspace:
    def empty(self, shape: Shape, dtype: DType, order: Sequence[int] | None = None) -> Array:
        with recycling():
            if order is None:
                return np.empty(shape, dtype)
            inverse = sorted(range(len(shape)), key=order.__getitem__)
            return np.empty([shape[axis] for axis in order], dtype).transpose(inverse)

    def full(self, shape: Shape, value: float, dtype: DType) -> Array:
        return np.ndarray(shape, dtype, np.array(value, dtype).data, 0, (0,) * len(shape))

    def reshaped(self, x: Array, shape: Shape) -> Array:
        return x.reshape(shape)

    def broadcast(self, x: Array, shape: Shape) -> Array:
        return broadcast(x, shape)

    def total(self, parts: Array) -> Any:
        if len(parts) == 1:
            return parts[0]
        return sums.total(parts.reshape(len(parts), -1), (0,)).reshape(parts.shape[1:])

    def run(self, tiles: Tiles, inputs: Sequence[Array], *outputs: Array) -> None:
        settings = () if tiles.settings is None else (tiles.settings,)
        if len(tiles.boxes) == 1 and tiles.cost < _TILE_NS:
            tiles.kernel(*inputs, *[rows[0] for rows in settings], out=outputs)
        else:
            tiles.run((*inputs, *settings, *outputs), len(outputs))


EAGER: Workspace[Array] = _EagerWorkspace()


def order_of(x: Strided) -> list[int]:
    """A layout like that of `x`, in which the last axis is the fastest."""
    last = len(x.shape) - 1
    if not all(step or n == 1 for n, step in zip(x.shape, x.strides, strict=True)):
        return list(range(last + 1))
    slower = sorted(range(last), key=lambda k: -abs(x.strides[k]) if x.shape[k] > 1 else -math.inf)
    return [*slower, last]
