"""Records of what part of an object held when it was first reached, read without user's code.

`holder` is passed to the methods, since guards keep it only weakly. native/python/guards.c has a
check for each of these classes.
"""

import abc
from collections import OrderedDict, deque
from collections.abc import Iterator, Mapping
from itertools import chain
from types import MethodType
from typing import Any

import numpy as np

from parallel_ad.arrays import Array
from parallel_ad.core.exposure import checksum

#: The value of an attribute, key or cell that does not exist.
MISSING = object()
#: Values that never change, and that mean the same whenever they are equal.
PLAIN = frozenset(
    {type(None), bool, int, float, complex, str, bytes, range, type(...), type(NotImplemented)}
    | set(np.sctypeDict.values()) - {np.void, np.object_}
)
CONTAINERS = (OrderedDict, dict, list, set, deque)
#: A larger array is compared by its checksum.
COMPARED_BYTES = 16 * 1024


def same(old: Any, new: Any) -> bool:
    """Whether no function could tell the two apart, short of asking for their identity."""
    if old is new:
        return True
    if (kind := type(old)) is not type(new):
        return False
    if kind is tuple:
        return len(old) == len(new) and all(map(same, old, new))
    if kind is MethodType:
        return old.__func__ is new.__func__ and old.__self__ is new.__self__
    if kind not in PLAIN:
        return False
    if isinstance(old, np.generic):
        return bool(old.dtype == new.dtype and old.tobytes() == new.tobytes())
    # NaN is the same as NaN, and -0.0 is not 0.0.
    return repr(old) == repr(new) if kind in (float, complex, range) else bool(old == new)


def namespace_of(holder: object) -> Any:
    """The `__dict__` of an object, or a view of a class's."""
    if issubclass(type(holder), type):
        return type.__dict__["__dict__"].__get__(holder)
    return object.__getattribute__(holder, "__dict__")


class Record:
    def __init__(self, holder: Any, name: str) -> None:
        self.holder, self.name = holder, name
        self.found: dict[Any, Any] = {}

    def get(self, holder: Any, key: Any) -> object:
        raise NotImplementedError

    def put(self, key: Any, value: object) -> None:
        raise NotImplementedError

    def name_of(self, key: Any) -> str:
        """For messages. The key `...` stands for the whole holder."""
        return self.name if key is ... else f"{self.name}.{key}" if self.name else str(key)

    def take(self, key: Any) -> object:
        if key not in self.found:
            self.found[key] = self.get(self.holder, key)
        return self.found[key]

    def changes(self, holder: Any, found: Mapping[Any, Any]) -> Iterator[Any]:
        """The keys whose values differ."""
        return (key for key, old in found.items() if not same(old, self.get(holder, key)))

    def undo(self, key: Any) -> None:
        self.put(key, self.found.get(key, MISSING))

    def nanoseconds(self) -> float:
        """The estimated time of one check."""
        return 5 + 10 * len(self.found)


class Globals(Record):
    """Some names in the globals of a module."""

    def get(self, holder: Any, key: Any) -> object:
        return dict.get(holder, key, MISSING)

    def put(self, key: Any, value: object) -> None:
        self.holder.pop(key) if value is MISSING else self.holder.update({key: value})


class Fields(Record):
    """Values read through C descriptors: slots, the contents of a cell, the code of a function."""

    def get(self, holder: Any, key: Any) -> object:
        try:
            return key.__get__(holder)
        except (AttributeError, ValueError):
            return MISSING

    def put(self, key: Any, value: object) -> None:
        key.__delete__(self.holder) if value is MISSING else key.__set__(self.holder, value)

    def name_of(self, key: Any) -> str:
        return self.name if key.__name__ == "cell_contents" else super().name_of(key.__name__)


