"""Random numbers as a pure function of a key and a counter, so any part can be drawn by itself.

The function is the block cipher Threefry-2x32 with 20 rounds (Salmon et al., "Parallel random
numbers: as easy as 1, 2, 3", 2011). Keys, counters and bits are int64.
"""

from typing import Any

import numpy as np

from parallel_ad.arrays import Array
from parallel_ad.kernels.kernel import kernel

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = 0x1BD11BDA
_WORD, _BITS, _DOUBLE = np.dtype(np.uint32), np.dtype(np.int64), np.dtype(np.float64)
_ONE = 0x3FF << 52


def threefry(key: Any, counter: Any) -> Any:
    """For ndarrays, and for the Scalars of generated code."""
    keys = [(key >> 32).astype(_WORD), key.astype(_WORD)]
    keys.append(keys[0] ^ keys[1] ^ _PARITY)
    a, b = (counter >> 32).astype(_WORD) + keys[0], counter.astype(_WORD) + keys[1]
    for group in range(1, 6):
        for turn in _ROTATIONS[1 - group % 2]:
            a = a + b
            b = (b << turn | b >> (32 - turn)) ^ a
        a, b = a + keys[group % 3], b + (keys[(group + 1) % 3] + group)
    return a.astype(_BITS) << 32 | b.astype(_BITS)


def fraction_of(bits: Any) -> Any:
    """The first 52 bits as a float64 from 0 up to 1."""
    return (bits >> 12 & (1 << 52) - 1 | _ONE).view(_DOUBLE) - 1


@kernel()
def random_bits(key: Array, counter: Array) -> Array:
    # With an axis, since NumPy warns when a scalar wraps.
    return np.asarray(threefry(np.asarray(key)[..., None], np.asarray(counter)[..., None])[..., 0])


@kernel()
def random_fraction(key: Array, counter: Array) -> Array:
    return np.asarray(fraction_of(random_bits.definition(key, counter)))
