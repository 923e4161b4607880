"""Applies a Graph's Operations again: to arrays, to Tensors, or into another recording."""

from collections.abc import Callable, Sequence
from typing import Any

from parallel_ad.arrays import Array
from parallel_ad.core.mode import current_mode
from parallel_ad.core.operation import Builtin
from parallel_ad.core.tensor import Operand, Tensor, Value
from parallel_ad.ir.examples import with_noted_mask
from parallel_ad.ir.graph import Graph, Literal, Step, Var
from parallel_ad.ops.logic import WithoutGradient

#: Gives a Step's results from the values of its inputs.
Interpreter = Callable[[Step, list[Value]], Sequence[Value]]


class Detach(Builtin):
    """Marks where the recorded function let no gradient through."""

    def forward(self, x: Array) -> Array:
        return x


def apply_step(step: Step, operands: list[Value]) -> Sequence[Value]:
    if step.kind is Detach:
        return [x.detach() if isinstance(x, Tensor) else x for x in operands]
    if (tracer := current_mode().tracer) is not None and _has_no_rule(step):
        # Running it on placeholders might give other shapes.
        return tracer.repeat(step, operands)
    results = step.kind.apply(*operands, **step.settings)
    return results if isinstance(results, tuple) else (results,)


def _has_no_rule(step: Step) -> bool:
    are_integers = all(y.dtype.kind in "biu" for y in step.outputs)
    return step.kind is WithoutGradient or (are_integers and step.kind._builtin)


def replay(
    graph: Graph, inputs: Sequence[Operand], interpreter: Interpreter = apply_step
) -> list[Value]:
    """The Graph's outputs for these inputs. Each value is dropped after its last use."""
    values: dict[Var, Any] = dict(zip(graph.inputs, inputs, strict=True))
    recorded = current_mode().tracer is not None
    for step, ended in zip(graph.steps, graph.derived("ends", lambda: _ends(graph)), strict=True):
        operands = [x.value if isinstance(x, Literal) else values[x] for x in step.inputs]
        if recorded:
            operands = list(map(with_noted_mask, step.inputs, operands))
        values.update(zip(step.outputs, interpreter(step, operands), strict=True))
        for var in ended:
            del values[var]
    return [x.value if isinstance(x, Literal) else values[x] for x in graph.outputs]


def _ends(graph: Graph) -> list[list[Var]]:
    """For each Step, the values that nothing after it reads."""
    read = set(graph.outputs)
    ends = []
    for step in reversed(graph.steps):
        ends.append([x for x in {*step.inputs, *step.outputs} - read if type(x) is not Literal])
        read.update(step.inputs)
    return ends[::-1]
