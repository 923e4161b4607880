"""What layers and losses tell the shard of `data_parallel` that they run in.

Shards are weighted by their samples, which is wrong for a mean over something else, such as the
labels that are not ignored. So each such mean reports its divisor. Once every shard's forward has
ended, each mean is scaled to its share of all the divisors. The rest of the loss, such as a
regulariser, keeps its weight.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from parallel_ad.arrays import Array, Shape, Value
from parallel_ad.engine.backward import run_pass
from parallel_ad.engine.traversal import Traversal
from parallel_ad.graph.effects import effect, guard, read
from parallel_ad.graph.mode import current_mode
from parallel_ad.graph.node import Node
from parallel_ad.graph.tensor import Tensor, alias
from parallel_ad.ir.transcript import Transcript
from parallel_ad.threads.context import context_variable
from parallel_ad.transforms.batches import Piece

Update = Callable[[], object]


class Tally(NamedTuple):
    """What can be said of a shard's means from shapes alone."""

    samples: int
    sizes: tuple[int, ...]  # How many labels each mean has.
    narrow: bool  # Whether each of them could be over one sample of several.


class _Mean(NamedTuple):
    labels: Shape
    divisor: Value
    value: Tensor | None  # None if `jit` or `checkpoint` keeps it out of the shard's graph.


class Shard:
    """One piece of a batch, and what its loss has reported."""

    def __init__(self, piece: Piece, averaged: bool) -> None:
        self.piece, self.averaged, self.mode = piece, averaged, current_mode()
        self.updates: list[Update] = []
        self.means: list[_Mean] = []
        self._factors: Sequence[float] = ()

    def tally(self) -> Tally:
        samples, shapes = self.piece.samples, [mean.labels for mean in self.means]
        sizes = tuple(map(math.prod, shapes))
        widest = max((x.size for x, _ in self.piece.cuts if x.dtype.kind in "iu"), default=0)
        narrow = (
            samples > 1
            and len(shapes) % samples == 0
            and all(shape[:1] != (samples,) for shape in shapes)
            and max(sizes, default=0) * samples <= widest
        )
        return Tally(samples, sizes, narrow)

    def rescaled(self, loss: Tensor, factors: Value, forward: Callable[[], Value]) -> Value:
        """`loss`, as it would be had each of its means been multiplied by its factor."""
        if not isinstance(factors, Tensor) and (factors == 1).all():
            return loss
        values = [mean.value for mean in self.means if mean.value is not None]
        nodes = {value._node for value in values if value._node is not None}
        tail = _above(nodes, loss._node)
        if self.mode.tracer is None and (len(values) < len(self.means) or any(map(_opaque, tail))):
            # The means can then be scaled only as they are computed.
            self.updates, self.means, self._factors = [], [], factors.tolist()
            return forward()
        slopes = _slopes(loss, tail)
        for index, value in enumerate(values):
            if (slope := slopes.get(value._node)) is not None:
                # The slope has a graph, since it may be learnt. An infinite loss stays as it is.
                finite = np.where(np.isfinite(value), value, 0)
                excess = (factors[index] - 1).astype(value.dtype) * finite
                loss = loss + (slope * excess).astype(loss.dtype)
        return loss

    def latest_factor(self) -> float:
        """For the mean reported last. It is 1 unless the forward is running for the second time."""
        count = len(self.means)
        return self._factors[count - 1] if 0 < count <= len(self._factors) else 1.0


current_shard: ContextVar[Shard | None] = context_variable("shard", default=None)


def pooled(mean: Value, labels: Shape, divisor: Callable[[], Value]) -> Value:
    """`mean`, which is a sum over labels of that shape divided by `divisor()`, or by 1 for 0."""
    has_graph = isinstance(mean, Tensor) and mean._node is not None
    if not (has_graph and _in_shard(lambda shard: shard.averaged)):
        return mean
    shard, mode = _shard(), current_mode()
    maybe_checkpointed = mode.tracer is None and mode.watcher is not shard.mode.watcher
    if mode.tracer is shard.mode.tracer and not maybe_checkpointed:
        if isinstance(mode.watcher, Transcript) and mode.watcher is not shard.mode.watcher:
            mode.watcher.note_seen_into()  # A trace cannot run the forward a second time.
        shard.means.append(_Mean(labels, divisor(), alias(mean)))
        return mean if (factor := shard.latest_factor()) == 1 else mean * factor
    # The shard is looked up anew at each replay, since one trace serves them all.
    effect(lambda total: _shard().means.append(_Mean(labels, float(total), None)), divisor())
    dtype = mean.dtype
    return mean * read(lambda: dtype.type(_shard().latest_factor()))


