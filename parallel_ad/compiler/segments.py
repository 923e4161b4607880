"""A traced function is a list of pure segments, with an effect between each and the next."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from parallel_ad.arrays import Array
from parallel_ad.compiler.stages import Piece
from parallel_ad.errors import TraceError
from parallel_ad.graph.effects import read_together
from parallel_ad.graph.tensor import Tensor
from parallel_ad.ir.graph import Graph, Literal, Step, Var
from parallel_ad.ir.simplify import drop_dead_work

#: A closed-over Tensor, or the position of one among the call's arguments.
Source = Tensor | int


class Effect(NamedTuple):
    """`action(*sources' Tensors, *operands)`, where `Var` stands for the next array that leaves."""

    action: Callable[..., object]
    operands: Sequence[Any]
    sources: Sequence[Source] = ()

    def take(self, arrays: Sequence[Array], arguments: Sequence[Any]) -> None:
        tensors = [arguments[x] if type(x) is int else x for x in self.sources]
        if len(arrays) < len(self.operands):
            remaining = iter(arrays)
            arrays = [next(remaining) if x is Var else x for x in self.operands]
        self.action(*tensors, *arrays)


@dataclass(eq=False)
class Segment:
    steps: list[Step]
    #: The closed-over Tensors that it reads, all at one instant, and what it reads after them.
    tensors: dict[Var, Tensor] = field(default_factory=dict)
    reads: list[tuple[Callable[[], Sequence[Array]], list[Var]]] = field(default_factory=list)
    #: What its effect takes, or for the last segment, what the function returns.
    leaving: list[Var] = field(default_factory=list)
    effect: Effect | None = None

    def outside_vars(self) -> list[Var]:
        return [*self.tensors, *(var for _, variables in self.reads for var in variables)]

    def read_outside(self) -> list[Array]:
        """The arrays for `outside_vars`."""
        arrays = read_together(list(self.tensors.values())) if self.tensors else []
        for var, array in zip(self.tensors, arrays, strict=True):
            if array.shape != var.shape or array.dtype != var.dtype:
                raise TraceError("A Parameter changed shape or dtype during a call under jit.")
        for source, variables in self.reads:
            pairs = zip(source(), variables, strict=True)
            arrays += [np.asarray(value, var.dtype).reshape(var.shape) for value, var in pairs]
        return arrays


def pieces_of(segments: Sequence[Segment]) -> list[Piece]:
    """Each segment's Graph. Its inputs are whatever it reads that it does not make."""
    pieces, read_later = [], set[Var]()
    for segment in reversed(segments):
        handed_on = [var for step in segment.steps for var in step.outputs if var in read_later]
        graph = drop_dead_work(Graph((), segment.steps, [*segment.leaving, *handed_on]))
        made = {var for step in graph.steps for var in step.outputs}
        read = [*(var for step in graph.steps for var in step.inputs), *graph.outputs]
        inputs = [x for x in dict.fromkeys(read) if x not in made and type(x) is not Literal]
        read_later.update(inputs)
        pieces.append(Piece(Graph(inputs, graph.steps, graph.outputs), handed_on))
    return pieces[::-1]
