"""Replays a Graph on a batch of inputs at once. The batch's axis always comes first.

A value is batched if it has one more axis than its Var. Each Operation's `batch` method gets the
values and says what it would give for all of them; one that has none is called for each in turn.
"""

from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np

from parallel_ad.arrays import Array
from parallel_ad.core.mode import changed_mode
from parallel_ad.core.operation import name_of
from parallel_ad.core.tensor import Operand, Value
from parallel_ad.errors import TraceError
from parallel_ad.ir.graph import Grads, Graph, Literal, Mask, Step, Var, spread
from parallel_ad.ir.nested import Nested
from parallel_ad.ir.opaque import UserCall, UserForward
from parallel_ad.ir.replay import Detach, apply_step, replay
from parallel_ad.ops.batching import batch_size
from parallel_ad.runtime import tasks
from parallel_ad.transforms.pullbacks import derive, not_none, present, pullback_of


def replay_batched(graph: Graph, inputs: Sequence[Value]) -> list[Value]:
    """An output that depends on no batched input comes without the batch's axis."""
    return replay(graph, inputs, _apply_batched)


def is_batched(value: Operand | Var, var: Var) -> bool:
    return type(var) is not Literal and len(getattr(value, "shape", ())) > len(var.shape)


def batched_among(values: Sequence[Operand | Var], variables: Sequence[Var]) -> Mask:
    return tuple(map(is_batched, values, variables))


def as_batch(value: Value, var: Var, size: int) -> Value:
    shape = (size, *var.shape)
    return value if np.shape(value) == shape else np.broadcast_to(value, shape)


def as_batches(xs: Sequence[Value], like: Sequence[Var], wanted: Mask, size: int) -> list[Value]:
    each = zip(xs, like, wanted, strict=True)
    return [as_batch(x, var, size) if flag else x for x, var, flag in each]


def _apply_batched(step: Step, operands: list[Value]) -> Sequence[Value]:
    batched = batched_among(operands, step.inputs)
    if not any(batched) or step.kind is Detach:
        return apply_step(step, operands)
    rule = getattr(step.operation(), "batch", None)
    if rule is not None and (result := rule(batched, *operands)) is not NotImplemented:
        return result if isinstance(result, tuple | list) else (result,)
    inputs = list(dict.fromkeys(var for var in step.inputs if type(var) is not Literal))
    values = dict(zip(step.inputs, operands, strict=True))
    given = [values[var] for var in inputs]
    graph, size = Graph(inputs, [step], step.outputs), batch_size(batched, operands)
    return Looped.apply(*given, graph=graph, batched=batched_among(given, inputs), size=size)


def batched_graph(graph: Graph, batched: Mask, size: int, forced: Mask) -> tuple[Graph, Mask]:
    """The Graph for a batch, and which of its outputs are batched: at least the `forced` ones."""

    def function(*inputs: Value) -> list[Value]:
        return as_batches(replay_batched(graph, inputs), graph.outputs, forced, size)

    def make() -> tuple[Graph, Mask]:
        made, _ = derive(function, widened(graph.inputs, batched, size))
        return made, batched_among(made.outputs, graph.outputs)

    return graph.derived(("batched", batched, size, forced), make)


def widened(variables: Iterable[Var], batched: Iterable[bool], size: int) -> list[Var]:
    """The Vars, with a new first axis of `size` on those that are `batched`."""
    pairs = zip(variables, batched, strict=True)
    return [Var((size, *var.shape), var.dtype) if flag else var for var, flag in pairs]


def stacked(variables: Iterable[Var], size: int) -> list[Var]:
    return [Var((size, *var.shape), var.dtype) for var in variables]


class Looped(Nested):
    """Runs a Graph of one Step on each member of a batch."""

    def __init__(self, graph: Graph, batched: Mask, size: int) -> None:
        self.graph, self.batched, self.size = graph, batched, size
        self._name = f"{name_of(graph.steps[0].operation())} for each"

    def results(self) -> list[Var]:
        return stacked(self.graph.outputs, self.size)

    def run(self, *inputs: Array) -> list[Array]:
        stacks = [np.empty(var.shape, var.dtype) for var in self.results()]

        def run_one(index: int) -> None:
            given = [x[index, ...] if b else x for x, b in zip(inputs, self.batched, strict=True)]
            for stack, y in zip(stacks, replay(self.graph, given), strict=True):
                if np.shape(y) != stack.shape[1:]:
                    raise TraceError(
                        f"vmap needs shapes that do not depend on values, as jit does, but one "
                        f"member gave {np.shape(y)} and another {stack.shape[1:]}. Instead of a "
                        "boolean index, use np.where."
                    )
                stack[index, ...] = y

        calls = [partial(run_one, index) for index in range(self.size)]
        with changed_mode(watcher=None):
            if self.graph.steps[0].kind in (UserForward, UserCall):
                tasks.spread(calls)
            else:
                for call in calls:
                    call()
        return stacks

    def keep(self, inputs: Sequence[Array], results: Sequence[Array]) -> None:
        self.save(*inputs, *results)

    def backward(self, grads: Grads, *saved: Value) -> Grads:
        graph, used = self.graph, present(grads)
        inputs, results = saved[: len(graph.inputs)], saved[len(graph.inputs) :]
        pullback = pullback_of(graph, self._varied, used)
        backward, needed = pullback.given(lambda step, var: True)
        kept = [results[graph.outputs.index(var)] for var in needed]
        found = replay_batched(backward, [*inputs, *not_none(grads), *kept])
        # The engine sums over the batch where the input was shared.
        batches = map(partial(as_batch, size=self.size), found, backward.outputs)
        return spread(batches, pullback.reached)
