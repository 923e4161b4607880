"""How arrays enter a plan: as blocks of memory, copied only if they are not such."""

import numpy as np

from parallel_ad.arrays import Array, DType, Shape
from parallel_ad.backends.cpu.instructions.views import View, fresh


def external(shape: Shape, dtype: DType) -> View:
    view = fresh(shape, dtype)
    view.buffer.external = True
    return view


def in_place(array: Array) -> tuple[Array, View]:
    """The array with its broadcasts and transposes undone, and the view that does them again."""
    core = array[(*(slice(None if stride else 1) for stride in array.strides), ...)]
    order = sorted(range(core.ndim), key=lambda axis: -abs(core.strides[axis]))
    core = core.transpose(order)
    view = external(core.shape, array.dtype.newbyteorder("="))
    return core, view.transposed(np.argsort(order).tolist()).broadcast(array.shape)
