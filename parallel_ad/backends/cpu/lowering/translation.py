"""Turns a Graph into instructions, one Step at a time."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from parallel_ad.arrays import Array
from parallel_ad.backends.cpu.instructions.program import PythonCall
from parallel_ad.backends.cpu.instructions.views import View, fresh
from parallel_ad.backends.cpu.lowering import scientific, sequences  # noqa: F401 (They register.)
from parallel_ad.backends.cpu.lowering.builder import Builder
from parallel_ad.backends.cpu.lowering.operations import lowering_of
from parallel_ad.core.operation import PYTHON_SCALARS, Operation, name_of
from parallel_ad.ir.graph import Graph, Literal, Step, Var

_PYTHON_CALL_NS = 15_000.0
_USER_CODE_NS = 200_000.0


def translate(builder: Builder, graph: Graph, inputs: Sequence[View]) -> list[View]:
    """The views of the Graph's outputs."""
    views: dict[Var, View] = dict(zip(graph.inputs, inputs, strict=True))
    for step in graph.steps:
        operation = step.operation()
        operands = [
            _literal(builder, x.value, operation) if isinstance(x, Literal) else views[x]
            for x in step.inputs
        ]
        lowering = lowering_of(type(operation))
        results = lowering and lowering(builder, operation, operands, step.outputs[0])
        if results is None:
            results = _call_python(builder, step, operands)
        elif isinstance(results, View):
            results = [results]
        views.update(zip(step.outputs, results, strict=True))
    return [
        builder.constants.array(np.asarray(y.value)) if isinstance(y, Literal) else views[y]
        for y in graph.outputs
    ]


def _literal(builder: Builder, value: object, operation: Operation) -> object:
    is_scalar = type(value) in PYTHON_SCALARS
    is_array = isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc"
    if is_array or (is_scalar and not operation._takes_scalars):
        return builder.constants.array(np.asarray(value))
    return value


def _call_python(builder: Builder, step: Step, operands: Sequence[object]) -> list[View]:
    operation = step.operation()
    results = [fresh(y.shape, y.dtype) for y in step.outputs]
    size = max(var.size for var in (*step.inputs, *step.outputs))
    cost = _USER_CODE_NS if operation.cost is None else _PYTHON_CALL_NS + size * operation.cost
    make = partial(step.kind, **step.settings)

    def forward(*arrays: object) -> tuple[Array, ...]:
        remaining = iter(arrays)
        given = make().forward(*[next(remaining) if type(x) is View else x for x in operands])
        return given if isinstance(given, tuple) else (given,)

    call = PythonCall(forward, name_of(operation), cost, always=step.runs_unused)
    builder.emit(call, [x for x in operands if type(x) is View], *results)
    return results
