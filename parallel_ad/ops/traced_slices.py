"""Slices whose ends are traced, as in `x[i : i + 3]`. They become index arrays."""

import itertools
import operator
from typing import Any

import numpy as np

from parallel_ad.arrays import Shape
from parallel_ad.core.mode import fixed_distance
from parallel_ad.core.tensor import Tensor, Value, operand, resolved
from parallel_ad.errors import NumberError
from parallel_ad.ops.checks import UnlessUnlikePython
from parallel_ad.ops.shapes import Cast

_MESSAGE = "A slice with traced ends reaches past an end of its array, and so changes its length."


def with_traced_slices(index: tuple[Any, ...], shape: Shape) -> tuple[Any, ...] | None:
    """An index that picks the same, or None if no slice is traced, or a length is not fixed."""
    if not any(map(_is_traced, index)):
        return None
    items: list[Any] = [
        x if x is None or x is ... or isinstance(x, slice | Tensor) else np.asarray(x)
        for x in index
    ]
    counted = sum(x is not None and x is not ... for x in items)
    if counted > len(shape) or sum(x is ... for x in items) > 1 or not all(map(_is_usual, items)):
        return None
    advanced = [
        k for k, x in enumerate(items) if not (x is None or x is ... or isinstance(x, slice))
    ]
    are_adjacent = not advanced or advanced[-1] - advanced[0] < len(advanced)
    gap = [slice(None)] * (len(shape) - counted)
    items = [y for x in items for y in (gap if x is ... else [x])]
    axes = list(itertools.accumulate([x is not None for x in items], initial=0))
    is_basic = [x is None or isinstance(x, slice) for x in items]
    picks = np.broadcast_shapes(
        *(np.shape(x) for x, basic in zip(items, is_basic, strict=True) if not basic)
    )
    # All items from the first array to the last become arrays, so that their axes stay in order.
    marked = [k for k, x in enumerate(items) if _is_traced(x) or not is_basic[k]]
    span = range(marked[0] if are_adjacent or not picks else 0, marked[-1] + 1)
    # The axes that the arrays share come where NumPy puts them, among those of the other items.
    before = sum(is_basic[span.start : is_basic.index(False)]) if picks and are_adjacent else 0
    rank, place, arrays = sum(is_basic[k] for k in span) + len(picks), 0, list[Value]()
    for k in span:
        if not is_basic[k]:
            own, end = np.shape(items[k]), before + len(picks)
            arrays.append(
                np.reshape(items[k], (*[1] * (end - len(own)), *own, *[1] * (rank - end)))
            )
            continue
        axis, place = place + len(picks) * (place >= before), place + 1
        if items[k] is not None:
            if (positions := _positions(items[k], shape[axes[k]])) is None:
                return None
            arrays.append(
                positions.reshape([len(positions) if j == axis else 1 for j in range(rank)])
            )
    return *items[: span.start], *arrays, *items[span.stop :]


def _is_traced(item: object) -> bool:
    ends = (item.start, item.stop) if isinstance(item, slice) else ()
    return bool(ends) and all(_is_traced_integer(x) for x in ends)


def _is_traced_integer(x: object) -> bool:
    return isinstance(x, Tensor) and x._slot is not None and not x.ndim and x.dtype.kind in "iu"


def _is_usual(item: Any) -> bool:
    return (
        item is None or item is ... or isinstance(item, slice) or np.result_type(item).kind in "iu"
    )


def _positions(item: slice, length: int) -> Value | None:
    if not _is_traced(item):
        return np.arange(*item.indices(length))
    start, stop = resolved(item.start), resolved(item.stop)
    step = 1 if item.step is None else operator.index(item.step)
    if not step or (distance := fixed_distance(start, stop)) is None or abs(distance) > length:
        return None
    first, last = (Cast.apply(x, dtype=np.dtype(np.int64)) for x in (start, stop))
    offsets = np.arange(0, distance, step)
    # Both ends must count from the same end of the axis, and NumPy must cut off no position.
    low, high = first + int(offsets.min(initial=0)), first + int(offsets.max(initial=0))
    is_cut = (
        ((first < 0) != (last < 0))
        | (low < -length)
        | (high >= length)
        | (last - first != distance)
    )
    try:
        return UnlessUnlikePython.apply(first, is_cut, message=_MESSAGE) + operand(offsets)
    except NumberError:  # Outside a body `jit` checks at once, and can then read the ends.
        return None
