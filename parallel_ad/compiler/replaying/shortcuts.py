"""Describes a Program and its signature to native/python/shortcut.c, which calls it from C."""

from collections.abc import Hashable, Sequence
from enum import IntEnum
from typing import Any

import numpy as np

from parallel_ad.compiler.programs.program import Program, with_arguments
from parallel_ad.compiler.replaying.formulas import Derivation
from parallel_ad.compiler.replaying.signatures import CallSignature, Identical
from parallel_ad.native import extension
from parallel_ad.stand_ins.instances import attributes_of, layout_of
from parallel_ad.trees import Structure


class _ArgumentTest(IntEnum):
    """As in native/python/shortcut.c."""

    LAYOUT = 0
    TYPE = 1
    IDENTICAL = 2
    EQUAL = 3


def shortcut_for(
    signature: CallSignature,
    guards: Any,
    conditions: Sequence[Any],
    derivation: Derivation | None,
    program: Program,
) -> Any:
    """None if only Python can tell that a call has this signature, or can replay it."""
    structure: Any = signature.structure
    _, recording, *entries = signature.key
    expected = tuple(map(_expected, entries, signature.arguments))
    if not (guards and program.native) or None in expected:
        return None
    evaluate = derivation.evaluate if derivation and derivation.constants else None
    positional, keywords = map(_described, structure[2])
    return extension.Shortcut(
        *(positional, keywords, recording, expected, guards, *conditions),
        *(evaluate, derivation.casts if derivation else (), program.native),
        with_arguments if program.returns_arguments else None,
    )


def _described(structure: Structure) -> Any:
    """With a fourth item: None, or for a dataclass the function that gives its attributes."""
    if structure is None:
        return None
    kind, keys, children = structure
    read: Any = None
    if not issubclass(kind, tuple | list | dict):
        read = vars if kind.__dictoffset__ and not layout_of(kind).slots else attributes_of
    return kind, keys, tuple(map(_described, children)), read


def _expected(entry: Hashable, argument: object) -> tuple[_ArgumentTest, object, object] | None:
    match entry:
        case Identical():
            return _ArgumentTest.IDENTICAL, entry, None
        case type():
            return _ArgumentTest.TYPE, entry, None
        case (tuple() as shape, np.dtype() as dtype):
            return _ArgumentTest.LAYOUT, shape, dtype
        case (kind, _) if kind is not complex:
            return _ArgumentTest.EQUAL, kind, argument
    return None
