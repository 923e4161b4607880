"""Seeded random graphs with diamonds, wide fan-in and shared parameters."""

import random
from collections.abc import Callable, Sequence
from typing import cast

import numpy as np

from parallel_ad.arrays import Array
from parallel_ad.core.operation import Gradients, Operation
from parallel_ad.core.tensor import Tensor, Value
from parallel_ad.ops.activations import relu

Action = Callable[[], object]


class Blend(Operation):
    """Declares no cost, so each of its two gradients is a task that a helper may take."""

    def forward(self, a: Array, b: Array) -> Array:
        blend: Array = 3 * a - b
        return blend

    def backward(self, grad: Value) -> Gradients:
        return lambda: 3 * grad, lambda: -grad


class SumAndDifference(Operation):
    cost = 0.0

    def forward(self, a: Array, b: Array) -> tuple[Array, Array]:
        return a + b, a - b

    def backward(self, grads: tuple[Value, Value]) -> Gradients:
        return grads[0] + grads[1], grads[0] - grads[1]


class Tap(Operation):
    """Passes values through, and calls `action` when the gradient comes back."""

    def __init__(self, action: Action) -> None:
        self.action = action

    def forward(self, x: Array) -> Array:
        return x.copy()

    def backward(self, grad: Value) -> Gradients:
        self.action()
        return grad


_BinaryFunction = Callable[[Value, Value], Value]
_LINEAR: list[_BinaryFunction] = [
    Blend.apply,
    Blend.apply,
    lambda a, b: a + b.T,
    lambda a, b: SumAndDifference.apply(a, b)[1],
    lambda a, b: np.concatenate([a[1:], b[:1]]),
    lambda a, b: a - b[0],
]
_ON_INTEGERS: list[_BinaryFunction] = [*_LINEAR, lambda a, b: relu(a) - b, np.multiply, np.matmul]
_ON_FLOATS: list[_BinaryFunction] = [
    *_LINEAR,
    lambda a, b: np.tanh(a * b),
    lambda a, b: np.tanh(a @ b / a.shape[0]),
    lambda a, b: np.tanh(a) @ np.tanh(b) / a.shape[0],
]


class RandomGraph:
    """A loss over square matrices of `side` rows.

    If `whole`, its gradients are integers, which add up exactly in any order. Otherwise almost
    any change in the order of a sum changes some bit.
    """

    def __init__(self, generator: random.Random, nodes: int, side: int, whole: bool) -> None:
        self.side, self.whole = side, whole
        self._numbers = np.random.default_rng(generator.getrandbits(64))
        self.weights = [self.draw() for _ in range(generator.randint(2, 3))]
        self._steps: list[tuple[_BinaryFunction, int, int]] = []
        for count in range(len(self.weights), len(self.weights) + nodes):
            hub = generator.randrange(2) * len(self.weights)  # The first weight or the first node.
            a = hub if hub < count and generator.random() < 0.6 else generator.randrange(count)
            step = generator.choice(_ON_INTEGERS if whole else _ON_FLOATS)
            self._steps.append((step, a, generator.randrange(count)))
        used = {index for _, *inputs in self._steps for index in inputs}
        self._ends = [index for index in range(len(self.weights) + nodes) if index not in used]

    def draw(self) -> Array:
        shape = self.side, self.side
        if self.whole:
            return self._numbers.integers(-2, 3, shape).astype(float)
        return self._numbers.standard_normal(shape)

    def loss(self, weights: Sequence[Value], x: Value, tap: Action | None = None) -> Tensor:
        """`x` has any number of rows, up to `side`. `tap` is called in the middle of backward."""
        values = list(weights)
        for index, (step, a, b) in enumerate(self._steps):
            value = step(values[a], values[b])
            tapped = tap is not None and index == len(self._steps) // 2
            values.append(Tap.apply(value, action=tap) if tapped else value)
        first, *others = (values[index] for index in self._ends)
        return cast(Tensor, (sum(others, first)[: x.shape[0]] * x).sum())
