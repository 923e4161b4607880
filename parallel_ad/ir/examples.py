"""Runs an Operation while it is recorded, to learn the shapes of its results and what it saves."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from parallel_ad.core.mode import changed_mode, current_mode
from parallel_ad.core.operation import Operation, run, run_in_c
from parallel_ad.core.tensor import Operand, Tensor, Value, outline, wrap
from parallel_ad.ir.graph import Step, Var
from parallel_ad.ops.elementwise import Elementwise
from parallel_ad.ops.indexing import Assign, Index, Scatter
from parallel_ad.runtime.signals import raise_if_signalled

_TAKE_MASKS = frozenset({Index, Assign, Scatter})


def note_masks(step: Step, operands: Sequence[Operand]) -> None:
    """Keep the values of a Step's boolean indices, on which its shapes depend."""
    if step.kind in _TAKE_MASKS:
        for var, x in zip(step.inputs[1:], operands[1:], strict=True):
            if var.dtype.kind == "b":
                var.sample = np.asarray(outline(x))


def with_noted_mask(var: Var, x: Value) -> Value:
    """`x` as the example for `var`. A mask must select as many elements as when it was recorded."""
    if var.sample is None or not isinstance(x, Tensor) or x.shape != var.shape or x._is_pending:
        return x
    same = np.count_nonzero(x._data) == np.count_nonzero(var.sample)
    return x if same or x._slot is None else wrap(var.sample, None, x._slot)


def run_on_examples(operation: Operation, operands: Sequence[Operand]) -> Any:
    """Errors that depend on values are ignored: examples may be made up, or for another branch."""
    plain = tuple([wrap(x._data, x._node) if isinstance(x, Tensor) else x for x in operands])
    with np.errstate(all="ignore"):
        try:
            return _run(operation, plain)
        except Exception as error:
            raise_if_signalled(error)
            try:  # If valid values fail too, the shapes are wrong.
                return _run(operation, tuple(map(_harmless, plain)))
            except Exception as second:
                raise_if_signalled(second)
                raise error from None


def _run(operation: Operation, inputs: tuple[Operand, ...]) -> Any:
    if isinstance(operation, Elementwise):
        result = run_in_c(operation, inputs, current_mode().recording)
        if result is not NotImplemented:
            return result
    # Any other `forward` may use the library itself, as it will at a replay.
    with changed_mode(tracer=None, watcher=None, pinned=None, stand_ins=None, partition=None):
        return run(operation, inputs, current_mode())


def _harmless(x: Operand) -> Operand:
    """A value of the same shape that is a valid index, probability or covariance."""
    if not isinstance(x, Tensor) or x.dtype.kind not in "iufc":
        return x
    data = np.full(x.shape, 0.5 if x.dtype.kind in "fc" else 0, x.dtype)
    if x.dtype.kind in "fc" and x.ndim > 1:
        data += 0.25 * np.eye(x.shape[-2], x.shape[-1])
    elif x.dtype.kind in "fc" and x.ndim:
        data += 0.25 * np.sin(np.arange(x.size) ** 2)  # Uneven, since they may fill a matrix.
    return wrap(data, x._node)
