"""What a followed call read, computed and changed, written down so that it can be replayed.

Each value gets a number. Between two effects, a replay reads all its Tensors at one instant.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from enum import Enum
from functools import cached_property
from typing import Any

import numpy as np

from parallel_ad.arrays import Array
from parallel_ad.compiler.following.keys import key_of
from parallel_ad.compiler.following.stretches import compiled_alone
from parallel_ad.compiler.programs import containers
from parallel_ad.compiler.programs.plans import CompiledGraph
from parallel_ad.compiler.programs.program import (
    ArgumentPosition,
    Effect,
    Ending,
    OutsideValue,
    Program,
    Result,
    Segment,
    TableRead,
)
from parallel_ad.core.mode import current_mode
from parallel_ad.core.node import Leaf
from parallel_ad.core.pending import Cell
from parallel_ad.core.tensor import Tensor
from parallel_ad.ir.fallible import has_varying_shapes
from parallel_ad.ir.graph import Graph, Var
from parallel_ad.ops.patterns import Pattern
from parallel_ad.state.tables import Table

_IMMUTABLE = (
    *(type(None), bool, int, float, complex, str, bytes, Enum, type),
    *(np.generic, np.dtype, np.ufunc, Tensor, Pattern),
)


class ResultPosition(int):
    """Stands in a function's result for the array with this place among those that it returns."""


