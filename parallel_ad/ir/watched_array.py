"""Notices when a function that is being recorded overwrites an array that it has used."""

import numpy as np

from parallel_ad.arrays import Array
from parallel_ad.core.exposure import checksum
from parallel_ad.errors import TraceError

_SNAPSHOT_BYTES = 1 << 20


class WatchedArray:
    def __init__(self, array: Array) -> None:
        #: The values that were used: the array itself, unless the function has overwritten it.
        self.array = array
        self._original = array  # Keeps its id from being reused.
        self._core = array[(*(slice(None if stride else 1) for stride in array.strides), ...)]
        self._seen = self._core.copy("K") if self._core.nbytes <= _SNAPSHOT_BYTES else None
        self._checksum = checksum(self._core) if self._seen is None else None

    def as_used(self) -> Array:
        self.freeze_if_changed()
        return self.array

    def freeze_if_changed(self) -> bool:
        """Whether the array was overwritten. If so, `array` becomes the snapshot of its values."""
        if self.array is not self._original:
            return True
        if self._seen is None:
            if checksum(self._core) != self._checksum:
                raise TraceError(
                    f"The function overwrote an array of shape {self.array.shape} after using it, "
                    "which jit cannot replay. Use a new array for each value."
                )
        elif self._core.tobytes("A") != self._seen.tobytes("F" if self._core.flags.fnc else "C"):
            self.array = np.broadcast_to(self._seen, self.array.shape)
        return self.array is not self._original
