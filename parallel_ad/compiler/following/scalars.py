"""A scalar is a Literal until it has been seen to differ from call to call, and then an input."""

import functools
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from parallel_ad.arrays import Array, DType
from parallel_ad.compiler.following.keys import key_of
from parallel_ad.core.operation import Operation
from parallel_ad.core.pending import Cell, pending
from parallel_ad.core.tensor import Tensor, Value
from parallel_ad.ir.numbers import loop_dtypes
from parallel_ad.ops.arithmetic import Power
from parallel_ad.ops.indexing import Template
from parallel_ad.ops.logic import Where
from parallel_ad.stand_ins.arrays import PendingArray

if TYPE_CHECKING:
    from parallel_ad.compiler.following.follower import Following

_WHOLE = slice(None)


class InnerScalars:
    """The scalars of the Graphs that a call records inside operations: bodies and checkpoints."""

    def __init__(self) -> None:
        # A scalar's place is the point in a stretch, and how many have been met there before it.
        self._point: tuple[object, int] = None, 0
        self._count = 0
        self._inputs: dict[Hashable, Cell] = {}

    def operand(
        self, call: "Following", operation: Operation, operands: Sequence[Value], position: int
    ) -> Value:
        x, depth, seen = operands[position], call.stretch.entry.depth, call.tree.scalars
        point = call.stretch.token, depth
        self._point, self._count = point, self._count + 1 if point == self._point else 0
        place, key = (depth, self._count, id(type(operation)), position), key_of(x)
        if seen.setdefault(place, key) == key:
            return x
        seen[place] = None
        if (array := as_input(operation, operands, position)) is None:
            return x
        # Work on equal Literals is done once, which decides the order of sums in its gradient.
        if (known := self._inputs.get((key, array.dtype))) is None:
            known = self._inputs[key, array.dtype] = call.scalar_input(x, array)
        else:
            call.note_equal(x, known)
        return pending(PendingArray, known, None)


def varying_rows(call: "Following", x: Value, template: Template) -> list[Array] | None:
    """Index arrays that pick the same, unless these are the first rows that were picked here.

    It serves only the leading axes, for which a copy lies in memory as the view would.
    """
    picks, shape = list(template), x.shape
    if picks and picks[-1] is Ellipsis:
        picks.pop()
    if len(picks) > len(shape):
        return None
    while picks and picks[-1] == _WHOLE:
        picks.pop()
    if not picks or not all(type(k) is int for k in picks[:-1]):
        return None
    if type(last := picks[-1]) is slice and last.step in (None, 1):
        picks[-1] = last = range(*last.indices(shape[len(picks) - 1]))
    elif type(last) is not int:
        return None
    place = call.stretch.entry.depth, shape, len(picks), type(last) is int or (len(last),)
    if call.tree.scalars.setdefault(place, key := tuple(picks)) == key:
        return None
    is_inside = all(type(k) is range or -n <= k < n for k, n in zip(picks, shape, strict=False))
    if not (is_inside and isinstance(x, Tensor) and x._memory().flags.c_contiguous):
        return None
    return [np.arange(k.start, k.stop) if type(k) is range else np.array(k) for k in picks]


def as_input(operation: Operation, operands: Sequence[Any], position: int) -> Array | None:
    """A scalar in the dtype in which it is used, or None if it must stay a Literal."""
    x = operands[position]
    if type(operation) is Power and position:  # Exponents such as 2 have faster kernels.
        return None
    if isinstance(x, np.generic) or (type(x) in (int, float) and not operation._takes_scalars):
        return array if (array := np.asarray(x)).dtype.kind in "biufc" else None
    if type(x) not in (int, float, complex):
        return None
    kinds = tuple([getattr(y, "dtype", type(y)) for y in operands])
    if type(operation) is Where and position:  # The condition has no say in the dtype.
        kinds = np.dtype(bool), *kinds[1:]
    if (dtype := _dtype_in(getattr(operation, "ufunc", None), kinds, position)) is None:
        return None
    if dtype.kind in "iu":
        return np.asarray(x, dtype) if np.iinfo(dtype).min <= x <= np.iinfo(dtype).max else None
    fits = x != x or max(abs(x.real), abs(x.imag)) <= _largest(dtype)
    return np.asarray(x, dtype) if fits else None


@functools.lru_cache(maxsize=1024, typed=True)
def _largest(dtype: DType) -> float:
    return float(np.finfo(dtype).max)


def _dtype_in(ufunc: object, kinds: tuple[Any, ...], position: int) -> DType | None:
    # By their texts, since `np.dtype(float) == float`.
    key = ufunc, position, *[x if type(x) is type else x.str for x in kinds]
    if key not in _DTYPES:
        examples = [x() if type(x) is type else x for x in kinds if x is not type(None)]
        if len(examples) < len(kinds) or all(type(x) is type for x in kinds):
            _DTYPES[key] = None
        else:
            dtypes = loop_dtypes(ufunc, examples)
            dtype = dtypes[position] if dtypes else np.result_type(*examples)
            _DTYPES[key] = dtype if dtype.kind in "iufc" else None
    return _DTYPES[key]


_DTYPES: dict[Hashable, DType | None] = {}
