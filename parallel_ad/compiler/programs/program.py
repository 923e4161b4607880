"""A whole call without its Python: segments that read, run a plan, and take an effect."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from parallel_ad import trees
from parallel_ad.arrays import Array, DType, Shape, packed
from parallel_ad.compiler.programs.calls import call_compiled
from parallel_ad.compiler.programs.containers import SharedDataclass, replaced
from parallel_ad.core.mode import changed_mode, current_mode
from parallel_ad.core.node import Node
from parallel_ad.core.tensor import Tensor, Value, visible_data, wrap
from parallel_ad.errors import TraceError
from parallel_ad.ir.graph import Graph, Var
from parallel_ad.kernels.memory import recycling
from parallel_ad.ops.sparse_lookup import as_rows, joined_to
from parallel_ad.runtime.engine import current_scheduler
from parallel_ad.stand_ins.instances import is_instance
from parallel_ad.state.effects import read_together
from parallel_ad.state.tables import Table


class OutsideValue(NamedTuple):
    """A value that is read from outside."""

    number: int
    shape: Shape
    dtype: DType


class Effect(NamedTuple):
    """`action(*operands)`, where `Var` stands for the next array that leaves the segment."""

    action: Callable[..., object]
    operands: Sequence[Any]

    def take(self, arrays: Sequence[Array], _arguments: object = None) -> None:
        if len(arrays) < len(self.operands):
            remaining = iter(arrays)
            arrays = [next(remaining) if x is Var else x for x in self.operands]
        self.action(*arrays)


class TableRead(NamedTuple):
    """A sparse lookup. It comes before its segment's plan, which so never holds the table."""

    table: Table
    table_shape: Shape
    padding: int | None
    indices: int
    rows: OutsideValue
    #: Where its indices are: among the call's arguments, or else among what left the last segment.
    is_argument: bool = False
    position: int = 0


@dataclass(eq=False)
class Segment:
    #: The Tensors and the rows that it reads, all at one instant, and later reads.
    tensors: list[tuple[OutsideValue, Tensor]] = field(default_factory=list)
    lookups: list[TableRead] = field(default_factory=list)
    reads: list[tuple[Callable[[], Sequence[Array]], list[OutsideValue]]] = field(
        default_factory=list
    )
    #: A CompiledGraph, if it computes anything.
    plan: Any = None
    inputs: list[int] = field(default_factory=list)
    outputs: list[int] = field(default_factory=list)
    #: What its effect takes. With none: the next segment's indices, or what the function returns.
    leaving: list[int] = field(default_factory=list)
    effect: Effect | None = None

    def slots(self) -> list[OutsideValue]:
        read = [slot for _, slots in self.reads for slot in slots]
        return [*(slot for slot, _ in self.tensors), *(x.rows for x in self.lookups), *read]

    def indices(self, arguments: Sequence[Value], left: Sequence[Array]) -> list[Array]:
        return [as_rows((arguments if x.is_argument else left)[x.position]) for x in self.lookups]

    def read_outside(self, arguments: Sequence[Value], left: Sequence[Array]) -> list[Array]:
        """The arrays for its `slots`, given what left the segment before."""
        tensors, tables = [x for _, x in self.tensors], [x.table for x in self.lookups]
        indices = self.indices(arguments, left)
        arrays = read_together(tensors, tables, indices) if tensors or tables else []
        for slot, array in zip(self.slots(), arrays, strict=False):
            if array.shape != slot.shape or array.dtype != slot.dtype:
                raise TraceError("A Parameter changed shape or dtype during a call under jit.")
        for source, slots in self.reads:
            pairs = zip(source(), slots, strict=True)
            arrays += [np.array(value, slot.dtype).reshape(slot.shape) for value, slot in pairs]
        return arrays


class ArgumentPosition(int):
    """Among a Result's constants, the position of a value that comes with the arguments."""

    def _key(self) -> int:
        return int(self)


