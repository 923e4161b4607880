"""Drops the Steps that only tell gradients where to go.

d = Detach(x)             y = exp(x)
y = exp(d)         =>     return y
return Recompute(x, y)
"""

from parallel_ad.ir.graph import Graph, Var
from parallel_ad.ir.nested import PassingThrough
from parallel_ad.ir.replay import Detach
from parallel_ad.ir.simplify import simplified
from parallel_ad.ops.kinks import Marker


def drop_markers(graph: Graph) -> Graph:
    replaced: dict[Var, Var] = {}
    steps = []
    for step in graph.steps:
        step = step.reading(replaced)
        if issubclass(step.kind, Detach | PassingThrough | Marker):
            replaced.update(zip(step.outputs, step.inputs[-len(step.outputs) :], strict=True))
        else:
            steps.append(step.with_graphs(lambda inner: simplified(drop_markers(inner))))
    return Graph(graph.inputs, steps, [replaced.get(var, var) for var in graph.outputs])
