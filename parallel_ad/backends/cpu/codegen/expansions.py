"""Computes a large array of small operands again for each reader, so that it is never stored.

g = a[:, None] * b                  n = sum((a[:, None] * b) ** 2)
n = sum(g ** 2)             =>      y = a[:, None] * b / n
y = g / n
"""

from collections import Counter

from parallel_ad.backends.cpu.codegen.reading import Reader
from parallel_ad.backends.cpu.codegen.statements import Statement
from parallel_ad.backends.cpu.instructions.program import Instruction, Program, overwritten_in
from parallel_ad.backends.cpu.instructions.views import Buffer

_FEWEST_BYTES, _LEAST_GROWTH = 1 << 18, 8


def repeat_expansions(program: Program) -> Program:
    writers = Counter([view.buffer for step in program for view in step.outputs])
    expansions = {
        step.outputs[0].buffer: step
        for step in program
        if _expands(step) and writers[step.outputs[0].buffer] == 1
    }
    changing = overwritten_in(program) if expansions else set()
    expansions = {
        buffer: step
        for buffer, step in expansions.items()
        if changing.isdisjoint([view.buffer for view in step.inputs])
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
        copies = {x.buffer: Buffer(x.buffer.nbytes) for x in step.inputs if x.buffer in expansions}
        for old in (*map(expansions.__getitem__, copies), step):
            views = (x._replace(buffer=copies.get(x.buffer, x.buffer)) for x in old.operands)
            steps.append(old.on(views) if copies else old)
    return steps


def _expands(step: Instruction) -> bool:
    out = step.outputs[0]
    if step.stands_alone or out.nbytes < _FEWEST_BYTES or out.buffer.external:
        return False
    if _LEAST_GROWTH * sum(x.extent[1] - x.extent[0] for x in step.inputs) > out.nbytes:
        return False
    item = Reader().item(step)
    return isinstance(item, Statement) and item.work == 1 and item.size == out.size
