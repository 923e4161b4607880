"""A compiled Graph as one Operation of an eager graph. Its transforms are compiled too."""

from collections.abc import Sequence

import numpy as np

from parallel_ad.arrays import Array, Value, packed
from parallel_ad.compiler.buffers.plan import Values
from parallel_ad.compiler.buffers.sources import external
from parallel_ad.compiler.buffers.views import Buffer, View
from parallel_ad.compiler.collector import without_collector
from parallel_ad.compiler.graph_passes import optimized
from parallel_ad.compiler.stages import Piece, compile_stages, key_of
from parallel_ad.graph.mode import changed_mode, current_mode
from parallel_ad.graph.node import Node
from parallel_ad.graph.tensor import Tensor
from parallel_ad.ir.graph import Graph, Mask, Var, chosen, split, spread
from parallel_ad.kernels.memory import recycling
from parallel_ad.runtime.pool import current_crew
from parallel_ad.transforms.call import Call
from parallel_ad.transforms.pullbacks import derive, present, pull_back, pullback_of


def call_compiled(graph: Graph, inputs: Sequence[Value], prepares: bool) -> Sequence[Value]:
    """If it `prepares` for a backward pass that may follow, it keeps what that will need."""
    mode = current_mode()
    varied = tuple([isinstance(x, Tensor) and x.requires_grad for x in inputs])
    expected = varied if prepares and mode.recording and any(varied) else None
    sources = [getattr(x, "_node", None) for x in inputs]
    results: Sequence[Value] = CompiledCall.apply(
        *inputs, graph=graph, expected=expected, sources=sources
    )
    return results


class _Compiled:
    """A Graph's stages. With `varied`, a second one pulls gradients back to those inputs."""

    def __init__(self, graph: Graph, varied: Mask | None) -> None:
        #: Which outputs take a seed, and which inputs get a gradient.
        self.seeded = tuple([y.is_inexact for y in graph.outputs])
        self.reached: Mask = ()
        if varied is None:
            pieces = [Piece(optimized(graph))]
            inputs = list(pieces[0].graph.inputs)
        else:
            pieces, inputs = self._both_ways(graph, varied)
        views = {var: external(var.shape, var.dtype) for var in inputs}
        self._inputs, self._seeds = split(list(map(key_of, views.values())), len(graph.inputs))
        self._stages, self._fixed = compile_stages(pieces, views)

    def _both_ways(self, graph: Graph, varied: Mask) -> tuple[list[Piece], list[Var]]:
        def both(*values: Value) -> list[Value]:
            inputs, seeds = split(values, len(graph.inputs))
            outputs, gradients = pull_back(graph, inputs, varied, spread(seeds, self.seeded))
            return [*outputs, *gradients]

        joint, present = derive(both, [*graph.inputs, *chosen(graph.outputs, self.seeded)])
        joint, self.reached = optimized(joint), present[len(graph.outputs) :]
        outputs, gradients = split(joint.outputs, len(graph.outputs))
        needed, forward, backward = set(outputs), [], []
        for step in reversed(joint.steps):
            if step.runs_unused or not needed.isdisjoint(step.outputs):
                needed.update(step.inputs)
                forward.append(step)
            else:
                backward.append(step)
        inputs = joint.inputs[: len(graph.inputs)]
        read = Graph((), backward, gradients).read()
        kept = [var for step in forward for var in step.outputs if var in read]
        return [
            Piece(Graph(inputs, forward[::-1], [*outputs, *kept]), kept),
            Piece(Graph([*joint.inputs, *kept], backward[::-1], gradients)),
        ], list(joint.inputs)

    def forward(self, inputs: Sequence[Array]) -> tuple[list[Array], Values]:
        """Also returns what the second stage needs, apart from the inputs."""
        values = dict(self._fixed)
        results = self._run(0, values, self._inputs, inputs)
        for key in self._inputs:
            del values[key]
        return results, values

    def backward(
        self, kept: Values, inputs: Sequence[Array], seeds: Sequence[Array]
    ) -> list[Array]:
        return self._run(1, dict(kept), [*self._inputs, *self._seeds], [*inputs, *seeds])

    def _run(
        self, stage: int, values: Values, keys: Sequence[Buffer | View], arrays: Sequence[Array]
    ) -> list[Array]:
        values.update(zip(keys, map(packed, arrays), strict=True))
        with recycling():
            return current_crew().run(lambda: self._stages[stage].run(values))


def _compiled(graph: Graph, varied: Mask | None) -> _Compiled:
    def make() -> _Compiled:
        with changed_mode(watcher=None):
            return without_collector(lambda: _Compiled(graph, varied))

    return graph.derived(("compiled", varied), make)


class CompiledCall(Call):
    """`expected` says which inputs will need gradients, if the forward should prepare for that."""

    cost = None  # type: ignore[assignment]
    _kept: Values | None = None

    def __init__(
        self, graph: Graph, expected: Mask | None = None, sources: Sequence[Node | None] = ()
    ) -> None:
        self.graph, self.expected, self.sources = graph, expected, sources

    def run(self, *inputs: Array) -> Sequence[Array]:
        results, kept = _compiled(self.graph, self.expected).forward(inputs)
        self._kept = None if self.expected is None else kept
        return results

    def backward(self, grads: Sequence[Value], *inputs: Value) -> list[Value]:
        mode = current_mode()
        if self.sources:  # As in eager mode, what has been unfrozen since gets its gradient.
            pairs = zip(self._varied, self.sources, strict=True)
            self._varied = tuple([was or not (x is None or x.frozen) for was, x in pairs])
        if self._kept is None or self._varied != self.expected or mode.recording or mode.tracer:
            return super().backward(grads, *inputs)
        compiled = _compiled(self.graph, self.expected)
        seeds = [
            np.zeros(y.shape, y.dtype) if grad is None else np.asarray(grad)
            for y, grad in chosen(zip(self.graph.outputs, grads, strict=True), compiled.seeded)
        ]
        found = spread(compiled.backward(self._kept, inputs, seeds), compiled.reached)
        if (used := present(grads)) == compiled.seeded:
            return found
        # What only unused results depend on gets no gradient, which an optimizer tells from zero.
        reached = pullback_of(self.graph, self._varied, used).reached
        return [x if is_reached else None for x, is_reached in zip(found, reached, strict=True)]
