"""The calls that every rank must make, in the same order."""

import json
from collections.abc import Iterable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from parallel_ad.arrays import Array
from parallel_ad.core.node import Leaf, with_leaves_locked
from parallel_ad.core.tensor import Tensor, Value
from parallel_ad.distributed.agreement import drifted, first_difference
from parallel_ad.distributed.exchange import Exchange, wire_dtype
from parallel_ad.distributed.world import MPIWorld, World, current_world
from parallel_ad.kernels.memory import recycling
from parallel_ad.optim.groups import listed, number
from parallel_ad.runtime import sync
from parallel_ad.state.effects import effect, read, read_together
from parallel_ad.storage.files import to_json
from parallel_ad.storage.run import Generators, Model, Optimizers, Run, Schedules
from parallel_ad.trees import Tree


def barrier() -> None:
    """Wait until every rank has come here."""
    world = current_world()

    def meet() -> None:
        with world.collective("barrier"):
            pass

    effect(meet)


def broadcast(
    model: Model,
    optimizer: Optimizers = None,
    scheduler: Schedules = None,
    *,
    generators: Generators = None,
    metadata: Tree = None,
) -> Tree:
    """Give every rank what a checkpoint of rank 0 would hold, and return rank 0's metadata."""
    world, run = current_world(), Run(model, optimizer, scheduler, generators)
    arrays: dict[str, Array] = {}
    text = b""
    if world.rank == 0:
        arrays, record = run.capture()
        layout = {name: (array.shape, array.dtype.str) for name, array in arrays.items()}
        text = to_json([layout, record, metadata]).encode()
    with world.collective("broadcast", weight=len(text)) as lengths:
        message = bytearray(text.ljust(int(lengths[0])))
        world.broadcast([np.frombuffer(message, np.uint8)])
        layout, record, metadata = json.loads(message)
        if world.rank != 0:
            arrays = {name: np.empty(shape, dtype) for name, (shape, dtype) in layout.items()}
        world.broadcast([np.asarray(array, order="C") for array in arrays.values()])
    if world.rank != 0:
        try:
            run.restore(arrays, record)
        except ValueError as error:
            raise ValueError(f"Rank {world.rank} differs from rank 0. {error}") from error
    return metadata


def average_gradients(parameters: Iterable[Tensor], weight: Value | float = 1.0) -> None:
    """Replace each gradient by its mean over the ranks, this one counting `weight` times.

    For a loss that is a mean, `weight` is the rank's number of samples, and may be 0. A missing
    gradient counts as zeros, unless no rank has one.
    """
    leaves = leaves_of(tensors := listed(parameters), "average_gradients")
    effect(partial(_average_gradients, current_world(), tensors, leaves), weight)


def leaves_of(parameters: Iterable[Tensor], caller: str) -> list[Leaf]:
    leaves = []
    for parameter in listed(parameters):
        if not (isinstance(parameter, Tensor) and isinstance(parameter._node, Leaf)):
            raise TypeError(f"{caller} needs Parameters, not {type(parameter).__name__}.")
        leaves.append(parameter._node)
    if not leaves:
        raise ValueError(f"{caller} got no Parameters. An iterator is empty after one use.")
    return list(dict.fromkeys(leaves))


def layout_of(leaves: Sequence[Leaf]) -> object:
    return [(leaf.shape, leaf.dtype.char) for leaf in leaves]


def _average_gradients(
    world: World, tensors: Sequence[Tensor], leaves: Sequence[Leaf], weight: float
) -> None:
    difference, layout = None, layout_of(leaves)
    with world.collective("average_gradients", layout, number("weight", weight)) as weights:
        if isinstance(world, MPIWorld) and weights.any():
            difference = first_difference(world, read_together(tensors))
            if difference is None:
                replace_by_sums(world, leaves, _share(world, weights))
    if difference is not None:
        raise drifted("average_gradients", *difference)
    _require_any(weights)


def replace_by_sums(world: MPIWorld, leaves: Sequence[Leaf], share: float) -> None:
    """Within a collective: replace each `.grad` by the sum over ranks of `share * grad`."""

    def locked() -> None:
        exchange = Exchange(world, leaves, share)
        exchange.offer({leaf: leaf.grad for leaf in reversed(leaves)})
        sums = exchange.finish()
        sync.assign_all((leaf, "grad", sums.get(leaf)) for leaf in leaves)

    with recycling():
        with_leaves_locked(leaves, locked)


def mean(value: ArrayLike, weight: Value | float = 1.0) -> Any:
    """The mean of a number or array over the ranks, this one counting `weight` times.

    It is for reporting, and has no gradient.
    """
    world = current_world()
    value = value if isinstance(value, Tensor) else np.asarray(value)
    if value.dtype.kind not in "biufc":
        raise TypeError(f"mean needs numbers, not values of dtype {value.dtype}.")
    dtype = value.dtype if value.dtype.kind in "fc" else np.dtype(float)
    latest = SimpleNamespace(mean=np.zeros(value.shape, dtype))

    def exchange(array: Array, weight: float) -> None:
        total = np.zeros(np.shape(array), wire_dtype(dtype))
        layout = total.shape, dtype.char
        with world.collective("mean", layout, number("weight", weight)) as weights:
            if weight:
                np.multiply(array, _share(world, weights), out=total)
            world.total(total)
        _require_any(weights)
        latest.mean = total.astype(dtype)

    effect(exchange, value, weight)
    return read(lambda: latest.mean[()])


def gather(world: World, activity: str, entry: object) -> list[object]:
    """Every rank's `entry`, which is anything that JSON holds."""
    text = to_json(entry).encode()
    with world.collective(activity, weight=len(text)) as lengths:
        table = np.zeros((world.size, int(lengths.max())), np.uint8)
        table[world.rank] = np.frombuffer(text.ljust(table.shape[1]), np.uint8)
        world.total(table)
    return [json.loads(row.tobytes()) for row in table]


def _share(world: World, weights: Array) -> float:
    return float(weights[world.rank] / weights.sum())


def _require_any(weights: Array) -> None:
    """Raised after the collective and by all ranks alike, so that they stay in step."""
    if not weights.any():
        raise ValueError("Every rank gave a weight of 0, so there is nothing to average.")
