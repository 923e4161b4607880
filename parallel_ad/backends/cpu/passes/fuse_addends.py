"""Adds inside the matrix product, while the sums are still in registers.

p = a @ b       =>    y = matmul_add(a, b, c)
y = p + c

Not when `c` is ready later than `a` and `b`: the product would wait instead of overlapping.
"""

import math
from collections import Counter

import numpy as np

from parallel_ad.backends.cpu.instructions.costs import cost_of
from parallel_ad.backends.cpu.instructions.program import Instruction, Program, overwritten_in
from parallel_ad.backends.cpu.instructions.views import Buffer, View
from parallel_ad.kernels.products import WITH_ADDEND

_HARMLESS_WAIT_NS = 1000.0


def fuse_addends(program: Program) -> Program:
    if not any(step.routine in WITH_ADDEND for step in program):
        return program
    readers = Counter([view.buffer for step in program for view in step.inputs])
    changing = overwritten_in(program)
    products: dict[Buffer, Instruction] = {}
    ready_at: dict[Buffer, float] = {}
    fused: set[Instruction] = set()

    def start_of(inputs: tuple[View, ...]) -> float:
        return max([ready_at.get(view.buffer, 0.0) for view in inputs], default=0.0)

    def fuse(add: Instruction) -> Instruction:
        for term, other in (add.inputs[::-1], add.inputs):
            if (product := products.get(term.buffer)) is None:
                continue
            wait = min(start_of((other,)) - start_of(product.inputs), cost_of(product))
            shape = product.outputs[0].shape
            if not 0 < term.size == math.prod(shape) or term.reshaped(shape) != product.outputs[0]:
                continue
            addend, out = other.reshaped(shape), add.outputs[0].reshaped(shape)
            if addend and out and wait <= _HARMLESS_WAIT_NS:
                fused.add(product)
                return Instruction(WITH_ADDEND[product.routine], (*product.inputs, addend), (out,))
        return add

    rewritten = []
    for step in program:
        result = step.outputs[0].buffer
        if step.routine in WITH_ADDEND and readers[result] == 1 and not result.external:
            if changing.isdisjoint([view.buffer for view in step.inputs]):
                products[result] = step
        elif step.routine is np.add and step.inputs[0].buffer is not result:
            step = fuse(step)
        done = start_of(step.inputs) + cost_of(step)
        for view in step.outputs:
            ready_at[view.buffer] = max(done, ready_at.get(view.buffer, 0.0))
        rewritten.append(step)
    return [step for step in rewritten if step not in fused]
