"""A traced function is a list of pure segments, with an effect between each and the next."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from parallel_ad.arrays import Array, Value
from parallel_ad.compiler.graph_passes import optimized
from parallel_ad.compiler.graph_passes.fuse_activations import Normalized, fuse_activations
from parallel_ad.compiler.stages import Piece
from parallel_ad.errors import TraceError
from parallel_ad.graph.effects import read_together
from parallel_ad.graph.tables import Table
from parallel_ad.graph.tensor import Tensor
from parallel_ad.ir.graph import Graph, Literal, Step, Var
from parallel_ad.ir.simplify import drop_dead_work
from parallel_ad.ops.sparse_lookup import as_rows

#: A closed-over Tensor, or the position of one among the call's arguments.
Source = Tensor | int


class Effect(NamedTuple):
    """`action(*sources' Tensors, *operands)`, where `Var` stands for the next array that leaves."""

    action: Callable[..., object]
    operands: Sequence[Value]
    sources: Sequence[Source] = ()

    def take(self, arrays: Sequence[Array], arguments: Sequence[Value]) -> None:
        tensors = [arguments[x] if type(x) is int else x for x in self.sources]
        if len(arrays) < len(self.operands):
            remaining = iter(arrays)
            arrays = [next(remaining) if x is Var else x for x in self.operands]
        self.action(*tensors, *arrays)


class TableRead(NamedTuple):
    """A sparse lookup. It comes before its segment's plan, which so never holds the table."""

    table: Table
    padding: int | None
    #: Where its indices are: among the call's arguments, or else among what left the last segment.
    is_argument: bool
    position: int


@dataclass(eq=False)
class Segment:
    steps: list[Step]
    #: The closed-over Tensors and the rows that it reads, all at one instant, and later reads.
    tensors: dict[Var, Tensor] = field(default_factory=dict)
    lookups: dict[Var, TableRead] = field(default_factory=dict)
    reads: list[tuple[Callable[[], Sequence[Array]], list[Var]]] = field(default_factory=list)
    #: What its effect takes. With none: the next segment's indices, or what the function returns.
    leaving: list[Var] = field(default_factory=list)
    effect: Effect | None = None

    def outside_vars(self) -> list[Var]:
        read = (var for _, variables in self.reads for var in variables)
        return [*self.tensors, *self.lookups, *read]

    def indices(self, arguments: Sequence[Value], left: Sequence[Value]) -> list[Array]:
        """For each lookup, given what left the segment before this one."""
        return [
            as_rows((arguments if lookup.is_argument else left)[lookup.position])
            for lookup in self.lookups.values()
        ]

    def read_outside(self, indices: Sequence[Array]) -> list[Array]:
        """The arrays for `outside_vars`."""
        tensors, tables = list(self.tensors.values()), [x.table for x in self.lookups.values()]
        arrays = read_together(tensors, tables, indices) if tensors or tables else []
        for var, array in zip((*self.tensors, *self.lookups), arrays, strict=True):
            if array.shape != var.shape or array.dtype != var.dtype:
                raise TraceError("A Parameter changed shape or dtype during a call under jit.")
        for source, variables in self.reads:
            pairs = zip(source(), variables, strict=True)
            arrays += [np.asarray(value, var.dtype).reshape(var.shape) for value, var in pairs]
        return arrays


def pieces_of(graphs: Sequence[Graph]) -> list[Piece]:
    """For Graphs that run in turn. A Piece's inputs are whatever it reads that it does not make."""
    pieces, read_later = [], set[Var]()
    for own in reversed(graphs):
        handed_on = [var for step in own.steps for var in step.outputs if var in read_later]
        graph = drop_dead_work(Graph((), own.steps, [*own.outputs, *handed_on]))
        made = {var for step in graph.steps for var in step.outputs}
        read = [*(var for step in graph.steps for var in step.inputs), *graph.outputs]
        inputs = [x for x in dict.fromkeys(read) if x not in made and type(x) is not Literal]
        read_later.update(inputs)
        pieces.append(Piece(Graph(inputs, graph.steps, graph.outputs), handed_on))
    return pieces[::-1]


def optimized_pieces(pieces: Sequence[Piece]) -> list[Piece]:
    """Batch normalisation has an effect, so that its gradient is in a later piece."""
    sources: dict[Var, Normalized] = {}
    graphs = [x.giving(x.outputs[: len(x.outputs) - len(handed_on)]) for x, handed_on in pieces]
    fused = [fuse_activations(graph, sources) for graph in graphs]
    if sources:  # Then other values may have to be handed on.
        pieces = pieces_of(fused)
    return [piece._replace(graph=optimized(piece.graph)) for piece in pieces]
