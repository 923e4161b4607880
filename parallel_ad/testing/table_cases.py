"""What the scenarios of sparse tables work on: two tables that count the passes into each row."""

from collections.abc import Callable
from functools import partial
from typing import Any, Self

import numpy as np

from parallel_ad import nn, optim
from parallel_ad.arrays import Array
from parallel_ad.core.tensor import Value
from parallel_ad.engine.backward import backward

_DISTINCT_BATCHES = 5


class Tables:
    """A batch names rows in the first half of a table, and their twins in the second half."""

    def __init__(self, side: int, seed: int, as_mode: Callable[[Any], Callable[..., Any]]) -> None:
        half = 2 * side
        self._shape, self.marked_row = (2 * half + 1, 2 * side), 2 * half
        self._layers = [nn.Embedding(1, 1, sparse=True, dtype=float) for _ in range(2)]
        self.weights = [layer.weight for layer in self._layers]
        self._optimizer = optim.SGD(self.weights, lr=1.0, maximize=True)
        drawn = np.random.default_rng(seed).integers(half, size=(_DISTINCT_BATCHES, 1, side))
        self._batches = drawn + np.array([[0], [half]])
        #: Each of these takes a batch, and returns the rows that it read from each table.
        self.read, self.accumulate, self.train = (
            partial(_as_arrays, as_mode(method))
            for method in (self._read, self._accumulate, self._train)
        )

    def fresh(self) -> Self:
        for weight in self.weights:
            weight.data, weight.grad = np.zeros(self._shape), None
        self._optimizer.load_state_dict({**self._optimizer.state_dict(), "state": {}})
        return self

    def batch(self, caller: int) -> Array:
        batch: Array = self._batches[caller % _DISTINCT_BATCHES]
        return batch

    def gradient(self, caller: int) -> Array:
        """Of one pass by this caller, which is also what its step adds."""
        counts = np.bincount(self.batch(caller).ravel(), minlength=self._shape[0])
        return counts[:, np.newaxis] * np.ones(self._shape)

    def _read(self, rows: Value) -> list[Value]:
        return [layer(rows).detach() for layer in self._layers]

    def _accumulate(self, rows: Value) -> list[Value]:
        found = [layer(rows) for layer in self._layers]
        backward(found)
        return [value.detach() for value in found]

    def _train(self, rows: Value) -> list[Value]:
        found = self._accumulate(rows)
        self._optimizer.step()
        return found


def _as_arrays(function: Callable[[Array], list[Value]], rows: Array) -> list[Array]:
    return list(map(np.asarray, function(rows)))
