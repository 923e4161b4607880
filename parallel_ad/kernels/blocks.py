"""Kernels that work on whole blocks of their operands, and how one call of them is cut into tiles.

A computation is written once, against a `Workspace`. `EAGER` does it now, on ndarrays. The
compiler's workspace turns the same steps into instructions over views.
"""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import numpy as np

from parallel_ad.arrays import Array, DType, Shape
from parallel_ad.kernels import sums
from parallel_ad.kernels.kernel import Kernel, core_dimensions
from parallel_ad.kernels.memory import recycling
from parallel_ad.kernels.products import NS_PER_MULTIPLY_ADD
from parallel_ad.native import BASE_BITS, extension
from parallel_ad.runtime.observing import spread_observer
from parallel_ad.runtime.pool import current_crew
from parallel_ad.runtime.scheduler import spread
from parallel_ad.runtime.tiles import even_slices, tile_count

#: An ndarray, or the compiler's view of one. Both have a shape, strides and a dtype.
Block: TypeAlias = Any
#: The part of each named dimension that a tile covers. It covers the others whole.
Box: TypeAlias = Mapping[str, slice]
_ALL = slice(None)
_TILE_NS = 60_000.0
_NS_PER_BYTE = 0.08


class BlockKernel(Kernel):
    """Has no loop axes, and is given its outputs. So is the definition, after the inputs.

    `work` names the dimensions whose product is its count of multiply-adds.
    """

    def __init__(self, definition: Callable[..., None], signature: str, work: str) -> None:
        super().__init__(definition, signature)
        self.work = work

    def __call__(self, *arrays: Any, out: Any = None) -> None:
        if self.ufunc is not None and out[0].dtype.char in "fd":
            self.ufunc(*arrays, out=out)
        else:
            with np.errstate(all="ignore"):  # As in C.
                self.definition(*arrays, *out)

    def cost(self, operands: Sequence[Block]) -> float:
        """Nanoseconds, roughly."""
        cores = zip(core_dimensions(self.signature), operands, strict=True)
        sizes = {name: n for names, x in cores for name, n in zip(names, x.shape, strict=True)}
        moved = max(operands[0].nbytes, operands[-1].nbytes)
        return cost_of(math.prod(sizes[name] for name in self.work), moved)


def block_kernel(signature: str, work: str = "") -> Callable[[Callable[..., None]], BlockKernel]:
    return lambda definition: BlockKernel(definition, signature, work)


def cost_of(multiply_adds: int, nbytes: int) -> float:
    return max(multiply_adds * NS_PER_MULTIPLY_ADD, nbytes * _NS_PER_BYTE)


def tiles_worth(multiply_adds: int, nbytes: int) -> int:
    """How many tiles such work repays: a power of two."""
    return tile_count(cost_of(multiply_adds, nbytes) / _TILE_NS)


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

    kernel: BlockKernel
    boxes: Sequence[Box]
    #: A row for each tile, which a kernel that has settings takes as its last input.
    settings: Array | None = None
    #: The length of the dimension `t`, along which tiles leave parts of a sum.
    parts: int = 1

    def indices(self, number: int) -> list[tuple[Any, ...]]:
        """What picks a tile's share of each operand."""
        box = self.boxes[number]
        return [
            (number,) if names == ["s"] else tuple([box.get(name, _ALL) for name in names])
            for names in core_dimensions(self.kernel.signature)
        ]


class Workspace(Protocol):
    def empty(self, shape: Shape, dtype: DType, order: Sequence[int] | None = None) -> Block:
        """`order` lists the axes from the slowest in memory to the fastest."""

    def full(self, shape: Shape, value: Any, dtype: DType) -> Block: ...

    def reshaped(self, x: Block, shape: Shape) -> Block: ...

    def broadcast(self, x: Block, shape: Shape) -> Block: ...

    def total(self, parts: Block) -> Block:
        """The sum along the first axis."""

    def run(self, tiles: Tiles, inputs: Sequence[Block], *outputs: Block) -> None: ...