class Journal:
    """`tensors` has the position among the arguments of each Tensor that may differ next time."""

    def __init__(self, tensors: Mapping[int, int]) -> None:
        self._positions, self._outer_pins = tensors, current_mode().pinned
        self._count = 0
        self._arguments: dict[int, int] = {}
        self._constants: list[Cell] = []
        self._read_in_place: set[int] = set()
        # For each stretch between effects: its Tensors, and its other events in order.
        self._spans: list[tuple[list[tuple[OutsideValue, Tensor]], list[Segment]]] = [([], [])]
        self._pins: Mapping[int, object] = {}
        self._result: Result | None = None
        self._ending: Ending | None = None
        self._marks: list[Hashable] = []
        #: Pairs of arguments that are one array.
        self.twins: list[tuple[int, int]] = []
        self.leaves: dict[Leaf, bool] = {}
        self.guards: list[tuple[Callable[[], object], object]] = []
        self.has_effects = self.has_draws = False
        #: Why it cannot be replayed, if only the journal can tell.
        self.obstacle: str | None = None

    def _new(self, cell: Cell | None = None) -> int:
        if cell is not None:
            cell.number = self._count
        self._count += 1
        return self._count - 1

    def _slot(self, cell: Cell) -> OutsideValue:
        return OutsideValue(self._new(cell), cell.shape, cell.dtype)

    def _numbers(self, cells: Sequence[Cell]) -> list[int]:
        for cell in cells:
            if cell.number < 0:  # A scalar.
                self.constant(cell)
        return [cell.number for cell in cells]

    def _add(self, segment: Segment, mark: Hashable) -> None:
        self._spans[-1][1].append(segment)
        self._marks.append((mark, *segment.inputs, *segment.leaving))

    def argument(self, cell: Cell, position: int) -> None:
        if cell.number >= 0:
            self.twins.append((self._arguments[cell.number], position))
        else:
            self._arguments[self._new(cell)] = position

    def constant(self, cell: Cell) -> None:
        self._new(cell)
        self._constants.append(cell)

    def tensor(self, cell: Cell, tensor: Tensor) -> None:
        if (position := self._positions.get(id(tensor))) is not None:
            self._arguments[self._new(cell)] = position
            return
        if id(tensor) in self._pins:
            self.obstacle = "reads from a snapshot that it opened before an effect"
        if isinstance(tensor._node, Leaf):
            self.leaves[tensor._node] = tensor._node.frozen
        self._spans[-1][0].append((self._slot(cell), tensor))
        self._marks.append(id(tensor))

    def lookup(self, table: Table, padding: int | None, indices: Cell, rows: Cell) -> None:
        self.leaves[table._node] = table._node.frozen
        (number,) = self._numbers([indices])
        read = TableRead(table, table.shape, padding, number, self._slot(rows))
        self._add(Segment(lookups=[read]), (id(table), number))

    def read(
        self, source: Callable[[], Sequence[Array]], cells: Sequence[Cell], draws: bool
    ) -> None:
        self.has_draws |= draws
        self._add(Segment(reads=[(source, list(map(self._slot, cells)))]), len(cells))

    def plan(self, plan: CompiledGraph, inputs: Sequence[Cell], outputs: Sequence[Cell]) -> None:
        self._compute(plan, plan.has_varying_shapes, inputs, outputs)

    def at_once(self, graph: Graph, inputs: Sequence[Cell], outputs: Sequence[Cell]) -> None:
        """Note an operation that ran at once. Its Graph is compiled only for a replay."""
        self._compute(graph, has_varying_shapes(graph), inputs, outputs)
        if not graph.calls_users:
            self._read_in_place.update(cell.number for cell in inputs)

    def _compute(
        self, plan: Any, varies: bool, inputs: Sequence[Cell], outputs: Sequence[Cell]
    ) -> None:
        if varies and (self.has_effects or self.has_draws):
            self.obstacle = "has a shape that depends on values, after an effect or a draw"
        given, made = self._numbers(inputs), list(map(self._new, outputs))
        self._add(Segment(plan=plan, inputs=given, outputs=made), plan)

    def effect(
        self,
        action: Callable[..., object],
        operands: Sequence[object],
        pins: Mapping[int, object] | None,
    ) -> None:
        leaving = self._numbers([x for x in operands if type(x) is Cell])
        effect = Effect(action, [Var if type(x) is Cell else x for x in operands])
        self._add(Segment(leaving=leaving, effect=effect), None)
        self._spans.append(([], []))
        self.has_effects = True
        self._pins = {} if pins is None or pins is self._outer_pins else pins

    def results(self, outline: Any, cells: Sequence[Cell]) -> None:
        numbers = self._numbers(cells)
        segments = [segment for _, own in self._spans for segment in own]
        private = {k for x in segments for k in x.outputs} - {
            k for x in segments for k in x.leaving
        }
        shared = [k for k, x in enumerate(numbers) if x not in private or x in numbers[:k]]
        if shared:  # The caller gets new arrays.
            variables = [Var(cells[k].shape, cells[k].dtype) for k in shared]
            copies = Segment(
                plan=Graph(variables, [], variables), inputs=[numbers[k] for k in shared]
            )
            for k in shared:
                copies.outputs.append(number := self._new())
                numbers[k] = number
            self._add(copies, None)
        self._add(Segment(leaving=numbers), None)
        self._end(outline, [not cell.shape for cell in cells])

    def results_with_graph(
        self,
        outline: Any,
        graph: Graph,
        inputs: Sequence[Cell],
        live: Sequence[bool],
        prepares: bool,
    ) -> None:
        if has_varying_shapes(graph) and (self.has_effects or self.has_draws):
            self.obstacle = "has a shape that depends on values, after an effect or a draw"
        self._add(Segment(leaving=self._numbers(inputs)), graph)
        self._ending = Ending(graph, live, prepares)
        self._end(
            outline, [not (y.shape or kept) for y, kept in zip(graph.outputs, live, strict=False)]
        )

    def _end(self, outline: Any, scalars: Sequence[bool]) -> None:
        leaves: list[Any] = []
        structure = containers.flatten(outline, leaves)
        places = [k for k, x in enumerate(leaves) if type(x) is ResultPosition]
        constants = [None if type(x) is ResultPosition else x for x in leaves]
        if other := [x for x in constants if not isinstance(x, _IMMUTABLE)]:
            self.obstacle = f"returns a {type(other[0]).__name__}"
        self._result = Result(
            structure, constants, places, [k for k, x in zip(places, scalars, strict=True) if x]
        )
        self._marks.append((structure, key_of(constants)))

    def take_from_arguments(self, constants: Mapping[int, int], leaves: Mapping[int, int]) -> None:
        """Take these constants and leaves of the result from these positions of the arguments."""
        assert self._result is not None
        self._arguments |= constants
        self._constants = [cell for cell in self._constants if cell.number not in constants]
        given = enumerate(self._result.constants)
        self._result = self._result._replace(
            constants=[ArgumentPosition(leaves[k]) if k in leaves else x for k, x in given]
        )

    @property
    def calls_users(self) -> bool:
        plans = [x.plan for _, segments in self._spans for x in segments if x.plan]
        graphs = [*plans, *([self._ending.graph] if self._ending else [])]
        return any(getattr(x, "graph", x).calls_users for x in graphs)

    @cached_property
    def hooks(self) -> dict[Leaf, tuple[object, ...]]:
        """After the call: the gradient hooks that a replay could run."""
        leaves = self.leaves.items() if self.has_effects else ()
        return {leaf: leaf.hooks for leaf, is_frozen in leaves if not is_frozen}

    def fingerprint(self) -> Hashable:
        """Equal for two calls that did the same, on the same constants."""
        constants = [
            key_of(x.array) if x.value().nbytes < _COMPARED else None for x in self._constants
        ]
        return hash((*self._marks, *constants))

    def is_too_long(self) -> bool:
        return self._count > _MOST_VALUES or self.constant_bytes() > _MOST_CONSTANT_BYTES

    def constant_bytes(self) -> int:
        """The size of the constants that following copies, without those that it reads in place."""
        return sum(x.value().nbytes for x in self._constants if x.number not in self._read_in_place)

    @property
    def ending(self) -> Ending | None:
        return self._ending

    def segments(self) -> list[Segment]:
        ready = {*self._arguments, *(cell.number for cell in self._constants)}
        found: list[Segment] = []
        for tensors, events in self._spans:
            for segment in _at_one_instant(tensors, events, ready):
                if isinstance(segment.plan, Graph):
                    segment.plan = compiled_alone(segment.plan)
                _append(found, segment, self._arguments)
        return found

    def program(self) -> Program:
        assert self._result is not None
        constants = {cell.number: cell.value() for cell in self._constants}
        segments = self.segments()
        return Program(
            self._count, self._arguments, constants, segments, self._result, self._ending
        )


