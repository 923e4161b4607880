"""Cuts large instructions into tiles, by shape alone.

h = x @ w             h[:128] = x[:128] @ w;  y[:128] = tanh(h[:128])
y = tanh(h)     =>    h[128:] = x[128:] @ w;  y[128:] = tanh(h[128:])

An instruction follows its input's blocks of rows where it can. A block then depends on one block
before it, so the scheduler can run a whole chain on it while it is in one core's cache. A sum over
blocks is made of one partial sum for each.
"""

from parallel_ad.backends.cpu.instructions.costs import cost_of
from parallel_ad.backends.cpu.instructions.program import Generated, Instruction, Program
from parallel_ad.backends.cpu.instructions.views import Buffer, View, fresh
from parallel_ad.kernels import rows
from parallel_ad.kernels.products import BARE
from parallel_ad.kernels.sums import row_sum
from parallel_ad.runtime.tiles import (
    BLOCK_BYTES,
    LONG_TILE_NS,
    TILE_NS,
    blocks_for,
    even_slices,
    product_grid,
    tile_count,
)

_LARGEST_TILE_BYTES = 512 * 1024
# Every block of rows packs all of a product's right operand again, so it needs enough rows to
# repay that, and the operand has to stay in cache.
_MIN_PRODUCT_ROWS = 64
_CACHED_MATRIX_BYTES = 512 * 1024
# Fine tiles cost some percent, so they are for a plan that has work for many workers, but whose
# arrays make few blocks and whose instructions mostly wait for each other.
_FINE_FROM_NS, _FINE_UP_TO_NS, _MOST_FINE_STEPS, _ENOUGH_BRANCHES = 500e3, 10e6, 400, 4
_MIN_FINE_ROWS, _SMALL_MATRIX_BYTES = 16, 16 * 1024
_REDUCERS = (row_sum, rows.row_max, rows.row_min)


def gains_from_fine_tiles(program: Program) -> bool:
    if len(program) > _MOST_FINE_STEPS:
        return False
    ready_at: dict[Buffer, float] = {}
    total = 0.0
    for step in program:
        total += (cost := 0 if step.stands_alone else cost_of(step))
        done = cost + max([ready_at.get(view.buffer, 0) for view in step.operands])
        ready_at.update(dict.fromkeys([view.buffer for view in step.outputs], done))
    longest = max(ready_at.values(), default=0)
    return _FINE_FROM_NS <= total <= min(_FINE_UP_TO_NS, _ENOUGH_BRANCHES * longest)


def cut_into_tiles(program: Program, fine: bool) -> Program:
    cutter = _Cutter(fine)
    return [tile for step in program for tile in cutter.cut(step)]


