"""Describes a signature and its trace to native/shortcut.c, which serves calls without Python."""

from collections.abc import Callable, Hashable
from enum import IntEnum
from typing import Any

import numpy as np

from parallel_ad.compiler.cache.guards import Guards
from parallel_ad.compiler.cache.signatures import Call, Identical
from parallel_ad.compiler.trace import Trace
from parallel_ad.graph import trees
from parallel_ad.native import extension


class _Kind(IntEnum):
    """As in native/shortcut.c."""

    LAYOUT = 0
    TYPE = 1
    IDENTICAL = 2
    EQUAL = 3


def shortcut_for(
    call: Call,
    trace: Trace,
    guards: Guards,
    complete: Callable[[list[Any]], list[Any] | None],
    has_lifted_inputs: bool,
) -> Any:
    """None if only Python can tell that a call has this signature, or can replay the trace.

    `complete` turns a call's arguments into the trace's, or gives None if that is not current.
    """
    structure: Any = call.structure
    expected = tuple(map(_expected, call.key[2:]))
    if trace.native is None or None in expected or not trees.is_plain(structure):
        return None
    *conditions, has_formulas = trace.conditions()
    return extension.Shortcut(
        *(*structure[2], call.key[1], expected, guards.native, *conditions),
        *(has_lifted_inputs or has_formulas, complete, trace.native),
    )


def _expected(entry: Hashable) -> tuple[_Kind, object, object] | None:
    """For one argument's entry in a key."""
    match entry:
        case Identical():
            return _Kind.IDENTICAL, entry, None
        case type():
            return _Kind.TYPE, entry, None
        case (tuple() as shape, np.dtype() as dtype):
            return _Kind.LAYOUT, shape, dtype
        case (type() as kind, (), np.dtype()) if issubclass(kind, np.inexact | np.bool):
            return _Kind.TYPE, kind, None
        case (type() as kind, (), np.dtype(kind="i" | "u")) if issubclass(kind, np.integer):
            return _Kind.TYPE, kind, None
        case (kind, value) if kind in (type(None), bool, int, str, bytes):
            return _Kind.EQUAL, kind, value
    return None
