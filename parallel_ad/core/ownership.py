"""Tells from reference counts who else holds an object. No other Python here reads them.

An object is passed as its holder and an attribute's name, or as an item of a list. A reference in
the caller's own variable would be counted or not depending on the version of Python.
"""

import sys
from collections.abc import Iterable
from types import SimpleNamespace

import numpy as np


def _count(holder: object, name: str) -> int:
    return sys.getrefcount(holder[name] if type(holder) is dict else getattr(holder, name))


# What Python itself adds while it counts, with the one reference from the holder or the list.
_HELD_ONCE = _count(SimpleNamespace(item=object()), "item")
(_LISTED_ONCE,) = map(sys.getrefcount, [object()])


def other_holders(holder: object, name: str) -> int:
    """How many more references there are to this attribute of `holder`, or to this dict's item."""
    return _count(holder, name) - _HELD_ONCE


def are_held(items: Iterable[object], known: int = 1) -> list[bool]:
    """Whether each has more references than the `known` ones, which include its list's."""
    return list(map((_LISTED_ONCE + known - 1).__lt__, map(sys.getrefcount, items)))


def is_donatable(holder: object, name: str, known: int = 1) -> bool:
    """Whether that array may be overwritten or given away, because nobody else could see it.

    `known` counts the references that the caller can answer for, including the holder's.
    """
    if other_holders(holder, name) >= known:
        return False
    array = holder[name] if type(holder) is dict else getattr(holder, name)
    return type(array) is np.ndarray and array.flags.owndata and array.flags.carray
