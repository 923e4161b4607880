"""Moves work that is the same at every step out of a loop.

scan: r = exp(w)                 r = exp(w)
      h = h * r         =>       scan: h = h * r
"""

from parallel_ad.compiler.graph_passes.loop_parts import LoopParts
from parallel_ad.ir.graph import Graph, Literal, Step
from parallel_ad.transforms.masking import can_fail
from parallel_ad.transforms.scan import Scan
from parallel_ad.transforms.while_loop import While


def hoist_invariants(graph: Graph) -> Graph:
    steps: list[Step] = []
    for step in graph.steps:
        is_loop = step.kind is While or (step.kind is Scan and step.settings["length"])
        steps += _hoisted(step) if is_loop else [step]
    return Graph(graph.inputs, steps, graph.outputs)


def _hoisted(step: Step) -> list[Step]:
    loop, before = LoopParts(step), list[Step]()
    inner, loop.steps = loop.steps, []
    for x in inner:
        fixed = all(var in loop.constants or type(var) is Literal for var in x.inputs)
        # A While may take no step at all, and then nothing in it may raise.
        if not fixed or x.runs_unused or (step.kind is While and can_fail(Graph((), [x], ()))):
            loop.steps.append(x)
            continue
        outside = tuple([var.twin() for var in x.outputs])
        before.append(x.reading(loop.constants)._replace(outputs=outside))
        loop.constants.update(zip(x.outputs, outside, strict=True))
    return [*before, loop.joined()] if before else [step]
