"""Turns a Graph into instructions, one Step at a time.

A Step that makes a new version of an array (ir/versions.py) changes that array in place. It
is first given memory that no other value still needs: the array's own if that can be had cheaply,
and otherwise a copy.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from parallel_ad.arrays import Array
from parallel_ad.backends.cpu.instructions.program import PythonCall
from parallel_ad.backends.cpu.instructions.views import Buffer, View, fresh
from parallel_ad.backends.cpu.lowering import scientific, sequences  # noqa: F401 (They register.)
from parallel_ad.backends.cpu.lowering.builder import Builder
from parallel_ad.backends.cpu.lowering.operations import lowering_of
from parallel_ad.core.operation import PYTHON_SCALARS, Operation, name_of
from parallel_ad.ir.graph import Graph, Literal, Step, Var
from parallel_ad.ir.versions import versions

_PYTHON_CALL_NS = 15_000.0
_USER_CODE_NS = 200_000.0
# Readers of an array's old version may run early, if it is this large and they need few Steps.
_WORTH_REORDERING_BYTES, _MOST_EARLY_STEPS = 256, 200


def translate(
    builder: Builder, graph: Graph, inputs: Sequence[View], given_away: Iterable[View] = ()
) -> list[View]:
    """The views of the Graph's outputs. Of the inputs, it overwrites only those `given_away`."""
    translation = _Translation(builder, graph, inputs, {x.buffer for x in given_away})
    for number in range(len(graph.steps)):
        translation.lower(number)
    return [
        builder.constants.array(np.asarray(y.value))
        if isinstance(y, Literal)
        else translation.views[y]
        for y in graph.outputs
    ]


class _Translation:
    def __init__(
        self, builder: Builder, graph: Graph, inputs: Sequence[View], given_away: set[Buffer]
    ) -> None:
        self._builder, self._graph = builder, graph
        self._read_only = {x.buffer for x in inputs} - given_away | {builder.constants}
        self.views: dict[Var, View] = {}
        #: The values that lie in each buffer, of which some may have no reader left.
        self._holders: defaultdict[Buffer, list[Var]] = defaultdict(list)
        self._done: set[int] = set()
        #: The Step that is being lowered, after those that wait for it to be put before them.
        self._begun: list[int] = []
        for var, view in zip(graph.inputs, inputs, strict=True):
            self._place(var, view)

    @cached_property
    def _readers(self) -> dict[Var, list[int]]:
        """The Steps that read each value. An output's reader comes after them all."""
        readers, steps = defaultdict(list), self._graph.steps
        for number, inputs in enumerate([*(step.inputs for step in steps), self._graph.outputs]):
            for x in inputs:
                readers[x].append(number)
        return readers

    @cached_property
    def _makers(self) -> dict[Var, int]:
        return {y: k for k, step in enumerate(self._graph.steps) for y in step.outputs}

    def _place(self, var: Var, view: View) -> None:
        self.views[var] = view
        self._holders[view.buffer].append(var)

    def lower(self, number: int) -> None:
        if number in self._done:
            return
        self._begun.append(number)
        builder, step = self._builder, self._graph.steps[number]
        operation, written = step.operation(), versions(step).values()
        for position in written:
            self._lower_readers_first(step.inputs[position])
        operands: list[Any] = [
            _literal(builder, x.value, operation) if isinstance(x, Literal) else self.views[x]
            for x in step.inputs
        ]
        for position in written:
            self._make_private(operands, position)
        lowering = lowering_of(type(operation))
        results = lowering and lowering(builder, operation, operands, step.outputs[0])
        if results is None:
            results = _call_python(builder, step, operands)
        elif isinstance(results, View):
            results = [results]
        for var, view in zip(step.outputs, results, strict=True):
            self._place(var, view)
        self._done.add(self._begun.pop())

    def _may_overwrite(self, view: View) -> bool:
        return view.buffer not in self._read_only and view.is_contiguous and view.is_whole

    def _waiting(self, var: Var) -> list[int]:
        """Its readers that are still to come, apart from the Step that is being lowered."""
        return [k for k in self._readers[var] if k not in self._done and k != self._begun[-1]]

    def _still_needed(self, buffer: Buffer) -> list[Var]:
        """The values in this buffer that another Step will read, or that are outputs."""
        held = [x for x in self._holders[buffer] if self.views[x].buffer is buffer]
        self._holders[buffer] = held = [
            x for x in held if not self._done.issuperset(self._readers[x])
        ]
        return list(filter(self._waiting, held))

    def _lower_readers_first(self, var: Var) -> None:
        """Lower what reads much of a value that is about to be overwritten, if that is possible."""
        view = self.views.get(var)
        if view is None or view.nbytes < _WORTH_REORDERING_BYTES or not self._may_overwrite(view):
            return
        while large := [x for x in self._still_needed(view.buffer) if 4 * x.nbytes > view.nbytes]:
            if (early := self._leading_to([k for x in large for k in self._waiting(x)])) is None:
                return
            for number in early:
                self.lower(number)

    def _leading_to(self, pending: list[int]) -> list[int] | None:
        """These Steps and those that they wait for, or None if they cannot all run now."""
        steps, found = self._graph.steps, set[int]()
        while pending:
            if (number := pending.pop()) in found:
                continue
            if number == len(steps) or number in self._begun or len(found) > _MOST_EARLY_STEPS:
                return None
            if any(x.runs_unused for x in steps[number].all_steps()):
                return None
            found.add(number)
            inputs = [x for x in steps[number].inputs if type(x) is not Literal]
            pending += [self._makers[x] for x in inputs if x not in self.views]
        return sorted(found)

    def _make_private(self, operands: list[Any], position: int) -> None:
        """Move either this operand out of its buffer, or all else that is needed from there."""
        builder, view = self._builder, operands[position]
        if self._may_overwrite(view):
            needed = self._still_needed(view.buffer)
            beside = [k for k, x in enumerate(operands) if type(x) is View and k != position]
            beside = [k for k in beside if operands[k].buffer is view.buffer]
            others = dict.fromkeys(
                [*(self.views[x] for x in needed), *(operands[k] for k in beside)]
            )
            if 2 * sum(x.nbytes for x in others) <= view.nbytes:
                copies = {x: builder.copied(x) for x in others}
                for var in needed:
                    self._place(var, copies[self.views[var]])
                for k in beside:
                    operands[k] = copies[operands[k]]
                builder.forget(view.buffer)
                operands[position] = builder.reshape(view, view.shape)  # In the usual strides.
                return
        operands[position] = builder.copied(view)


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
