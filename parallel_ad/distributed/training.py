"""`pad.data_parallel`, over ranks as well as threads."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial, wraps
from types import SimpleNamespace
from typing import Any, Literal

import numpy as np

from parallel_ad.arrays import Array, Value
from parallel_ad.distributed.collectives import average_gradients, broadcast, gather, mean
from parallel_ad.distributed.world import World, current_world
from parallel_ad.graph.effects import effect, read
from parallel_ad.graph.randomness import key_stream, next_key
from parallel_ad.graph.tensor import Tensor
from parallel_ad.optim.groups import listed
from parallel_ad.transforms.batches import split_batch
from parallel_ad.transforms.data_parallel import Sharding
from parallel_ad.transforms.shards import Tally, factors_for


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
    does, and all end up with the gradient of the whole batch.
    """
    world, weights = current_world(), listed(parameters)
    local, pool = Sharding(loss, weights, shards, reduction, in_axes), partial(_pool, world)
    broadcast(weights)

    @wraps(loss, updated=())
    def sharded(*batch: Any, **settings: Any) -> Value:
        pieces = split_batch(batch, in_axes, world.size)
        key = next_key()  # Drawn on idle ranks too, so that all generators stay alike.
        value: Value = np.zeros(())
        share = 0.0
        if world.rank < len(pieces):
            arguments, _, share, _ = pieces[world.rank]
            # Averaging, unlike adding, leaves the gradients of earlier calls as they were.
            scale = 1 / share if reduction == "sum" else 1.0
            with key_stream(key, world.rank):
                value = local.run(arguments, settings, pool, scale).astype(float)
        else:
            pool([], [])
        average_gradients(weights, share)
        return mean(value, share)

    return sharded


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
