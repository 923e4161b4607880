"""Gives a followed function stand-ins for its array arguments. Everything else it gets as it is."""

from collections.abc import Sequence
from operator import is_
from typing import Any

import numpy as np

from parallel_ad.arrays import Value
from parallel_ad.compiler.containers import items_of, replaced
from parallel_ad.compiler.following.follower import Following
from parallel_ad.graph.stand_ins import STAND_INS, PendingArray
from parallel_ad.graph.tensor import settled


def is_array(value: object) -> bool:
    kind = type(value)
    is_numpys = kind is np.ndarray or issubclass(kind, np.generic)
    return is_numpys and value.dtype.kind in "biufc"  # type: ignore[attr-defined]


class Arguments:
    """A container that holds arrays is copied. What is done to the copy is copied back."""

    def __init__(self, call: Following, given: Any, leaves: Sequence[Value]) -> None:
        self._call, call.arguments = call, leaves
        self._stand_ins: dict[int, PendingArray] = {}
        self._originals: dict[int, Value] = {}
        for position, leaf in enumerate(leaves):
            if is_array(leaf):
                if (stand_in := self._stand_ins.get(id(leaf))) is None:
                    stand_in = self._stand_ins[id(leaf)] = call.inputs.stand_in(leaf)
                    self._originals[id(stand_in)] = leaf
                if call.journal is not None:
                    call.journal.argument(stand_in._cell, position)
        args, kwargs = given
        if not kwargs and len(args) == len(leaves) and all(map(is_, args, leaves)):
            self.args, self.kwargs = [self._stand_ins.get(id(x), x) for x in args], kwargs
            self._copies: list[tuple[Any, Any, Any]] = []
            return
        copies: dict[int, tuple[Any, Any]] = {}
        self.args, self.kwargs = replaced(given, self._stand_in, copies)
        self._copies = [
            (original, copy, copy.copy())
            for original, copy in copies.values()
            if not isinstance(copy, tuple) and copy is not self.kwargs
        ]
        self._originals |= {id(copy): original for original, copy in copies.values()}
        self._alive = list(copies.values())

    def _stand_in(self, leaf: Value) -> Value:
        return self._stand_ins.get(id(settled(leaf)), leaf)

    def note_changes(self) -> None:
        """While the call is open."""
        self._copies = [x for x in self._copies if not _same(x[1], x[2])]
        if self._copies:
            self._call.not_replayed("changes a container among its arguments")
        else:
            self.args = self.kwargs = self._stand_ins = self._alive = self._originals = None  # type: ignore[assignment]

    def copy_back(self) -> None:
        """Only the changes, since other threads may have made some of their own."""
        for original, copy, before in self._copies:
            if isinstance(copy, dict):
                for key in before.keys() - copy.keys():
                    original.pop(key, None)
                new = {k: x for k, x in copy.items() if k not in before or x is not before[k]}
                original.update({key: self._real(x) for key, x in new.items()})
                if list(copy) != list(dict.fromkeys([*(k for k in before if k in copy), *new])):
                    for key in filter(original.__contains__, copy):
                        original[key] = original.pop(key)
            elif len(copy) >= len(before):
                for k, (x, old) in enumerate(zip(copy, before, strict=False)):
                    if x is not old:
                        original[k] = self._real(x)
                original.extend(map(self._real, copy[len(before) :]))
            else:
                original[:] = map(self._real, copy)

    def _real(self, value: Value) -> Value:
        if id(value) in self._originals:
            return self._originals[id(value)]
        return replaced(value, lambda x: settled(x) if type(x) in STAND_INS else x)


def _same(a: Any, b: Any) -> bool:
    same_keys = not isinstance(a, dict) or list(a) == list(b)
    return len(a) == len(b) and same_keys and all(map(is_, items_of(a), items_of(b)))
