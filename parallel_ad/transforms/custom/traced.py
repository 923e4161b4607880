"""A custom rule in a Graph: its code is traced into a Graph of its own, where the call stands.

A rule may call its function again, whose rule then serves the next order. So rules are traced
within rules, as deeply as the transforms that are running could need.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any

import numpy as np

from parallel_ad import trees
from parallel_ad.core.mode import current_mode
from parallel_ad.core.tensor import Tensor, Value
from parallel_ad.errors import GraphError
from parallel_ad.ir.bodies import RecordedBody, is_array, record
from parallel_ad.ir.graph import Grads, Graph, Mask, Var, chosen, merged, split, spread
from parallel_ad.ir.nested import PassingThrough
from parallel_ad.ir.replay import replay
from parallel_ad.ir.simplify import drop_dead_work
from parallel_ad.ops.batching import batch_size
from parallel_ad.ops.logic import detached
from parallel_ad.runtime.context import context_variable
from parallel_ad.transforms.batching import as_batches, batched_graph
from parallel_ad.transforms.containers import as_given, describe, or_zeros
from parallel_ad.transforms.custom.calls import CustomCall, FlatResult, JvpCall
from parallel_ad.transforms.custom.transposition import (
    OF_GRADIENTS,
    OF_TANGENTS,
    has_tangents,
    transposed_rule,
)
from parallel_ad.transforms.fallback import refuse_draws
from parallel_ad.transforms.forward import with_tangents
from parallel_ad.transforms.invariants import before_the_loop
from parallel_ad.transforms.pullbacks import present, pull_back
from parallel_ad.transforms.signatures import Function
from parallel_ad.transforms.tangents import sum_of
from parallel_ad.trees import Tree

_depth: ContextVar[int] = context_variable("rule_depth", default=0)


def record_call(call: CustomCall) -> Callable[[], Tree]:
    """Trace the function and its rule, and give the function that applies them."""
    results: list[FlatResult] = []

    def attached(*values: Tensor) -> list[Tree]:
        result, outputs = _with_rule(call, values)
        results.append(result)
        return trees.flatten(result.of(outputs))[0]

    graph, captured, draws, leaves = record(attached, call.values, call.name)
    refuse_draws(draws, call.name)

    def apply() -> Tree:
        is_output = list(map(is_array, leaves))
        outputs = map(as_given, replay(graph, [*captured, *call.values]), chosen(leaves, is_output))
        return trees.unflatten(results[0].structure, merged(outputs, is_output, leaves))

    return apply


def _recorded(function: Function, like: Sequence[Value], name: str) -> RecordedBody:
    recording = record(function, like, name)
    refuse_draws(recording.draws, name)
    return recording


def _with_rule(call: CustomCall, values: Sequence[Tensor]) -> tuple[FlatResult, Sequence[Value]]:
    def function(*given: Value) -> Tree:
        return (result := call.function(*given)).of(result.arrays)

    graph, closed_over, _, tree = _recorded(function, values, call.name)
    leaves, structure = trees.flatten(tree)
    found = replay(graph, [*map(detached, closed_over), *map(detached, values)])
    is_output = list(map(is_array, leaves))
    leaves = merged(map(as_given, found, chosen(leaves, is_output)), is_output, leaves)
    result = FlatResult(trees.unflatten(structure, leaves))
    if not result.arrays:
        return result, ()
    graph = graph.giving(y for y in graph.outputs if y.is_inexact)
    # Forward mode transposes a pullback, so each transform may use up two levels of rules.
    if _depth.get() > 2 * len(current_mode().levels):
        rule, residuals = None, list[Value]()
    else:
        token = _depth.set(_depth.get() + 1)
        try:
            rule, residuals = _rule_of(call, values, result)
        finally:
            _depth.reset(token)
    # Both Graphs take the residuals, what the function closes over, and the values.
    unused = [Var(np.shape(x), np.result_type(x)) for x in residuals]
    if rule is not None:
        own, vectors = split(rule.inputs, len(residuals))
        rule = Graph([*own, *map(Var.twin, graph.inputs), *vectors], rule.steps, rule.outputs)
    graph = drop_dead_work(Graph([*unused, *graph.inputs], graph.steps, graph.outputs))
    kind = CustomJvp if isinstance(call, JvpCall) else CustomVjp
    settings = {"function": graph, "rule": rule, "unmoved": len(residuals), "values": len(values)}
    return result, kind.apply(
        *residuals, *closed_over, *values, *result.arrays, name=call.name, **settings
    )


def _rule_of(
    call: CustomCall, values: Sequence[Tensor], result: FlatResult
) -> tuple[Graph, list[Value]]:
    """The rule's linear part, and the residuals that it takes before its gradients or tangents."""

    def check(other: FlatResult) -> None:
        ours, theirs = (list(map(describe, x.arrays)) for x in (result, other))
        if ours != theirs:
            raise TypeError(f"{call.name} returns {ours}, but its rule gives the result {theirs}.")

    def filled(derivatives: Grads, like: Sequence[Value]) -> list[Value]:
        return list(map(or_zeros, derivatives, [Var(x.shape, x.dtype) for x in like]))

    if not isinstance(call, JvpCall):
        other, pullback = call.linearised(values)
        check(other)
        graph, captured, _, _ = _recorded(
            lambda *seeds: filled(pullback(seeds), values), result.arrays, call.name
        )
        return graph, captured

    def linear(*tangents: Value) -> list[Value]:
        other, pushed = call.pushed(values, tangents)
        check(other)
        return filled(pushed, result.arrays)

    graph, captured, _, _ = _recorded(linear, values, call.name)
    return before_the_loop(graph, captured, sure_to_run=True)


