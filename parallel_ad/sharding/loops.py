"""The rules of operations that hold Graphs, such as loops: each shard gets Graphs of its own."""

from collections.abc import Sequence
from typing import NamedTuple

from parallel_ad.core.mode import changed_mode
from parallel_ad.core.tensor import Tensor, Value
from parallel_ad.ir.graph import Graph, Step, Var, split
from parallel_ad.ir.replay import Detach, apply_step, replay
from parallel_ad.sharding.partition import Partition
from parallel_ad.sharding.rules import Lead, Placement, rule
from parallel_ad.sharding.shards import Shards
from parallel_ad.stand_ins.pieces import Cut, Sharded, whole
from parallel_ad.transforms.checkpoint import Recompute
from parallel_ad.transforms.cond import Cond
from parallel_ad.transforms.loops import Loop
from parallel_ad.transforms.pullbacks import derive

Cuts = tuple[Cut | None, ...]


class _MixesSamples(Exception):
    """A shard cannot run this Graph alone."""


def _replay_in_shards(graph: Graph, inputs: Sequence[Value], partition: Partition) -> list[Value]:
    def interpret(step: Step, operands: list[Value]) -> Sequence[Value]:
        # A boolean index decides shapes, and its values were recorded only for the whole batch.
        if any(var.sample is not None for var in step.outputs):
            return apply_step(step, list(map(whole, operands)))
        if step.kind is Detach or Sharded not in map(type, operands):
            return apply_step(step, operands)
        results = step.kind.apply(*operands, **step.settings)
        return results if isinstance(results, tuple) else (results,)

    with changed_mode(partition=partition):
        return replay(graph, inputs, interpret)


def _refuse(own: Value, token: Value) -> Sequence[Tensor]:
    raise _MixesSamples


class _CutGraph(NamedTuple):
    """A Graph with the cuts of its inputs. Its first outputs can be `forced` to have given cuts."""

    graph: Graph
    cuts: Cuts
    samples: int

    def outputs(self, forced: Cuts = ()) -> Cuts | None:
        """The cuts of its outputs, or None if it mixes samples."""
        local = self._local(range(1), forced)
        return local and local[1]

    def graph_for(self, run: range, forced: Cuts) -> Graph:
        local = self._local(run, forced)
        assert local is not None  # Whether samples mix does not depend on which they are.
        return local[0]

    def _local(self, run: range, forced: Cuts) -> tuple[Graph, Cuts] | None:
        """The Graph for one shard and the cuts of its outputs, if it needs no other shard."""
        graph, cuts, samples = self
        found: list[Cut | None] = []

        def function(*parts: Tensor) -> list[Value]:
            shards = Shards(samples, [run], _refuse)
            pairs = zip(parts, cuts, strict=True)
            inputs = [shards.sharded([x], cut) if cut else x for x, cut in pairs]
            outputs = _replay_in_shards(graph, inputs, Partition(shards, None))
            wanted = [*forced, *[None] * (len(outputs) - len(forced))]
            found.extend(cut or shards.cut_of(y) for y, cut in zip(outputs, wanted, strict=True))
            return [shards.parts(y, cut)[0] for y, cut in zip(outputs, found, strict=True)]

        def make() -> tuple[Graph, Cuts] | None:
            pairs = list(zip(graph.inputs, cuts, strict=True))
            if any(cut and var.sample is not None for var, cut in pairs):
                return None
            parts = [Var(cut.shape(x.shape, len(run)), x.dtype) if cut else x for x, cut in pairs]
            try:
                made, _ = derive(function, parts)
            except _MixesSamples:
                return None
            return made, tuple(found)

        return graph.derived(("local", cuts, forced, samples, run), make)


def _known_cuts(inputs: Sequence[Value], lead: Lead) -> list[Cut | None]:
    """The cuts of the inputs in the lead's shards. Others go in whole, for the body to cut."""
    owner = x.pieces.owner if type(x := inputs[lead.position]) is Sharded else None
    cuts = [
        x.pieces.cut if type(x) is Sharded and x.pieces.owner is owner else None for x in inputs
    ]
    cuts[lead.position] = lead.cut
    return cuts


def _moved(cuts: Sequence[Cut | None], step: int) -> list[Cut | None]:
    return [cut and cut.along(cut.axis + step) for cut in cuts]


@rule(Loop)
def _loop(op: Loop, inputs: Sequence[Value], lead: Lead) -> Placement | None:
    constants, carries, sequences = op.parts(_known_cuts(inputs, lead))
    if any(cut and cut.axis == 0 for cut in sequences):
        return None
    while True:  # A carry has samples once a step has put some into it.
        body = _CutGraph(op.body, (*constants, *carries, *_moved(sequences, -1)), lead.samples)
        if (outputs := body.outputs(forced := tuple(carries))) is None:
            return None
        carries, ys = split(outputs, op.carries)
        if tuple(carries) == forced:
            break
    # What follows the stacks is the count of a While, which is the same in every shard.
    results = [*carries, *_moved(ys, 1), *[None] * (len(op.results()) - len(outputs))]
    given = [*constants, *carries, *sequences]
    return Placement(given, results, lambda run: {"body": body.graph_for(run, forced)})


@rule(Cond)
def _cond(op: Cond, inputs: Sequence[Value], lead: Lead) -> Placement | None:
    cuts = _known_cuts(inputs, lead)
    first, second = (_CutGraph(graph, tuple(cuts[1:]), lead.samples) for graph in op.branches)
    if (some := first.outputs()) is None or (forced := second.outputs(some)) is None:
        return None
    if first.outputs(forced) is None:
        return None

    def branches(run: range) -> dict[str, Graph]:
        return {"if_true": first.graph_for(run, forced), "if_false": second.graph_for(run, forced)}

    return Placement(cuts, list(forced), branches)


@rule(Recompute)
def _recompute(op: Recompute, inputs: Sequence[Value], lead: Lead) -> Placement | None:
    if type(inputs[lead.position]) is not Sharded:
        return None  # Its results are computed already, so cutting now would save nothing.
    cuts, results = split(_known_cuts(inputs, lead), len(op.graph.inputs))
    body, forced = _CutGraph(op.graph, tuple(cuts), lead.samples), tuple(results)
    if (outputs := body.outputs(forced)) is None:
        return None
    given = [*cuts, *outputs]
    return Placement(given, list(outputs), lambda run: {"graph": body.graph_for(run, forced)})
