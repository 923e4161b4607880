"""while_loop and fori_loop, and the Operation that stands for a loop of unknown length."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias, cast, overload

import numpy as np

from parallel_ad.arrays import Array
from parallel_ad.core.mode import current_mode
from parallel_ad.core.tensor import Operand, Tensor, Value
from parallel_ad.ir.graph import Grads, Graph, Mask, Var, split
from parallel_ad.ir.integers import Bounds
from parallel_ad.ir.numbers import bounds_of, is_number, number
from parallel_ad.ir.replay import replay
from parallel_ad.ops.batching import batch_size
from parallel_ad.ops.indexing import Assign, Scatter
from parallel_ad.ops.logic import Where
from parallel_ad.transforms.batching import as_batches, replay_batched, widened
from parallel_ad.transforms.carries import Carry
from parallel_ad.transforms.cond import Cond
from parallel_ad.transforms.containers import as_predicate, own, traced
from parallel_ad.transforms.fallback import refuse_draws, traced_or_looped, trusted
from parallel_ad.transforms.invariants import before_the_loop
from parallel_ad.transforms.loops import Loop
from parallel_ad.transforms.masking import confined, per_member, replay_masked
from parallel_ad.transforms.pullbacks import derive, present, pull_back
from parallel_ad.transforms.reversal import pull_back_through
from parallel_ad.transforms.scan import Scan, record_scan
from parallel_ad.transforms.signatures import Function, R, Start
from parallel_ad.trees import Tree

COUNT = Var((), np.dtype(np.int64))
# What any step costs, as the bytes that could be copied in its time.
_STEP_BYTES, _FEWEST_IN_A_BLOCK = 128, 8
Predicate: TypeAlias = Callable[[Tree], Operand]
Index: TypeAlias = int | np.integer[Any] | Value


@overload
def while_loop(
    keep_going: Predicate, body: Function, init: Tensor, max_steps: int | None = ...
) -> Tensor: ...
@overload
def while_loop(
    keep_going: Predicate, body: Callable[[Tree], R], init: Start, max_steps: int | None = ...
) -> R: ...
def while_loop(
    keep_going: Predicate, body: Function, init: Tree, max_steps: int | None = None
) -> Tree:
    """Run `carry = body(carry)` while `keep_going(carry)`, and return the last carry.

    It raises RuntimeError if it would need more than `max_steps` steps.
    """
    if max_steps is not None and (max_steps := operator.index(max_steps)) < 0:
        raise ValueError(f"while_loop: max_steps must not be negative, as {max_steps} is.")
    carry = Carry(init, "while_loop")

    def going(values: Sequence[Value]) -> Operand:
        return as_predicate(keep_going(carry.nest.of(values)), "while_loop: keep_going's result")

    def loop() -> Tree:
        values, count = carry.own_copies(), 0
        while going(values):
            if count == max_steps:
                raise too_many_steps(count)
            values, count = carry.after_eager_step(values, body(carry.nest.of(values))), count + 1
        return carry.nest.of(values)

    if current_mode().tracer is None:
        return loop()
    trace = partial(_record_while, going, body, carry, max_steps)
    return traced_or_looped("while_loop", [keep_going, body, *carry.nest.objects], trace, loop)


def _record_while(
    going: Predicate, body: Function, carry: Carry, max_steps: int | None
) -> Callable[[], Tree]:
    def step(state: Tree) -> tuple[Tree, Operand]:
        given = carry.nest.arrays_in(state, "the carry")
        values = carry.checked(given, body(state))
        return carry.nest.of(values), going(values)

    graph, captured, draws, _ = carry.record(step, [])
    refuse_draws(draws, carry.caller)

    def apply() -> Tree:
        step, constants = before_the_loop(graph, captured, sure_to_run=False)
        fixed, carries = split(step.inputs, len(constants))
        *outputs, flag = step.outputs
        _, *final, _ = While.apply(
            *constants,
            going(carry.values),
            *carry.values,
            body=Graph([*fixed, flag.twin(), *carries], step.steps, [flag, *outputs]),
            constants=len(constants),
            carries=1 + len(carries),
            max_steps=max_steps,
        )
        return carry.final(final)

    return apply


@overload
def fori_loop(lower: Index, upper: Index, body: Function, init: Tensor) -> Tensor: ...
@overload
def fori_loop(lower: Index, upper: Index, body: Callable[[Any, Tree], R], init: Start) -> R: ...
def fori_loop(lower: Index, upper: Index, body: Function, init: Tree) -> Tree:
    """Run `carry = body(i, carry)` for `i` in `range(lower, upper)`, whose ends may be traced."""
    for end in lower, upper:
        if np.ndim(end) or np.result_type(end).kind not in "iu":
            raise TypeError(f"fori_loop: lower and upper must be integers, not {end!r}.")
    carry = Carry(init, "fori_loop")

    def loop() -> Tree:
        values = carry.own_copies()
        for index in range(lower, upper):
            values = carry.after_eager_step(values, body(index, carry.nest.of(values)))
        return carry.nest.of(values)

    if current_mode().tracer is None:
        return loop()
    trace = partial(_record_counted, lower, upper, body, carry)
    return traced_or_looped("fori_loop", [body, *carry.nest.objects], trace, loop)


def _record_counted(lower: Index, upper: Index, body: Function, carry: Carry) -> Callable[[], Tree]:
    def step(state: tuple[Tensor, list[Value]]) -> tuple[Tensor, list[Value]]:
        index, values = number(state[0], bounds=bounds), state[1]
        return index + 1, carry.checked(values, body(index, carry.nest.of(values)))

    ends = [traced(end) if isinstance(end, np.ndarray) else end for end in (lower, upper)]
    first, end = map(_as_int, ends)
    bounds = Bounds(bounds_of(first).low, bounds_of(end).high - 1)
    counted = Carry((first, carry.values), "fori_loop")
    if isinstance(first, Tensor) or isinstance(end, Tensor):
        # No run can pass this limit. Knowing it makes the loop cheaper to reverse.
        most = max(bounds.high + 1 - bounds.low, 0)
        limit = most if most < 1 << 31 else None
        repeat = _record_while(lambda x: np.less(traced(x[0]), end), step, counted, limit)
        return lambda: carry.nest.of(repeat()[1])
    if first >= end:
        return lambda: carry.nest.of(map(own, carry.values))
    sweep = record_scan(lambda x, _: (step(x), None), counted, [], end - first, False)
    return lambda: carry.nest.of(sweep()[0][1])


def _as_int(x: Index) -> Tensor | int:
    if not isinstance(x, Tensor):
        return int(x)
    return x if is_number(x) else number(x.astype(np.int64))


def _writes_parts(body: Graph) -> bool:
    return any(step.kind in (Assign, Scatter) for step in body.all_steps())


def too_many_steps(limit: int) -> RuntimeError:
    """native/runner/control.c raises the same message."""
    return RuntimeError(
        f"while_loop would go on after max_steps={limit}. Raise that, or check keep_going."
    )


class While(Loop):
    """Inputs: constants, then carries, of which the first says whether to take another step.

    Outputs: the last carries, and a count that is no less than the number of steps taken.
    """

    controlling = 1

    def __init__(self, body: Graph, constants: int, carries: int, max_steps: int | None) -> None:
        super().__init__(body, constants, carries)
        self.max_steps = max_steps

    def results(self) -> list[Var]:
        return [*self.body.outputs, COUNT]

    def run(self, *inputs: Value) -> list[Array]:
        (constants, carries, _), count = self.parts(inputs), 0
        while carries[0]:
            if count == self.max_steps:
                raise too_many_steps(count)
            carries, count = replay(self.body, [*constants, *carries]), count + 1
        return [*map(np.asarray, carries), np.asarray(count, COUNT.dtype)]

    def keep(self, inputs: Sequence[Array], results: Sequence[Array]) -> None:
        self.save(*inputs, results[-1])

    def push(self, tangents: Grads, is_curved: bool, *saved: Value) -> Grads:
        return [*self.pushed(tangents, is_curved, saved[:-1], max_steps=self.max_steps), None]

    def backward(self, grads: Grads, *saved: Value) -> Grads:
        *inputs, count = saved
        with trusted():
            if (size := self._block_size(grads := grads[:-1])) == 1:
                return pull_back_through(self, inputs, count, grads, while_loop)
            block = self.body.derived(("block", size), partial(self._block, size))
            if self.max_steps is not None and self.max_steps <= size:
                return pull_back(block, list(map(traced, inputs)), self._varied, grads)[1]
            blocks = While(block, self.constants, self.carries, None)
            blocks._varied = self._varied
            return pull_back_through(blocks, inputs, (count + size - 1) // size, grads, while_loop)

    def _block_size(self, grads: Grads) -> int:
        """How many steps to reverse at a time: as many as store about one state between them.

        Reversal copies whole states, so steps that touch little of theirs must share those copies.
        """
        state = sum(x.nbytes for x in self.body.outputs)
        if state < _FEWEST_IN_A_BLOCK * _STEP_BYTES:
            return 1
        stored = self.residuals(self.step_pullback(present(grads), ())[0], 1).nbytes
        size = state // max(stored, _STEP_BYTES)
        if size < _FEWEST_IN_A_BLOCK or not _writes_parts(self.body):
            return 1
        is_near = self.max_steps is not None and self.max_steps <= _FEWEST_IN_A_BLOCK * size
        return max(self.max_steps or 0, 2) if is_near else size

    def _block(self, size: int) -> Graph:
        """Like the body, but it takes `size` steps, or as many as are left."""
        body, counts = self.body, {"constants": self.constants, "carries": self.carries}
        unchanged = Graph(body.inputs, (), body.inputs[self.constants :])

        def step(*inputs: Value) -> Sequence[Value]:
            return Cond.apply(inputs[self.constants], *inputs, if_true=body, if_false=unchanged)

        settings = {"body": derive(step, body.inputs)[0], "length": size, "reverse": False}
        return derive(lambda *inputs: Scan.apply(*inputs, **settings, **counts), body.inputs)[0]

    def batch(self, batched: Mask, *inputs: Value) -> Sequence[Value]:
        size = batch_size(batched, inputs)
        body, carried, _ = self.batched_body(batched, size)
        constants, carries, _ = self.parts(inputs)
        same_count = not carried[0]  # All members take the same number of steps.
        wanted = carried if same_count else (True,) * len(carried)
        carries = [traced(x) if flag else x for x, flag in zip(carries, wanted, strict=True)]
        carries = as_batches(carries, self.body.outputs, wanted, size)
        if not same_count:
            body = self._until_all_end(batched[: self.constants], size)
            carries = [cast(Value, np.any(carries[0])), *carries]
        counts = {"constants": self.constants, "carries": len(carries)}
        results = While.apply(*constants, *carries, body=body, max_steps=self.max_steps, **counts)
        return results if same_count else results[1:]

    def _until_all_end(self, constants: Mask, size: int) -> Graph:
        """The batched body, with a first carry that says if any member goes on. The rest wait."""

        def step(*inputs: Value) -> list[Value]:
            fixed, _, old = split(inputs, self.constants, 1)
            same = {k: self.constants + k for k in range(self.carries)}
            graph, done = confined(self.body, same) or (None, [])
            given = [*fixed, *old]
            with np.errstate(all="ignore"):
                new = (
                    replay_batched(graph, [old[0], *given])
                    if graph
                    else replay_masked(self.body, old[0], given)
                )
            kept = [
                y if k in done else Where.apply(per_member(old[0], x), y, x)
                for k, (x, y) in enumerate(zip(old, new, strict=True))
            ]
            return [cast(Value, np.any(kept[0])), *kept]

        wide = widened(self.body.inputs, [*constants, *[True] * self.carries], size)
        fixed, carries = split(wide, self.constants)
        inputs = [*fixed, self.body.outputs[0], *carries]
        return self.body.derived(("masked", constants, size), lambda: derive(step, inputs)[0])
