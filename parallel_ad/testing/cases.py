"""What a stress scenario works on: a graph, a batch for each caller, and the serial answers."""

import random
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from parallel_ad import nn, optim
from parallel_ad.arrays import Array
from parallel_ad.compiler.jit import jit
from parallel_ad.core.tensor import Parameter, Value
from parallel_ad.engine.backward import backward
from parallel_ad.runtime.engine import Engine
from parallel_ad.sharding.data_parallel import data_parallel
from parallel_ad.testing.random_graphs import Blend, RandomGraph
from parallel_ad.testing.table_cases import Tables
from parallel_ad.testing.threads import concurrently
from parallel_ad.transforms.reverse import grad

_DISTINCT_BATCHES = 3


class Mismatch(AssertionError):
    """Threads got another result than a single thread does."""


def check_bits(found: Sequence[Any], expected: Sequence[Array], what: str) -> None:
    for index, (got, wanted) in enumerate(zip(found, expected, strict=True)):
        if got is None:
            raise Mismatch(f"{what}: array {index} is missing.")
        if got.dtype != wanted.dtype or got.tobytes() != wanted.tobytes():
            raise Mismatch(f"{what}: array {index} is off by {np.max(np.abs(got - wanted)):g}.")


def check_equal(found: Sequence[Any], expected: Sequence[Array], what: str) -> None:
    """As `check_bits`, for integer-valued totals, where the sign of a zero follows the order."""
    check_bits([x if x is None else x + 0.0 for x in found], [x + 0.0 for x in expected], what)


class Case:
    """Its functions and Parameters are made on first use, and shared by all runs of a scenario."""

    def __init__(
        self,
        generator: random.Random,
        *,
        nodes: int,
        side: int,
        whole: bool,
        callers: int,
        repeats: int,
        compiled: bool,
    ) -> None:
        self.callers, self.repeats, self.compiled = callers, repeats, compiled
        self.passes = callers * repeats
        self.sharded_serially: list[Array] | None = None
        while True:
            self.graph = RandomGraph(generator, nodes, side, whole)
            self._batches = [self.graph.draw() for _ in range(_DISTINCT_BATCHES)]
            with Engine(1), np.errstate(all="ignore"):
                gradient = grad(self.graph.loss)
                self._serial = [gradient(self.graph.weights, x) for x in self._batches]
            if np.max(np.abs(self._serial)) * self.passes < 2**50:  # Totals are then exact.
                break
        self._side, self._seed = side, generator.getrandbits(32)
        if compiled:
            self._use_compiled_answers()

    def _use_compiled_answers(self) -> None:
        """Compiled code agrees with eager code to rounding, and with itself to the bit."""
        eager = self._serial
        with Engine(1):
            self._serial = [self.gradient(self.graph.weights, x) for x in self._batches]
        if not np.allclose(self._serial, eager, rtol=0, atol=1e-9 * np.max(np.abs(eager)) + 1e-12):
            raise Mismatch("The compiled gradient is not the eager one.")

    def each_caller(self, work: Callable[[int], object]) -> None:
        def repeat(caller: int) -> None:
            for _ in range(self.repeats):
                work(caller)

        concurrently(*(partial(repeat, caller) for caller in range(self.callers)))

    def batch(self, caller: int) -> Array:
        return self._batches[caller % _DISTINCT_BATCHES]

    def serial(self, caller: int) -> list[Array]:
        """The gradient of one pass by this caller."""
        return list(self._serial[caller % _DISTINCT_BATCHES])

    def total(self, callers: Sequence[int]) -> list[Array]:
        """The sum of all these callers' passes."""
        return list(self.repeats * np.sum([self.serial(caller) for caller in callers], axis=0))

    def fresh_parameters(self) -> list[Parameter]:
        for parameter, weight in zip(self.parameters, self.graph.weights, strict=True):
            parameter.data, parameter.grad = weight.copy(), None
        return self.parameters

    def as_mode(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return jit(function) if self.compiled else function

    @cached_property
    def parameters(self) -> list[Parameter]:
        return [Parameter(weight) for weight in self.graph.weights]

    @cached_property
    def tables(self) -> Tables:
        return Tables(self._side, self._seed, self.as_mode)

    @cached_property
    def gradient(self) -> Callable[..., Any]:
        return self.as_mode(grad(self.graph.loss))

    @cached_property
    def accumulate(self) -> Callable[..., Any]:
        parameters, graph = self.parameters, self.graph
        return self.as_mode(lambda x: graph.loss(parameters, x).backward())

    @cached_property
    def optimizer(self) -> optim.SGD:
        return optim.SGD(self.parameters, lr=1.0)

    @cached_property
    def train(self) -> Callable[..., Any]:
        """A step that subtracts `2 * x` from every weight, and returns the weights that it read."""
        parameters, optimizer = self.parameters, self.optimizer

        def step(x: Value) -> list[Value]:
            doubled = [Blend.apply(parameter, parameter) for parameter in parameters]
            backward(doubled, [x] * len(doubled))
            optimizer.step()
            return [value.detach() / 2 for value in doubled]

        return self.as_mode(step)

    @cached_property
    def sharded(self) -> Callable[..., Any]:
        parameters, graph = self.parameters, self.graph
        loss = self.as_mode(lambda x: graph.loss(parameters, nn.dropout(x, 0.25)))
        return data_parallel(loss, parameters, shards=3)