class Attributes(Record):
    """The class of an object, and the part of its `__dict__` that code names, absent or not."""

    def __init__(self, holder: object, name: str, names: set[str]) -> None:
        super().__init__(holder, name)
        self.before: dict[str, Any] = namespace_of(holder).copy()
        #: No attribute may be added under one of these, or at all if this is None.
        self.names: set[str] | None = names
        self.found["__class__"] = type(holder)

    def get(self, holder: Any, key: Any) -> object:
        return type(holder) if key == "__class__" else namespace_of(holder).get(key, MISSING)

    def put(self, key: Any, value: object) -> None:
        if issubclass(type(holder := self.holder), type):
            if value is MISSING:
                type.__delattr__(holder, key)
            else:
                type.__setattr__(holder, key, value)
        elif key == "__class__":
            object.__setattr__(holder, key, value)
        else:
            attributes = namespace_of(holder)
            attributes.pop(key) if value is MISSING else attributes.update({key: value})

    def changes(self, holder: Any, found: Mapping[Any, Any]) -> Iterator[Any]:
        yield from super().changes(holder, found)
        now = list(namespace_of(holder))
        if self.names is not None:
            yield from (key for key in now if key in self.names and key not in found)
        elif now != list(self.before):  # Their order shows too, as in `parameters()`.
            yield from [key for key in now if key not in self.before] or ["__dict__"]

    def undo(self, key: Any) -> None:
        if key != "__dict__":
            super().undo(key)

    def nanoseconds(self) -> float:
        return 10 if issubclass(type(self.holder), type) else 20 + 3 * len(self.before)


class Members(Record):
    """All of a container in its order: for a dict, each key and then its value."""

    def get(self, holder: Any, key: Any) -> tuple[object, ...]:
        if issubclass(type(holder), np.ndarray):
            return (*(plain := np.asarray(holder)).shape, *plain.flat)
        base: Any = next(base for base in CONTAINERS if issubclass(type(holder), base))
        if issubclass(base, dict):
            return tuple(chain.from_iterable(list(base.items(holder))))
        return tuple(base.__iter__(holder))

    def put(self, key: Any, value: Any) -> None:
        if issubclass(type(holder := self.holder), np.ndarray):
            for k, item in enumerate(value[holder.ndim :]):
                np.asarray(holder)[np.unravel_index(k, holder.shape)] = item
            return
        base: Any = next(base for base in CONTAINERS if issubclass(type(holder), base))
        base.clear(holder)
        if issubclass(base, dict):
            for item in zip(value[::2], value[1::2], strict=True):
                base.__setitem__(holder, *item)
        else:
            (base.update if base is set else base.extend)(holder, value)

    def nanoseconds(self) -> float:
        return 15 + (1 if type(self.holder) is list else 4) * len(self.found[...])


class Elements(Record):
    """An array's layout, and its bytes or their checksum. Only the bytes can be put back."""

    compared_bytes: float = COMPARED_BYTES

    def get(self, holder: Array, key: Any) -> tuple[object, ...]:
        array = np.asarray(holder)
        contents = array.tobytes() if array.nbytes <= self.compared_bytes else checksum(array)
        return array.shape, array.strides, array.dtype, contents, array.flags.writeable

    def changes(self, holder: Any, found: Mapping[Any, Any]) -> Iterator[Any]:
        return (key for key, old in found.items() if old != self.get(holder, key))

    def put(self, key: Any, value: Any) -> None:
        shape, _, dtype, contents, _ = value
        self.holder.flags.writeable = True  # Only such arrays are copied.
        if self.holder.shape != shape:
            np.ndarray.resize(self.holder, shape, refcheck=False)
        np.asarray(self.holder)[...] = np.frombuffer(contents, dtype).reshape(shape)

    def nanoseconds(self) -> float:
        return 20 + float(self.holder.nbytes) / 12


class GroupSettings(Record):
    """The settings of an optimizer's group, except floats, which every replay reads afresh."""

    def get(self, holder: Any, key: Any) -> tuple[object, ...]:
        settings = namespace_of(holder)["_settings"].items()
        return tuple(k if k == "betas" or isinstance(x, float) else (k, x) for k, x in settings)

    def nanoseconds(self) -> float:
        return 5000


class Registrations(Record):
    """Counts the calls of any abstract class's `register`, which changes what `isinstance` says."""

    def get(self, holder: Any, key: Any) -> tuple[object, ...]:
        return (abc.get_cache_token(),)

    def nanoseconds(self) -> float:
        return 100