class _Cutter:
    def __init__(self, fine: bool) -> None:
        self._fine = fine
        #: The bytes in each block, but perhaps the last, of a buffer that was cut along memory.
        self._blocks: dict[Buffer, int] = {}

    def cut(self, step: Instruction) -> Program:
        if step.tile is not None:  # A block kernel comes cut, and its readers may follow suit.
            for view in step.outputs:
                if not view.offset and view.transposed(view.order).is_contiguous:
                    self._blocks[view.buffer] = view.nbytes
            return [step]
        if (
            step.stands_alone
            or type(step.routine) is Generated  # It comes in tiles.
            or not step.outputs[0].size  # An empty view may lie in a large buffer.
            or max([view.buffer.nbytes for view in step.operands]) < BLOCK_BYTES // 4
        ):
            return [step]
        if step.routine in _REDUCERS and (partial := self._partial_reductions(step)):
            return partial
        product, out = step.routine in BARE, step.outputs[0]
        axes = [axis for axis in out.order if axis < step.loop_axes and out.shape[axis] > 1]
        if not axes:
            return self._cut_product(step) if product else [step]
        axis, cost = axes[0], cost_of(step)
        if step.routine in _REDUCERS and step.inputs[0].strides[axis] == out.dtype.itemsize:
            count = tile_count(min(cost / TILE_NS, out.shape[axis] / 64))
        else:
            largest = max(
                min(view.nbytes, view.buffer.nbytes) for view in step.operands if view.strides[axis]
            )
            count = self._inherited([(view, axis) for view in step.inputs], largest) or max(
                blocks_for(largest, self._fine), tile_count(cost / TILE_NS / 4)
            )
        return self._along(step, [axis] * len(step.operands), count)

    def _blocks_along(self, view: View, axis: int) -> int:
        """The count of blocks that `view`'s buffer has, if `axis` is what runs across them."""
        length, stride = view.shape[axis], view.strides[axis]
        block = self._blocks.get(view.buffer, 0)
        if not block or length * stride != view.buffer.nbytes:
            return 0
        count = -(-view.buffer.nbytes // block)
        return count if -(-length // count) * stride == block else 0

    def _inherited(self, inputs: list[tuple[View, int]], nbytes: int) -> int:
        counts = [
            self._blocks_along(view, axis) for view, axis in inputs if 16 * view.nbytes >= nbytes
        ]
        return max((n for n in counts if n and nbytes <= n * _LARGEST_TILE_BYTES), default=0)

    def _along(self, step: Instruction, axes: list[int | None], count: int) -> Program:
        length = step.outputs[0].shape[axes[len(step.inputs)] or 0]
        return self._into(step, axes, even_slices(length, count, 1), as_block=True)

    def _into(
        self, step: Instruction, axes: list[int | None], parts: list[slice], as_block: bool
    ) -> Program:
        """Cut each operand along its axis in `axes`, which is None for one that tiles share."""
        out, out_axis = step.outputs[0], axes[len(step.inputs)]
        assert out_axis is not None
        length = out.shape[out_axis]
        if len(parts) < 2:
            return [step]
        if length * out.strides[out_axis] == out.buffer.nbytes:
            self._blocks[out.buffer] = parts[0].stop * out.strides[out_axis]
        tiles = []
        for number, part in enumerate(parts):
            views = [
                view if axis is None else view.sliced(axis, part.start, part.stop)
                for view, axis in zip(step.operands, axes, strict=True)
            ]
            tiles.append(step.on(views, (number, len(parts)) if as_block else None))
        return tiles

    def _cut_product(self, step: Instruction) -> Program:
        """For one product, as opposed to a batch of them."""
        only = (0,) * step.loop_axes
        a, b, *addends, out = (view.indexed(only) for view in step.operands)
        if out.shape[0] == 1 or (out.shape[1] > 1 and out.strides[0] < out.strides[1]):
            a, b, addends, out = b.mT, a.mT, [addend.mT for addend in addends], out.mT
        step = Instruction(step.routine, (a, b, *addends), (out,))
        (height, depth), width = a.shape, b.shape[1]
        count = self._blocks_along(a, 1) or self._blocks_along(b, 0)
        if count and out.nbytes * count * 4 <= a.nbytes + b.nbytes:
            return self._partial_products(step, count)

        by_rows: list[int | None] = [0, None, *[0] * len(addends), 0]
        if b.nbytes <= _CACHED_MATRIX_BYTES:
            largest = max(a.nbytes, out.nbytes)
            thin = min(depth, width) == 1  # Then nothing is packed.
            is_small = self._fine and b.nbytes <= _SMALL_MATRIX_BYTES
            fewest = _MIN_FINE_ROWS if is_small else _MIN_PRODUCT_ROWS
            most = tile_count(height / (8 if thin else fewest))
            count = self._inherited([(a, 0), *((addend, 0) for addend in addends)], largest)
            if not count and width == 1:
                return [step]
            count = count or blocks_for(largest, self._fine)
            if most > 1:
                return self._along(step, by_rows, min(count, most))
        down, across = product_grid(height, width, cost_of(step), TILE_NS)
        # A small result of a long sum has too few tiles, so the sum is cut instead.
        deep = min(cost_of(step) / LONG_TILE_NS, (a.nbytes + b.nbytes) / (4 * out.nbytes))
        if (count := len(even_slices(depth or 1, tile_count(deep)))) > len(down) * len(across):
            return self._partial_products(step, count)
        by_columns: list[int | None] = [None, 1, *[1] * len(addends), 1]
        strips = self._into(step, by_rows, down, as_block=False)
        return [tile for x in strips for tile in self._into(x, by_columns, across, as_block=False)]

    def _partial_products(self, step: Instruction, count: int) -> Program:
        (a, b, *addends), (out,) = step.inputs, step.outputs
        tiles, parts = [], fresh((count, *out.shape), out.dtype)
        for number, part in enumerate(even_slices(a.shape[1], count)):
            inputs = a.sliced(1, part.start, part.stop), b.sliced(0, part.start, part.stop)
            routine, extra = (BARE[step.routine], []) if number else (step.routine, addends)
            target = parts.indexed((number,))
            tiles.append(Instruction(routine, (*inputs, *extra), (target,), (number, count)))
        return [*tiles, Instruction(row_sum, (parts.transposed((1, 2, 0)),), (out,))]

    def _partial_reductions(self, step: Instruction) -> Program:
        (x,), (out,) = step.inputs, step.outputs
        last = len(out.shape)
        count = self._blocks_along(x, last)
        if not count or x.shape[last] < 8 * count:
            return []
        parts = fresh((count, *out.shape), out.dtype, [0, *(axis + 1 for axis in out.order)])
        tiles = [
            step.on([x.sliced(last, part.start, part.stop), parts.indexed((k,))], (k, count))
            for k, part in enumerate(even_slices(x.shape[last], count))
        ]
        return [*tiles, step.on([parts.transposed([*range(1, last + 1), 0]), out])]
