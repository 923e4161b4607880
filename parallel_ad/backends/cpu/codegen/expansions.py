"""Computes a large array of small operands again for each reader, so that it is never stored.

g = a[:, None] * b                  n = sum((a[:, None] * b) ** 2)
n = sum(g ** 2)             =>      y = a[:, None] * b / n
y = g / n
"""

from collections import Counter

from parallel_ad.backends.cpu.codegen.reading import Reader
from parallel_ad.backends.cpu.codegen.statements import Statement
from parallel_ad.backends.cpu.instructions.program import Instruction, Program
from parallel_ad.backends.cpu.instructions.views import Buffer, View

_FEWEST_BYTES, _LEAST_GROWTH = 1 << 18, 8


def repeat_expansions(program: Program) -> Program:
    writers = Counter([view.buffer for step in program for view in step.outputs])
    expansions = {
        step.outputs[0].buffer: step
        for step in program
        if _expands(step) and writers[step.outputs[0].buffer] == 1
    }
    for step in program if expansions else ():
        taken = expansions.keys() & {view.buffer for view in step.inputs}
        if taken and (step.stands_alone or _expands(step) or Reader().item(step) is None):
            for buffer in taken:
                del expansions[buffer]
    steps = []
    for step in program:
        if step.outputs[0].buffer in expansions:
            continue
        read = [view.buffer for view in step.inputs if view.buffer in expansions]
        copies = {buffer: Buffer(buffer.nbytes) for buffer in read}

        def own(view: View, copies: dict[Buffer, Buffer] = copies) -> View:
            return view._replace(buffer=copies.get(view.buffer, view.buffer))

        for maker in map(expansions.__getitem__, copies):
            steps.append(Instruction(maker.routine, maker.inputs, (own(maker.outputs[0]),)))
        steps.append(
            Instruction(step.routine, tuple(map(own, step.inputs)), step.outputs) if read else step
        )
    return steps


def _expands(step: Instruction) -> bool:
    out = step.outputs[0]
    if step.stands_alone or out.nbytes < _FEWEST_BYTES or out.buffer.external:
        return False
    if _LEAST_GROWTH * sum(x.extent[1] - x.extent[0] for x in step.inputs) > out.nbytes:
        return False
    item = Reader().item(step)
    return isinstance(item, Statement) and item.work == 1 and item.size == out.size
