"""Makes `p.data -= v`, `p.data[i] += v` and `p.data[i] = v` atomic.

In those statements (core/statements.py), `.data` gives a stand-in that user code never sees.
"""

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from parallel_ad.arrays import Array
from parallel_ad.core.exposure import expose
from parallel_ad.core.node import Leaf, with_leaves_locked

if TYPE_CHECKING:
    from parallel_ad.core.tensor import Tensor

_OPERATORS = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift"


class DataWriter:
    """Stands for a shared Tensor's array, or with an `index`, for those elements of it."""

    def __init__(self, tensor: "Tensor", guard: Leaf, *index: Any) -> None:
        self._tensor, self._guard, self._index = tensor, guard, index

    def __getitem__(self, index: Any) -> "DataWriter":
        return DataWriter(self._tensor, self._guard, index)

    def __setitem__(self, index: Any, value: Any) -> None:
        if type(value) is not DataWriter:  # Else the operator has written already.
            self._write(lambda array: array.__setitem__(index, value))

    def _write(self, change: Callable[[Array], object]) -> None:
        with_leaves_locked([self._guard], lambda: change(expose(self._tensor._data)))


def _in_place(apply: Callable[[Any, Any], Any]) -> Callable[[DataWriter, Any], DataWriter]:
    def method(self: DataWriter, value: Any) -> DataWriter:
        def change(array: Array) -> None:
            if self._index:
                (index,) = self._index
                array[index] = apply(array[index], value)
            else:
                apply(array, value)

        self._write(change)
        return self

    return method


for _name in _OPERATORS.split():
    setattr(DataWriter, f"__i{_name}__", _in_place(getattr(operator, f"i{_name}")))
