"""A place where Python keeps a value: an item, an attribute, a global or a closure's cell."""

from functools import partial
from types import MethodType
from typing import Any

import numpy as np

#: What an empty place holds.
MISSING: Any = object()
#: Values that never change, and that mean the same whenever they are equal.
PLAIN = (type(None), bool, int, float, complex, str, bytes, np.generic, np.dtype, range, frozenset)
Identity = tuple[int, Any]


class Place:
    """An item of a dict or list, an entry of a class itself, or else an attribute.

    Globals and most attributes are items of a `__dict__`. A cell has the attribute `cell_contents`.
    """

    __slots__ = ("holder", "key")

    def __init__(self, holder: Any, key: Any) -> None:
        self.holder, self.key = holder, key

    @property
    def identity(self) -> Identity:
        return id(self.holder), self.key

    def get(self) -> Any:
        return held(self.holder, self.key)

    def set(self, value: Any) -> None:
        holder, key = self.holder, self.key
        if value is MISSING and self.get() is MISSING:
            return
        if isinstance(holder, dict | list):
            holder.__delitem__(key) if value is MISSING else holder.__setitem__(key, value)
        elif isinstance(holder, partial):  # Its `args` can be set in no other way.
            holder.__setstate__((holder.func, value, holder.keywords, vars(holder)))  # type: ignore[attr-defined]
        else:
            base: Any = type if isinstance(holder, type) else object
            base.__delattr__(holder, key) if value is MISSING else base.__setattr__(
                holder, key, value
            )


def held(holder: Any, key: Any) -> Any:
    """What `Place(holder, key)` holds, found without the user's code. native/guards.c agrees."""
    if isinstance(holder, dict):
        return dict.get(holder, key, MISSING)
    if isinstance(holder, type):
        return vars(holder).get(key, MISSING)
    try:
        if isinstance(holder, list):
            return list.__getitem__(holder, key)
        return object.__getattribute__(holder, key)
    except (AttributeError, IndexError, ValueError):
        return MISSING


def same(old: Any, new: Any) -> bool:
    """Whether no function could tell the two apart, short of asking for their identity."""
    if old is new:
        return True
    if type(old) is not type(new):
        return False
    if isinstance(old, tuple):
        return len(old) == len(new) and all(map(same, old, new))
    if isinstance(
        old, float | complex | np.inexact
    ):  # NaN is the same as NaN, and -0.0 is not 0.0.
        return repr(old) == repr(new)
    return isinstance(old, (*PLAIN, slice, MethodType)) and bool(old == new)