# Of a larger constant, only the guards tell whether it is the same.
_COMPARED = 1 << 20
_MOST_VALUES, _MOST_CONSTANT_BYTES = 100_000, 256 << 20


def _at_one_instant(
    tensors: list[tuple[OutsideValue, Tensor]], events: list[Segment], ready: set[int]
) -> list[Segment]:
    """With all that can be read together in one Segment, after the plans that give its indices."""
    early, later, together = [], [], Segment(tensors=tensors)
    has_lookups = any(event.lookups for event in events)
    for event in events:
        if has_lookups and event.plan and ready.issuperset(event.inputs):
            early.append(event)
            ready.update(event.outputs)
        elif event.lookups and event.lookups[0].indices in ready:
            together.lookups += event.lookups
        else:
            later.append(event)
    ordered = [*early, together, *later]
    ready.update(k for x in ordered for k in (*x.outputs, *(slot.number for slot in x.slots())))
    return ordered


def _append(segments: list[Segment], new: Segment, arguments: Mapping[int, int]) -> None:
    """Append `new`, or merge it into the last Segment if the order of work stays the same."""
    if new.lookups:
        made = [x.indices for x in new.lookups if x.indices not in arguments]
        if made:  # They are what leaves the Segment before.
            _append(segments, Segment(leaving=made), arguments)
        new.lookups = [
            x._replace(is_argument=True, position=arguments[x.indices])
            if x.indices in arguments
            else x._replace(position=made.index(x.indices))
            for x in new.lookups
        ]
    last = segments[-1] if segments else None
    is_ended = last is None or last.effect or last.leaving or new.tensors or new.lookups
    if last is None or is_ended or (last.plan and (new.plan or new.reads)):
        segments.append(new)
        return
    last.reads += new.reads
    last.leaving, last.effect = new.leaving, new.effect
    if new.plan:
        last.plan, last.inputs, last.outputs = new.plan, new.inputs, new.outputs
