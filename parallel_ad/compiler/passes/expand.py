"""Puts its plain form (ops/plain_forms.py) in place of a Step that would run in Python.

y = round(x, 2)     =>      a = x * 100;  b = rint(a);  y = b / 100
"""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from parallel_ad.compiler.passes.markers import drop_markers
from parallel_ad.core.tensor import Value
from parallel_ad.ir.graph import Graph, Literal, Step, Var, chosen, merged
from parallel_ad.ir.simplify import identity, simplified
from parallel_ad.ops.logic import WithoutGradient
from parallel_ad.ops.plain_forms import PLAIN_FORMS
from parallel_ad.transforms.pullbacks import derive


def expand_plain_forms(graph: Graph) -> Graph:
    if not any(map(_form_of, graph.all_steps())):
        return graph
    # An unrolled loop has many Steps alike, and tracing takes long.
    traced: dict[Hashable, Graph | None] = {}
    replaced: dict[Var, Var] = {}
    steps: list[Step] = []
    for step in graph.steps:
        step = step.reading(replaced).with_graphs(expand_plain_forms)
        plain = None
        if (form := _form_of(step)) and all(x.size for x in (*step.inputs, *step.outputs)):
            kinds = [(x.shape, x.dtype) if _is_array(step, x) else identity(x) for x in step.inputs]
            if (key := (id(step.kind), identity(Literal(step.settings)), *kinds)) not in traced:
                traced[key] = _traced(form, step)
            plain = traced[key]
        if plain is None:
            steps.append(step)
        else:
            arrays = [x for x in step.inputs if _is_array(step, x)]
            arrays = [Literal(np.asarray(x.value)) if type(x) is Literal else x for x in arrays]
            replaced.update(zip(step.outputs, plain.inlined(arrays, steps), strict=True))
    return simplified(Graph(graph.inputs, steps, [replaced.get(y, y) for y in graph.outputs]))


def _form_of(step: Step) -> Callable[..., Any] | None:
    return PLAIN_FORMS.get(step.settings["function"] if step.kind is WithoutGradient else step.kind)


def _is_array(step: Step, x: Var) -> bool:
    """Whether the operation gets an array, and not a Python number or None."""
    return type(x) is not Literal or not step.kind._takes_scalars or type(x.value) is np.ndarray


def _traced(form: Callable[..., Any], step: Step) -> Graph | None:
    """From the inputs that are arrays. None if the form declines, or gives other dtypes."""
    settings = step.settings["options"] if step.kind is WithoutGradient else step.settings
    are_arrays = [_is_array(step, x) for x in step.inputs]
    constants = [getattr(x, "value", None) for x in step.inputs]

    def results(*arrays: Value) -> list[Value]:
        with np.errstate(all="ignore"):  # It runs on placeholders.
            found = form(*merged(arrays, are_arrays, constants), **settings)
        if found is None:
            return []
        pairs = zip(
            found if isinstance(found, tuple | list) else [found], step.outputs, strict=True
        )
        return [x if x.shape == y.shape else np.broadcast_to(x, y.shape) for x, y in pairs]

    graph, _ = derive(results, [x.twin() for x in chosen(step.inputs, are_arrays)])
    fits = [y.dtype for y in graph.outputs] == [y.dtype for y in step.outputs]
    return drop_markers(graph) if fits else None
