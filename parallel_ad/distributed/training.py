"""`pad.data_parallel`, over ranks as well as threads."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, Literal

import numpy as np

from parallel_ad.arrays import Value
from parallel_ad.distributed.collectives import average_gradients, broadcast, mean
from parallel_ad.distributed.world import current_world
from parallel_ad.graph.randomness import key_stream, next_key
from parallel_ad.graph.tensor import Tensor
from parallel_ad.optim.groups import listed
from parallel_ad.transforms import data_parallel as threaded


def data_parallel(
    loss: Callable[..., Any],
    parameters: Iterable[Tensor],
    shards: int = 1,
    reduction: Literal["mean", "sum"] = "mean",
) -> Callable[..., Any]:
    """Make a function that does `loss(*batch).backward()` over all ranks, and returns the loss.

    This first gives every rank rank 0's `parameters`. All ranks then pass the function the same
    batch. Each takes its own rows, in `shards` parts as `pad.data_parallel` does, and all end up
    with the gradient of the whole batch.
    """
    world, weights = current_world(), listed(parameters)

    def local_loss(*piece: Any, _scale: float, **settings: Any) -> Value:
        value = loss(*piece, **settings)
        return value if _scale == 1 else value * _scale

    local = threaded.data_parallel(local_loss, weights, shards, reduction)
    broadcast(weights)

    @functools.wraps(loss, updated=())
    def sharded(*batch: Any, **settings: Any) -> Value:
        pieces = threaded.split_batch(batch, world.size)
        key = next_key()  # Drawn on idle ranks too, so that all generators stay alike.
        value: Value = np.zeros(())
        share = 0.0
        if world.rank < len(pieces):
            piece, share = pieces[world.rank]
            # Averaging, unlike adding, leaves the gradients of earlier calls as they were.
            scale = 1 / share if reduction == "sum" else 1.0
            with key_stream(key, world.rank):
                value = local(*piece, _scale=scale, **settings).astype(float)
        average_gradients(weights, share)
        return mean(value, share)

    return sharded
