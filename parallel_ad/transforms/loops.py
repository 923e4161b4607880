"""What Scan and While share: a body whose inputs are constants and then carries."""

from collections.abc import Sequence
from functools import partial
from typing import TypeVar

from parallel_ad.core.tensor import Value
from parallel_ad.ir.graph import Grads, Graph, Mask, Step, Var, chosen, either, split, spread
from parallel_ad.ir.nested import Nested
from parallel_ad.ir.simplify import drop_dead_work
from parallel_ad.transforms.batching import batched_graph
from parallel_ad.transforms.containers import or_zeros
from parallel_ad.transforms.forward import with_tangents
from parallel_ad.transforms.forward_pass import has_kinks, is_straight_in
from parallel_ad.transforms.pullbacks import Pullback, derive, not_none, present, pullback_of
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
            reached = body.differentiable_in(chosen(body.inputs, [*constants, *carries, *rest]))
            grown = [x in reached or y in reached for x, y in pairs]
            if grown == carries:
                return (*constants, *carries, *rest)
            carries = grown

    def pushed(
        self, tangents: Grads, is_curved: bool, inputs: Sequence[Value], **settings: object
    ) -> Grads:
        """The tangents of the body's outputs, from one loop that carries them beside the values.

        The compiler fuses that with the loop of the values alone. `settings` are its other ones.
        """
        body, moving = self.body, self.spread_through_carries(present(tangents))
        is_curved = has_kinks(self) and (is_curved or self._curves_after_a_kink())
        joint, in_ys = body.derived(
            ("joint", moving, is_curved), partial(self._joint, moving, is_curved)
        )
        if not any(reached := [*self.parts(moving)[1], *in_ys]):
            return spread((), reached)
        pairs = zip(tangents, body.inputs, moving, strict=True)
        filled = [or_zeros(tangent, var) if flag else None for tangent, var, flag in pairs]
        constants, carries, rest = self._side_by_side(inputs, filled)
        counts = {"constants": len(constants), "carries": len(carries)}
        results = self.apply(*constants, *carries, *rest, body=joint, **counts, **settings)
        return spread(results[self.carries :], reached)

    def _side_by_side(self, values: Sequence[T], tangents: Sequence[T | None]) -> list[list[T]]:
        pairs = zip(self.parts(values), self.parts(tangents), strict=True)
        return [[*own, *not_none(others)] for own, others in pairs]

    def _joint(self, moving: Mask, is_curved: bool) -> tuple[Graph, Mask]:
        """The body that gives the carries, and then the tangents. Also gives which ys have one."""
        body, carried = self.body, self.parts(moving)[1]
        twins = [x.twin() if flag else None for x, flag in zip(body.inputs, moving, strict=True)]
        inputs = [x for part in self._side_by_side(body.inputs, twins) for x in part]

        def step(*values: Value) -> Grads:
            given: dict[Var | None, Value] = dict(zip(inputs, values, strict=True))
            primal = [given[x] for x in body.inputs]
            outputs, tangents = with_tangents(body, primal, list(map(given.get, twins)), is_curved)
            new = map(
                or_zeros,
                chosen(tangents[: self.carries], carried),
                chosen(body.outputs[: self.carries], carried),
            )
            return [*outputs[: self.carries], *new, *tangents[self.carries :]]

        joint, found = derive(step, inputs)
        return joint, found[self.carries + sum(carried) :]

    def _curves_after_a_kink(self) -> bool:
        """Whether what passes a kink in one step may meet curvature in a later one."""
        body = self.body
        kinks = [y for x in body.steps if has_kinks(x.operation()) for y in x.outputs]
        after = body.differentiable_in(kinks)
        olds = [
            x for x, y in zip(self.parts(body.inputs)[1], body.outputs, strict=False) if y in after
        ]
        marked = self.spread_through_carries([x in olds for x in body.inputs])
        later = body.differentiable_in(chosen(body.inputs, marked))
        return not all(is_straight_in(step, later) for step in body.steps)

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
