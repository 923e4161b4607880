"""The two rewrites that every Graph gets, before it is transformed or compiled.

a = exp(x); b = exp(x)          a = exp(x)
c = log(x)               =>     return a + a
return a + b
"""

from collections.abc import Hashable, Iterable, Mapping, Sequence

import numpy as np

from parallel_ad.ir.graph import Graph, Literal, Mask, Step, Var, chosen
from parallel_ad.ir.nested import nested_in
from parallel_ad.ops.complex_parts import Conjugate

_PLAIN = frozenset({int, bool, str, type(None)})
_COMPARED_SIZE = 256


def simplified(graph: Graph) -> Graph:
    return drop_dead_work(merge_common_work(graph))


def drop_dead_work(graph: Graph) -> Graph:
    needed = set(graph.outputs)
    steps = []
    for step in reversed(graph.steps):
        if needed.isdisjoint(step.outputs) and not step.runs_unused:
            continue
        if nested := nested_in(step):
            step = nested.pruned(step, tuple([y in needed for y in step.outputs]))
        steps.append(step)
        needed.update(step.inputs)
    return Graph(graph.inputs, steps[::-1], graph.outputs)


def keeping_outputs(graphs: Sequence[Graph], used: Mask) -> tuple[list[Graph], list[bool]]:
    """Graphs with like inputs, cut down to the `used` outputs, and which inputs any still reads."""
    graphs = [drop_dead_work(g.giving(chosen(g.outputs, used))) for g in graphs]
    read = {var for graph in graphs for var in graph.read()}
    taken = [not read.isdisjoint(xs) for xs in zip(*(g.inputs for g in graphs), strict=True)]
    return [Graph(chosen(g.inputs, taken), g.steps, g.outputs) for g in graphs], taken


def merge_common_work(graph: Graph) -> Graph:
    replaced: dict[Var, Var] = {}
    places: dict[Hashable, int] = {}
    steps: list[Step] = []
    conjugates: dict[Var, Var] = {}
    for step in graph.steps:
        step = step.reading(replaced)
        if step.kind is Conjugate and step.outputs[0].dtype == step.inputs[0].dtype:
            # A pullback conjugates its seeds twice, which would go over all of a large carry.
            if step.inputs[0] in conjugates:
                replaced[step.outputs[0]] = conjugates[step.inputs[0]]
                continue
            conjugates[step.outputs[0]] = step.inputs[0]
        place = len(steps) if step.runs_unused else places.setdefault(_key(step), len(steps))
        if place == len(steps):
            steps.append(step)
        else:
            replaced.update(zip(step.outputs, steps[place].outputs, strict=True))
    return Graph(graph.inputs, steps, [replaced.get(var, var) for var in graph.outputs])


def _key(step: Step) -> tuple[object, ...]:
    """Steps with equal keys do the same work."""
    settings = frozen(step.settings) if step.settings else None
    return id(step.kind), settings, *map(identity, step.inputs)


def identity(var: Var) -> Hashable:
    """Equal for Vars that are sure to have the same value."""
    return frozen(var.value) if isinstance(var, Literal) else var


def frozen(value: object) -> Hashable:
    kind = type(value)
    if kind in _PLAIN:
        return id(kind), value
    if isinstance(value, tuple | list):
        return tuple([frozen(item) for item in value])
    if type(value) is Graph:
        return value.derived("structure", lambda: _structure(value))
    if isinstance(value, Mapping):
        return tuple([(key, frozen(item)) for key, item in value.items()])
    if type(value) is np.ndarray and value.size <= _COMPARED_SIZE and not value.dtype.hasobject:
        return value.shape, value.dtype, value.tobytes()
    if isinstance(value, float | complex | np.generic | slice | np.dtype):
        return id(kind), repr(value)  # Unlike the value, its text tells -0.0 from 0.0.
    return id(value)


def _structure(graph: Graph) -> Hashable:
    """Equal for Graphs that differ only in their Vars, as two pruned copies of one loop do."""
    if any(step.runs_unused for step in graph.all_steps()):
        return id(graph)
    made = [*graph.inputs, *(y for step in graph.steps for y in step.outputs)]
    numbered = {var: ("var", k, var.shape, var.dtype) for k, var in enumerate(made)}

    def names(variables: Iterable[Var]) -> Hashable:
        return tuple([numbered.get(x) or identity(x) for x in variables])

    steps = [
        (id(x.kind), frozen(x.settings), names(x.inputs), names(x.outputs)) for x in graph.steps
    ]
    return names(graph.inputs), tuple(steps), names(graph.outputs)
