"""Arrays that a traced function closes over. A replay reads them where they lie."""

import numpy as np

from parallel_ad.arrays import Array
from parallel_ad.compiler.buffers.views import View, fresh
from parallel_ad.errors import TraceError
from parallel_ad.graph.saved import fingerprint

_SNAPSHOT_BYTES = 1 << 20


def external(shape: tuple[int, ...], dtype: np.dtype[np.generic]) -> View:
    view = fresh(shape, dtype)
    view.buffer.external = True
    return view


def packed(array: Array) -> Array:
    """`array` as one aligned block, copied only if it is not one."""
    flags = array.flags
    if flags.c_contiguous and flags.aligned and array.dtype.isnative:
        return array
    return np.array(array, array.dtype.newbyteorder("="), order="C")


class ClosedOver:
    def __init__(self, array: Array) -> None:
        self.original = array  # Keeps its id from being used again during the trace.
        # Undo broadcasts and transposes, so that they need no copy at each call.
        core = array[(*(slice(None if stride else 1) for stride in array.strides), ...)]
        order = sorted(range(core.ndim), key=lambda axis: -abs(core.strides[axis]))
        self.array = core.transpose(order)
        self.view = (
            external(self.array.shape, array.dtype.newbyteorder("="))
            .transposed(np.argsort(order).tolist())
            .broadcast(array.shape)
        )
        self._seen = self._contents()

    def _contents(self) -> bytes:
        small = self.array.nbytes <= _SNAPSHOT_BYTES
        return self.array.tobytes() if small else fingerprint(self.array)

    def freeze_if_changed(self) -> bool:
        """If the function itself has refilled the array, keep what its earlier uses saw."""
        if self._contents() == self._seen:
            return False
        if self.array.nbytes > _SNAPSHOT_BYTES:
            raise TraceError(
                f"The function overwrote an array of shape {self.original.shape} after using it, "
                "which jit cannot replay. Use a new array for each value."
            )
        self.array = np.frombuffer(self._seen, self.array.dtype).reshape(self.array.shape)
        return True
