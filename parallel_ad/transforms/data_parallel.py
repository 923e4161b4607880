"""One batch in a fixed number of shards over the pool, with the same bits at any worker count."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar, copy_context
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np

from parallel_ad.arrays import Value
from parallel_ad.engine.backward import deliver, leaf_gradients
from parallel_ad.graph import trees
from parallel_ad.graph.effects import snapshot
from parallel_ad.graph.mode import current_mode
from parallel_ad.graph.node import Leaf
from parallel_ad.graph.randomness import key_stream, next_key
from parallel_ad.graph.tensor import Tensor
from parallel_ad.threads import sync
from parallel_ad.threads.pool import current_crew
from parallel_ad.threads.scheduler import spread

Update = Callable[[], object]
_postponed: ContextVar[list[Update] | None] = ContextVar("postponed_updates", default=None)


def in_shard_order(update: Update) -> None:
    """Change shared state, such as running statistics: now, or once all the shards are done."""
    if (postponed := _postponed.get()) is None:
        update()
    else:
        postponed.append(update)


def data_parallel(
    loss: Callable[..., Any],
    parameters: Iterable[Tensor],
    shards: int = 4,
    reduction: Literal["mean", "sum"] = "mean",
) -> Callable[..., Any]:
    """Make a function that does `loss(*batch).backward()` in shards, and returns the loss.

    Positional arguments are arrays, or containers of them, cut along their first axis. Keyword
    arguments reach every shard whole. `reduction` says whether `loss` is a mean or a sum over its
    samples. All shards see the values that `parameters` had at one instant, and their gradients
    are added in shard order and committed as one pass.
    """
    if not callable(loss):
        raise TypeError(f"data_parallel: loss must be a function, not {type(loss).__name__}.")
    if isinstance(shards, bool) or not hasattr(shards, "__index__") or shards < 1:
        raise ValueError(f"data_parallel: shards must be a whole number from 1, not {shards!r}.")
    if reduction not in ("mean", "sum"):
        raise ValueError(f"data_parallel: reduction must be 'mean' or 'sum', not {reduction!r}.")
    weights = _tensors_in(parameters)

    def run(batch: tuple[Any, ...], settings: dict[str, Any]) -> Value:
        pieces = split_batch(batch, operator.index(shards))
        key, total = next_key(), _OrderedTotal()

        def run_shard(index: int, piece: tuple[Any, ...], share: float) -> None:
            updates: list[Update] = []
            _postponed.set(updates)
            with key_stream(key, index):
                value = loss(*piece, **settings)
            seed = _seed(value, share if reduction == "mean" else 1.0)
            # Retained, since shards may share a part of the graph that was made before the call.
            gradients = leaf_gradients([value], [seed], True, "data_parallel")
            total.add(index, _Shard((value.detach() * seed).reshape(()), gradients, updates))

        calls = [partial(run_shard, index, *piece) for index, piece in enumerate(pieces)]
        if traced := current_mode().tracer is not None:
            for call in calls:  # The compiler finds that the shards are independent.
                copy_context().run(call)
        else:
            with snapshot(weights):
                spread(calls)
        deliver(total.gradients)
        for update in total.updates:
            in_shard_order(update)
        return total.loss if traced else total.loss.data[()]

    @functools.wraps(loss, updated=())
    def sharded(*batch: Any, **settings: Any) -> Any:
        return current_crew().run(partial(copy_context().run, run, batch, settings))

    return sharded


def _tensors_in(parameters: Any) -> list[Tensor]:
    nested = isinstance(parameters, Tensor | dict) or not isinstance(parameters, Iterable)
    tensors, _ = trees.flatten(parameters if nested else list(parameters))
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise TypeError(
                f"data_parallel: parameters must be Parameters, not {type(tensor).__name__}."
            )
    return tensors


def split_batch(batch: tuple[Any, ...], shards: int) -> list[tuple[tuple[Any, ...], float]]:
    """Each shard's arguments and its share of the samples. No shard is empty."""
    leaves, structure = trees.flatten(batch)
    arrays = [leaf for leaf in leaves if leaf is not None]
    for array in arrays:
        if not isinstance(array, np.ndarray | Tensor) or not array.ndim:
            raise TypeError(
                "data_parallel cuts every positional argument along its first axis, which this "
                f"{type(array).__name__} lacks. Pass samples as arrays, and the rest by keyword."
            )
    lengths = sorted({array.shape[0] for array in arrays})
    if len(lengths) > 1:
        raise ValueError(
            f"data_parallel: the batch's arrays have different lengths, {lengths}. Pass by "
            "keyword whatever is not one row for each sample."
        )
    if not lengths or not (samples := lengths[0]):
        raise ValueError("data_parallel: the batch is empty. Pass its arrays by position.")
    count = min(shards, samples)
    pieces = []
    for start, stop in itertools.pairwise(samples * k // count for k in range(count + 1)):
        rows = (None if leaf is None else leaf[start:stop] for leaf in leaves)
        pieces.append((trees.unflatten(structure, rows), (stop - start) / samples))
    return pieces


def _seed(value: Any, weight: float) -> Value:
    if not isinstance(value, Tensor) or value.size != 1 or value.dtype.kind != "f":
        found = type(value).__name__
        if isinstance(value, Tensor):
            found = f"{value.dtype} of shape {value.shape}"
        raise TypeError(
            "data_parallel needs a loss that returns one real number computed from Parameters, "
            f"but it returned {found}."
        )
    return np.full(value.shape, weight, value.dtype)


class _Shard(NamedTuple):
    loss: Tensor
    gradients: dict[Leaf, Value]
    updates: Sequence[Update]


class _OrderedTotal:
    """Adds each shard as soon as those before it are in, so that few are held at once."""

    def __init__(self) -> None:
        self.loss: Value = None
        self.gradients: dict[Leaf, Value] = {}
        self.updates: list[Update] = []
        # Guards the two fields below. The totals belong to the thread that took shard `_next`.
        self._lock = sync.make_lock()
        self._early: dict[int, _Shard] = {}
        self._next = 0

    def add(self, index: int, finished: _Shard) -> None:
        with self._lock:
            self._early[index] = finished
            shard = self._early.pop(self._next, None)
        while shard is not None:
            self._include(shard)
            with self._lock:
                self._next += 1
                shard = self._early.pop(self._next, None)

    def _include(self, shard: _Shard) -> None:
        self.loss = shard.loss if self.loss is None else self.loss + shard.loss
        self.updates += shard.updates
        for leaf, gradient in shard.gradients.items():
            if (so_far := self.gradients.get(leaf)) is None:
                self.gradients[leaf] = gradient
            elif isinstance(so_far, Tensor) or isinstance(gradient, Tensor):
                self.gradients[leaf] = so_far + gradient
            else:
                so_far += gradient
