"""Replaces each pattern of Steps that a fused operation stands for (ops/fused.py).

z = First(x)                z = First(x), which is dead unless something else reads it
y = Second(z)       =>      y = Both(x)
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import cast

from parallel_ad.ir.graph import Graph, Literal, Step, Var
from parallel_ad.ir.replay import Detach
from parallel_ad.ops.fused import PATTERNS, Expression, Fused, Match
from parallel_ad.ops.shapes import Reshape


def fuse_patterns(graph: Graph) -> Graph:
    kinds = {step.kind for step in graph.steps}
    if not (candidates := [kind for kind in PATTERNS if kind.pattern_start in kinds]):
        return graph
    uses: defaultdict[Var, set[tuple[type, int]]] = defaultdict(set)
    for step in graph.steps:
        for position, x in enumerate(step.inputs):
            uses[x].add((step.kind, position))
    made: dict[Var, Expression] = {}

    def expression(x: Var) -> Expression:
        constant = x.value if isinstance(x, Literal) else None
        return made.get(x) or Expression(x, x.shape, x.dtype, uses[x], constant=constant)

    steps: list[Step] = []
    for step in graph.steps:
        replacement = [step]
        if len(step.outputs) == 1:
            (y,), inputs = step.outputs, list(map(expression, step.inputs))
            if step.kind in (Reshape, Detach):
                made[y] = inputs[0]._replace(var=y, shape=y.shape, uses=uses[y])
            else:
                made[y] = Expression(y, y.shape, y.dtype, uses[y], step.kind, inputs)
                for kind in candidates:
                    if match := kind.match(made[y]):
                        replacement = list(_steps_for(kind, match, y))
        steps += replacement
    return Graph(graph.inputs, steps, graph.outputs)


def _steps_for(kind: type[Fused], match: Match, y: Var) -> Iterator[Step]:
    inputs = [cast(Var, x.var) for x in match.inputs]
    for k, x in enumerate(match.inputs):
        if (given := inputs[k]).shape != x.shape:
            inputs[k] = Var(x.shape, x.dtype)
            yield Step(Reshape, {"shape": x.shape}, (given,), (inputs[k],))
    yield Step(kind, match.settings, tuple(inputs), (result := Var(match.shape, y.dtype),))
    yield Step(Reshape, {"shape": y.shape}, (result,), (y,))
