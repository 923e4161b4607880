"""Describes a Program to native/python/replay.c, which does what `Program.run` does."""

from collections.abc import Iterable
from functools import partial
from math import prod
from typing import Any

import numpy as np

from parallel_ad import trees
from parallel_ad.arrays import Array, packed
from parallel_ad.backends.cpu import NativeStage
from parallel_ad.compiler.programs.plans import CompiledGraph
from parallel_ad.compiler.programs.program import Program, Result, Segment, array_of
from parallel_ad.core.tensor import Parameter, Tensor
from parallel_ad.native import IS_BUILT, extension

#: A smaller array is not worth a change of NumPy's allocator. As SMALL in native/runner/memory.c.
_RECYCLED_BYTES = 2048


def native_plan(plan: CompiledGraph) -> Any:
    """What `CompiledGraph.run` does."""
    given, made = len(plan.graph.inputs), len(plan.graph.outputs)
    inputs, outputs = list(range(given)), list(range(given, given + made))
    segment = Segment(plan=plan, inputs=inputs, outputs=outputs, leaving=outputs)
    result = Result((list, None, (None,) * made), [None] * made, range(made), ())
    return native_replay(Program(given + made, dict(enumerate(inputs)), {}, [segment], result))


def native_replay(program: Program) -> Any:
    """None if only Python can run it."""
    plans = [segment.plan for segment in program.segments if segment.plan]
    if not IS_BUILT or program.ending or any(plan.has_objects for plan in plans):
        return None
    fixed: list[Array | None] = [program.constants.get(k) for k in range(program.count)]
    stages, largest = [], 0

    def add(array: Array | None) -> int:
        fixed.append(array)
        return len(fixed) - 1

    for segment, dying in zip(program.segments, program.dying, strict=True):
        first = len(fixed)
        written, made, operands, *runner = (
            segment.plan.executable.native_stage(segment.inputs, segment.outputs, add)
            if segment.plan
            else NativeStage()
        )
        outside = [slot.number for slot in segment.slots()]
        tensors = tuple([(x, slot.shape, slot.dtype) for slot, x in segment.tensors])
        lookups = [
            (x.table, x.is_argument, x.position, x.rows.shape, x.rows.dtype)
            for x in segment.lookups
        ]
        stages.append(
            (
                *(None if segment.reads else tensors, tuple(lookups), segment.read_outside),
                *(_numbers(outside), written, _numbers(made), *runner, _numbers(operands)),
                *(_numbers(segment.leaving), _numbers([*dying, *range(first, len(fixed))])),
                segment.effect and segment.effect.take,
            )
        )
        largest = max([largest, *(prod(shape) * dtype.itemsize for shape, dtype in written)])
    result = program.result
    scattered = [k for k, x in enumerate(fixed) if x is not None and packed(x) is not x]
    return extension.Replay(
        *(tuple(fixed), _numbers(program.arguments.values()), _numbers(program.arguments)),
        *(array_of, _numbers(scattered), tuple(stages), tuple(result.constants)),
        _numbers(result.places),
        _numbers(place in result.scalars for place in result.places),
        result.structure,
        None if trees.is_plain(result.structure) else partial(trees.unflatten, result.structure),
        extension.recycling_allocator if largest > _RECYCLED_BYTES else None,
    )


def _numbers(values: Iterable[int]) -> Array:
    return np.array(list(values), np.int64)


extension.use_tensors(Parameter, Tensor)
