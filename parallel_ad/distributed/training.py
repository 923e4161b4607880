"""`pad.data_parallel`, over ranks as well as threads."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Literal, cast

import numpy as np

from parallel_ad.arrays import Array
from parallel_ad.core.mode import current_mode
from parallel_ad.core.node import Leaf, Node
from parallel_ad.core.sparse_gradient import Gradient
from parallel_ad.core.tensor import Operand, Tensor, Value, conjugated
from parallel_ad.distributed.agreement import drifted, first_difference
from parallel_ad.distributed.collectives import (
    broadcast,
    gather,
    layout_of,
    leaves_of,
    mean,
    replace_by_sums,
)
from parallel_ad.distributed.exchange import Exchange, planned_groups
from parallel_ad.distributed.sums import SumOverRanks
from parallel_ad.distributed.world import MPIWorld, current_world
from parallel_ad.engine.backward import deliver
from parallel_ad.kernels.memory import recycling
from parallel_ad.optim.groups import listed
from parallel_ad.sharding.data_parallel import (
    Loss,
    Sharding,
    as_one_call,
    batch_in,
    compiled_like,
    runs_of,
)
from parallel_ad.sharding.data_parallel import data_parallel as over_threads
from parallel_ad.sharding.shards import AddOthers
from parallel_ad.state.effects import effect, read_together
from parallel_ad.transforms.signatures import P, Transformed, wraps
from parallel_ad.trees import Tree


def data_parallel(
    loss: Callable[P, Operand],
    parameters: Iterable[Tensor],
    shards: int = 1,
    reduction: Literal["mean", "sum"] = "mean",
    *,
    in_axes: Tree = 0,
) -> Transformed[P, Loss]:
    """Make a function that does `loss(*batch).backward()` over all ranks, and returns the loss.

    This first gives every rank rank 0's `parameters`. All ranks then pass the function the same
    batch. Each computes on its own samples, in `shards` parts as `pad.data_parallel` does, and all
    end up with the gradient of the whole batch. The gradients of the last `parameters` travel
    while those of the first are still being computed.
    """
    world, weights = current_world(), listed(parameters)
    local = Sharding(loss, weights, shards, reduction, in_axes)
    model = _ListedParameters(weights)
    broadcast(weights)
    if not isinstance(world, MPIWorld):
        return over_threads(loss, weights, shards, reduction, in_axes=in_axes)

    def step(arguments: tuple[Tree, ...], settings: dict[str, Tree]) -> Loss:
        batch, joint = batch_in(arguments, in_axes), _JointPass(world, model)
        numeric = [x for x, _ in batch.arrays if x.dtype.kind in "biufc"]
        effect(partial(joint.begin, [x.shape for x, _ in batch.arrays]), *numeric)
        own, others = range(batch.samples), None
        if batch.samples >= world.size:  # Or else every rank computes all of it.
            own, others = runs_of(own, world.size)[world.rank], cast(AddOthers, SumOverRanks.apply)
        done = local.run(arguments, settings, batch, own, others, world.size, joint.tap)
        if (tracer := current_mode().tracer) is None:
            joint.receive(done.gradients)
        else:
            tracer.backward(done.gradients, joint.receive, planned_groups(model.leaves))
        effect(partial(joint.end, done.state))
        return cast(Loss, mean(done.loss.astype(float)))

    @wraps(loss)
    def sharded(*arguments: Tree, **settings: Tree) -> Loss:
        try:
            return as_one_call(partial(step, arguments, settings))
        except Exception as error:
            if current_mode().tracer is None:
                world.report(error)
            raise

    return compiled_like(loss, sharded)


class _ListedParameters:
    """The listed Parameters, and how ranks can tell that they mean the same unlisted one."""

    def __init__(self, weights: Sequence[Tensor]) -> None:
        self.leaves = leaves_of(weights, "data_parallel")
        self.listed = {weight._node: weight for weight in weights}
        # Ranks that have built one model have made its Parameters in one order.
        self._first = min(leaf.rank for leaf in self.leaves)
        self._last = Leaf((), np.dtype(float)).rank

    def name_of(self, leaf: Leaf) -> str:
        place = f" {leaf.rank - self._first}" if leaf.rank < self._last else ""
        return f"{leaf.dtype}{list(leaf.shape)}{place}"


class _JointPass:
    """One backward pass of all the ranks, which each commits once it has the sums."""

    def __init__(self, world: MPIWorld, model: _ListedParameters) -> None:
        self._world, self._model = world, model

    def begin(self, shapes: object, *batch: Array) -> None:
        world, leaves = self._world, self._model.leaves
        has_earlier = any(leaf.grad is not None for leaf in leaves)
        weights = read_together(list(self._model.listed.values()))
        layout = layout_of(leaves), shapes
        with world.collective("data_parallel", layout, has_earlier) as earlier, recycling():
            if (difference := first_difference(world, weights, batch)) is None:
                if earlier.any():  # They may differ by rank. Averaging changes none that do not.
                    replace_by_sums(world, leaves, 1 / world.size)
                self._exchange = Exchange(world, leaves, 1.0)
        if difference is not None:
            position, rank = difference
            if position < len(weights):
                raise drifted("data_parallel", position, rank)
            raise ValueError(
                f"data_parallel: rank {rank} was given another batch than rank 0. Seed the data "
                "alike on all ranks, or use backward() and distributed.average_gradients."
            )
        self._unlisted: dict[Leaf, Gradient] = {}

    def tap(self, end: Node, gradient: Value) -> Any:
        """Start sending a listed Parameter's gradient, in the middle of an eager pass."""
        if not (isinstance(end, Leaf) and end in self._model.listed):
            return gradient
        self._exchange.offer({end: cast(Array, conjugated(gradient))})
        return None

    def receive(self, gradients: Mapping[Leaf, Any]) -> None:
        self._exchange.offer({x: grad for x, grad in gradients.items() if x in self._model.listed})
        for leaf, gradient in gradients.items():
            if gradient is not None and leaf not in self._model.listed:
                self._unlisted[leaf] = gradient

    def end(self, state: Mapping[Leaf, Tensor]) -> None:
        world, exchange, gradients = self._world, self._exchange, self._unlisted
        del self._exchange, self._unlisted  # A trace keeps this object.
        others = {*gradients, *state} - self._model.listed.keys()
        with world.collective("the end of backward", weight=len(others)) as counts, recycling():
            sums: dict[Leaf, Any] = exchange.finish()
        if counts.any():
            in_order = sorted(others, key=lambda leaf: leaf.rank)
            sums |= self._sums_of_unlisted(in_order, gradients, state)
        deliver(sums)

    def _sums_of_unlisted(
        self,
        leaves: Sequence[Leaf],
        gradients: Mapping[Leaf, Gradient],
        state: Mapping[Leaf, Tensor],
    ) -> dict[Leaf, Gradient]:
        world, activity = self._world, "what is not among data_parallel's parameters"
        advice = "List every Parameter that the loss may use, and broadcast the model first."
        names = gather(
            world, activity, [[self._model.name_of(x), x in state, x in gradients] for x in leaves]
        )
        if strays := [rank for rank, theirs in enumerate(names) if theirs != names[0]]:
            raise ValueError(
                f"data_parallel: ranks 0 and {strays[0]} used different Parameters or Buffers that "
                f"are not among its parameters. {advice}"
            )
        tensors = [state[leaf] for leaf in leaves if leaf in state]
        with world.collective(activity), recycling():
            if (difference := first_difference(world, read_together(tensors))) is None:
                exchange = Exchange(world, [x for x in leaves if x in gradients], 1.0)
                exchange.offer(gradients)
                return exchange.finish()
        tensor = tensors[difference[0]]
        raise ValueError(
            f"data_parallel: the loss uses a {type(tensor).__name__} of shape {tensor.shape} that "
            f"is not among its parameters, and differs on ranks 0 and {difference[1]}. {advice}"
        )
