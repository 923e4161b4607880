"""Turns thin products with one matrix into one product, which reads the matrix only once.

a = w @ x0            xs = stack(x0, x1)
b = w @ x1      =>    ys = xs @ w.T
c = w @ tanh(b)       a, b = ys; c = w @ tanh(b)

This lifts a recurrent layer's input products out of its loop over time.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from parallel_ad.backends.cpu.instructions.program import Instruction, Program, overwritten_in
from parallel_ad.backends.cpu.instructions.views import Buffer, View, fresh
from parallel_ad.ir.graph import delayed
from parallel_ad.kernels.elementwise import copy
from parallel_ad.kernels.products import BARE, WITH_ADDEND

_MAX_ROWS = 16
_MIN_MATRIX_SIZE = 512
_MIN_MEMBERS = 3
_MAX_GROUPS = 4096  # Each is a bit in every buffer's mask.


class _Member(NamedTuple):
    """A product, as `out = rows @ matrix`."""

    rows: View
    matrix: View
    out: View


def batch_products(program: Program) -> Program:
    members = {step: member for step in program if (member := _as_member(step))}
    changing = overwritten_in(program) if members else set()
    members = {step: x for step, x in members.items() if changing.isdisjoint(_shared(step, x))}
    groups = _independent_groups(program, members, changing)
    if not groups:
        return program
    replacements = {old: new for group in groups for old, new in _batched(group, members)}
    steps = [new for old in program for new in replacements.get(old, [old])]
    return _in_dependency_order(steps, changing)


def _as_member(step: Instruction) -> _Member | None:
    if step.routine not in BARE or len(step.outputs[0].shape) != 2:
        return None
    (a, b, *_), (out,) = step.inputs, step.outputs
    if b.shape[1] == 1 and a.size >= _MIN_MATRIX_SIZE and step.routine in WITH_ADDEND:
        return _Member(b.mT, a.mT, out.mT)
    return _Member(a, b, out) if a.shape[0] <= _MAX_ROWS and b.size >= _MIN_MATRIX_SIZE else None


def _key(step: Instruction, member: _Member) -> tuple[Any, ...]:
    """Products batch if they are of one kind and share the matrix, and the bias if any."""
    return step.routine, member.matrix, *(addend.sliced(0, 0, 1) for addend in step.inputs[2:])


def _shared(step: Instruction, member: _Member) -> list[Buffer]:
    """What the one product reads in the place of this one, and so at another time."""
    return [view.buffer for view in _key(step, member)[1:]]


def _independent_groups(
    program: Program, members: dict[Instruction, _Member], changing: set[Buffer]
) -> list[list[Instruction]]:
    """For each matrix, the products that depend on no other product with it."""
    candidates: dict[tuple[Any, ...], list[Instruction]] = {}
    for step, member in members.items():
        candidates.setdefault(_key(step, member), []).append(step)
    shared = [steps for steps in candidates.values() if len(steps) >= _MIN_MEMBERS][:_MAX_GROUPS]
    number_of = {step: number for number, steps in enumerate(shared) for step in steps}
    groups: list[list[Instruction]] = [[] for _ in shared]
    needs = [0] * len(shared)
    behind: dict[Buffer, int] = {}  # As a mask, the groups that a buffer depends on.
    for step in program if shared else ():
        mask = 0
        for view in step.operands:
            mask |= behind.get(view.buffer, 0)
        if (number := number_of.get(step)) is not None and not mask >> number & 1:
            groups[number].append(step)
            needs[number] |= mask
            mask |= 1 << number
        for view in (*step.outputs, *(x for x in step.inputs if x.buffer in changing)):
            behind[view.buffer] = behind.get(view.buffer, 0) | mask

    # Two batches may not each need a result of the other. Groups are numbered in program order,
    # so it is enough that none needs a later one.
    accepted, chosen = 0, []
    for number in reversed(range(len(groups))):
        if len(groups[number]) >= _MIN_MEMBERS and not needs[number] & accepted:
            accepted |= 1 << number
            chosen.append(groups[number])
    return chosen


def _batched(
    group: list[Instruction], members: dict[Instruction, _Member]
) -> Iterator[tuple[Instruction, list[Instruction]]]:
    routine, matrix, *biases = _key(group[0], members[group[0]])
    height = sum(members[step].rows.shape[0] for step in group)
    rows, out = (fresh((height, length), matrix.dtype) for length in matrix.shape)
    inputs = rows, matrix, *(bias.broadcast(out.shape) for bias in biases)
    start = 0
    for step in group:
        stop = start + members[step].rows.shape[0]
        steps = [Instruction(copy, (members[step].rows,), (rows.sliced(0, start, stop),))]
        if step is group[-1]:
            steps.append(Instruction(routine, inputs, (out,)))
        steps.append(Instruction(copy, (out.sliced(0, start, stop),), (members[step].out,)))
        yield step, steps
        start = stop


def _in_dependency_order(steps: Program, changing: set[Buffer]) -> Program:
    """Delay each instruction until its inputs are complete, and otherwise keep the order."""
    last_writer: dict[Buffer, int] = {}
    needs: list[set[int]] = [set() for _ in steps]
    for number, step in enumerate(steps):
        # All that use an overwritten buffer take turns, as its writers do.
        used = [*step.outputs, *(x for x in step.inputs if x.buffer in changing)]
        for view in {x.buffer: x for x in used}.values():
            if view.buffer in last_writer:
                needs[number].add(last_writer[view.buffer])
            last_writer[view.buffer] = number
    for number, step in enumerate(steps):
        # What it changes in place, as a loop does its carries, it has waited for above.
        changed = {view.buffer for view in step.outputs}
        for view in step.inputs:
            if view.buffer in last_writer and not (
                view.buffer in changed or view.buffer in changing
            ):
                needs[number].add(last_writer[view.buffer])
    return delayed(steps, needs)
