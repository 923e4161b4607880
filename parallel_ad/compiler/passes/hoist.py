"""Moves work that is the same at every step out of the loops that transforms have made.

scan: r = w.T                    r = w.T
      g = g @ r         =>       scan: g = g @ r
"""

from parallel_ad.ir.graph import Graph, Step
from parallel_ad.transforms.invariants import split_invariants
from parallel_ad.transforms.scan import Scan
from parallel_ad.transforms.while_loop import While


def hoist_invariants(graph: Graph) -> Graph:
    steps: list[Step] = []
    for step in graph.steps:
        if step.kind in (Scan, While):
            count, runs = step.settings["constants"], step.settings.get("length", 0) > 0
            before, body = split_invariants(step.settings["body"], count, runs)
            if before.steps:
                constants = before.inlined(step.inputs[:count], steps)
                settings = step.settings | {"body": body, "constants": len(constants)}
                step = step._replace(settings=settings, inputs=(*constants, *step.inputs[count:]))
        steps.append(step)
    return Graph(graph.inputs, steps, graph.outputs)
