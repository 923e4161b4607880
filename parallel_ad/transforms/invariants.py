"""The work in a loop's body that is the same at every step."""

from collections.abc import Sequence

from parallel_ad.core.tensor import Value, alias
from parallel_ad.ir.graph import Graph, Literal, Step, Var
from parallel_ad.ir.replay import replay
from parallel_ad.transforms.masking import can_fail


def split_invariants(body: Graph, constants: int, sure_to_run: bool) -> tuple[Graph, Graph]:
    """A Graph from the body's constants to new ones, and the body that takes those instead."""
    fixed, before, inside = set(body.inputs[:constants]), list[Step](), list[Step]()
    for step in body.steps:
        moves = all(var in fixed or type(var) is Literal for var in step.inputs)
        if moves and not step.runs_unused and (sure_to_run or not can_fail(Graph((), [step], ()))):
            fixed.update(step.outputs)
            before.append(step)
        else:
            inside.append(step)
    read = Graph((), inside, body.outputs).read()
    made = [*body.inputs[:constants], *(var for step in before for var in step.outputs)]
    taken: list[Var] = [var for var in made if var in read]
    return (
        Graph(body.inputs[:constants], before, taken),
        Graph([*taken, *body.inputs[constants:]], inside, body.outputs),
    )


def before_the_loop(
    body: Graph, constants: Sequence[Value], sure_to_run: bool
) -> tuple[Graph, list[Value]]:
    """Do the invariant work now, so that its gradient is taken once too. Gives the new loop."""
    before, body = split_invariants(body, len(constants), sure_to_run)
    return body, replay(before, [alias(x) for x in constants])
