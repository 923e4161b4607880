"""Cuts a scan whose steps do not wait for each other into shorter scans, which can run at once.

s, ys = scan(s + f(x), xs)      =>      s, ys[:4] = scan(s + f(x), xs[:4])
                                        t, ys[4:] = scan(t + f(x), xs[4:]), from t = 0
                                        s += t

`vmap` makes such a scan over the chunks of a batch whose members run loops.
"""

import dataclasses

import numpy as np

from parallel_ad.backends.cpu.instructions.constants import Constants
from parallel_ad.backends.cpu.instructions.program import Control, Instruction, Program, PythonCall
from parallel_ad.backends.cpu.instructions.views import Buffer
from parallel_ad.kernels.elementwise import copy

_SHORTEST_NS = 50_000.0
_MOST_PARTS = 64
# Each part has memory of its own for the results within a step.
_MOST_BYTES = 1 << 27


def share_loops(program: Program) -> Program:
    return [part for step in program for part in _parts(step)]


def _within(control: Control) -> Program:
    steps = [step for body in control.bodies for step in body.program]
    inner = [step.routine for step in steps if isinstance(step.routine, Control)]
    return steps + [step for routine in inner for step in _within(routine)]


def _parts(step: Instruction) -> Program:
    if not isinstance(control := step.routine, Control) or control.totals is None:
        return [step]
    steps = _within(control)
    nbytes = sum(x.nbytes for x in {y.buffer for x in steps for y in x.outputs} if not x.external)
    most = min(control.limit, control.cost / _SHORTEST_NS, _MOST_BYTES / (nbytes + 1), _MOST_PARTS)
    # The steps of a user's code keep their order, and share one place for Python objects.
    if most < 2 or any(isinstance(x.routine, PythonCall) for x in steps):
        return [step]
    length = -(-control.limit // int(most))
    constants = step.inputs[0].buffer
    assert isinstance(constants, Constants)
    starts, loops, sums = [], [], []
    for first in range(0, control.limit, length):
        loop, own = _part(step, control, first, min(length, control.limit - first))
        loops.append(loop)
        for total in control.totals if first else ():
            part = total._replace(buffer=own[total.buffer])
            zero = constants.scalar(0, total.dtype).broadcast(total.shape)
            starts.append(Instruction(copy, (zero,), (part,)))
            sums.append(Instruction(np.add, (total, part), (total,)))
    return [*starts, *loops, *sums]


def _part(
    step: Instruction, control: Control, first: int, count: int
) -> tuple[Instruction, dict[Buffer, Buffer]]:
    """Also gives the buffers that it has in place of the whole loop's."""
    operands, slots = list(step.operands), list(control.slots)
    fixed = [x.operand for x in slots if not x.step and x.operand >= len(step.inputs)]
    own = {operands[k].buffer: Buffer(operands[k].buffer.nbytes) for k in fixed if first}
    for k, slot in enumerate(slots):
        if slot.step:
            reach = (count - 1) * slot.step
            low = slot.start + first * slot.step + min(reach, 0)
            high = low + abs(reach) + slot.nbytes
            operands[slot.operand] = operands[slot.operand].sliced(0, low, high)
            slots[k] = slot._replace(start=-min(reach, 0), step=slot.step if reach else 0)
    copies = control.limit // count
    shorter = dataclasses.replace(control, slots=slots, limit=count, totals=None, copies=copies)
    part = step.on(x._replace(buffer=own.get(x.buffer, x.buffer)) for x in operands)
    return dataclasses.replace(part, routine=shorter), own
