"""Drops instructions whose results nothing needs.

a = exp(x)            b = log(x)
b = log(x)      =>    return b
return b
"""

from parallel_ad.backends.cpu.instructions.program import Program, PythonCall
from parallel_ad.backends.cpu.instructions.views import Buffer


def drop_dead_code(program: Program) -> Program:
    needed: set[Buffer] = set()
    kept = []
    for instruction in reversed(program):
        routine = instruction.routine
        if (isinstance(routine, PythonCall) and routine.always) or any(
            view.buffer in needed or view.buffer.external for view in instruction.outputs
        ):
            kept.append(instruction)
            needed.update([view.buffer for view in instruction.inputs])
    return kept[::-1]
