"""Describes a scheduled program to the C runner, as native/runner/plan.c reads it."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from parallel_ad.backends.cpu.instructions.costs import pieces_worth
from parallel_ad.backends.cpu.instructions.inner_loops import loop_of
from parallel_ad.backends.cpu.instructions.program import (
    Control,
    Generated,
    Instruction,
    MachineCode,
)
from parallel_ad.backends.cpu.instructions.views import Buffer, View, merged_axes
from parallel_ad.backends.cpu.tasks.schedule import Task
from parallel_ad.kernels.kernel import core_dimensions
from parallel_ad.native import BASE_BITS, extension

_SHORT_LOOP = 8
#: Gives the number of the array that a buffer lies in, and its offset there.
_PlaceOf = Callable[[Buffer], tuple[int, int]]


def _describe(step: Instruction, loop: int) -> list[int]:
    count, operands = step.loop_axes, step.operands
    cores = core_dimensions(step.routine.signature)
    # Loop in the order of the largest operand's memory.
    guide = max(reversed(operands), key=lambda view: view.extent[1] - view.extent[0])
    guide = guide if cores else step.outputs[0]
    order = [axis for axis in guide.order if axis < count]
    axes = merged_axes(
        tuple(guide.shape[axis] for axis in order),
        [tuple(view.strides[axis] for axis in order) for view in operands],
    ) or [(1, tuple(view.dtype.itemsize for view in operands))]
    if not cores and axes[-1][0] < _SHORT_LOOP:
        # A call of the inner loop costs more than striding through memory.
        longest = max(range(len(axes)), key=lambda axis: (min(axes[axis][0], 16), axis))
        axes.append(axes.pop(longest))
    sizes = {
        name: length
        for names, view in zip(cores, operands, strict=False)
        for name, length in zip(names, view.shape[count:], strict=True)
    }
    numbers = [
        pieces_worth(step),
        loop,
        len(axes),
        *(length for length, _ in axes),
        *sizes.values(),
    ]
    for position, view in enumerate(operands):
        numbers += [*(steps[position] for _, steps in axes), *view.strides[count:]]
    return numbers


def _passed(step: Instruction) -> tuple[View, ...]:
    return step.operands[step.routine.awaited if type(step.routine) is Generated else 0 :]


class _Routines(tuple[np.ufunc | int, ...]):
    """Ufuncs, and addresses of generated code. A runner holds this, and through it that code."""

    held: Sequence[np.ufunc | MachineCode]
    tasks: Sequence[Task]


def _form(step: Instruction) -> tuple[np.ufunc | MachineCode, list[int]]:
    """A ufunc or generated code, and the numbers that go with it."""
    if isinstance(code := step.routine, Generated):
        numbers = [pieces_worth(step), len(step.inputs) - code.awaited, code.count, code.start]
        numbers += code.unit, code.workspace, code.has_totals
        for view, move in zip(_passed(step), code.steps, strict=True):
            numbers += *(end - view.offset for end in view.extent), move
        return code.code, numbers
    found = loop_of(step)
    assert found is not None
    return found[0], _describe(step, found[1])


def encode(tasks: Sequence[Task], place_of: _PlaceOf, base_bytes: Sequence[int]) -> Any:
    ufuncs: list[np.ufunc | MachineCode] = []
    forms: list[list[int]] = []
    form_numbers: dict[object, int] = {}
    code: list[int] = []
    table: list[int] = []
    edges: list[int] = []
    for task in tasks:
        start = len(code)
        for step in () if task.alone else task.instructions:
            operands = _passed(step)
            key = step.routine, *[view[2:] for view in operands]
            if key not in form_numbers:
                form_numbers[key] = len(forms)
                ufunc, numbers = _form(step)
                ufuncs.append(ufunc)
                forms.append(numbers)
            code.append(form_numbers[key])
            for view in operands:
                base, offset = place_of(view.buffer)
                code.append(offset + view.offset << BASE_BITS | base)
        call = task.number if task.in_python else -1
        table += start, len(code), len(edges), len(edges) + len(task.successors), call, task.breadth
        edges += task.successors
    arrays = (np.array(numbers, np.int64) for numbers in (code, table, edges, base_bytes))
    controls = [
        task.control and _control(task.control, task.instructions[0], place_of) for task in tasks
    ]
    routines = _Routines([x.address if isinstance(x, MachineCode) else x for x in ufuncs])
    routines.held, routines.tasks = ufuncs, tasks
    return extension.Plan(routines, tuple(forms), *arrays, tuple(controls if any(controls) else ()))


def tasks_by_runner(runner: Any) -> dict[int, Sequence[Task]]:
    """The tasks of a runner and of those within it, by the address of each."""
    found = {id(runner): (tasks := runner.routines.tasks)}
    for task in tasks:
        for part in task.control.parts if task.control else ():
            found |= tasks_by_runner(part.runner)
    return found


def _control(control: Control, step: Instruction, place_of: _PlaceOf) -> tuple[object, ...]:
    slots: list[int] = []
    for slot in control.slots:
        view = step.operands[slot.operand]
        base, offset = place_of(view.buffer)
        address = offset + view.offset + slot.start << BASE_BITS | base
        slots += address, slot.nbytes, slot.step, slot.partner
    parts = tuple([(part.runner, part.parallel, part) for part in control.parts])
    return control.branches, control.limit, control.flag, control.counter, parts, slots
