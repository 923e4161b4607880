"""Helpers for the operations' `batch` methods, which `vmap` calls.

`batch(self, batched, *inputs)` does the operation for every member of a batch at once. An input
whose flag is set has the batch's axis first, and so has each result that differs between members.
It may return `ONE_BY_ONE`, and then `vmap` loops over the members.
"""

from collections.abc import Callable, Sequence
from typing import ClassVar, TypeAlias

import numpy as np

from parallel_ad.core.operation import Builtin
from parallel_ad.core.tensor import Value

#: Which inputs have the batch's axis.
Batched: TypeAlias = Sequence[bool]
ONE_BY_ONE: Value = NotImplemented


def batch_size(batched: Batched, inputs: Sequence[Value]) -> int:
    return len(inputs[batched.index(True)])


def with_rank(x: Value, ndim: int) -> Value:
    """A batch whose members have at least `ndim` axes, as broadcasting would give them."""
    missing = ndim + 1 - x.ndim
    return x.reshape(len(x), *[1] * missing, *x.shape[1:]) if missing > 0 else x


def aligned(batched: Batched, inputs: Sequence[Value], cores: Sequence[int] = ()) -> list[Value]:
    """Inputs that broadcast as their members did, apart from the last `cores` axes of each."""
    each = list(zip(inputs, batched, cores or [0] * len(inputs), strict=True))
    loops = max(np.ndim(x) - flag - core for x, flag, core in each)
    return [with_rank(x, loops + core) if flag else x for x, flag, core in each]


def all_batched(batched: Batched, inputs: Sequence[Value]) -> list[Value]:
    """The inputs, with shared ones repeated for each member, which copies nothing."""
    size = batch_size(batched, inputs)
    pairs = zip(inputs, batched, strict=True)
    return [x if flag else np.broadcast_to(x, (size, *np.shape(x))) for x, flag in pairs]


def as_more_columns(function: Callable[[Value], Value], matrices: Value) -> Value:
    """Apply a columnwise `function` to a batch of matrices at once, by joining their columns."""
    size, rows, columns = matrices.shape
    result = function(matrices.swapaxes(0, 1).reshape(rows, size * columns))
    return result.reshape(len(result), size, columns).swapaxes(0, 1)


def shifted(axis: int) -> int:
    """A member's axis, as an axis of the batch."""
    return axis + (axis >= 0)


class Broadcasting(Builtin):
    """Its inputs broadcast against each other, apart from their last `cores` axes."""

    cores: ClassVar[Sequence[int]] = ()

    def batch(self, batched: Batched, *inputs: Value) -> Value:
        return self.again(*aligned(batched, inputs, self.cores))


class AlongAxis(Builtin):
    """Works along one axis of its inputs, which do not broadcast."""

    def __init__(self, axis: int) -> None:
        self.axis = axis

    def batch(self, batched: Batched, *inputs: Value) -> Value:
        return self.again(*all_batched(batched, inputs), axis=shifted(self.axis))
