"""Emits instructions. It drops repeated work, and chooses each result's memory layout."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from parallel_ad.arrays import DType, Shape
from parallel_ad.backends.cpu.instructions.constants import Constants
from parallel_ad.backends.cpu.instructions.program import Instruction, Program, Routine
from parallel_ad.backends.cpu.instructions.views import Buffer, View, fresh, merged_axes
from parallel_ad.kernels import elementwise, products
from parallel_ad.kernels.kernel import Kernel, core_dimensions

# Rewriting a chain of producers is worth it only for arrays this large, and only this far back.
_RELAYOUT_SIZE, _RELAYOUT_DEPTH = 256, 4
_SHORT_RUN = 24


class Builder:
    def __init__(self, constants: Constants | None = None) -> None:
        self.program: Program = []
        #: The plans within a loop or a branch share those of the plan around them.
        self.constants = constants or Constants()
        self.scalar = self.constants.scalar
        #: The buffers written by the programs that `cut` has handed over.
        self.earlier: set[Buffer] = set()
        self._computed: dict[tuple[object, ...], View] = {}
        self._producers: dict[Buffer, Instruction] = {}
        #: For each buffer, the keys in `_computed` of the instructions that read or write it.
        self._keys: defaultdict[Buffer, list[tuple[object, ...]]] = defaultdict(list)

    def cut(self) -> Program:
        """Hand over the program so far. Nothing later is merged with it."""
        program, self.program = self.program, []
        self._computed, self._producers = {}, {}
        self.earlier.update([view.buffer for step in program for view in step.outputs])
        return program

    def forget(self, buffer: Buffer) -> None:
        """The buffer is about to change, so nothing that was computed from it can be reused."""
        for key in self._keys.pop(buffer, ()):
            if (out := self._computed.pop(key, None)) is not None:
                del self._producers[out.buffer]

    def emit(self, routine: Routine, inputs: Sequence[View], *outputs: View) -> None:
        self.program.append(Instruction(routine, tuple(inputs), outputs))

    def compute(
        self,
        routine: Routine,
        inputs: Sequence[View],
        shape: Shape,
        dtype: DType,
        order: Sequence[int] | None = None,
    ) -> View:
        """One result of a pure routine, in a buffer of its own."""
        key = routine, tuple(inputs), dtype, order and tuple(order)
        if (out := self._computed.get(key)) is None:
            out = self._computed[key] = fresh(shape, dtype, order)
            self._producers[out.buffer] = instruction = Instruction(routine, key[1], (out,))
            self.program.append(instruction)
            for view in instruction.operands:
                self._keys[view.buffer].append(key)
        return out

    def elementwise(
        self, routine: Routine, inputs: Sequence[View], shape: Shape, dtype: DType
    ) -> View:
        spread = [view.broadcast(shape) for view in inputs]
        if math.prod(shape) >= _RELAYOUT_SIZE and (once := _without_repeats(spread)):
            return self.elementwise(routine, once, once[0].shape, dtype).broadcast(shape)
        if len(shape) < 3 or (inner := _better_inner_axis(spread, shape)) is None:
            return self.compute(routine, spread, shape, dtype, _shared_order(spread, shape))
        order = [*(axis for axis in range(len(shape)) if axis != inner), inner]
        for position, view in enumerate(inputs):
            if spread[position].strides[inner] not in (0, view.dtype.itemsize):
                view = view.indexed((None,) * (len(shape) - len(view.shape)))
                view = self.compute(elementwise.copy, [view], view.shape, view.dtype, order)
                spread[position] = view.broadcast(shape)
        return self.compute(routine, spread, shape, dtype, order)

    def cast(self, view: View, dtype: DType) -> View:
        if view.dtype == dtype:
            return view
        if dtype.kind == "b":
            zero = self.scalar(0, view.dtype)
            return self.elementwise(np.not_equal, [view, zero], view.shape, dtype)
        return self.elementwise(elementwise.copy, [view], view.shape, dtype)

    def copy_into(self, target: View, source: View) -> None:
        self.emit(elementwise.copy, [source.broadcast(target.shape)], target)

    def copied(self, view: View) -> View:
        """The same values in C order, in a buffer that nothing else knows."""
        self.copy_into(out := fresh(view.shape, view.dtype), view)
        return out

    def matmul(
        self, a: View, b: View, shape: Shape, dtype: DType, kind: Kernel = products.matmul
    ) -> View:
        a, b = (self.cast(x, dtype).broadcast(shape[:-2] + x.shape[-2:]) for x in (a, b))
        return self.compute(kind, [a, b], shape, dtype)

    def reshape(self, view: View, shape: Shape) -> View:
        reshaped = view.reshaped(shape) or self.contiguous(view).reshaped(shape)
        assert reshaped is not None
        return reshaped

    def contiguous(self, view: View) -> View:
        found = self.recomputed(view)
        return found or self.compute(elementwise.copy, [view], view.shape, view.dtype)

    def recomputed(self, view: View, depth: int = _RELAYOUT_DEPTH) -> View | None:
        """Have the producer of a transposed value write it in C order instead, if it can.

        The first version is then usually dead, so the transposition costs nothing.
        """
        if view.is_contiguous:
            return view
        producer = self._producers.get(view.buffer)
        if producer is None or not depth or view.size < _RELAYOUT_SIZE or not view.is_whole:
            return None
        if (axes := _transposition(producer.outputs[0], view)) is None:
            return None
        if not core_dimensions(producer.routine.signature):
            inputs = [x.transposed(axes) for x in producer.inputs]
            inputs = [self.recomputed(x, depth - 1) or x for x in inputs]
            if _shared_order(inputs, view.shape) is None:
                return self.compute(producer.routine, inputs, view.shape, view.dtype)
        elif producer.routine in products.WITH_ADDEND and axes[-1] >= len(axes) - 2:
            shape = producer.outputs[0].shape
            out = self.compute(producer.routine, producer.inputs, shape, view.dtype, axes)
            return out.transposed(axes)
        return None


def _shared_order(inputs: Sequence[View], shape: Shape) -> list[int] | None:
    """The layout of the full-sized inputs, unless it is C order. Loops then run along memory."""
    if len(shape) < 2 or len(long := [k for k, n in enumerate(shape) if n > 1]) < 2:
        return None
    order = None
    for view in inputs:
        if all(view.strides[axis] for axis in long):
            if [axis for axis in view.order if axis in long] == long:
                return None
            order = order or view.order
    return order


def _without_repeats(inputs: Sequence[View]) -> list[View] | None:
    """The inputs, cut to length 1 along any axes on which all of them only repeat a value."""
    moving = map(any, zip(*(view.strides for view in inputs), strict=True))
    shape = tuple([n if moves else 1 for n, moves in zip(inputs[0].shape, moving, strict=True)])
    return None if shape == inputs[0].shape else [x.with_layout(shape, x.strides) for x in inputs]


def _better_inner_axis(inputs: Sequence[View], shape: Shape) -> int | None:
    """For all pairs of short vectors, as in `x[:, None] - y`, a long axis to lay out innermost.

    No input is full-sized, so the layout is free, and later instructions will follow it.
    """
    long = [axis for axis, length in enumerate(shape) if length > 1]
    if len(long) < 3 or len(inputs) < 2 or 0 in shape:
        return None
    if any(all(view.strides[axis] for axis in long) for view in inputs):
        return None
    inner = max(long[::-1], key=shape.__getitem__)
    run, _ = merged_axes(shape, [view.strides for view in inputs])[-1]
    return inner if run < _SHORT_RUN and shape[inner] >= 4 * _SHORT_RUN else None


def _transposition(original: View, view: View) -> list[int] | None:
    """The axes with which `original.transposed(axes)` shows what `view` does."""
    unused = list(range(len(original.shape)))
    axes = []
    for length, stride in zip(view.shape, view.strides, strict=True):
        for axis in unused:
            if original.shape[axis] == length and (length == 1 or original.strides[axis] == stride):
                axes.append(axis)
                unused.remove(axis)
                break
    return axes if not unused and len(axes) == len(view.shape) else None
