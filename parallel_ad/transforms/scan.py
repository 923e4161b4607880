"""scan: a loop of a known length, and the Operation that stands for it in a Graph."""

import operator
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TypeAlias, overload

import numpy as np

from parallel_ad.arrays import Array
from parallel_ad.core.mode import current_mode
from parallel_ad.core.tensor import Tensor, Value, alias, outline, settled
from parallel_ad.ir.graph import Grads, Graph, Mask, Var, chosen, split, spread
from parallel_ad.ir.replay import replay
from parallel_ad.ops.batching import batch_size
from parallel_ad.transforms.batching import as_batches, stacked
from parallel_ad.transforms.carries import Carry
from parallel_ad.transforms.containers import ArrayTree, describe, or_zeros, own, traced
from parallel_ad.transforms.fallback import check_draws, traced_or_looped
from parallel_ad.transforms.invariants import before_the_loop
from parallel_ad.transforms.loops import Loop
from parallel_ad.transforms.pullbacks import derive, not_none, present
from parallel_ad.transforms.signatures import Function, R, Start
from parallel_ad.trees import Tree

#: From a carry and a row of the sequences, the next carry and a row of the results.
ScanStep: TypeAlias = Callable[[Tree, Tree], tuple[R, Tree]]


@overload
def scan(
    step: Function, init: Tensor, xs: Tree = ..., length: int | None = ..., reverse: bool = ...
) -> tuple[Tensor, Tree]: ...
@overload
def scan(
    step: ScanStep[R], init: Start, xs: Tree = ..., length: int | None = ..., reverse: bool = ...
) -> tuple[R, Tree]: ...
def scan(
    step: Function, init: Tree, xs: Tree = None, length: int | None = None, reverse: bool = False
) -> tuple[Tree, Tree]:
    """Run `carry, y = step(carry, x)` for each `x` along the first axis of `xs`.

    Returns the last carry and the stacked `y`s. Each of the three may be a container of arrays.
    With `xs=None` it takes `length` steps. With `reverse` it goes from the last `x` to the first,
    and each `y` still stands at the place of its `x`.
    """
    carry, inputs = Carry(init, "scan"), ArrayTree(xs, "scan: xs")
    length = _length(inputs, length)

    def pair(state: Tree, x: Iterable[Value]) -> tuple[Tree, Tree]:
        result = step(state, inputs.of(x))
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError("scan: the step must return a pair, (carry, y). y may be None.")
        return result[0], result[1]

    def loop() -> tuple[Tree, Tree]:
        return _run_eagerly(pair, carry, inputs.arrays, range(length)[:: -1 if reverse else 1])

    if length and current_mode().tracer is None:
        return loop()
    trace = partial(record_scan, pair, carry, inputs.arrays, length, bool(reverse))
    return traced_or_looped("scan", [step, *carry.nest.objects, *inputs.objects], trace, loop)


def record_scan(
    step: ScanStep[Tree], carry: Carry, sequences: Sequence[Value], length: int, reverse: bool
) -> Callable[[], tuple[Tree, Tree]]:
    """Trace the step, and give the function that applies the loop."""
    sequences = [traced(x) for x in sequences]
    rows = [outline(x)[0, ...] if length else Var(x.shape[1:], x.dtype) for x in sequences]
    graph, captured, draws, (_, y) = carry.record(lambda state, *x: step(state, x), rows)
    check_draws(graph, draws, carry.caller)
    ys = ArrayTree(y, "scan: y")

    def apply() -> tuple[Tree, Tree]:
        body, constants = before_the_loop(graph, captured, sure_to_run=length > 0)
        results = Scan.apply(
            *constants,
            *carry.values,
            *sequences,
            *(x[::-1] if reverse else x for x in draws.taken(length)),
            body=body,
            constants=len(constants),
            carries=len(carry.values),
            length=length,
            reverse=reverse,
        )
        final, stacks = split(results, len(carry.values))
        return carry.final(final), ys.of(stacks)

    return apply


def _length(inputs: ArrayTree, length: int | None) -> int:
    lengths = {} if length is None else {operator.index(length): "length"}
    for position, x in enumerate(inputs.arrays):
        if not np.ndim(x):
            raise ValueError(f"scan: xs{inputs.path(position)} has no axis to scan along.")
        if len(x) not in lengths:
            lengths[len(x)] = f"xs{inputs.path(position)}"
    if len(lengths) > 1:
        found = ", ".join(f"{name} has {n}" for n, name in lengths.items())
        raise ValueError(f"scan needs one number of steps, but {found}.")
    if not lengths or min(lengths) < 0:
        raise ValueError("scan needs `xs`, or else a `length` that is not negative.")
    return min(lengths)


