"""A program's constants, all in one buffer."""

from typing import Any

import numpy as np

from parallel_ad.arrays import Array, DType
from parallel_ad.backends.cpu.instructions.sources import in_place
from parallel_ad.backends.cpu.instructions.views import Buffer, View

_ALIGNMENT = 32


class Constants(Buffer):
    __slots__ = ("_data", "_offsets", "_scalars")

    def __init__(self) -> None:
        super().__init__(0)
        self.external = True
        self._data = bytearray()
        self._offsets: dict[bytes, int] = {}
        self._scalars: dict[tuple[str, DType], View] = {}

    def scalar(self, value: Any, dtype: DType) -> View:
        key = repr(value), dtype  # Unlike the value, its text tells -0.0 from 0.0.
        if key not in self._scalars:
            offset = self._offset_of(np.asarray(value).astype(dtype).tobytes())
            self._scalars[key] = View(self, offset, (), (), dtype)
        return self._scalars[key]

    def array(self, array: Array) -> View:
        core, view = in_place(array)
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
