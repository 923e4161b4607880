"""What Scan and While share: a body whose inputs are constants and then carries."""

from collections.abc import Sequence
from typing import TypeVar

from parallel_ad.ir.graph import Graph, Mask, Step, chosen, either, split
from parallel_ad.ir.nested import Nested
from parallel_ad.ir.simplify import drop_dead_work
from parallel_ad.transforms.batching import batched_graph
from parallel_ad.transforms.pullbacks import Pullback, pullback_of
from parallel_ad.transforms.residuals import Residuals, residuals_of

T = TypeVar("T")


class Loop(Nested):
    #: How many of the first carries control the loop itself, and so are never pruned.
    controlling = 0

    def __init__(self, body: Graph, constants: int, carries: int) -> None:
        self.body, self.constants, self.carries = body, constants, carries

    def parts(self, inputs: Sequence[T]) -> list[list[T]]:
        """The constants, the carries, and whatever follows."""
        return split(inputs, self.constants, self.carries)

    def versions(self) -> dict[int, int]:
        return {k: self.constants + k for k in range(self.carries)}

    def pruned(self, step: Step, used: Mask) -> Step:
        body, carried = self.body, self.parts(self.body.inputs)[1]
        kept = [flag or k < self.controlling for k, flag in enumerate(used[: len(body.outputs)])]
        while True:
            smaller = drop_dead_work(body.giving(chosen(body.outputs, kept)))
            read = smaller.read()
            if all(kept[k] for k, var in enumerate(carried) if var in read):
                break
            kept[: self.carries] = [kept[k] or var in read for k, var in enumerate(carried)]
        taken = [var in read for var in body.inputs]
        taken[self.constants : self.constants + self.carries] = kept[: self.carries]
        if all(kept) and all(taken) and list(map(id, smaller.steps)) == list(map(id, body.steps)):
            return step
        settings = {
            **step.settings,
            "body": Graph(chosen(body.inputs, taken), smaller.steps, smaller.outputs),
            "constants": sum(taken[: self.constants]),
            "carries": sum(kept[: self.carries]),
        }
        outputs = (*chosen(step.outputs[: len(kept)], kept), *step.outputs[len(kept) :])
        return Step(step.kind, settings, tuple(chosen(step.inputs, taken)), outputs)

    def batched_body(self, batched: Mask, size: int) -> tuple[Graph, Mask, Mask]:
        """The body for a batch, and which of its carries and of its other outputs are batched."""
        constants, carried, rest = (tuple(part) for part in self.parts(batched))
        others = (False,) * (len(self.body.outputs) - self.carries)
        while True:
            inputs = constants + carried + rest
            body, found = batched_graph(self.body, inputs, size, carried + others)
            if found[: self.carries] == carried:
                return body, carried, found[self.carries :]
            carried = found[: self.carries]

    def spread_through_carries(self, marked: Sequence[bool]) -> Mask:
        """These inputs, and each carry that any step makes depend on one of them."""
        body, (constants, carries, rest) = self.body, self.parts(marked)
        pairs = list(zip(self.parts(body.inputs)[1], body.outputs, strict=False))
        while True:
            reached = body.depending_on(chosen(body.inputs, [*constants, *carries, *rest]))
            grown = [x in reached or (y in reached and x.is_inexact) for x, y in pairs]
            if grown == carries:
                return (*constants, *carries, *rest)
            carries = grown

    def residuals(self, pullback: Pullback, length: int) -> Residuals:
        return residuals_of(self.body, self.constants, self.carries, pullback, length)

    def step_pullback(self, seeded: Mask, others: Mask) -> tuple[Pullback, Mask]:
        """The pullback of one step, and the carries that a gradient flows through."""
        body = self.body
        constants, varied, rest = self.parts(self.spread_through_carries(self._varied))
        flowing = tuple([a and b for a, b in zip(seeded, varied, strict=True)])
        while True:
            pullback = pullback_of(body, (*constants, *varied, *rest), flowing + others)
            if (more := either(flowing, self.parts(pullback.reached)[1])) == flowing:
                return pullback, flowing
            flowing = more
