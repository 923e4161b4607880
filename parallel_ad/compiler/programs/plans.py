"""One recorded Graph, optimised and handed to the back end."""

from collections.abc import Callable, Mapping, Sequence

from parallel_ad.arrays import Array
from parallel_ad.backends.cpu import Executable
from parallel_ad.compiler.passes import optimized
from parallel_ad.compiler.programs.collector import without_collector
from parallel_ad.core.mode import changed_mode
from parallel_ad.core.tensor import Tensor
from parallel_ad.ir.fallible import has_varying_shapes
from parallel_ad.ir.graph import Graph


class CompiledGraph:
    """`frozen` has the inputs, by position, that are frozen Parameters."""

    def __init__(self, graph: Graph, frozen: Mapping[int, Tensor] | None = None) -> None:
        self.graph = graph
        self.has_varying_shapes = has_varying_shapes(graph)
        self.has_objects = any(x.dtype.hasobject for x in (*graph.inputs, *graph.outputs))
        #: `run` in C, once it has been described to that.
        self.native: Callable[[Sequence[Array], bool], list[Array]] | None = None
        with changed_mode(tracer=None, watcher=None, pinned=None, stand_ins=None, partition=None):
            self.executable = without_collector(lambda: Executable(optimized(graph), frozen or {}))
        self.calls_python = self.executable.calls_python
        self.stays_packed = self.executable.stays_packed

    def run(self, arrays: Sequence[Array]) -> list[Array]:
        if self.native:
            return self.native(arrays, False)
        return self.executable(arrays)


def saves_little(plans: Sequence[CompiledGraph]) -> bool:
    """Whether eager mode is nearly as fast, since the time goes to kernels that both share."""
    steps = [step for plan in plans for step in plan.graph.steps]
    if any(step.graphs() for step in steps):
        return False
    return Executable.mostly_run_eager_kernels([x.executable for x in plans], len(steps))
