"""Lowers the kernel form of a fused operation: each tile becomes an instruction."""

from collections.abc import Sequence

from parallel_ad.arrays import DType, Shape
from parallel_ad.backends.cpu.instructions.program import Instruction
from parallel_ad.backends.cpu.instructions.views import View, fresh
from parallel_ad.backends.cpu.lowering.builder import Builder
from parallel_ad.kernels.sums import row_sum
from parallel_ad.kernels.tiling import Tiles


class PlanWorkspace:
    """The `Workspace` of kernels/blocks.py, for views."""

    def __init__(self, builder: Builder) -> None:
        self._builder = builder

    def empty(self, shape: Shape, dtype: DType, order: Sequence[int] | None = None) -> View:
        return fresh(shape, dtype, order)

    def full(self, shape: Shape, value: float, dtype: DType) -> View:
        return self._builder.scalar(value, dtype).broadcast(shape)

    def reshaped(self, x: View, shape: Shape) -> View:
        return self._builder.reshape(x, shape)

    def broadcast(self, x: View, shape: Shape) -> View:
        return x.broadcast(shape)

    def total(self, parts: View) -> View:
        first = parts.indexed((0,))
        if parts.shape[0] == 1:
            return first
        across = parts.transposed([*range(1, len(parts.shape)), 0])
        return self._builder.compute(row_sum, [across], first.shape, first.dtype, first.order)

    def run(self, tiles: Tiles, inputs: Sequence[View], *outputs: View) -> None:
        settings = [] if tiles.settings is None else [self._builder.constants.array(tiles.settings)]
        operands, count = (*inputs, *settings, *outputs), len(tiles.boxes)
        for number in range(count):
            views = tuple(map(View.indexed, operands, tiles.indices(number)))
            given, made = views[: -len(outputs)], views[-len(outputs) :]
            tile = (number, count) if count > 1 else None
            self._builder.program.append(Instruction(tiles.kernel, given, made, tile))
