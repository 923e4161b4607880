"""One batch in a fixed number of shards over the pool, with the same bits at any worker count."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from contextvars import copy_context
from functools import partial
from typing import Any, Literal

import numpy as np

from parallel_ad.arrays import Value
from parallel_ad.engine.backward import deliver, leaf_gradients
from parallel_ad.graph import trees
from parallel_ad.graph.effects import snapshot
from parallel_ad.graph.mode import current_mode
from parallel_ad.graph.randomness import key_stream, next_key
from parallel_ad.graph.tensor import Tensor
from parallel_ad.ops.logic import without_gradient
from parallel_ad.runtime.pool import current_crew
from parallel_ad.runtime.scheduler import spread
from parallel_ad.transforms.batches import check_axes, split_batch
from parallel_ad.transforms.shards import Shard, Tally, Update, current_shard, factors_for
from parallel_ad.transforms.totals import Outcome, Outlet, Total

#: Gives the factors of the shards' means, from their tallies and divisors.
Pool = Callable[[Sequence[Tally], Sequence[Value]], Value]


def in_shard_order(update: Update) -> None:
    """Change shared state, such as running statistics: now, or once all the shards are done."""
    if (shard := current_shard.get()) is None:
        update()
    else:
        shard.updates.append(update)


def data_parallel(
    loss: Callable[..., Any],
    parameters: Iterable[Tensor],
    shards: int = 4,
    reduction: Literal["mean", "sum"] = "mean",
    *,
    in_axes: Any = 0,
) -> Callable[..., Any]:
    """Make a function that does `loss(*batch).backward()` in shards, and returns the loss.

    Positional arguments are arrays, or containers of them. `in_axes` is the axis to cut them along,
    or a tuple with one for each, where None leaves an argument whole. Keyword arguments reach every
    shard whole. `reduction` says whether `loss` is a mean or a sum over its samples. All shards see
    the values that `parameters` had at one instant, and their gradients are added in shard order
    and committed as one pass.
    """
    sharding = Sharding(loss, parameters, shards, reduction, in_axes)

    @functools.wraps(loss, updated=())
    def sharded(*batch: Any, **settings: Any) -> Any:
        return sharding.run(batch, settings, _pool_here)

    return sharded


def _pool_here(tallies: Sequence[Tally], divisors: Sequence[Value]) -> Value:
    return without_gradient(factors_for, *divisors, tallies=tallies) if divisors else None


class Sharding:
    def __init__(
        self, loss: Callable[..., Any], parameters: Any, shards: int, reduction: str, in_axes: Any
    ) -> None:
        name = "data_parallel"
        if not callable(loss):
            raise TypeError(f"{name}: loss must be a function, not {type(loss).__name__}.")
        if isinstance(shards, bool) or not hasattr(shards, "__index__") or shards < 1:
            raise ValueError(f"{name}: shards must be a whole number from 1, not {shards!r}.")
        if reduction not in ("mean", "sum"):
            raise ValueError(f"{name}: reduction must be 'mean' or 'sum', not {reduction!r}.")
        check_axes(in_axes)
        self._loss, self._weights = loss, _tensors_in(parameters)
        self._count, self._in_axes = operator.index(shards), in_axes
        self._averaged = reduction == "mean"

    def run(
        self,
        batch: tuple[Any, ...],
        settings: dict[str, Any],
        pool: Pool,
        scale: float = 1.0,
        outlet: Outlet | None = None,
    ) -> Value:
        """Return the loss times `scale`. Its gradient is committed, or else goes to `outlet`."""
        work = partial(self._run, batch, settings, pool, scale, outlet)
        return current_crew().run(partial(copy_context().run, work))

    def _run(
        self,
        batch: tuple[Any, ...],
        settings: dict[str, Any],
        pool: Pool,
        scale: float,
        outlet: Outlet | None,
    ) -> Value:
        pieces = split_batch(batch, self._in_axes, self._count)
        shards = [Shard(piece, self._averaged) for piece in pieces]
        tracer = current_mode().tracer
        key, total = next_key(), Total(len(shards), None if tracer else outlet)
        waiting: dict[int, Tensor] = {}  # The losses whose means need the other shards' divisors.

        def forward(index: int) -> Tensor:
            with key_stream(key, index):
                return _checked(self._loss(*pieces[index].arguments, **settings))

        def backward(index: int, value: Tensor) -> None:
            weight = scale * (pieces[index].share if self._averaged else 1.0)
            seed = np.full(value.shape, weight, value.dtype)
            # Retained, since shards may share a part of the graph that was made before the call.
            gradients = leaf_gradients([value], [seed], True, "data_parallel", total.tap(index))
            part = (value.detach() * seed).reshape(())
            total.add(index, Outcome(part, gradients, shards[index].updates))

        def begin(index: int) -> None:
            current_shard.set(shards[index])
            value = forward(index)
            # In a trace, the effects of `pool` would otherwise come between a pass and its outlet.
            if shards[index].means or (traced and outlet):
                waiting[index] = value
            else:
                backward(index, value)

        def finish(index: int, factors: Value, own: slice) -> None:
            current_shard.set(shard := shards[index])
            value = waiting.pop(index)
            if shard.means:
                value = shard.rescaled(value, factors[own], partial(forward, index))
            backward(index, value)

        traced = tracer is not None
        each = _in_turn if traced else spread
        with snapshot([] if traced else self._weights):
            each([partial(begin, index) for index in range(len(shards))])
            divisors = [mean.divisor for shard in shards for mean in shard.means]
            factors = pool([shard.tally() for shard in shards], divisors)
            if waiting:
                ends = [0, *itertools.accumulate(len(shard.means) for shard in shards)]
                each(
                    [partial(finish, k, factors, slice(*ends[k : k + 2])) for k in sorted(waiting)]
                )
        if outlet is None:
            deliver(total.gradients)
        elif tracer is None:
            outlet.receive(total.gradients)
        else:
            tracer.backward(total.gradients, outlet.receive, outlet.groups)
        for update in total.updates:
            in_shard_order(update)
        return total.loss if traced else total.loss.data[()]


def _in_turn(calls: Sequence[Callable[[], None]]) -> None:
    for call in calls:  # The compiler finds that the shards are independent.
        copy_context().run(call)


def _tensors_in(parameters: Any) -> list[Tensor]:
    nested = isinstance(parameters, Tensor | dict) or not isinstance(parameters, Iterable)
    tensors, _ = trees.flatten(parameters if nested else list(parameters))
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise TypeError(
                f"data_parallel: parameters must be Parameters, not {type(tensor).__name__}."
            )
    return tensors


def _checked(value: Any) -> Tensor:
    if not isinstance(value, Tensor) or value.size != 1 or value.dtype.kind != "f":
        found = type(value).__name__
        if isinstance(value, Tensor):
            found = f"{value.dtype} of shape {value.shape}"
        raise TypeError(
            "data_parallel needs a loss that returns one real number computed from Parameters, "
            f"but it returned {found}."
        )
    return value
