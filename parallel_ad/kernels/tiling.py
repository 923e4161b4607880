"""Runs one eager call of a C kernel in tiles, which the engine's helpers share without the GIL."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from parallel_ad.arrays import Array, DType, Shape
from parallel_ad.kernels.kernel import Kernel, core_dimensions
from parallel_ad.kernels.memory import recycling
from parallel_ad.native import BASE_BITS, extension
from parallel_ad.runtime.observing import spread_observer
from parallel_ad.runtime.pool import current_crew
from parallel_ad.runtime.scheduler import spread

#: For each operand, the axis that is cut, or None if every tile gets all of it.
Axes = tuple[int | None, ...]
_ROW_TILE_BYTES = 128 * 1024
_TILE_NS = 30_000.0
MAX_TILES = 64


def even_slices(length: int, count: int, multiple: int = 1) -> list[slice]:
    """At most `count` slices that cover `length`, each but the last a multiple of `multiple`."""
    step = math.ceil(length / count / multiple) * multiple
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]


def cut(operands: Sequence[Array], axes: Axes, parts: Sequence[slice]) -> list[list[Array]]:
    pairs = list(zip(operands, axes, strict=True))
    return [
        [x if axis is None else x[(*[slice(None)] * axis, part)] for x, axis in pairs]
        for part in parts
    ]


def run_in_tiles(
    kernel: Kernel, operands: Sequence[Array], axes: Axes, parts: Sequence[slice]
) -> None:
    """The last operand is the output. All are float32 or all float64, and already broadcast."""
    if spread_observer.get() or not all(x.flags.aligned for x in operands):
        tiles = cut(operands, axes, parts)
        spread([functools.partial(kernel, *tile[:-1], out=(tile[-1],)) for tile in tiles])
        return
    layouts = tuple([(x.shape, x.strides) for x in operands])
    bounds = tuple([(part.start, part.stop) for part in parts])
    plan = _plan(kernel, operands[0].dtype, layouts, axes, bounds)
    plan.run(tuple(operands), current_crew().team, len(parts), len(parts) * _TILE_NS)


@functools.lru_cache(maxsize=512)
def _plan(
    kernel: Any,
    dtype: DType,
    layouts: tuple[tuple[Shape, Shape], ...],
    axes: Axes,
    bounds: tuple[tuple[int, int], ...],
) -> Any:
    """One task for each tile, in the form that native/plan.c reads."""
    cores = core_dimensions(kernel.signature) or [[]] * len(layouts)
    loops = len(layouts[-1][0]) - len(cores[-1])
    reaches = [[(n - 1) * step for n, step in zip(*layout, strict=True)] for layout in layouts]
    spans = [sum(map(abs, reach)) + dtype.itemsize for reach in reaches]
    forms, tasks = [], []
    code: list[int] = []
    for number, (start, stop) in enumerate(bounds):
        tasks += [len(code), len(code) + 1 + len(layouts), 0, 0, -1]
        code.append(number)
        sizes: dict[str, int] = {}
        strides: list[int] = []
        for position, ((shape, steps), axis) in enumerate(zip(layouts, axes, strict=True)):
            offset = -sum(min(reach, 0) for reach in reaches[position])
            if axis is not None:
                shape = (*shape[:axis], stop - start, *shape[axis + 1 :])
                offset += start * steps[axis]
            code.append(offset << BASE_BITS | position + 1)
            sizes.update(zip(cores[position], shape[loops:], strict=True))
            strides += (0, *steps)
        forms.append(
            [int(dtype == np.float64), loops + 1, 1, *shape[:loops], *sizes.values(), *strides]
        )
    ufuncs, no_edges = (kernel.ufunc,) * len(forms), np.empty(0, np.int64)
    return extension.Plan(ufuncs, tuple(forms), code, tasks, no_edges, [0, *spans])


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
    run_in_tiles(kernel, operands, (axis,) * len(operands), parts)
    return out


class SharedOut(Kernel):
    """An elementwise kernel that reports no floating-point errors, so any thread may run it."""

    def __call__(self, *arrays: Any, out: tuple[Array, ...] | None = None) -> Any:
        x = arrays[0]
        if out or type(x) is not np.ndarray or x.nbytes < 4 * _ROW_TILE_BYTES or not self.ufunc:
            return Kernel.__call__(self, *arrays, out=out)
        order = sorted(range(x.ndim), key=lambda axis: -x.strides[axis])
        operands = [_flattened(y, x, order) for y in arrays]
        if x.dtype.char not in "fd" or not x.dtype.isnative or any(y is None for y in operands):
            return Kernel.__call__(self, *arrays)
        with recycling():
            result = np.empty_like(x)
        operands.append(result.transpose(order).reshape(-1))
        parts = even_slices(x.size, min(x.nbytes // _ROW_TILE_BYTES, MAX_TILES), 16)
        run_in_tiles(self, operands, (0,) * len(operands), parts)
        return result


def shared_out(definition: Callable[..., Any]) -> Kernel:
    return SharedOut(definition, None)


def _flattened(y: Any, x: Array, order: list[int]) -> Any:
    """`y` along the memory of `x`, if it is a number or is laid out alike. Or else None."""
    if type(y) is float:
        return np.broadcast_to(x.dtype.type(y), x.size)
    if type(y) is not np.ndarray or (y.shape, y.dtype) != (x.shape, x.dtype):
        return None
    return y.reshape(-1) if (y := y.transpose(order)).flags.c_contiguous else None
