"""A Graph as one Operation."""

from collections.abc import Sequence

import numpy as np

from parallel_ad.arrays import Array
from parallel_ad.core.tensor import Value
from parallel_ad.ir.graph import Grads, Graph, Mask, Step, Var, chosen, spread
from parallel_ad.ir.nested import Nested
from parallel_ad.ir.replay import replay
from parallel_ad.ir.simplify import keeping_outputs
from parallel_ad.ir.versions import changed_inputs
from parallel_ad.ops.batching import batch_size
from parallel_ad.transforms.batching import batched_graph
from parallel_ad.transforms.forward import pushforward_of
from parallel_ad.transforms.pullbacks import not_none, present, pullback_of


class Call(Nested):
    """When compiled, it shares no work with the Steps around it, and frees its memory on return."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    def results(self) -> Sequence[Var]:
        return self.graph.outputs

    def run(self, *inputs: Array) -> Sequence[Array]:
        return list(map(np.asarray, replay(self.graph, inputs)))

    def versions(self) -> dict[int, int]:
        return changed_inputs([self.graph])

    def pruned(self, step: Step, used: Mask) -> Step:
        if all(used):
            return step
        key, graphs = ("pruned", used), [self.graph]
        (graph,), taken = self.graph.derived(key, lambda: keeping_outputs(graphs, used))
        inputs, outputs = chosen(step.inputs, taken), chosen(step.outputs, used)
        return Step(step.kind, {"graph": graph}, tuple(inputs), tuple(outputs))

    def backward(self, grads: Grads, *inputs: Value) -> Grads:
        return self.pull_back(self.graph, inputs, self._varied, grads)

    @classmethod
    def pull_back(cls, graph: Graph, inputs: Sequence[Value], varied: Mask, grads: Grads) -> Grads:
        pullback = pullback_of(graph, varied, present(grads))
        return spread(cls.apply(*inputs, *not_none(grads), graph=pullback.graph), pullback.reached)

    def push(self, tangents: Grads, is_curved: bool, *inputs: Value) -> Grads:
        graph, reached = pushforward_of(self.graph, present(tangents), is_curved)
        return spread(
            self.apply(*inputs, *not_none(tangents), graph=graph) if any(reached) else (), reached
        )

    def batch(self, batched: Mask, *inputs: Value) -> Sequence[Value]:
        none = (False,) * len(self.graph.outputs)
        graph, _ = batched_graph(self.graph, batched, batch_size(batched, inputs), none)
        return self.apply(*inputs, graph=graph)
