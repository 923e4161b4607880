"""A cache of packed copies of frozen matrices, for their products with few rows.

The library never writes to a Parameter's array, so a packed copy stays valid until that array is
exposed to the user. It is freed with the array. Threads may race to count or to pack, which
costs time but changes no result.
"""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeGuard

from parallel_ad.arrays import Array, DType, Shape
from parallel_ad.core.exposure import EXPOSED
from parallel_ad.core.mode import current_mode
from parallel_ad.core.tensor import Parameter, Tensor, Value
from parallel_ad.kernels.panels import FEWEST_USES, gains_from_panels, packed_panels

#: For all matrices together. Threads that pack at once may each exceed it by one matrix.
MOST_KEPT_BYTES = 512 << 20
# Beyond these, the gain is too small to repay holding a matrix twice.
_MOST_ROWS, _FEWEST_BYTES = 48, 256 << 10


@dataclass
class _PackedMatrix:
    #: The weak reference that removes the entry.
    reference: object
    uses: int = 0
    panels: Array | None = None


#: By the id of a matrix.
KEPT: dict[int, _PackedMatrix] = {}
# By id, the frozen Parameters that keep getting new arrays, as a target network's do.
_OFTEN_REPLACED: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


def gains_from_keeping(rows: int, shape: Shape, dtype: DType) -> bool:
    """For a product of so many rows with a matrix of this shape."""
    large = shape[0] * shape[1] * dtype.itemsize >= _FEWEST_BYTES
    return large and rows <= _MOST_ROWS and gains_from_panels(rows, shape, dtype)


def is_frozen(value: object) -> TypeGuard[Parameter]:
    """Whether it is a frozen Parameter whose array nobody can write to."""
    # A sparse table, which is written in place, has a class of its own.
    return type(value) is Parameter and value._node.frozen and _is_private(value._data)


def is_kept_eagerly(w: Value, x: Value) -> bool:
    """For the product `x @ w`. In a recording, that is left to the compiler."""
    wanted = is_frozen(w) and gains_from_keeping(x.shape[0], w.shape, w.dtype)
    return wanted and current_mode().tracer is None


def is_kept_for_plans(w: Tensor) -> bool:
    return is_frozen(w) and id(w) not in _OFTEN_REPLACED and kept_panels(w._data, 1) is not None


def _is_private(array: Array) -> bool:
    return array.base is None and id(array) not in EXPOSED


def kept_panels(matrix: Array, fewest_uses: int = FEWEST_USES) -> Array | None:
    """For a Parameter's array. None if it is exposed or too new, or there is no room for it."""
    if not _is_private(matrix):
        KEPT.pop(id(matrix), None)
        return None
    if (entry := KEPT.get(key := id(matrix))) is None:
        entry = KEPT.setdefault(key, _PackedMatrix(weakref.ref(matrix, partial(KEPT.pop, key))))
    entry.uses += 1
    if entry.panels is None and entry.uses >= fewest_uses:
        held = sum(x.panels.nbytes for x in KEPT.copy().values() if x.panels is not None)
        if held + matrix.nbytes <= MOST_KEPT_BYTES:
            entry.panels = packed_panels(matrix)
    return entry.panels


class StayPacked:
    """The guard of a plan that reads these Parameters' panels. It fails if they keep changing."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self._parameters = list(map(weakref.ref, parameters))
        self._calls_since_packing = FEWEST_USES

    def __call__(self) -> bool:
        alive = [reference() for reference in self._parameters]
        parameters = [w for w in alive if is_frozen(w) and id(w) not in _OFTEN_REPLACED]
        if len(parameters) < len(alive):
            return False
        entries = [(w, KEPT.get(id(w._data))) for w in parameters]
        if not (new := [w for w, entry in entries if entry is None or entry.panels is None]):
            self._calls_since_packing += 1
        elif self._calls_since_packing < FEWEST_USES:
            _OFTEN_REPLACED.update({id(w): w for w in new})
            return False
        else:
            self._calls_since_packing = 0
        return True
