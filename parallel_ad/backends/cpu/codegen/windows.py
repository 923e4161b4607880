"""Reads a padded, rolled or joined array where its pieces lie, so that it is never made.

u = zeros(n + 2)
u[1:-1] += x            =>      y = window(x[:-1] from 1, else 0) + window(x[1:] from 0, else 0)
y = u[:-2] + u[2:]
"""

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from parallel_ad.backends.cpu.codegen.reading import Reader
from parallel_ad.backends.cpu.instructions.constants import Constants
from parallel_ad.backends.cpu.instructions.program import (
    Instruction,
    PaddedCopy,
    Program,
    Routine,
    overwritten_in,
    writers_of,
)
from parallel_ad.backends.cpu.instructions.views import Buffer, View, fresh
from parallel_ad.kernels.elementwise import copy

_FEWEST_ELEMENTS = 512
# Pieces along a shorter axis are unrolled, and so stay in registers anyway.
_SHORTEST_AXIS = 13
_MOST_WINDOWS = 64


class _Box(NamedTuple):
    """A view in a grid of strides: for each of those, where it starts and which axis it is."""

    starts: list[int]
    axes: list[int | None]
    lengths: list[int]


def read_through_windows(program: Program, repeats: int) -> Program:
    writers = writers_of(program)
    readers: dict[Buffer, list[tuple[Instruction, View]]] = {}
    for step in program:
        for view in step.inputs:
            if step not in writers.get(view.buffer, ()):
                readers.setdefault(view.buffer, []).append((step, view))
    uses = Counter({buffer: len(found) for buffer, found in readers.items()})

    def is_stored_anyway(view: View) -> bool:
        made_by = writers.get(view.buffer, [])
        elementwise = all(x.routine.signature is None and not x.stands_alone for x in made_by)
        return view.buffer.external or not made_by or uses[view.buffer] > 1 or not elementwise

    grids, changing = {}, overwritten_in(program)
    for buffer, pieces in writers.items():
        read = readers.get(buffer, [])
        if (
            len(pieces) > 1
            and not buffer.external
            and changing.isdisjoint([view.buffer for x in pieces for view in x.operands])
            and 0 < len(pieces) * len(read) <= _MOST_WINDOWS
            and all(_is_piece(x) and is_stored_anyway(x.inputs[-1]) for x in pieces)
            and all(_is_worth_windows(step, view, repeats) for step, view in read)
            and (grid := _grid([x.outputs[0] for x in pieces], [view for _, view in read]))
        ):
            grids[buffer] = grid
    # A piece that is itself read through windows has no memory for another window to look at.
    grids = {
        buffer: grid
        for buffer, grid in grids.items()
        if not any(x.inputs[-1].buffer in grids for x in writers[buffer])
    }
    steps: Program = []
    for step in program if grids else ():
        if step.outputs[0].buffer not in grids:
            inputs = [
                _assembled(x, writers[x.buffer], grids[x.buffer], steps) if x.buffer in grids else x
                for x in step.inputs
            ]
            steps.append(Instruction(step.routine, tuple(inputs), step.outputs))
    return steps or program


def _is_piece(step: Instruction) -> bool:
    adds = step.routine is np.add and step.inputs[0] == step.outputs[0]
    same_dtype = len({view.dtype for view in step.operands}) == 1
    return (adds or step.routine is copy) and same_dtype and Reader().item(step) is not None


def _is_worth_windows(step: Instruction, view: View, repeats: int) -> bool:
    large = _FEWEST_ELEMENTS <= view.size < 1 << 31 and view.size * repeats >= 1 << 14
    return large and not step.stands_alone and Reader().item(step) is not None


def _grid(pieces: Sequence[View], read: Sequence[View]) -> list[int] | None:
    """The strides of an array of which all these views are plain slices, from the largest."""
    views = [*pieces, *read]
    strides = {s for view in views for n, s in zip(view.shape, view.strides, strict=True) if n > 1}
    grid = sorted(strides | {views[0].dtype.itemsize}, reverse=True)
    if grid[-1] <= 0 or any(outer % inner for outer, inner in itertools.pairwise(grid)):
        return None
    boxes = [_box(view, grid) for view in views]
    for view, box in zip(views, boxes, strict=True):
        if sum(axis is not None for axis in box.axes) != sum(n > 1 for n in view.shape):
            return None
        ends = [(start + n) * s for start, n, s in zip(box.starts, box.lengths, grid, strict=True)]
        if any(end > outer for end, outer in zip(ends[1:], grid, strict=False)):
            return None
    for piece, reader in itertools.product(boxes[: len(pieces)], boxes[len(pieces) :]):
        for k, length in enumerate(reader.lengths):
            if length < _SHORTEST_AXIS and 0 < len(_overlap(piece, reader, k)) < length:
                return None
    return grid


def _box(view: View, grid: Sequence[int]) -> _Box:
    long = {s: axis for axis, s in enumerate(view.strides) if view.shape[axis] > 1}
    starts = [view.offset // grid[0], *(view.offset % a // b for a, b in itertools.pairwise(grid))]
    axes = [long.get(stride) for stride in grid]
    return _Box(starts, axes, [1 if axis is None else view.shape[axis] for axis in axes])


def _overlap(a: _Box, b: _Box, k: int) -> range:
    stop = min(a.starts[k] + a.lengths[k], b.starts[k] + b.lengths[k])
    return range(max(a.starts[k], b.starts[k]), stop)


def _assembled(view: View, pieces: Sequence[Instruction], grid: list[int], into: Program) -> View:
    """A view with the same values, made by instructions that are appended to `into`."""

    def computed(routine: Routine, *inputs: View) -> View:
        out = fresh(view.shape, view.dtype, view.order)
        into.append(Instruction(routine, inputs, (out,)))
        return out

    reader = _box(view, grid)
    value = zero = Constants().scalar(0, view.dtype).broadcast(view.shape)
    for step in pieces:
        piece, source = _box(step.outputs[0], grid), step.inputs[-1]
        overlaps = [_overlap(piece, reader, k) for k in range(len(grid))]
        if not all(overlaps):
            continue
        corner, shape, strides = [0] * len(view.shape), list(view.shape), [0] * len(view.shape)
        shift = 0
        for k, overlap in enumerate(overlaps):
            stride = 0 if (own := piece.axes[k]) is None else source.strides[own]
            shift += (overlap.start - piece.starts[k]) * stride
            if (axis := reader.axes[k]) is not None:
                corner[axis], shape[axis] = overlap.start - reader.starts[k], len(overlap)
                strides[axis] = stride
        source = source.with_layout(shape, strides, shift)
        adds = step.routine is np.add and not _is_zero(value)
        if source.shape != view.shape:
            source = computed(PaddedCopy(tuple(corner)), source, zero if adds else value)
        value = computed(np.add, value, source) if adds else source
    return value


def _is_zero(view: View) -> bool:
    if not isinstance(constants := view.buffer, Constants) or any(view.strides):
        return False
    return not any(constants.read(view.offset, view.dtype))