class _Eager:
    def empty(self, shape: Shape, dtype: DType, order: Sequence[int] | None = None) -> Array:
        with recycling():
            if order is None:
                return np.empty(shape, dtype)
            inverse = sorted(range(len(shape)), key=order.__getitem__)
            return np.empty([shape[axis] for axis in order], dtype).transpose(inverse)

    def full(self, shape: Shape, value: Any, dtype: DType) -> Array:
        return np.ndarray(shape, dtype, np.array(value, dtype).data, 0, (0,) * len(shape))

    def reshaped(self, x: Array, shape: Shape) -> Array:
        return x.reshape(shape)

    def broadcast(self, x: Array, shape: Shape) -> Array:
        return x if x.shape == shape else np.broadcast_to(x, shape)

    def total(self, parts: Array) -> Any:
        if len(parts) == 1:
            return parts[0]
        return sums.total(parts.reshape(len(parts), -1), (0,)).reshape(parts.shape[1:])

    def run(self, tiles: Tiles, inputs: Sequence[Array], *outputs: Array) -> None:
        kernel, count = tiles.kernel, len(tiles.boxes)
        if count == 1:
            settings = () if tiles.settings is None else tiles.settings
            return kernel(*inputs, *settings, out=outputs)
        operands = (*inputs, *([] if tiles.settings is None else [tiles.settings]), *outputs)
        in_c = kernel.ufunc and outputs[0].dtype.char in "fd"
        if in_c and not spread_observer.get():
            plan = _plan(tiles, tuple([(x.shape, x.strides, x.itemsize) for x in operands]))
            plan.run(operands, current_crew().team, count, count * _TILE_NS)
            return

        def run_tile(number: int) -> None:
            shares = [x[index] for x, index in zip(operands, tiles.indices(number), strict=True)]
            kernel(*shares[: -len(outputs)], out=tuple(shares[-len(outputs) :]))

        spread([functools.partial(run_tile, number) for number in range(count)])


EAGER: Workspace = _Eager()


@functools.lru_cache(maxsize=1024)
def _plan(tiles: Tiles, layouts: tuple[tuple[Shape, Shape, int], ...]) -> Any:
    """One task for each tile, in the form that native/plan.c reads."""
    cores = core_dimensions(tiles.kernel.signature)
    lengths: dict[str, int] = {}
    strides, starts, spans = [], [], []
    for names, (shape, steps, itemsize) in zip(cores, layouts, strict=True):
        reaches = [(n - 1) * step for n, step in zip(shape, steps, strict=True)]
        starts.append(-sum(min(reach, 0) for reach in reaches) if all(shape) else 0)
        spans.append(sum(map(abs, reaches)) + itemsize if all(shape) else 0)
        lengths.update(zip(names, shape[-len(names) :], strict=True))
        strides += [0, *steps[-len(names) :]]
    forms: dict[tuple[int, ...], int] = {}
    code: list[int] = []
    tasks = []
    for number, box in enumerate(tiles.boxes):
        tasks += [len(code), len(code) + 1 + len(layouts), 0, 0, -1]
        sizes = [
            box[name].stop - box[name].start if name in box else n for name, n in lengths.items()
        ]
        code.append(forms.setdefault(tuple(sizes), len(forms)))
        for base, (names, (_, steps, _), offset) in enumerate(
            zip(cores, layouts, starts, strict=True), 1
        ):
            if names == ["s"]:
                offset += number * steps[0]
            for name, step in zip(names, steps, strict=False):
                offset += box[name].start * step if name in box else 0
            code.append(offset << BASE_BITS | base)
    loop = int(layouts[-1][2] == 8)
    described = tuple([[loop, 1, 1, *sizes, *strides] for sizes in forms])
    ufuncs, no_edges = (tiles.kernel.ufunc,) * len(forms), np.empty(0, np.int64)
    return extension.Plan(ufuncs, described, code, tasks, no_edges, [0, *spans])


def order_of(x: Block) -> list[int]:
    """A layout like that of `x`, in which the last axis is the fastest."""
    last = len(x.shape) - 1
    if not all(step or n == 1 for n, step in zip(x.shape, x.strides, strict=True)):
        return list(range(last + 1))
    return [
        *sorted(range(last), key=lambda k: -abs(x.strides[k]) if x.shape[k] > 1 else -math.inf),
        last,
    ]


def widened(x: Array) -> Array:
    """For a definition: half precision is too narrow to hold partial sums."""
    return x.astype(np.promote_types(x.dtype, np.float32), copy=False)
