"""A compiled loss in shards: its Graph becomes one that holds all the shards of this process."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from parallel_ad.arrays import Value
from parallel_ad.compiler.calls import CompiledCall, call_compiled
from parallel_ad.graph.operation import Operation
from parallel_ad.graph.pieces import Cut, first_part, in_parts, whole
from parallel_ad.graph.tensor import Tensor
from parallel_ad.ir.graph import Graph, Settings, Var
from parallel_ad.sharding.loops import part_of, replay_in_shards
from parallel_ad.sharding.partition import Partition
from parallel_ad.sharding.shards import Shards
from parallel_ad.transforms.pullbacks import derive


class _Input(NamedTuple):
    """What the caller's Partition knows of it."""

    cut: Cut | None
    known_cut: Cut | None
    may_hold_samples: bool
    has_graph: bool


class LossPartition(Partition):
    """It also sees into compiled functions."""

    def placed(self, kind: type[Operation], inputs: Sequence[Value], settings: Settings) -> Value:
        if kind is not CompiledCall:
            return super().placed(kind, inputs, settings)
        shards, graph = self.shards, settings["graph"]
        inputs = [
            x if shards.cut_of(x) and var.sample is None else whole(x)
            for x, var in zip(inputs, graph.inputs, strict=True)
        ]
        known = tuple([self._described(x) for x in inputs])
        key = "sharded", known, shards.samples, shards.runs, shards.add_others
        sharded, cuts = graph.derived(key, lambda: _in_shards(graph, known, shards))
        results = iter(call_compiled(sharded, [*in_parts(inputs)[0], *_tokens(shards)]))
        outputs = _together(results, cuts, shards)
        shards.token = next(results, shards.token)
        return tuple(outputs)

    def _described(self, x: Value) -> _Input:
        first = first_part(x)
        has_graph = isinstance(first, Tensor) and first._node is not None
        return _Input(self.shards.cut_of(x), self.known_cut(x), self.may_hold_samples(x), has_graph)


def _tokens(shards: Shards) -> list[Value]:
    return [shards.token] if shards.add_others else []


def _together(parts: Iterator[Value], cuts: Sequence[Cut | None], shards: Shards) -> list[Value]:
    return [
        shards.sharded([next(parts) for _ in shards.runs], cut) if cut else next(parts)
        for cut in cuts
    ]


def _in_shards(
    graph: Graph, known: Sequence[_Input], outer: Shards
) -> tuple[Graph, list[Cut | None]]:
    """A Graph from the parts of the inputs to those of the outputs, and the outputs' cuts."""
    cuts: list[Cut | None] = []

    def function(*parts: Value) -> list[Value]:
        shards, rest = Shards(outer.samples, outer.runs, outer.add_others), iter(parts)
        values = _together(rest, [x.cut for x in known], shards)
        shards.token = next(rest, shards.token)
        pairs = [(v if x.has_graph else v.detach(), x) for v, x in zip(values, known, strict=True)]
        partition = Partition(shards, [(v, x.known_cut) for v, x in pairs if x.known_cut])
        partition.note_no_samples(tuple([v for v, x in pairs if not x.may_hold_samples]))
        outputs = replay_in_shards(graph, [v for v, _ in pairs], partition)
        cuts.extend(map(shards.cut_of, outputs))
        return [*in_parts(outputs)[0], *_tokens(shards)]

    variables = [
        part_of(var, x.cut, run)
        for var, x in zip(graph.inputs, known, strict=True)
        for run in (outer.runs if x.cut else outer.runs[:1])
    ]
    made, _ = derive(function, [*variables, *(Var((), np.dtype(float)) for _ in _tokens(outer))])
    return made, cuts