def taking_arguments(outline: Any, arguments: Sequence[Any]) -> Any:
    """With its position in place of each dataclass or function that is one of the arguments."""
    positions = {
        id(x): k
        for k, x in enumerate(arguments)
        if is_instance(x) or (callable(x) and not isinstance(x, type | np.ufunc))
    }

    def taken(leaf: Any) -> Any:
        found = positions.get(id(leaf.instance if type(leaf) is SharedDataclass else leaf))
        return leaf if found is None else ArgumentPosition(found)

    return replaced(outline, taken) if positions else outline


def with_arguments(result: Any, arguments: Sequence[Value]) -> Any:
    return replaced(result, lambda x: arguments[x] if type(x) is ArgumentPosition else x)


class Result(NamedTuple):
    """What a function returns: its leaves with None for each array, and the places of those."""

    structure: trees.Structure
    constants: Sequence[Any]
    places: Sequence[int]
    #: The places of the arrays that become NumPy's scalars.
    scalars: Sequence[int]


class Ending(NamedTuple):
    """For results with a graph: one Operation, whose inputs are what leaves the last segment."""

    graph: Graph
    live: Sequence[bool]
    prepares: bool


def array_of(argument: Value) -> Array:
    return packed(visible_data(argument) if isinstance(argument, Tensor) else np.asarray(argument))


@dataclass(eq=False)
class Program:
    count: int
    #: By their numbers: the positions of the arguments, and the values that never change.
    arguments: Mapping[int, int]
    constants: Mapping[int, Array]
    segments: Sequence[Segment]
    result: Result
    ending: Ending | None = None
    #: `run` in C, if it can be.
    native: Any = None

    def __post_init__(self) -> None:
        #: For each segment, the values that no later one needs.
        self.dying: list[list[int]] = []
        later = set(self.constants)
        for x in reversed(self.segments):
            used = {*(slot.number for slot in x.slots()), *x.inputs, *x.outputs, *x.leaving}
            self.dying.insert(0, list(used - later))
            later |= used
        self.returns_arguments = ArgumentPosition in map(type, self.result.constants)

    def run(self, arguments: list[Value]) -> Any:
        result = self._run(arguments)
        return with_arguments(result, arguments) if self.returns_arguments else result

    def _run(self, arguments: list[Value]) -> Any:
        mode = current_mode()
        if self.native and mode.watcher is None:
            return self.native(arguments, bool(mode.pinned))
        with recycling():
            outputs = current_scheduler().with_permit(partial(self._outputs, arguments))
        leaves = list(self.result.constants)
        for place, output in zip(self.result.places, outputs, strict=False):
            leaves[place] = output[()] if place in self.result.scalars else output
        return trees.unflatten(self.result.structure, leaves)

    def _outputs(self, arguments: Sequence[Value]) -> Sequence[Value]:
        values = {k: array_of(arguments[position]) for k, position in self.arguments.items()}
        values |= self.constants
        nodes: dict[int, Node | None] = {}
        left: list[Array] = []
        for segment, dying in zip(self.segments, self.dying, strict=True):
            slots = segment.slots()
            arrays = segment.read_outside(arguments, left) if slots else []
            values.update(zip([slot.number for slot in slots], arrays, strict=True))
            if self.ending is not None:
                nodes |= {slot.number: tensor._node for slot, tensor in segment.tensors}
                for x, rows in zip(segment.lookups, segment.indices(arguments, left), strict=True):
                    taken = joined_to(x.table, rows, values[x.rows.number], x.padding)
                    nodes[x.rows.number] = taken._node
            if segment.plan is not None:
                arrays = segment.plan.run([values[k] for k in segment.inputs])
                values.update(zip(segment.outputs, arrays, strict=False))
            left = [values[k] for k in segment.leaving]
            del arrays
            for number in dying:
                del values[number]
            if segment.effect is not None:
                segment.effect.take(left)
                left = []
        if self.ending is None:
            return left
        nodes |= {k: getattr(arguments[x], "_node", None) for k, x in self.arguments.items()}
        inputs = list(map(wrap, left, map(nodes.get, self.segments[-1].leaving)))
        with changed_mode(pinned=None):
            results = call_compiled(self.ending.graph, inputs, self.ending.prepares)
        return [y if kept else y._data for y, kept in zip(results, self.ending.live, strict=False)]