def _in_shard(test: Callable[[Shard], bool]) -> bool:
    """Whether this runs in a shard that passes the test."""

    def holds() -> bool:
        return (shard := current_shard.get()) is not None and test(shard)

    # A shard that was made in this trace is part of it, and is not there when guards are checked.
    shard = current_shard.get()
    return holds() if shard and shard.mode.tracer is current_mode().tracer else guard(holds)


def check_steps_are_whole(layer: str, x: Value) -> None:
    """For a layer whose input is (steps, batch, features): raise if a shard has cut the steps."""
    if not _in_shard(lambda shard: shard.piece.share < 1):
        return
    cuts = _shard().piece.cuts
    if any(axis == 1 for _, axis in cuts):
        return
    # Where both axes are equally long, an array of the same shape may have been transposed.
    lopsided = x.shape[0] != x.shape[1]
    for array, axis in cuts:
        if axis == 0 and (array is x or (lopsided and array.shape[:2] == x.shape[:2])):
            raise ValueError(
                f"{layer} takes (steps, batch, features), but data_parallel has cut its input "
                "along the steps. Give data_parallel each argument's batch axis, as in "
                "in_axes=(1, 0), or give the layer batch_first=True if the batch comes first."
            )


def _shard() -> Shard:
    shard = current_shard.get()
    assert shard is not None
    return shard


def _above(means: set[Node], loss: Node | None) -> set[Node]:
    """The nodes that make the loss out of the means."""
    readers: dict[Node | None, list[Node]] = defaultdict(list)
    for node in Traversal([loss] if loss else [], means).inner:
        for edge in node.edges:
            readers[edge].append(node)
    above: set[Node] = set()
    pending = list(means)
    while pending:
        pending += (found := set(readers[pending.pop()]) - above)
        above |= found
    return above


def _opaque(node: Node) -> bool:
    """A user's operation, or a call with many results, may have no second derivative."""
    return node.dtype.kind == "O" or not node.operation._builtin


def _slopes(loss: Tensor, tail: set[Node]) -> dict[Any, Value]:
    """The derivative of the loss in each input of the tail, from a pass that goes no deeper."""
    if loss._node is None:
        return {}
    ends = {edge for node in tail for edge in node.edges if edge is not None} | {loss._node}
    traversal = Traversal([loss._node], ends - tail)
    return run_pass(traversal, [np.ones(loss.shape, loss.dtype)], True, differentiable=True)


def factors_for(*divisors: Array, tallies: Sequence[Tally]) -> Array:
    """The factor of each mean of each shard, given their divisors in that same order."""
    counted = np.array(divisors, float)
    samples = np.array([tally.samples for tally in tallies])
    means = np.array([len(tally.sizes) for tally in tallies])
    in_proportion = (means * samples[0] == samples * means[0]).all()
    if in_proportion and (np.ptp(samples) or all(tally.narrow for tally in tallies)):
        return np.ones(len(counted))  # Each sample has means of its own, which no cut has divided.
    if np.ptp(means[means > 0]):
        if np.array_equal(counted, [size for tally in tallies for size in tally.sizes]):
            return np.ones(len(counted))
        raise ValueError(
            f"data_parallel: the shards called cross_entropy {means.tolist()} times, so their "
            "means cannot be paired to allow for ignored labels and class weights. Call it as "
            "often in every shard: where every label is ignored, it gives 0."
        )
    table = counted.reshape(-1, means.max())
    parts, totals = (np.where(x == 0, 1, x) for x in (table, table.sum(axis=0)))
    factors: Array = parts * samples.sum() / (totals * samples[means > 0, np.newaxis])
    return factors.ravel()
