"""A program's constants, all in one buffer."""

import numpy as np

from parallel_ad.arrays import Array, DType
from parallel_ad.backends.cpu.instructions.views import Buffer, View, fresh

_ALIGNMENT = 32


class Constants(Buffer):
    __slots__ = ("_data", "_offsets", "_scalars")

    def __init__(self) -> None:
        super().__init__(0, external=True)
        self._data = bytearray()
        self._offsets: dict[bytes, int] = {}
        self._scalars: dict[tuple[str, DType], View] = {}

    def scalar(self, value: object, dtype: DType) -> View:
        key = repr(value), dtype  # Unlike the value, its text tells -0.0 from 0.0.
        if key not in self._scalars:
            offset = self._offset_of(np.asarray(value).astype(dtype).tobytes())
            self._scalars[key] = View(self, offset, (), (), dtype)
        return self._scalars[key]

    def array(self, array: Array) -> View:
        # It is stored with its broadcasts and transposes undone, and the view does them again.
        core = array[(*(slice(None if stride else 1) for stride in array.strides), ...)]
        order = sorted(range(core.ndim), key=lambda axis: -abs(core.strides[axis]))
        core = core.transpose(order)
        view = fresh(core.shape, array.dtype.newbyteorder("="))
        view = view.transposed(np.argsort(order).tolist()).broadcast(array.shape)
        data = core.astype(view.dtype).tobytes()
        if data == (first := data[: view.dtype.itemsize]) * core.size:
            data, view = first, view._replace(strides=(0,) * array.ndim)
        return view._replace(buffer=self, offset=self._offset_of(data))

    def read(self, offset: int, dtype: DType) -> bytes:
        return bytes(self._data[offset : offset + dtype.itemsize])

    def data(self) -> Array:
        return np.frombuffer(self._data, np.uint8).copy()

    def _offset_of(self, data: bytes) -> int:
        if data not in self._offsets:
            self._offsets[data] = self.nbytes
            self._data += data + bytes(-len(data) % _ALIGNMENT)
            self.nbytes = len(self._data)
        return self._offsets[data]
