"""What a loop or a branch hands from its forward work to its pullback: the *residuals*.

Where a pullback reads only a few elements of a large array, those are the residual. So reversing a
step that changes part of an array stores what the step touched, and not the array.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from parallel_ad.ir.graph import Graph, Literal, Step, Var, split
from parallel_ad.ir.nested import PassingThrough
from parallel_ad.ir.replay import Detach
from parallel_ad.ir.simplify import drop_dead_work, simplified
from parallel_ad.ops import indexing, joining, logic, shapes
from parallel_ad.transforms.pullbacks import Pullback

_MOVES = (
    *(Detach, shapes.Reshape, shapes.Transpose, shapes.BroadcastTo, shapes.Cast, shapes.Copy),
    *(logic.Where, joining.Concatenate, joining.Stack, PassingThrough),
    *(indexing.Index, indexing.Lookup, indexing.Assign, indexing.Scatter),
)
_ARITHMETIC = {np.add, np.subtract, np.multiply, np.divide, np.negative, np.square}
_ARITHMETIC |= {np.maximum, np.minimum, np.absolute}
# Past this, a loop stores only its carries, and computes the rest of each step again.
_MOST_SAVED_BYTES = 1 << 29
# A smaller array is stored whole.
_FEWEST_BYTES = 256


class Residuals(NamedTuple):
    #: A loop's body, whose outputs are the carries and then the residuals.
    forward: Graph
    #: Its pullback. The inputs are the constants, the rows, the seeds and the residuals.
    backward: Graph
    #: How many bytes one step's residuals have.
    nbytes: int


def residuals_of(
    body: Graph, constants: int, carries: int, pullback: Pullback, length: int
) -> Residuals:
    changing = body.depending_on(body.inputs[constants:])

    def storing(is_stored: Callable[[Step, Var], bool]) -> Residuals:
        graph, saved = pullback.given(lambda step, var: var in changing and is_stored(step, var))
        own, seeds, kept = split(
            graph.inputs, len(body.inputs), len(graph.inputs) - len(body.inputs) - len(saved)
        )
        fixed, carried, rows = split(own, constants, carries)
        originals = dict(zip([*own, *kept], [*body.inputs, *saved], strict=True))
        picking, graph = narrowed(graph, [*carried, *kept], seeds)
        steps = list(body.steps)
        picks = picking.inlined([originals[x] for x in picking.inputs], steps)
        originals.update(zip(picking.outputs, picks, strict=True))
        read = graph.read()
        stored = [x for x in (*carried, *kept, *picking.outputs) if x in read]
        outputs = [*body.outputs[:carries], *(originals[x] for x in stored)]
        return Residuals(
            simplified(Graph(body.inputs, steps, outputs)),
            Graph([*fixed, *rows, *seeds, *stored], graph.steps, graph.outputs),
            sum(x.nbytes for x in stored),
        )

    if length * (ample := storing(_is_worth_storing)).nbytes <= _MOST_SAVED_BYTES:
        return ample
    return min(ample, storing(lambda step, var: False), key=lambda x: x.nbytes)


def _is_worth_storing(step: Step, var: Var) -> bool:
    """Whether storing a result at every step costs less than computing it again."""
    ufunc = getattr(step.kind, "ufunc", None)
    cheap = issubclass(step.kind, _MOVES) or (ufunc in _ARITHMETIC and "axes" not in step.settings)
    return not cheap and var.dtype.kind in "iufc"


def narrowed(pullback: Graph, arrays: Iterable[Var], seeds: Sequence[Var]) -> tuple[Graph, Graph]:
    """Free a pullback of those `arrays` among its inputs from which it needs only small results.

    The first Graph gives those results from some of the pullback's inputs. The second is the
    pullback that takes them as further inputs.
    """
    graph, seeded, picks = pullback, pullback.depending_on(seeds), list[Var]()
    for array in arrays:
        if array.nbytes >= _FEWEST_BYTES and (found := _small_results(graph, array, seeded)):
            graph, picks = graph.taking(found), [*picks, *found]
    read = graph.read()
    picking = drop_dead_work(pullback.giving(x for x in picks if x in read))
    read = picking.read()
    inputs = [x for x in pullback.inputs if x in read]
    after = Graph([*pullback.inputs, *picking.outputs], graph.steps, graph.outputs)
    return Graph(inputs, picking.steps, picking.outputs), after


def narrowed_branches(pullbacks: Sequence[Graph], count: int) -> tuple[list[Graph], list[Graph]]:
    """`narrowed`, for the branches of a Cond with `count` inputs. Each takes the results of all."""
    pairs = [narrowed(x, x.inputs[:count], x.inputs[count:]) for x in pullbacks]
    picking, after = list[Graph](), list[Graph]()
    for pullback, (before, rest) in zip(pullbacks, pairs, strict=True):
        picks = [y if other is before else y.twin() for other, _ in pairs for y in other.outputs]
        unused = [y for y in picks if y not in before.outputs]
        zeros = [
            Step(shapes.BroadcastTo, {"shape": y.shape}, (Literal(y.dtype.type(0)),), (y,))
            for y in unused
        ]
        picking += [Graph(pullback.inputs[:count], [*before.steps, *zeros], picks)] * bool(picks)
        after.append(Graph([*pullback.inputs, *picks], rest.steps, rest.outputs))
    return picking, after


def _small_results(graph: Graph, array: Var, seeded: set[Var]) -> list[Var] | None:
    """The first small values on every way from the array to a gradient, if they save memory."""
    large, small, read = {array}, [], graph.read()
    for step in graph.steps:
        if not large.isdisjoint(step.inputs):
            if step.outputs[0] in seeded or Graph((), [step], ()).calls_users:
                return None
            large.update(y for y in step.outputs if 4 * y.nbytes > array.nbytes)
            small += [y for y in step.outputs if y not in large and y in read]
    saves = 2 * sum(y.nbytes for y in small) <= array.nbytes
    return small if saves and large.isdisjoint(graph.outputs) else None
