"""Describes a compiled trace to native/replay.c, which does what `Trace.replay` does on arrays."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import count
from math import prod
from typing import Any, NamedTuple

import numpy as np

from parallel_ad.arrays import Array, packed
from parallel_ad.compiler.buffers.plan import Values
from parallel_ad.compiler.buffers.views import Buffer
from parallel_ad.compiler.segments import Segment
from parallel_ad.compiler.stages import Stage
from parallel_ad.graph import trees
from parallel_ad.graph.tensor import Parameter, Tensor, resolved
from parallel_ad.native import extension

#: A smaller array is not worth a change of NumPy's allocator. As SMALL in native/memory.c.
_RECYCLED_BYTES = 2048


class Result(NamedTuple):
    """What a function returns: its leaves with None for each array, and the places of those."""

    structure: trees.Structure
    constants: Sequence[Any]
    places: Sequence[int]
    #: The places of the arrays that become NumPy's scalars.
    scalars: Sequence[int]


def array_of(argument: Any) -> Array:
    return packed(
        resolved(argument)._data if isinstance(argument, Tensor) else np.asarray(argument)
    )


def native_replay(
    order: Sequence[tuple[Segment, Stage, Sequence[Buffer]]],
    fixed: Values,
    inputs: dict[int, Buffer],
    result: Result,
) -> Any:
    """`order` has the keys of what each stage reads from outside. `inputs` goes by position."""
    numbers: dict[object, int] = defaultdict(count().__next__)

    def numbered(keys: Iterable[object]) -> Array:
        return np.array([numbers[key] for key in keys], np.int64)

    arrays: dict[object, Array] = dict([*fixed.items(), (None, np.empty(0, np.uint8))])
    stages, used_later, largest = [], set[object](), 0
    for segment, stage, outside in reversed(order):
        written, operands = list(stage.written), []
        runner: tuple[Any, int, float] = None, 1, 0.0
        if (plan := stage.plan) is not None:
            arena = Buffer(plan.memory.arena_bytes) if plan.memory.arena_bytes else None
            written += [(arena, (arena.nbytes,), np.dtype(np.uint8))] if arena else []
            operands = [arena, *plan.externals]
            runner = plan.runner if plan.needs_no_python else plan.run_on, plan.width, plan.cost
        used = {*outside, *(key for key, *_ in written), *operands, *stage.leaving}
        tensors = tuple([(x, var.shape, var.dtype) for var, x in segment.tensors.items()])
        lookups = tuple(
            [
                (x.table, x.is_argument, x.position, var.shape, var.dtype)
                for var, x in segment.lookups.items()
            ]
        )
        stages.append(
            (
                tensors if len(tensors) + len(lookups) == len(outside) else None,
                lookups,
                partial(_read_outside, segment),
                numbered(outside),
                tuple([(tuple(shape), dtype) for _, shape, dtype in written]),
                numbered(key for key, *_ in written),
                *runner,
                numbered(operands),
                numbered(stage.leaving),
                numbered(used - used_later),
                segment.effect and segment.effect.take,
            )
        )
        used_later |= used
        largest = max([largest, *(prod(shape) * dtype.itemsize for _, shape, dtype in written)])
    given = np.array(list(inputs), np.int64), numbered(inputs.values()), array_of
    scattered = numbered(key for key, array in arrays.items() if packed(array) is not array)
    return extension.Replay(
        tuple(map(arrays.get, numbers)),
        *(*given, scattered, tuple(stages[::-1]), tuple(result.constants)),
        np.array(result.places, np.int64),
        np.isin(result.places, result.scalars).astype(np.int64),
        result.structure,
        None if trees.is_plain(result.structure) else partial(trees.unflatten, result.structure),
        extension.recycling_allocator if largest > _RECYCLED_BYTES else None,
    )


def _read_outside(segment: Segment, arguments: Sequence[Any], left: Sequence[Array]) -> list[Array]:
    return segment.read_outside(segment.indices(arguments, left) if segment.lookups else ())


if extension:
    extension.use_tensors(Parameter, Tensor)
