"""A loop taken apart, so that a pass can add to it and put it together again."""

from typing import NamedTuple

from parallel_ad.ir.graph import Graph, Step, Var, split
from parallel_ad.ir.simplify import drop_dead_work


class Carried(NamedTuple):
    init: Var
    #: Inside the body: before a step, and after it.
    old: Var
    new: Var
    final: Var


class LoopParts:
    def __init__(self, step: Step) -> None:
        self._step, self.body = step, step.settings["body"]
        counts = step.settings["constants"], step.settings["carries"]
        outer, inner = split(step.inputs, *counts), split(self.body.inputs, *counts)
        self.steps: list[Step] = list(self.body.steps)
        #: From each Var inside the body, to the one outside.
        self.constants = dict(zip(inner[0], outer[0], strict=True))
        self.rows = dict(zip(inner[2], outer[2], strict=True))
        self.carries = list(map(Carried, outer[1], inner[1], self.body.outputs, step.outputs))
        self.ys = list(zip(self.body.outputs[counts[1] :], step.outputs[counts[1] :], strict=False))
        self._count = step.outputs[len(self.body.outputs) :]

    @property
    def length(self) -> int:
        return int(self._step.settings["length"])

    def stacked(self, var: Var) -> Var:
        return Var((self.length, *var.shape), var.dtype)

    def joined(self) -> Step:
        init, old, new, final = list(zip(*self.carries, strict=True)) or [()] * 4
        ys, stacks = list(zip(*self.ys, strict=True)) or [()] * 2
        body = Graph([*self.constants, *old, *self.rows], self.steps, [*new, *ys])
        counts = {"constants": len(self.constants), "carries": len(self.carries)}
        return Step(
            self._step.kind,
            {**self._step.settings, **counts, "body": drop_dead_work(body)},
            (*self.constants.values(), *init, *self.rows.values()),
            (*final, *stacks, *self._count),
        )