def _run_eagerly(
    step: ScanStep[Tree], carry: Carry, sequences: list[Value], order: range
) -> tuple[Tree, Tree]:
    sequences = list(map(settled, sequences))
    values, rows, ys = carry.own_copies(), [], None
    for index in order:
        # Copies, since an assignment to a row must not reach the caller's sequence.
        result, y = step(carry.nest.of(values), [own(x[index]) for x in sequences])
        values = carry.after_eager_step(values, result)
        ys = ys or ArrayTree(y, "scan: y")
        # Copies, since the next step may assign to what this one returned.
        row = ys.arrays_in(y, "scan: y")
        rows.append([x.copy() if isinstance(x, np.ndarray) else alias(x) for x in row])
    if ys is None:  # Only a step could have shown how `y` is nested.
        return carry.nest.of(values), None
    columns = list(zip(*rows[:: order.step], strict=True))
    for position, column in enumerate(columns):
        if other := [y for y in column if np.shape(y) != np.shape(column[0])]:
            raise TypeError(
                f"scan: y{ys.path(position)} changes its shape, from {describe(column[0])} to "
                f"{describe(other[0])}."
            )
    return carry.nest.of(values), ys.of(map(np.stack, columns))


class Scan(Loop):
    """Inputs: constants, carries, sequences. Outputs: the last carries, then the stacked ys."""

    def __init__(
        self, body: Graph, constants: int, carries: int, length: int, reverse: bool
    ) -> None:
        super().__init__(body, constants, carries)
        self.length, self.reverse = length, reverse

    def results(self) -> list[Var]:
        carries, ys = split(self.body.outputs, self.carries)
        return [*carries, *stacked(ys, self.length)]

    def run(self, *inputs: Value) -> list[Array]:
        constants, carries, sequences = self.parts(inputs)
        stacks = [np.empty(var.shape, var.dtype) for var in self.results()[self.carries :]]
        for index in range(self.length)[:: -1 if self.reverse else 1]:
            rows = [x[index, ...] for x in sequences]
            carries, ys = split(replay(self.body, [*constants, *carries, *rows]), self.carries)
            for stack, y in zip(stacks, ys, strict=True):
                stack[index] = y
        return [*map(np.asarray, carries), *stacks]

    def rerun(self, inputs: Sequence[Value], **changes: object) -> tuple[Value, ...]:
        names = "body", "constants", "carries", "length", "reverse"
        return Scan.apply(*inputs, **{name: getattr(self, name) for name in names} | changes)

    def batch(self, batched: Mask, *inputs: Value) -> list[Value]:
        size = batch_size(batched, inputs)
        body, carried, in_ys = self.batched_body(batched, size)
        constants, carries, sequences = self.parts(inputs)
        carries = as_batches(carries, self.body.outputs[: self.carries], carried, size)
        sequences = list(map(_swapped, sequences, self.parts(batched)[2]))
        final, ys = split(self.rerun([*constants, *carries, *sequences], body=body), self.carries)
        return [*final, *map(_swapped, ys, in_ys)]

    def push(self, tangents: Grads, is_curved: bool, *inputs: Value) -> Grads:
        return self.pushed(tangents, is_curved, inputs, length=self.length, reverse=self.reverse)

    def backward(self, grads: Grads, *inputs: Value) -> Grads:
        """A second forward scan stacks what each step's pullback needs, and a reverse one runs it.

        The compiler fuses the two forward scans.
        """
        constants, _, sequences = self.parts(inputs)
        in_carries, in_ys = split(grads, self.carries)
        pullback, flowing = self.step_pullback(present(in_carries), present(in_ys))
        forward, step, _ = self.residuals(pullback, self.length)
        stacks: Sequence[Value] = ()
        if len(forward.outputs) > self.carries:
            stacks = self.rerun(inputs, body=forward)[self.carries :]
        summed, _, per_row = (tuple(part) for part in self.parts(pullback.reached))
        fixed, rows, seeds, others = split(
            step.inputs, len(constants), len(sequences), sum(flowing)
        )
        totals = chosen(fixed, summed)
        taken = [*fixed, *seeds, *rows, *others]
        step = Graph(taken, step.steps, step.outputs)

        def backward_step(*values: Value) -> list[Value]:
            before, so_far, after = split(values, len(fixed), len(totals))
            found = spread(replay(step, [*before, *after]), pullback.reached)
            in_constants, in_carry, in_rows = self.parts(found)
            return [
                *map(operator.add, so_far, chosen(in_constants, summed)),
                *map(or_zeros, chosen(in_carry, flowing), seeds),
                *not_none(in_rows),
            ]

        body, _ = derive(backward_step, [*fixed, *totals, *taken[len(fixed) :]])
        zeros = [or_zeros(None, var) for var in totals]
        carries = [*zeros, *map(or_zeros, chosen(in_carries, flowing), seeds)]
        operands = [*constants, *carries, *sequences, *not_none(in_ys), *stacks]
        results = self.rerun(operands, body=body, carries=len(carries), reverse=not self.reverse)
        in_constants, in_init, in_rows = split(results, len(totals), len(seeds))
        return [*spread(in_constants, summed), *spread(in_init, flowing), *spread(in_rows, per_row)]


def _swapped(x: Value, batched: bool) -> Value:
    """The axis of steps comes before the batch's inside a Scan, and after it outside."""
    return x.swapaxes(0, 1) if batched else x