class CustomVjp(PassingThrough):
    """Inputs: `unmoved` residuals, what the function closes over, its `values`, and its results.

    The rule takes the same, with gradients in the place of the results, and gives the values' ones.
    """

    def __init__(
        self, function: Graph, rule: Graph | None, unmoved: int, values: int, name: str
    ) -> None:
        self.function, self.rule, self.unmoved, self.values, self._name = (
            function,
            rule,
            unmoved,
            values,
            name,
        )

    def results(self) -> Sequence[Var]:
        return self.function.outputs

    def _rule(self) -> Graph:
        if self.rule is None:
            raise GraphError(
                f"{self._name} was compiled for derivatives of a lower order. Put `jit` outside "
                "all the transforms."
            )
        return self.rule

    def backward(self, grads: Grads, *inputs: Value) -> Grads:
        count = len(inputs) - self.values
        varied = [
            *[False] * self.unmoved,
            *self._varied[self.unmoved : count],
            *[False] * self.values,
        ]
        # The rule says nothing of what the function closes over, so its own code does.
        found = (
            pull_back(self.function, inputs, tuple(varied), grads)[1]
            if any(varied)
            else spread((), varied)
        )
        if any(self._varied[count : len(inputs)]):
            seeds = list(map(or_zeros, grads, self.results()))
            found = [*found[:count], *self._pulled(inputs, seeds)]
        return [*found, *[None] * len(grads)]

    def push(self, tangents: Grads, is_curved: bool, *inputs: Value) -> Grads:
        _, closed_over, own, _ = split(
            tangents, self.unmoved, len(inputs) - self.values - self.unmoved, self.values
        )
        terms: list[Grads] = []
        if any(present(own)):
            directions = list(map(or_zeros, own, self.function.inputs[-self.values :]))
            terms.append(self._pushed(inputs, directions))
        if any(present(closed_over)):
            moving = [*[None] * self.unmoved, *closed_over, *[None] * self.values]
            terms.append(with_tangents(self.function, inputs, moving, is_curved)[1])
        return [sum_of(parts) for parts in zip(*terms, strict=True)] or [None] * len(self.results())

    def _ruled(self, inputs: Sequence[Value], *vectors: Value) -> Grads:
        return replay(self._rule(), [*inputs, *vectors])

    def _pulled(self, inputs: Sequence[Value], seeds: Sequence[Value]) -> Grads:
        return self._ruled(inputs, *seeds)

    def _pushed(self, inputs: Sequence[Value], tangents: Sequence[Value]) -> Grads:
        linear = partial(self._ruled, inputs)
        return transposed_rule(linear, self.results(), self._name, OF_GRADIENTS)(tangents)

    def batch(self, batched: Mask, *given: Value) -> Sequence[Value]:
        size, count = batch_size(batched, given), len(self.function.inputs) - self.values
        # Each member has its own derivative in a value that all share.
        flags = (*batched[:count], *[True] * (len(given) - count))
        given = tuple(as_batches(given, [*self.function.inputs, *self.results()], flags, size))

        def for_batch(graph: Graph) -> Graph:
            wide = (*flags[:count], *[True] * (len(graph.inputs) - count))
            return batched_graph(graph, wide, size, (True,) * len(graph.outputs))[0]

        settings = {
            "function": for_batch(self.function),
            "rule": self.rule and for_batch(self.rule),
        }
        return self.apply(*given, **self._settings | settings)


class CustomJvp(CustomVjp):
    """Its rule takes the values' tangents, and gives those of the results."""

    @classmethod
    def apply(cls, *inputs: Any, **settings: Any) -> Any:
        own = inputs[: len((function := settings["function"]).inputs)]
        if has_tangents(own):
            return tuple(replay(function, own))
        return super().apply(*inputs, **settings)

    def _pulled(self, inputs: Sequence[Value], seeds: Sequence[Value]) -> Grads:
        linear, like = partial(self._ruled, inputs), self.function.inputs[-self.values :]
        return transposed_rule(linear, like, self._name, OF_TANGENTS)(seeds)

    def _pushed(self, inputs: Sequence[Value], tangents: Sequence[Value]) -> Grads:
        return self._ruled(inputs, *tangents)
