"""Where products are left to BLAS, keeps those in which zeros win out of Python.

c = chain_matmul(a, b)    =>    c = matmul(a, b)
                                c = mend_product(a, b, c)
"""

from parallel_ad.compiler.buffers.program import Instruction, Program
from parallel_ad.kernels.products import chain_matmul, matmul, mend_product


def mend_products(program: Program) -> Program:
    if chain_matmul.ufunc or not mend_product.ufunc:
        return program
    return [new for step in program for new in _split(step)]


def _split(step: Instruction) -> Program:
    if step.routine is not chain_matmul:
        return [step]
    return [
        Instruction(matmul, step.inputs, step.outputs, step.tile),
        Instruction(mend_product, step.operands, step.outputs, step.tile),
    ]
