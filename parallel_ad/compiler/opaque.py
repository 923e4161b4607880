"""A user's Operation under `jit`: both of its methods run on ndarrays, at every call.

Its forward gives one more result, a *handle* to the fresh node. Its rule is replaced by calls that
take the handle, so the plan orders them after the forward.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from parallel_ad.arrays import Array, DType, Shape, Value, conjugated, read_only
from parallel_ad.engine.rules import fitted, one_entry_each, untraceable
from parallel_ad.graph.mode import current_mode
from parallel_ad.graph.node import Node
from parallel_ad.graph.operation import Builtin, Operation, name_of
from parallel_ad.graph.tensor import Tensor, unwrap, wrap
from parallel_ad.transforms.reverse import vjp


def boxed(value: object) -> Array:
    """Any object as an array, which can pass through a program."""
    box = np.empty((), object)
    box[()] = value
    return box


def replay_forward(make: Callable[[], Operation], *inputs: Any) -> tuple[Any, ...]:
    operation = make()
    # Copies, since it may save them, and the plan will reuse their memory.
    results = operation.forward(*(x.copy() if isinstance(x, np.ndarray) else x for x in inputs))
    return *(results if isinstance(results, tuple) else [results]), boxed(operation)


class UserCall(Builtin):
    """Calls `function` on arrays at every replay, and differentiates it the same way."""

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self.function, self._name = function, name

    def forward(self, *arrays: Array) -> Any:
        self.save(*arrays)
        return self.function(*(array.copy() for array in arrays))

    def backward(self, grad: Value, *inputs: Value) -> Value:
        def pull_back(position: int, grad: Value, *inputs: Value) -> Value:
            def of_one(x: Value) -> Value:
                return self.function(*inputs[:position], x, *inputs[position + 1 :])

            _, pullback = vjp(of_one, inputs[position])
            return conjugated(*pullback(conjugated(grad)))

        return [
            partial(UserCall.apply, grad, *inputs, function=partial(pull_back, k), name=self._name)
            for k in range(len(inputs))
        ]


class ReplayedRule(Builtin):
    """Takes the place of a user's Operation in the graph that is being traced."""

    def __init__(self, operation: Operation, node: Node, handle: Tensor, saved: list[Any]) -> None:
        self._name, self._handle = name_of(operation), handle
        self._saved, self._origins = saved, operation._origins
        self._saved_others = any(
            isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "fc"
            for value in saved
        )
        self._outputs = operation._outputs
        self._node = Node(None, node.edges, node.shape, node.dtype, node.level)
        self._rule = _Rule(
            operation._outputs,
            [(edge.shape, edge.dtype) if edge else None for edge in node.edges],
            [k for k, value in enumerate(self._saved) if isinstance(value, Tensor)],
        )

    def backward(self, grad: Value, *saved: Value) -> Value:
        grads = self._zero_filled(grad) if self._outputs else [grad]
        call = partial(UserCall.apply, name=f"{self._name}.backward")
        inputs = range(len(self._node.edges))
        if not current_mode().recording:
            entries = call(self._handle, *grads, function=self._rule.boxed_entries)
            return [partial(call, entries, function=partial(self._rule.unboxed, k)) for k in inputs]
        # To be differentiated, each entry must be a function of all that the rule depends on.
        operands = [self._handle, *grads, *(saved[k] for k in self._rule.connected)]
        if self._saved_others and (tracer := current_mode().tracer):
            # An operand that raises the usual error if it is ever differentiated.
            alarm = untraceable(np.float64(0), self._node, self)
            operands.append(wrap(alarm._data, alarm._node, tracer.adopt(np.float64(0))._slot))
        return [partial(call, *operands, function=partial(self._rule.entry, k)) for k in inputs]

    def _zero_filled(self, grads: Sequence[Value]) -> list[Value]:
        pairs = zip(grads, self._outputs, strict=True)
        return [np.zeros(*output) if grad is None else grad for grad, output in pairs]


class _Rule:
    """What a replay needs to call a rule. It holds no part of the trace."""

    def __init__(
        self,
        outputs: Sequence[Any],
        inputs: Sequence[tuple[Shape, DType] | None],
        connected: list[int],
    ) -> None:
        self._several, self._inputs, self.connected = len(outputs), inputs, connected

    def _entries(self, operation: Operation, values: Sequence[Value]) -> Sequence[Any]:
        count = self._several or 1
        grads = [
            None if g.dtype.kind not in "fc" else g if isinstance(g, Tensor) else read_only(g)
            for g in values[:count]
        ]
        saved = list(operation._saved)
        for position, value in zip(self.connected, values[count:], strict=False):
            saved[position] = value
        entries = operation.backward(tuple(grads) if self._several else grads[0], *saved)
        return one_entry_each(entries, len(self._inputs), operation)

    def _gradient(self, position: int, operation: Operation, entries: Sequence[Any]) -> Value:
        layout, entry = self._inputs[position], entries[position]
        assert layout is not None
        entry = entry() if callable(entry) else entry
        if entry is None:
            return np.zeros(*layout)
        return fitted(entry, Node(None, (), *layout, level=0), operation, position)

    def boxed_entries(self, handle: Any, *grads: Array) -> Array:
        return boxed((handle[()], self._entries(handle[()], grads)))

    def unboxed(self, position: int, entries: Any) -> Value:
        return self._gradient(position, *entries[()])

    def entry(self, position: int, handle: Value, *values: Value) -> Value:
        operation = unwrap(handle)[()]
        return self._gradient(position, operation, self._entries(operation, values))
