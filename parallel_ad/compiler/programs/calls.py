"""A compiled Graph as one Operation of an eager graph. Its transforms are compiled too."""

from collections.abc import Callable, Hashable, Sequence
from copy import copy
from typing import Any, TypeVar

import numpy as np

from parallel_ad.arrays import Array
from parallel_ad.backends.cpu import Executable, SplitExecutable
from parallel_ad.compiler.passes import optimized
from parallel_ad.compiler.programs.collector import without_collector
from parallel_ad.core.mode import changed_mode, current_mode
from parallel_ad.core.node import Node
from parallel_ad.core.tensor import Tensor, Value
from parallel_ad.engine.rules import check_saved
from parallel_ad.ir.graph import Grads, Graph, Mask, chosen, split, spread
from parallel_ad.transforms.call import Call
from parallel_ad.transforms.forward_pass import RunningPass
from parallel_ad.transforms.pullbacks import derive, present, pull_back, pullback_of

T = TypeVar("T")


def call_compiled(graph: Graph, inputs: Sequence[Tensor], prepares: bool) -> Sequence[Tensor]:
    """If it `prepares` for a backward pass that may follow, it keeps what that will need."""
    mode = current_mode()
    varied = tuple([x.requires_grad for x in inputs])
    prepares = prepares and not isinstance(mode.watcher, RunningPass)  # Forward mode keeps nothing.
    expected = varied if prepares and mode.recording and any(varied) else None
    sources = [x._node for x in inputs]
    results: Sequence[Tensor] = CompiledCall.apply(  # type: ignore[assignment]
        *inputs, graph=graph, expected=expected, sources=sources
    )
    return results


class _BothWays:
    """A Graph, and the pass that pulls gradients back to its `varied` inputs."""

    def __init__(self, graph: Graph, varied: Mask) -> None:
        #: Which outputs take a seed.
        self.seeded = tuple([y.is_inexact for y in graph.outputs])

        def both(*values: Value) -> Grads:
            inputs, seeds = split(values, len(graph.inputs))
            outputs, gradients = pull_back(graph, inputs, varied, spread(seeds, self.seeded))
            return [*outputs, *gradients]

        joint, present = derive(both, [*graph.inputs, *chosen(graph.outputs, self.seeded)])
        #: Which inputs get a gradient.
        self.reached: Mask = present[len(graph.outputs) :]
        self.executable = SplitExecutable(optimized(joint), len(graph.inputs), len(graph.outputs))


def _once(graph: Graph, key: Hashable, compile: Callable[[], T]) -> T:
    def make() -> T:
        with changed_mode(watcher=None):
            return without_collector(compile)

    return graph.derived(("compiled", key), make)


def _both_ways(graph: Graph, varied: Mask) -> _BothWays:
    return _once(graph, varied, lambda: _BothWays(graph, varied))


class CompiledCall(Call):
    """`expected` says which inputs will need gradients, if the forward should prepare for that."""

    cost = None  # type: ignore[assignment]
    _kept: Any = None

    def __init__(
        self, graph: Graph, expected: Mask | None = None, sources: Sequence[Node | None] = ()
    ) -> None:
        self.graph, self.expected, self.sources = graph, expected, sources

    def run(self, *inputs: Array) -> Sequence[Array]:
        graph = self.graph
        if self.expected is None:
            return _once(graph, None, lambda: Executable(optimized(graph), {}))(inputs)
        executable = _both_ways(graph, self.expected).executable
        results, self._kept = executable.start(inputs)
        # Eager mode would not have saved these, so the user may change them before backward.
        self._unread = {id(inputs[k]) for k in executable.unread_late}
        return results

    def backward(self, grads: Grads, *inputs: Any) -> Grads:
        mode = current_mode()
        if self.sources:  # As in eager mode, what has been unfrozen since gets its gradient.
            pairs = zip(self._varied, self.sources, strict=True)
            self._varied = tuple([was or not (x is None or x.frozen) for was, x in pairs])
        if self._kept is None or self._varied != self.expected or mode.recording or mode.tracer:
            if self._unread:  # The forward is computed again, from all its inputs.
                whole = copy(self)
                whole._unread = ()
                check_saved([whole])
            return super().backward(grads, *inputs)
        compiled = _both_ways(self.graph, self._varied)
        seeds = [
            np.zeros(y.shape, y.dtype) if grad is None else np.asarray(grad)
            for y, grad in chosen(zip(self.graph.outputs, grads, strict=True), compiled.seeded)
        ]
        found = spread(compiled.executable.finish(self._kept, [*inputs, *seeds]), compiled.reached)
        if (used := present(grads)) == compiled.seeded:
            return found
        # What only unused results depend on gets no gradient, which an optimizer tells from zero.
        reached = pullback_of(self.graph, self._varied, used).reached
        return [x if is_reached else None for x, is_reached in zip(found, reached, strict=True)]
