"""Lowers indexing with integer arrays to reading or writing rows of a table."""

import functools
import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from parallel_ad.arrays import Shape
from parallel_ad.backends.cpu.instructions.program import Routine
from parallel_ad.backends.cpu.instructions.views import View, merged_axes
from parallel_ad.backends.cpu.lowering.builder import Builder
from parallel_ad.kernels import lookup
from parallel_ad.kernels.kernel import Kernel
from parallel_ad.ops.indexing import ARRAY, Template

_INDEX = np.dtype(np.int64)
_FEW_ROWS = 64


class IndexedRows(NamedTuple):
    """The elements that an index names: `table[..., row, :]` for each of `rows`."""

    table: View
    rows: View
    #: The indexed result's shape, and how many of its axes come before those of `rows`.
    shape: Shape
    before: int

    @property
    def may_be_added_to(self) -> bool:
        """Many values are added through partial tables, whose rows must not overlap in memory."""
        low, high = self.table.extent
        return self.rows.size <= _FEW_ROWS or self.table.nbytes <= high - low


def find_rows(
    builder: Builder, x: View, template: Template, arrays: Sequence[View], wraps: bool = True
) -> IndexedRows | None:
    """None if the index has no such form. Unless it `wraps`, a negative index is an error."""
    if any(array.dtype.kind not in "iu" for array in arrays):
        return None
    x, axes, before = _without_basic_items(x, template)
    others = [axis for axis in range(len(x.shape)) if axis not in axes]
    picks = np.broadcast_shapes(*(array.shape for array in arrays))
    rest = tuple(x.shape[axis] for axis in others)
    if not x.size or 0 in picks:
        return None

    # The last axes become one, as far as memory allows.
    runs = merged_axes(rest[before:], [tuple(x.strides[axis] for axis in others[before:])])
    *middle, (width, (step,)) = runs or [(1, (0,))]
    outer = [*((x.shape[axis], (x.strides[axis],)) for axis in others[:before]), *middle]
    # So do the indexed axes. The table has a row wherever one of them could lead.
    strides = [x.strides[axis] if x.shape[axis] > 1 else 0 for axis in axes]
    unit = strides[0] if len(axes) == 1 else math.gcd(*strides)
    factors = [stride // unit if unit else 1 for stride in strides]
    spans = [(x.shape[axis] - 1) * factor for axis, factor in zip(axes, factors, strict=True)]
    first = sum(span for span in spans if span < 0)
    table = x.with_layout(
        [*(length for length, _ in outer), sum(map(abs, spans)) + 1, width],
        [*(stride for _, (stride,) in outer), unit, step],
        first * unit,
    )

    def computed(routine: Routine, *inputs: View | int) -> View:
        views = [builder.scalar(k, _INDEX) if isinstance(k, int) else k for k in inputs]
        return builder.elementwise(
            routine, views, np.broadcast_shapes(*(k.shape for k in views)), _INDEX
        )

    terms = [builder.scalar(-first, _INDEX)] * bool(first)
    for axis, array, factor in zip(axes, arrays, factors, strict=True):
        length = x.shape[axis]
        place = computed(lookup.place, builder.cast(array, _INDEX), -length * wraps, length)
        terms.append(place if factor == 1 else computed(np.multiply, place, factor))
    rows = functools.reduce(partial(computed, np.add), terms)
    return IndexedRows(table, rows, (*rest[:before], *picks, *rest[before:]), before)


def _without_basic_items(x: View, template: Template) -> tuple[View, list[int], int]:
    """`x` indexed by all but the arrays, the arrays' axes, and where NumPy puts their result."""
    unnamed = len(x.shape) - sum(item is not None and item is not Ellipsis for item in template)
    axis, axes, advanced = 0, [], []
    for position, item in enumerate(template):
        if item is ARRAY or type(item) is int:
            advanced.append((position, axis))
        if item is ARRAY:
            axes.append(axis)
        axis += unnamed if item is Ellipsis else type(item) is not int
    adjacent = advanced[-1][0] - advanced[0][0] < len(advanced)
    basic = [slice(None) if item is ARRAY else item for item in template]
    return x.indexed(basic), axes, advanced[0][1] if adjacent else 0


def take(builder: Builder, found: IndexedRows) -> View:
    table, rows, shape, before = found
    outer, count = table.shape[:-2], len(rows.shape)
    loops = (*outer[:before], *rows.shape, *outer[before:])
    table = table.indexed((*[slice(None)] * before, *[None] * count))
    rows = rows.indexed((..., *[None] * (len(outer) - before)))
    operands = [table.broadcast(loops + table.shape[-2:]), rows.broadcast(loops)]
    taken = builder.compute(lookup.take_row, operands, (*loops, table.shape[-1]), table.dtype)
    return builder.reshape(taken, shape)


def store(builder: Builder, routine: Kernel, found: IndexedRows, value: View) -> None:
    """Put or add rows. `value` has the shape of `found`, and its table's dtype."""
    table, rows, _, before = found
    outer, count = table.shape[:-2], rows.size
    value = builder.reshape(value, (*outer[:before], count, *outer[before:], table.shape[-1]))
    last = len(outer) + 1
    value = value.transposed([*(axis for axis in range(last) if axis != before), before, last])
    rows = builder.reshape(rows, (count,)).broadcast((*outer, count))
    builder.emit(routine, [value, rows, table], table)
