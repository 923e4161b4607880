"""Runs a Graph for some members of a batch, when each member has its own predicate."""

from collections.abc import Sequence
from functools import partial
from itertools import starmap
from typing import Any

import numpy as np

from parallel_ad.core.tensor import Value
from parallel_ad.ir.fallible import BASIC, INDEXING, first_index, masks_of, may_raise
from parallel_ad.ir.graph import Graph, Step, Var
from parallel_ad.ir.masked_writes import FEWEST_BYTES, is_same_elements, is_small_write
from parallel_ad.ir.replay import apply_step, replay
from parallel_ad.ir.versions import changed_inputs
from parallel_ad.ops import indexing
from parallel_ad.ops.checks import UnlessFailed
from parallel_ad.ops.logic import Where
from parallel_ad.ops.shapes import Cast
from parallel_ad.transforms.batching import as_batch, batched_among, replay_batched
from parallel_ad.transforms.containers import traced
from parallel_ad.transforms.pullbacks import derive

# Like the BASIC Operations, these never raise if they have no index arrays.
_INDEXING = (indexing.Index, indexing.Assign, indexing.Scatter)


def can_fail(graph: Graph) -> bool:
    """Whether the Graph may raise, or never end, on values meant for another branch."""
    return not all(
        issubclass(step.kind, BASIC)
        or (step.kind in _INDEXING and all(x.is_inexact for x in step.inputs))
        for step in graph.steps
    )


def per_member(mask: Value, like: Value) -> Value:
    return mask.reshape(len(mask), *[1] * (np.ndim(like) - 1))


def confined(graph: Graph, changes: dict[int, int]) -> tuple[Graph, list[int]] | None:
    """The Graph with a flag as its first input, and the outputs that only the flag lets it change.

    `changes` pairs outputs with the inputs of which they are versions. Without the flag it also
    cannot fail. So a batch can run it for all members, and need neither lend them inputs nor
    choose between whole arrays afterwards. None if that is impossible, or no array is large.
    """
    makers, writes, outputs = graph.makers(), set[Var](), []
    for k, j in changes.items():
        var, chain = graph.outputs[k], list[Var]()
        while (step := makers.get(var)) and (is_same_elements(step) or is_small_write(step)):
            chain += step.outputs * (step.kind is indexing.Assign)
            var = step.inputs[0]
        if var is graph.inputs[j] and var.nbytes >= FEWEST_BYTES:
            writes.update(chain)
            outputs.append(k)
    if not outputs or not all(map(_can_be_guarded, graph.steps)):
        return None

    def guarded(flag: Value, step: Step, operands: list[Value]) -> Sequence[Value]:
        if issubclass(step.kind, UnlessFailed):
            operands[1] = operands[1] & flag
        elif step.kind in INDEXING:
            first = first_index(step.kind, step.settings)
            operands[first:] = [Where.apply(flag, index, 0) for index in operands[first:]]
        if step.outputs[0] in writes:
            old = indexing.Index.apply(operands[0], *operands[2:], **step.settings)
            new = Cast.apply(operands[1], dtype=old.dtype)
            operands[1] = Where.apply(flag, new, old)
        return apply_step(step, operands)

    def function(flag: Value, *inputs: Value) -> list[Value]:
        return replay(graph, inputs, partial(guarded, flag))

    return derive(function, [Var((), np.dtype(bool)), *graph.inputs])[0], outputs


def _can_be_guarded(step: Step) -> bool:
    if step.kind in INDEXING:
        return not masks_of(step) and all(x.size for x in (*step.inputs, *step.outputs))
    return issubclass(step.kind, UnlessFailed) or not (step.graphs() or may_raise(step))


def replay_branches_in_turn(
    branches: Sequence[Graph], predicate: Value, inputs: Sequence[Value]
) -> list[Value] | None:
    """A Cond for a batch, if its branches change large arrays in part, and can be `confined`."""
    changes = changed_inputs(branches)
    first, second = (confined(graph, changes) for graph in branches)
    if first is None or second is None or first[1] != second[1]:
        return None
    with np.errstate(all="ignore"):
        taken = replay_batched(first[0], [predicate, *inputs])
        # The members of the second branch still find their own arrays there.
        changed = {changes[k]: taken[k] for k in first[1]}
        others = replay_batched(
            second[0], [~predicate, *(changed.get(j, x) for j, x in enumerate(inputs))]
        )

    def chosen_for_each(k: int, var: Var) -> Value:
        a, b = (as_batch(traced(ys[k]), var, len(predicate)) for ys in (taken, others))
        return b if k in first[1] else Where.apply(per_member(predicate, a), a, b)

    return list(starmap(chosen_for_each, enumerate(branches[0].outputs)))


def replay_masked(graph: Graph, mask: Value, inputs: Sequence[Value]) -> list[Value]:
    """`replay_batched`, right only for the members in `mask`, of which there must be one."""
    if len(mask) and can_fail(graph):
        # The other members get an active member's inputs, so they cannot fail unless it does.
        donor: Any = np.argmax(mask)
        inputs = [
            np.where(per_member(mask, x), x, indexing.getitem(x, (donor[None],)))
            if batched and not x.dtype.hasobject
            else x
            for x, batched in zip(inputs, batched_among(inputs, graph.inputs), strict=True)
        ]
    with np.errstate(all="ignore"):
        return replay_batched(graph, inputs)
