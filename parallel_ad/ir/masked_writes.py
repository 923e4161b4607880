"""Chooses between the values at an index, and not between two versions of a whole array.

y = Assign(x, v, i)                 y = Assign(x, v, i)
z = where(c, y, x)          =>      z = Assign(y, where(c[i], y[i], x[i]), i)

A rejected move of a Monte Carlo chain looks like this. It is rewritten before any gradient is
taken, so that a gradient too costs only what the write touches.
"""

import math
from collections.abc import Sequence

import numpy as np

from parallel_ad.arrays import Shape
from parallel_ad.core.operation import Operation
from parallel_ad.ir.graph import Graph, Settings, Step, Var
from parallel_ad.ir.simplify import drop_dead_work
from parallel_ad.ops.indexing import Assign, Index, join_index
from parallel_ad.ops.logic import Where
from parallel_ad.ops.shapes import BroadcastTo, Cast, Copy, Reshape

# A smaller array stays in registers or in a few vectors, where an index would cost more.
FEWEST_BYTES = 512


def is_same_elements(step: Step) -> bool:
    """Whether its result is its input, at most in another shape."""
    copies = step.kind in (Cast, Copy, Reshape)
    return copies and step.inputs[0].dtype == step.outputs[0].dtype


def narrow_choices(graph: Graph) -> Graph:
    if not {Assign, Where}.issubset(step.kind for step in graph.steps):
        return graph
    makers = graph.makers()
    steps: list[Step] = []

    def original(var: Var) -> Var:
        while (step := makers.get(var)) and is_same_elements(step) and step.kind is not Reshape:
            var = step.inputs[0]
        return var

    def writes(new: Var, old: Var) -> list[Step]:
        """The assignments that lead from `old` to `new`, if that is all that does."""
        found: list[Step] = []
        while (new := original(new)) is not original(old):
            if (step := makers.get(new)) is None or not is_small_write(step):
                return []
            found.append(step)
            new = step.inputs[0]
        return found

    for step in graph.steps:
        made = [step]
        for side in (1, 2) if step.kind is Where else ():
            (y,), new, old = step.outputs, step.inputs[side], step.inputs[3 - side]
            is_alike = (old.shape, old.dtype) == (y.shape, y.dtype) and y.nbytes >= FEWEST_BYTES
            if is_alike and (found := writes(new, old)):
                made = _chosen_at_indices(step, side, found)
        steps += made
    return drop_dead_work(Graph(graph.inputs, steps, graph.outputs))


def _picked_shape(write: Step) -> Shape:
    x, _, *arrays = write.inputs
    index = join_index(write.settings["template"], (np.zeros(k.shape, np.intp) for k in arrays))
    return tuple(np.broadcast_to(False, x.shape)[index].shape)


def is_small_write(step: Step) -> bool:
    if step.kind is not Assign or any(x.dtype.kind == "b" for x in step.inputs[2:]):
        return False
    return 4 * math.prod(_picked_shape(step)) < step.outputs[0].size


def _chosen_at_indices(choice: Step, side: int, writes: list[Step]) -> list[Step]:
    """Start from the new version, and put old values back where those are chosen."""
    condition, new, old = choice.inputs[0], choice.inputs[side], choice.inputs[3 - side]
    (y,), everywhere = choice.outputs, Var(old.shape, condition.dtype)
    steps = [Step(BroadcastTo, {"shape": y.shape}, (condition,), (everywhere,))]

    def added(kind: type[Operation], settings: Settings, inputs: Sequence[Var], like: Var) -> Var:
        steps.append(Step(kind, settings, tuple(inputs), (like,)))
        return like

    for write in writes:
        arrays, shape, at = write.inputs[2:], _picked_shape(write), write.settings
        flag, kept, dropped = (
            added(Index, at, (x, *arrays), Var(shape, x.dtype)) for x in (everywhere, new, old)
        )
        options = (kept, dropped) if side == 1 else (dropped, kept)
        value = added(Where, {}, (flag, *options), kept.twin())
        new = added(Assign, at, (new, value, *arrays), y if write is writes[-1] else y.twin())
    return steps
