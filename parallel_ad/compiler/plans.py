"""One Graph, compiled: a function from arrays to new arrays."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from parallel_ad.arrays import Array, packed
from parallel_ad.compiler.buffers.costs import is_mostly_shared
from parallel_ad.compiler.buffers.sources import external
from parallel_ad.compiler.buffers.views import View
from parallel_ad.compiler.collector import without_collector
from parallel_ad.compiler.graph_passes import optimized
from parallel_ad.compiler.stages import Piece, compile_stages, key_of
from parallel_ad.graph.frozen import StayPacked, is_kept_for_plans
from parallel_ad.graph.mode import changed_mode, current_mode
from parallel_ad.graph.tensor import Tensor
from parallel_ad.ir.fallible import has_varying_shapes
from parallel_ad.ir.graph import Graph
from parallel_ad.kernels.memory import recycling
from parallel_ad.runtime.pool import current_crew


class CompiledGraph:
    """`frozen` has the inputs, by position, that are frozen Parameters."""

    def __init__(self, graph: Graph, frozen: Mapping[int, Tensor] | None = None) -> None:
        self.graph = graph
        self.has_varying_shapes = has_varying_shapes(graph)
        self.has_objects = any(x.dtype.hasobject for x in (*graph.inputs, *graph.outputs))
        #: `run` in C, once it has been described to that.
        self.native: Any = None
        with changed_mode(tracer=None, watcher=None, pinned=None, stand_ins=None, partition=None):
            without_collector(lambda: self._compile(frozen or {}))

    def _compile(self, frozen: Mapping[int, Tensor]) -> None:
        graph = optimized(self.graph)
        views = [external(var.shape, var.dtype) for var in graph.inputs]
        matrices, kept = {views[k]: w for k, w in frozen.items()}, []

        def keep(matrix: View) -> bool:
            if matrix not in matrices or not is_kept_for_plans(matrices[matrix]):
                return False
            kept.append(matrices[matrix])
            return True

        given = dict(zip(graph.inputs, views, strict=True))
        (self.stage,), self.fixed = compile_stages([Piece(graph)], given, keep if frozen else None)
        self.inputs = list(map(key_of, views))
        # An object is known by its view. The memory of that is never used, but a plan lists it.
        objects = [x for x in (*self.inputs, *self.stage.leaving) if type(x) is View]
        self.fixed |= {x.buffer: np.empty(x.buffer.nbytes, np.uint8) for x in objects}
        self.calls_python = bool(self.stage.plan and self.stage.plan._calls_python)
        #: If it reads the kept panels of frozen matrices: whether it still should.
        self.stays_packed = StayPacked(kept) if kept else None

    def run(self, arrays: Sequence[Array]) -> list[Array]:
        if self.native and current_mode().watcher is None:
            return self.native(arrays, False)  # type: ignore[no-any-return]
        values = self.fixed | dict(zip(self.inputs, map(packed, arrays), strict=True))
        with recycling():
            return current_crew().run(lambda: self.stage.run(values))


def saves_little(plans: Sequence[CompiledGraph]) -> bool:
    """Whether eager mode is nearly as fast, since the time goes to kernels that both share."""
    steps = [step for plan in plans for step in plan.graph.steps]
    if any(step.graphs() for step in steps):
        return False
    tasks = [task for x in plans if x.stage.plan for task in x.stage.plan.tasks]
    return is_mostly_shared([x for task in tasks for x in task.instructions], len(steps))
