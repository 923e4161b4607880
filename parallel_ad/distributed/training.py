"""`pad.data_parallel`, over ranks as well as threads."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial, wraps
from types import SimpleNamespace
from typing import Any, Literal

import numpy as np

from parallel_ad.arrays import Array, Value
from parallel_ad.distributed.collectives import (
    broadcast,
    gather,
    layout_of,
    leaves_of,
    mean,
    replace_by_sums,
)
from parallel_ad.distributed.exchange import Exchange, planned_groups
from parallel_ad.distributed.world import World, current_world
from parallel_ad.engine.backward import deliver
from parallel_ad.graph.effects import effect, read
from parallel_ad.graph.node import Leaf
from parallel_ad.graph.randomness import key_stream, next_key
from parallel_ad.graph.sparse_gradient import Gradient
from parallel_ad.graph.tensor import Tensor
from parallel_ad.kernels.memory import recycling
from parallel_ad.optim.groups import listed
from parallel_ad.transforms.batches import split_batch
from parallel_ad.transforms.data_parallel import Sharding
from parallel_ad.transforms.shards import Tally, factors_for
from parallel_ad.transforms.totals import Outlet


def data_parallel(
    loss: Callable[..., Any],
    parameters: Iterable[Tensor],
    shards: int = 1,
    reduction: Literal["mean", "sum"] = "mean",
    *,
    in_axes: Any = 0,
) -> Callable[..., Any]:
    """Make a function that does `loss(*batch).backward()` over all ranks, and returns the loss.

    This first gives every rank rank 0's `parameters`. All ranks then pass the function the same
    batch. Each takes its own samples, along `in_axes` and in `shards` parts as `pad.data_parallel`
    does, and all end up with the gradient of the whole batch. The gradients of the last
    `parameters` travel while those of the first are still being computed.
    """
    world, weights = current_world(), listed(parameters)
    local, pool = Sharding(loss, weights, shards, reduction, in_axes), partial(_pool, world)
    leaves = leaves_of(weights, "data_parallel")
    broadcast(weights)

    @wraps(loss, updated=())
    def sharded(*batch: Any, **settings: Any) -> Value:
        pieces = split_batch(batch, in_axes, world.size)
        key = next_key()  # Drawn on idle ranks too, so that all generators stay alike.
        value: Value = np.zeros(())
        share = pieces[world.rank].share if world.rank < len(pieces) else 0.0
        joint, outlet = _JointPass(world, leaves, share), None
        if world.size > 1:
            effect(joint.begin)
            outlet = Outlet(planned_groups(leaves), joint.receive)
        if world.rank < len(pieces):
            scale = 1 / share if reduction == "sum" else 1.0
            with key_stream(key, world.rank):
                value = local.run(pieces[world.rank].arguments, settings, pool, scale, outlet)
        else:
            pool([], [])
        if world.size > 1:
            effect(joint.end)
        return mean(value.astype(float), share)

    return sharded


class _JointPass:
    """One backward pass of all the ranks, which each commits once it has the sums."""

    def __init__(self, world: World, leaves: Sequence[Leaf], share: float) -> None:
        self._world, self._leaves, self._share = world, leaves, share
        self._shared = set(leaves)

    def begin(self) -> None:
        world, leaves = self._world, self._leaves
        has_earlier = any(leaf.grad is not None for leaf in leaves)
        with world.meeting("backward", layout_of(leaves), has_earlier) as earlier, recycling():
            if earlier.any():  # They may differ by rank. Averaging changes none that do not.
                replace_by_sums(world, leaves, self._share)
            self._exchange = Exchange(world, leaves, self._share)
        self._own: dict[Leaf, Gradient] = {}

    def receive(self, gradients: Mapping[Leaf, Gradient | None]) -> None:
        self._exchange.offer({x: grad for x, grad in gradients.items() if x in self._shared})
        for leaf, gradient in gradients.items():
            if gradient is not None and leaf not in self._shared:
                self._own[leaf] = gradient

    def end(self) -> None:
        exchange, own = self._exchange, self._own
        del self._exchange, self._own  # A trace keeps this object.
        with self._world.meeting("the end of backward"), recycling():
            sums = exchange.finish()
        deliver(sums | own)


def _pool(world: World, tallies: Sequence[Tally], divisors: Sequence[Value]) -> Value:
    """The factors of this rank's means, among those of the shards of all ranks."""
    latest = SimpleNamespace(factors=np.ones(len(divisors)))

    def exchange(*mine: Array) -> None:
        ranks = gather(world, "data_parallel", [tallies, mine])
        if mine:
            factors = factors_for(
                *(divisor for _, theirs in ranks for divisor in theirs),
                tallies=[Tally(*tally) for theirs, _ in ranks for tally in theirs],
            )
            start = sum(len(theirs) for _, theirs in ranks[: world.rank])
            latest.factors = factors[start : start + len(mine)]

    effect(exchange, *divisors)
    return read(lambda: latest.factors) if divisors else None
