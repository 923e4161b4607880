"""Gives a followed function stand-ins for its array arguments. Everything else it gets as it is."""

from collections.abc import Sequence
from operator import is_
from typing import Any

import numpy as np

from parallel_ad.compiler.following.follower import Following
from parallel_ad.compiler.programs.containers import in_arguments, items_of, like, replaced
from parallel_ad.core.tensor import settled
from parallel_ad.errors import TraceError
from parallel_ad.stand_ins.containers import VIEWS, fill, is_view, view_of, was_bypassed
from parallel_ad.stand_ins.instances import instance_view, is_instance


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
        # Each container that could be written to without notice, with the items that it had.
        self._exposed: list[tuple[Any, list[Any]]] = []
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
            self.args, self.kwargs = replaced(given, self._leaf, self._container, in_arguments)

    def _leaf(self, leaf: object) -> object:
        self._met.append(leaf)
        return self._shown.setdefault(id(leaf), self._shown.get(id(settled(leaf)), leaf))

    def _container(self, container: Any, items: list[Any]) -> Any:
        original = container._original if is_view(container) else container
        self._met.append(original)
        if id(original) not in self._shown:
            shown = self._shown[id(original)] = self._shown_for(original, items)
            if self._call.journal is not None and (shown is original or is_instance(original)):
                self._exposed.append((original, items_of(original)))
        return self._shown[id(original)]

    def _shown_for(self, original: Any, items: list[Any]) -> Any:
        if all(map(is_, items_of(original), items)):
            return original
        if isinstance(original, tuple):
            return like(original, items)
        recordings, has_fields = self._call.recordings, is_instance(original)
        if name := recordings.way_past_views or (has_fields and recordings.identity_test):
            kinds = "dataclasses" if has_fields else "dicts and lists"
            self._call.note_obstacle(f"uses `{name}`, and so gets its {kinds} as they are")
            return original
        if has_fields:
            return instance_view(original, self._shown)
        return view_of(original, items, self._shown)

    def release(self) -> None:
        """Drop the stand-ins, so that only those that the function has kept stay alive."""
        bypassed = None
        for container, before in self._exposed:
            if len(now := items_of(container)) != len(before) or not all(map(is_, now, before)):
                self._call.note_obstacle("changes a container among its arguments")
        self._exposed.clear()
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
