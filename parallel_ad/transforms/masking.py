"""Runs a Graph for some members of a batch, when each member has its own predicate."""

import itertools
from collections.abc import Sequence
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
from parallel_ad.transforms.batching import batched_among, replay_batched
from parallel_ad.transforms.pullbacks import derive

# Like the BASIC Operations, these never raise if they have no index arrays.
_INDEXING = (indexing.Index, indexing.Assign, indexing.Scatter)
_FLAG = Var((), np.dtype(bool))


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
    if not _is_worth_guarding(graph):
        return None
    guarded, _ = derive(lambda flag, *inputs: _guarded(graph, flag, inputs), [_FLAG, *graph.inputs])
    return guarded, [k for k, j in changes.items() if _only_writes_parts(graph, k, j)]


def confined_branches(branches: Sequence[Graph]) -> Graph | None:
    """Like `confined`: a Cond as straight code, which takes its predicate and its other inputs."""
    if not all(map(_is_worth_guarding, branches)):
        return None

    def function(predicate: Value, *inputs: Value) -> list[Value]:
        return _in_turn(branches, predicate, ~predicate, inputs)

    return derive(function, [_FLAG, *branches[0].inputs])[0]


def _is_worth_guarding(graph: Graph) -> bool:
    is_large = any(x.nbytes >= FEWEST_BYTES for x in graph.inputs)
    return is_large and all(map(_can_be_guarded, graph.all_steps()))


def _can_be_guarded(step: Step) -> bool:
    if step.kind in INDEXING:
        return not masks_of(step) and all(x.size for x in (*step.inputs, *step.outputs))
    is_plain = not (step.graphs() or may_raise(step))
    return is_plain or issubclass(step.kind, UnlessFailed) or _is_branch(step)


def _is_branch(step: Step) -> bool:
    return len(step.graphs()) == 2 and "if_true" in step.settings


def _only_writes_parts(graph: Graph, output: int, source: int) -> bool:
    """Whether that output is that large input, apart from small writes."""
    makers, var = graph.makers(), graph.outputs[output]
    while step := makers.get(var):
        if is_same_elements(step) or is_small_write(step):
            var = step.inputs[0]
        elif _is_branch(step) and (k := step.outputs.index(var)) in (
            changes := _confined_changes(step.graphs())
        ):
            var = step.inputs[1 + changes[k]]
        else:
            return False
    return var is graph.inputs[source] and var.nbytes >= FEWEST_BYTES


def _confined_changes(branches: Sequence[Graph]) -> dict[int, int]:
    pairs = changed_inputs(branches).items()
    return {k: j for k, j in pairs if all(_only_writes_parts(x, k, j) for x in branches)}


def _guarded(graph: Graph, flag: Value, inputs: Sequence[Value]) -> list[Value]:
    def interpret(step: Step, operands: list[Value]) -> Sequence[Value]:
        if _is_branch(step):
            predicate, *others = operands
            return _in_turn(step.graphs(), flag & predicate, flag & ~predicate, others)
        if issubclass(step.kind, UnlessFailed):
            operands[1] = operands[1] & flag
        elif step.kind in INDEXING:
            first = first_index(step.kind, step.settings)
            operands[first:] = [Where.apply(flag, index, 0) for index in operands[first:]]
        if is_small_write(step):
            old = indexing.Index.apply(operands[0], *operands[2:], **step.settings)
            new = Cast.apply(operands[1], dtype=old.dtype)
            operands[1] = Where.apply(flag, new, old)
        return apply_step(step, operands)

    return replay(graph, inputs, interpret)


def _in_turn(
    branches: Sequence[Graph], first: Value, second: Value, inputs: Sequence[Value]
) -> list[Value]:
    """Both branches, each under its flag. The second finds its arrays unchanged by the first."""
    changes, taken = _confined_changes(branches), _guarded(branches[0], first, inputs)
    changed = {j: taken[k] for k, j in changes.items()}
    others = _guarded(branches[1], second, [changed.get(j, x) for j, x in enumerate(inputs)])
    passed = [dict(zip(x.inputs, range(len(inputs)), strict=True)) for x in branches]

    def result(k: int, a: Var, b: Var) -> Value:
        if a in passed[0] and passed[0][a] == passed[1].get(b):
            return inputs[passed[0][a]]
        return others[k] if k in changes else Where.apply(first, taken[k], others[k])

    return list(map(result, itertools.count(), branches[0].outputs, branches[1].outputs))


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
