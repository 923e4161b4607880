"""The Graph of a Graph's gradients: replay it on Tensors, and record the backward pass."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from parallel_ad.core.mode import changed_mode
from parallel_ad.core.tensor import Value, conjugated
from parallel_ad.engine.tape import Tape
from parallel_ad.ir.bodies import record
from parallel_ad.ir.graph import Graph, Mask, Step, Var, chosen, spread
from parallel_ad.ir.replay import Interpreter, apply_step, replay
from parallel_ad.ir.simplify import drop_dead_work
from parallel_ad.observation import unobserved


def pull_back(
    graph: Graph,
    inputs: Sequence[Value],
    varied: Mask,
    grads: Sequence[Value],
    interpreter: Interpreter = apply_step,
) -> tuple[list[Value], list[Value]]:
    """The outputs, and what a rule gives for each input. A gradient of None means zero."""
    used, outputs = present(grads), []

    def of_varied(*values: Value) -> list[Value]:
        pairs = zip(spread(values, varied), inputs, strict=True)
        complete = [given if value is None else value for value, given in pairs]
        outputs.extend(replay(graph, complete, interpreter))
        return chosen(outputs, used)

    tape = Tape(of_varied, chosen(inputs, varied), "backward", has_aux=False)
    # A rule works on conjugates, which a whole pass does not.
    found, _ = tape.gradients([conjugated(grad) for grad in chosen(grads, used)], retain=False)
    return outputs, spread([grad if grad is None else conjugated(grad) for grad in found], varied)


def present(values: Sequence[object]) -> Mask:
    return tuple([value is not None for value in values])


def derive(
    function: Callable[..., Sequence[Value]], inputs: Sequence[Value], varied: bool = True
) -> tuple[Graph, Mask]:
    """The Graph of a function of the library, and which of its results are not None.

    The function must close over no array, so that its Graph can be kept and used again.
    """
    with changed_mode(recording=True, tracer=None, pinned=None, stand_ins=None, partition=None):
        work = partial(record, function, inputs, "a transform", varied, is_derived=True)
        graph, made, _, results = unobserved(work)
    return graph.with_constants(made), present(results)


class Pullback(NamedTuple):
    """From a Graph's inputs and the seeds of its used outputs, to the gradients that exist."""

    graph: Graph
    #: Which inputs get a gradient.
    reached: Mask
    #: For the results that it computes again: the original Step and Var of each.
    originals: dict[Var, tuple[Step, Var]]

    def given(self, known: Callable[[Step, Var], bool]) -> tuple[Graph, list[Var]]:
        """The same, but taking results that are `known` as further inputs, and which those are."""
        taken = {
            var: original
            for var, (step, original) in self.originals.items()
            if known(step, original)
        }
        steps = []
        for step in self.graph.steps:
            if not all(var in taken for var in step.outputs):
                outputs = tuple([var.twin() if var in taken else var for var in step.outputs])
                steps.append(step._replace(outputs=outputs))
        graph = drop_dead_work(Graph(self.graph.inputs, steps, self.graph.outputs))
        read = graph.read()
        needed = [var for var in taken if var in read]
        graph = Graph([*graph.inputs, *needed], graph.steps, graph.outputs)
        return graph, [taken[var] for var in needed]


def pullback_of(graph: Graph, varied: Mask, used: Mask) -> Pullback:
    def make() -> Pullback:
        originals: dict[Var, tuple[Step, Var]] = {}

        def noting(step: Step, operands: list[Value]) -> Sequence[Value]:
            results = apply_step(step, operands)
            for result, var in zip(results, step.outputs, strict=True):
                originals.setdefault(result._slot, (step, var))
            return results

        def gradients(*values: Value) -> list[Value]:
            inputs, seeds = values[: len(graph.inputs)], values[len(graph.inputs) :]
            return pull_back(graph, inputs, varied, spread(seeds, used), noting)[1]

        joint, reached = derive(gradients, [*graph.inputs, *chosen(graph.outputs, used)])
        made = {var for step in joint.steps for var in step.outputs}
        return Pullback(joint, reached, {k: v for k, v in originals.items() if k in made})

    return graph.derived(("pullback", varied, used), make)
