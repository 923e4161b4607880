"""Runs a Graph for some members of a batch, when each member has its own predicate."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from parallel_ad.core.tensor import Value
from parallel_ad.ir.fallible import BASIC
from parallel_ad.ir.graph import Graph
from parallel_ad.ops import indexing
from parallel_ad.transforms.batching import batched_among, replay_batched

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
