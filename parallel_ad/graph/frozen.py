"""Frozen matrices that meet few rows, kept packed from call to call.

The library never writes to a Parameter's array, so a packed copy stays true until that array is
exposed to the user. The copy goes when the array does.
"""

import weakref
from functools import partial

from parallel_ad.arrays import Array, DType, Shape, Value
from parallel_ad.graph.exposure import EXPOSED
from parallel_ad.graph.mode import current_mode
from parallel_ad.graph.tensor import Parameter
from parallel_ad.kernels.panels import gains_from_panels, packed_panels

#: For all matrices together. Threads that pack at once may each go one matrix beyond it.
MOST_KEPT_BYTES = 512 << 20
# Beyond these, the gain is too small to repay holding a matrix twice.
_MOST_ROWS, _FEWEST_BYTES = 48, 256 << 10
#: By the id of a matrix: its panels, and the weak reference that removes the entry.
KEPT: dict[int, tuple[Array, object]] = {}


def gains_from_keeping(rows: int, shape: Shape, dtype: DType) -> bool:
    """For a product of so many rows with a matrix of this shape."""
    large = shape[0] * shape[1] * dtype.itemsize >= _FEWEST_BYTES
    return large and rows <= _MOST_ROWS and gains_from_panels(rows, shape, dtype)


def is_frozen(value: Value) -> bool:
    """Whether it is a frozen Parameter whose array nobody can write to."""
    # A sparse table, which is written in place, has a class of its own.
    return type(value) is Parameter and value._node.frozen and _is_private(value._data)


def is_kept_eagerly(w: Value, x: Value) -> bool:
    """For the product `x @ w`. In a recording, that is left to the compiler."""
    wanted = is_frozen(w) and gains_from_keeping(x.shape[0], w.shape, w.dtype)
    return wanted and current_mode().tracer is None


def _is_private(array: Array) -> bool:
    return array.base is None and id(array) not in EXPOSED


def kept_panels(matrix: Array) -> Array | None:
    """For a Parameter's array. None if it is exposed, or there is no room for it."""
    if not _is_private(matrix):
        KEPT.pop(id(matrix), None)
        return None
    if (entry := KEPT.get(key := id(matrix))) is None:
        held = sum(panels.nbytes for panels, _ in list(KEPT.values()))
        if held + matrix.nbytes > MOST_KEPT_BYTES:
            return None
        reference = weakref.ref(matrix, partial(KEPT.pop, key))
        entry = KEPT.setdefault(key, (packed_panels(matrix), reference))
    return entry[0]
