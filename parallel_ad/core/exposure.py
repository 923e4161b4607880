"""Which of the graph's arrays user code can write to, and whether it has.

The arrays of Parameters and results are the library's own, and cost nothing to save, until `.data`
hands one out or takes one in. From then on it is *exposed*, with all its views.
"""

import weakref
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from parallel_ad.arrays import Array
from parallel_ad.native import twin

#: Checksums, by the place and layout of the array.
Checksums = dict[object, bytes]
#: The exposed arrays that own their memory, by id. Each has its checksum at the time, if a graph
#: might have saved it by then, and the weak reference that removes the entry.
EXPOSED: dict[int, tuple[bytes | None, object]] = {}
#: One callback for each compiled call in progress, which may still have to read the array.
BEFORE_EXPOSING: set[Callable[[Array], None]] = set()


@twin
def checksum(array: Array, known: Checksums | None = None, /) -> bytes:
    """Reads every element, unless `known` has the answer."""
    place = array.__array_interface__["data"], array.shape, array.strides, array.itemsize
    known = {} if known is None else known
    if place not in known:
        known[place] = zlib.crc32(array.ravel("K").view(np.uint8).data).to_bytes(4)
    return known[place]


def owner_of(array: Array) -> Array:
    """The array that this one is a view of, or itself."""
    base: Any = array.base
    while base is not None:
        array = base if isinstance(base, np.ndarray) else array
        base = getattr(base, "base", None)
    return array


def expose(array: Array, may_be_saved: bool = True) -> Array:
    """Record that user code can write to this array from now on."""
    key = id(owner := owner_of(array))
    if key not in EXPOSED:
        # Memory that NumPy did not allocate, such as a mapped file, was never the library's.
        before = checksum(owner) if may_be_saved and owner.base is None else None
        EXPOSED.setdefault(key, (before, weakref.ref(owner, partial(EXPOSED.pop, key))))
    for warn in BEFORE_EXPOSING.copy():
        warn(owner)
    return array
