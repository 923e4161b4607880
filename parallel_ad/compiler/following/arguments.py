"""Gives a followed function stand-ins for its array arguments. Everything else it gets as it is."""

from collections.abc import Sequence
from operator import is_
from typing import Any

import numpy as np

from parallel_ad.compiler.following.follower import Following
from parallel_ad.compiler.programs.containers import items_of, like, replaced
from parallel_ad.core.tensor import settled
from parallel_ad.errors import TraceError
from parallel_ad.stand_ins.containers import VIEWS, fill, view_of, was_bypassed


def is_array(value: object) -> bool:
    kind = type(value)
    is_numpys = kind is np.ndarray or issubclass(kind, np.generic)
    return is_numpys and value.dtype.kind in "biufc"  # type: ignore[attr-defined]


class Arguments:
    def __init__(self, call: Following, given: Any, leaves: Sequence[Any]) -> None:
        self._call, call.arguments = call, leaves
        # By id, what the function gets in place of each leaf and container.
        self._shown: dict[int, Any] = {}
        self._met: list[object] = []  # So that no other object takes one of those ids.
        for position, leaf in enumerate(leaves):
            if is_array(leaf):
                if (stand_in := self._shown.get(id(leaf))) is None:
                    stand_in = self._shown[id(leaf)] = call.inputs.stand_in(leaf)
                if call.journal is not None:
                    call.journal.argument(stand_in._cell, position)
        args, kwargs = given
        if not kwargs and len(args) == len(leaves) and all(map(is_, args, leaves)):
            self.args, self.kwargs = list(map(self._shown.get, map(id, args), args)), kwargs
        else:
            self.args, self.kwargs = replaced(given, self._leaf, self._container)

    def _leaf(self, leaf: object) -> object:
        self._met.append(leaf)
        return self._shown.setdefault(id(leaf), self._shown.get(id(settled(leaf)), leaf))

    def _container(self, container: Any, items: list[Any]) -> Any:
        original = container._original if type(container) in VIEWS else container
        self._met.append(original)
        if id(original) not in self._shown:
            if all(map(is_, items_of(original), items)):
                shown = original
            elif isinstance(original, tuple):
                shown = like(original, items)
            elif name := self._call.recordings.way_past_views:
                self._call.note_obstacle(
                    f"uses `{name}`, and so gets its dicts and lists as they are"
                )
                shown = original
            else:
                shown = view_of(original, items, self._shown)
            self._shown[id(original)] = shown
        return self._shown[id(original)]

    def release(self) -> None:
        """Drop the stand-ins, so that only those that the function has kept stay alive."""
        bypassed = None
        if self._met:
            for view in [x for x in self._shown.values() if type(x) in VIEWS]:
                if was_bypassed(view):
                    bypassed = view.__class__.__name__
                fill(view, items_of(view._original))
        self._shown.clear()
        self.args, self.kwargs = [], {}
        if bypassed:
            raise TraceError(
                f"C code wrote to a {bypassed} among the arguments of a compiled function without "
                f"calling its methods, so the caller's {bypassed} has not changed. Pass it as an "
                "attribute of an object, or close over it."
            )
