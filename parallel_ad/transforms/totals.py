"""Adds up the shards of `data_parallel` in their own order, whichever ends first."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from parallel_ad.arrays import Value, conjugated
from parallel_ad.engine.backward import Receiver
from parallel_ad.engine.visitor import Tap
from parallel_ad.graph.node import Leaf, Node
from parallel_ad.graph.sparse_gradient import added
from parallel_ad.graph.tensor import Tensor
from parallel_ad.threads import sync
from parallel_ad.transforms.shards import Update


class Outlet(NamedTuple):
    """Takes gradients in place of the commit. It wants those of each group as early as can be."""

    groups: Sequence[Sequence[Leaf]]
    receive: Receiver


class Outcome(NamedTuple):
    loss: Tensor
    gradients: dict[Leaf, Value]
    updates: Sequence[Update]


class _Turns:
    """Includes each item as soon as those before it are in, so that few are held at once."""

    def __init__(self, lock: sync.Lock) -> None:
        # Guards the two fields below. The total belongs to the thread that took item `_next`.
        self._lock = lock
        self._early: dict[int, tuple[Any]] = {}
        self._next = 0

    def add(self, index: int, item: Any, include: Callable[[int, Any], None]) -> None:
        with self._lock:
            self._early[index] = (item,)
            due = self._early.pop(self._next, None)
        while due is not None:
            include(self._next, *due)
            with self._lock:
                self._next += 1
                due = self._early.pop(self._next, None)


class Total:
    """With an outlet, the leaves of its groups go there one by one, and the others stay here."""

    def __init__(self, shards: int, outlet: Outlet | None) -> None:
        self.loss: Value = None
        self.gradients: dict[Leaf, Value] = {}
        self.updates: list[Update] = []
        self._shards, self._outlet, lock = shards, outlet, sync.make_lock()
        self._turns = _Turns(lock)
        leaves = [leaf for group in outlet.groups for leaf in group] if outlet else []
        self._leaf_turns: dict[Node, _Turns] = {leaf: _Turns(lock) for leaf in leaves}
        self._partial_sums: dict[Node, Value] = {}
        self._unseen = [dict(self._leaf_turns) for _ in range(shards)]

    def tap(self, index: int) -> Tap | None:
        return partial(self._take, index) if self._leaf_turns else None

    def add(self, index: int, finished: Outcome) -> None:
        for leaf, turns in self._unseen[index].items():
            turns.add(index, None, partial(self._include_one, leaf))
        self._turns.add(index, finished, self._include)

    def _take(self, index: int, end: Node, gradient: Value) -> Value:
        if (turns := self._unseen[index].pop(end, None)) is None:
            return gradient
        turns.add(index, conjugated(gradient), partial(self._include_one, end))
        return None

    def _include_one(self, leaf: Any, index: int, gradient: Value) -> None:
        """Not in place, since the pass may have given the same array to another node."""
        if (so_far := self._partial_sums.pop(leaf, None)) is not None:
            gradient = so_far if gradient is None else so_far + gradient
        if self._outlet is not None and index == self._shards - 1:
            self._outlet.receive({leaf: gradient})
        else:
            self._partial_sums[leaf] = gradient

    def _include(self, _: int, shard: Outcome) -> None:
        self.loss = shard.loss if self.loss is None else self.loss + shard.loss
        self.updates += shard.updates
        for leaf, gradient in shard.gradients.items():
            if (so_far := self.gradients.get(leaf)) is None:
                self.gradients[leaf] = gradient
            elif isinstance(so_far, Tensor) or isinstance(gradient, Tensor):
                self.gradients[leaf] = so_far + gradient
            else:
                self.gradients[leaf] = added(so_far, gradient)
