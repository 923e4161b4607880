"""The Graph of a Graph's gradients: replay it on Tensors, and record the backward pass."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

from parallel_ad.core.mode import changed_mode
from parallel_ad.core.tensor import Operand, Value, conjugated
from parallel_ad.engine.tape import Tape
from parallel_ad.ir.bodies import record
from parallel_ad.ir.graph import Grads, Graph, Mask, Step, Var, chosen, merged, spread
from parallel_ad.ir.replay import Interpreter, apply_step, replay
from parallel_ad.ir.simplify import drop_dead_work
from parallel_ad.observation import unobserved

T = TypeVar("T")


def pull_back(
    graph: Graph,
    inputs: Sequence[Value],
    varied: Mask,
    grads: Grads,
    interpreter: Interpreter = apply_step,
) -> tuple[list[Value], Grads]:
    """The Graph's outputs, and the gradient in each input, as a rule would give it."""
    used, outputs = present(grads), []

    def of_varied(*values: Value) -> list[Value]:
        outputs.extend(replay(graph, merged(values, varied, inputs), interpreter))
        return chosen(outputs, used)

    tape = Tape(of_varied, chosen(inputs, varied), "backward", has_aux=False)
    # Rules take and give conjugated gradients, while a Tape takes and gives plain ones.
    found, _ = tape.gradients(list(map(conjugated, not_none(grads))), retain=False)
    return outputs, spread([grad if grad is None else conjugated(grad) for grad in found], varied)


def present(values: Sequence[object]) -> Mask:
    return tuple([value is not None for value in values])


def not_none(values: Iterable[T | None]) -> list[T]:
    return [value for value in values if value is not None]


def derive(
    function: Callable[..., Grads], inputs: Sequence[Operand | Var], varied: bool = True
) -> tuple[Graph, Mask]:
    """The Graph of a function of the library, and which of its results are not None.

    The function must close over no array, so that its Graph can be kept and used again.
    """
    with changed_mode(recording=True, tracer=None, pinned=None, stand_ins=None, partition=None):
        work = partial(record, function, inputs, "a transform", varied, is_derived=True)
        graph, made, _, results = unobserved(work)
    return graph.with_constants(made), present(results)


class Pullback(NamedTuple):
    """A Graph from another's inputs and the seeds of its used outputs, to its nonzero gradients."""

    graph: Graph
    #: Which inputs get a gradient.
    reached: Mask
    #: For each forward result that it computes again: the original Step and Var.
    originals: dict[Var, tuple[Step, Var]]

    def given(self, known: Callable[[Step, Var], bool]) -> tuple[Graph, list[Var]]:
        """The Graph with the `known` forward results as further inputs, and their original Vars."""
        taken = {var: old for var, (step, old) in self.originals.items() if known(step, old)}
        graph = drop_dead_work(self.graph.taking(list(taken)))
        read = graph.read()
        needed = [var for var in taken if var in read]
        graph = Graph([*self.graph.inputs, *needed], graph.steps, graph.outputs)
        return graph, [taken[var] for var in needed]


def pullback_of(graph: Graph, varied: Mask, used: Mask) -> Pullback:
    def make() -> Pullback:
        originals: dict[Var, tuple[Step, Var]] = {}

        def noting(step: Step, operands: list[Value]) -> Sequence[Value]:
            results: Sequence[Any] = apply_step(step, operands)  # Tensors, since it is recorded.
            for result, var in zip(results, step.outputs, strict=True):
                originals.setdefault(result._slot, (step, var))
            return results

        def gradients(*values: Value) -> Grads:
            inputs, seeds = values[: len(graph.inputs)], values[len(graph.inputs) :]
            return pull_back(graph, inputs, varied, spread(seeds, used), noting)[1]

        joint, reached = derive(gradients, [*graph.inputs, *chosen(graph.outputs, used)])
        made = {var for step in joint.steps for var in step.outputs}
        return Pullback(joint, reached, {k: v for k, v in originals.items() if k in made})

    return graph.derived(("pullback", varied, used), make)
