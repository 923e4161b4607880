"""What a kernel would cost to compile, and save, in nanoseconds. It depends on shapes alone."""

from collections.abc import Sequence

from parallel_ad.backends.cpu.codegen.statements import Item, Statement
from parallel_ad.backends.cpu.instructions.costs import cost_of
from parallel_ad.backends.cpu.instructions.inner_loops import loop_of
from parallel_ad.backends.cpu.instructions.program import (
    Generated,
    Instruction,
    PaddedCopy,
    is_unbounded,
)

KERNEL_NS, _STATEMENT_NS = 5e6, 4e5
#: The time to analyse one instruction for fusion.
READING_NS = 3e5
_PYTHON_CALL_NS = 10_000.0
# A loop whose length depends on values may run far longer than guessed, and counts so many times.
_UNKNOWN_LENGTH = 16
#: The share of the instructions' time that a fused kernel still takes.
FUSED_SHARE = 0.4


def saving(steps: Sequence[Instruction]) -> float:
    steps = [step for step in steps if type(step.routine) is not Generated]
    in_python = sum(
        not (step.stands_alone or type(step.routine) is PaddedCopy or loop_of(step))
        for step in steps
    )
    costs = [cost_of(step) * (_UNKNOWN_LENGTH if is_unbounded([step]) else 1) for step in steps]
    return (1 - FUSED_SHARE) * sum(costs) + _PYTHON_CALL_NS * in_python


def compile_time(items: Sequence[Item]) -> float:
    return KERNEL_NS + _STATEMENT_NS * sum(map(_work, items))


def _work(item: Item) -> int:
    if isinstance(item, Statement):
        return 1 + item.work // 10
    return sum(_work(inner) for body in item.bodies for inner in body)
