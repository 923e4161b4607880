"""Describes a Program to native/replay.c, which does what `Program.run` does."""

from collections.abc import Iterable, Sequence
from functools import partial
from math import prod
from typing import Any

import numpy as np

from parallel_ad.arrays import Array, packed
from parallel_ad.compiler.buffers.views import Buffer
from parallel_ad.compiler.plans import CompiledGraph
from parallel_ad.compiler.replaying.programs import Program, Result, Segment, array_of
from parallel_ad.graph import trees
from parallel_ad.graph.tensor import Parameter, Tensor
from parallel_ad.native import extension

#: A smaller array is not worth a change of NumPy's allocator. As SMALL in native/memory.c.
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
    if not extension or program.ending or any(plan.has_objects for plan in plans):
        return None
    fixed: list[Array | None] = [program.constants.get(k) for k in range(program.count)]
    stages, largest = [], 0
    for segment, dying in zip(program.segments, program.dying, strict=True):
        first = len(fixed)
        written, made, operands, runner = _described(segment, fixed)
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


def _described(
    segment: Segment, fixed: list[Array | None]
) -> tuple[Any, Sequence[int], Sequence[int], tuple[Any, int, float]]:
    """The arrays that its plan writes, their numbers, those of its operands, and how to run it."""
    if (compiled := segment.plan) is None:
        return (), (), (), (None, 1, 0.0)
    stage = compiled.stage
    numbers = dict(zip(compiled.inputs, segment.inputs, strict=True))
    numbers.update(zip(stage.leaving, segment.outputs, strict=False))

    def number_of(key: Buffer | None) -> int:
        if key not in numbers:
            numbers[key] = len(fixed)
            fixed.append(np.empty(0, np.uint8) if key is None else compiled.fixed.get(key))
        return numbers[key]

    written, operands = list(stage.written), []
    runner: tuple[Any, int, float] = None, 1, 0.0
    if (plan := stage.plan) is not None:
        arena = Buffer(plan.memory.arena_bytes) if plan.memory.arena_bytes else None
        written += [(arena, (arena.nbytes,), np.dtype(np.uint8))] if arena else []
        operands = [arena, *plan.externals]
        runner = plan.runner if plan.needs_no_python else plan.run_on, plan.width, plan.cost
    layouts = tuple([(tuple(shape), dtype) for _, shape, dtype in written])
    return layouts, [number_of(key) for key, *_ in written], list(map(number_of, operands)), runner


def _numbers(values: Iterable[int]) -> Array:
    return np.array(list(values), np.int64)


if extension:
    extension.use_tensors(Parameter, Tensor)
