"""The one place that chooses between the C extension and Python.

The extension is absent where it was not built, or where PARALLEL_AD_NATIVE=0 turns it off. Logic
that exists in both languages is defined in Python, where it belongs, and marked with `twin`.
Whatever exists only in C is called on `extension`, which is then `fallback.py`.
"""

import importlib.util
import os
from typing import TYPE_CHECKING, TypeVar

T = TypeVar("T")
#: In a plan, an operand is `offset << BASE_BITS | base`.
BASE_BITS = 24
#: The Python side of each twin, so that tests can compare the two.
DEFINITIONS: dict[str, object] = {}
IS_BUILT = os.environ.get("PARALLEL_AD_NATIVE") != "0" and bool(
    importlib.util.find_spec(f"{__name__}._extension")
)

if TYPE_CHECKING or IS_BUILT:
    from parallel_ad.native import _extension as extension
else:
    from parallel_ad.native import fallback as extension

__all__ = ["BASE_BITS", "DEFINITIONS", "IS_BUILT", "extension", "twin"]


def twin(definition: T) -> T:
    """The extension's function or class of the same name, or else the definition itself."""
    name: str = definition.__name__  # type: ignore[attr-defined]
    DEFINITIONS[name] = definition
    return getattr(extension, name, definition)
