"""The stand-in for an ndarray in the traced body of a loop or a branch."""

from typing import Any, TypeVar

import numpy as np

from parallel_ad.core.introspection import LIBRARIES, caller, module_name
from parallel_ad.core.node import Node
from parallel_ad.core.pending import Pending, set_class
from parallel_ad.core.tensor import Tensor, alias, wrap
from parallel_ad.stand_ins.arrays import PendingArray

V = TypeVar("V")
# Code in these packages must see a TracedArray as the Tensor that it is.
_SEEING_TENSORS = (*LIBRARIES, "scipy.")


def _user_asks() -> bool:
    """Whether the user's code, or `np.isscalar`, called the method that calls this."""
    frame = caller()
    return not module_name(frame).startswith(_SEEING_TENSORS) or frame.f_code.co_name == "isscalar"


class TracedArray(Tensor):
    """It may have a node, since the body's Graph may be differentiated later."""

    __slots__ = ()
    _is_plain = True

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """Makes `isinstance(x, np.ndarray)` and `np.isscalar(x)` answer as in the Python loop."""
        if not _user_asks():
            return TracedArray
        return np.ndarray if self._data.ndim else self._data.dtype.type

    def __getattr__(self, name: str) -> Any:
        """Only the real array can say what `hasattr(x, "flags")` is."""
        if not name.startswith("_") and hasattr(np.ndarray, name) and _user_asks():
            return getattr(self._read(f"`.{name}`"), name)
        raise AttributeError(f"'Tensor' object has no attribute {name!r}")

    def __hash__(self) -> int:
        """The user sees a NumPy scalar, which hashes by value."""
        return hash(self._read("`hash`")[()]) if _user_asks() else object.__hash__(self)

    def _with_node(self, node: Node | None) -> Tensor:
        same = wrap(self._data, node, self._slot)
        return marked_plain(same) if node is None or node is self._node else same


TracedArray.__name__ = "Tensor"  # As users' messages should call it.


def is_plain(value: Any) -> bool:
    """Whether the user sees it as something other than a Tensor."""
    kind = type(value)
    return not issubclass(kind, Tensor) or kind is PendingArray or value._is_plain


def marked_plain(tensor: Tensor) -> Tensor:
    """Make a new value of a body look like an ndarray."""
    if type(tensor) is Tensor:
        set_class(tensor, TracedArray)
    return tensor


def as_tensor(value: V) -> V:
    """The same traced value, where eager mode would have made a Tensor of it."""
    if type(value) is TracedArray or type(value) is PendingArray:
        same: Any = alias(value)
        set_class(value := same, Pending if same._is_pending else Tensor)
    return value
