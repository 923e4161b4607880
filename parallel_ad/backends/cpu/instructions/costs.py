"""Rough costs in nanoseconds, for cutting and scheduling work. They depend on shapes alone."""

import math
from collections.abc import Sequence

from parallel_ad.backends.cpu.instructions.program import (
    Control,
    Generated,
    Instruction,
    PaddedCopy,
    PythonCall,
)
from parallel_ad.kernels.blocks import BlockKernel
from parallel_ad.kernels.factors import CALLING_LAPACK, lapack_cost
from parallel_ad.kernels.kernel import Kernel
from parallel_ad.kernels.lookup import rows_cost
from parallel_ad.kernels.products import BARE, NS_PER_MULTIPLY_ADD
from parallel_ad.kernels.sparse_products import entry_cost
from parallel_ad.runtime.tiles import PIECE_NS

_DISPATCH = 12.0
_PER_BYTE = 0.012
_PER_ROW = 2.0
# For each byte of the largest operand, beyond the cost of moving it.
_ARITHMETIC = {
    **dict.fromkeys(("add", "subtract", "multiply", "negative", "square", "chain", "gate"), 0.0),
    **dict.fromkeys(("copy", "select", "row_sum", "row_max", "row_min", "maximum"), 0.0),
    **dict.fromkeys(("equal", "not_equal", "less", "greater", "bitwise_or", "positive"), 0.0),
    **dict.fromkeys(("mutual_chain", "label_factors"), 0.0),
    **dict.fromkeys(("divide", "chain_divide", "normalize", "normalize_grad"), 0.03),
    "softmax_grad": 0.03,
    **dict.fromkeys(("softmax", "log_softmax", "log_softmax_grad", "sqrt"), 0.08),
    **dict.fromkeys(("dropout_row", "fft", "ifft", "irfft", "rfft_n_even", "rfft_n_odd"), 0.5),
    **dict.fromkeys(("sorted_row", "row_order", "match_by_value"), 2.0),
}
_ARITHMETIC |= dict.fromkeys(("random_bits", "random_fraction"), 0.6)
_OTHER_ARITHMETIC = 0.15
_GENERATED_PIECES = 3
_NARROW, _LARGE_OPERAND = 16, 2048
_EAGER_OPERATION = 10_000.0


def cost_of(instruction: Instruction) -> float:
    routine = instruction.routine
    if isinstance(routine, PythonCall | Control | Generated):
        return routine.cost
    if isinstance(routine, PaddedCopy):
        return instruction.outputs[0].nbytes * 2.5 * _PER_BYTE
    if isinstance(routine, BlockKernel):
        return 8 * _DISPATCH + routine.cost(instruction.operands)
    name, first, out = routine.__name__, instruction.inputs[0], instruction.outputs[0]
    if routine in BARE:
        batch = math.prod(out.shape[:-2])
        moved = first.nbytes + instruction.inputs[1].nbytes + out.nbytes
        arithmetic = out.nbytes / 4 * first.shape[-1] * NS_PER_MULTIPLY_ADD
        if 1 < out.shape[-1] < _NARROW and math.prod(first.shape[-2:]) >= _LARGE_OPERAND:
            arithmetic *= _NARROW / out.shape[-1]  # Its vectors are mostly empty.
        return 2 * _DISPATCH * batch + max(arithmetic, 1.5 * moved * _PER_BYTE)
    if name in CALLING_LAPACK:
        return lapack_cost(name, first, out, instruction.loop_axes)
    if name in ("regular_pivots", "lu_slogdet"):  # They read only a diagonal.
        return _DISPATCH + 5 * min(view.size for view in instruction.inputs)
    if name == "sparse_row":  # A tile does not know its own entries, so it counts the mean row's.
        entries, dense = instruction.inputs[2].shape[-1], instruction.inputs[3]
        per_row = _PER_ROW + entries / max(dense.shape[-2], 1) * entry_cost(dense)
        return _DISPATCH + out.size / max(out.shape[-1], 1) * per_row
    if name == "sorted_place":
        return _DISPATCH + 4 * out.size * first.shape[-1].bit_length()
    if name == "convolved_row":
        taps = min(x.shape[-1] for x in instruction.inputs[:2])
        return 8 * _DISPATCH + out.nbytes * taps * NS_PER_MULTIPLY_ADD
    if name == "row_dot":
        return _DISPATCH + 2 * out.size * entry_cost(first)
    if name in ("take_row", "add_rows", "put_rows", "max_rows"):  # Only some rows are touched.
        rows = out if name == "take_row" else first
        return _DISPATCH + rows_cost(rows)
    arithmetic = getattr(routine, "ns_per_byte", None) or _ARITHMETIC.get(name, _OTHER_ARITHMETIC)
    per_byte = arithmetic + _PER_BYTE * (len(instruction.inputs) + 1)
    return _DISPATCH + max(first.nbytes, out.nbytes) * per_byte


def pieces_worth(instruction: Instruction) -> int:
    """Into how many pieces the runner may cut its loop, for idle workers."""
    routine = instruction.routine
    if isinstance(routine, Generated):
        # Its pieces may be shorter, since they pack nothing and write little.
        most = min(_GENERATED_PIECES * routine.cost / PIECE_NS, routine.count // routine.unit)
        return int(most) if routine.cost >= PIECE_NS else 0
    if instruction.stands_alone or getattr(routine, "makes_pieces", False):
        return 0
    # Other loops may raise a Python exception, which only the task's own thread would notice.
    is_quiet = isinstance(routine, Kernel) or (
        routine.signature is None and instruction.inputs[0].dtype.kind in "fc"
    )
    return int(cost_of(instruction) / PIECE_NS) if is_quiet and instruction.loop_axes else 0


def is_mostly_shared(instructions: Sequence[Instruction], operations: int) -> bool:
    """Whether products and block kernels would take most of the time in eager mode too."""
    shared, other = 0.0, operations * _EAGER_OPERATION
    for step in instructions:
        if step.routine in BARE or isinstance(step.routine, BlockKernel):
            shared += cost_of(step)
        else:
            other += cost_of(step)
    return shared >= other
