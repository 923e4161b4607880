"""Gives classes and functions their public paths, so that pickles do not name private modules."""

import sys
from types import FunctionType


def global_name(function: object) -> str | None:
    """The name by which its module holds a decorated function, so that a pickle can use that."""
    found: object = sys.modules.get(function.__module__)
    for part in (name := getattr(function, "__qualname__", "")).split("."):
        found = getattr(found, part, None)
    return name if found is function else None


def publish(module: str) -> None:
    """Make `module` the `__module__` of what it lists in `__all__`, and has imported so far."""
    members = vars(sys.modules[module])
    for name in members["__all__"]:
        member = members.get(name)
        is_named = isinstance(member, type | FunctionType) and member.__qualname__ == name
        # What the root offers too, as `nn` does Parameter, keeps the root's path.
        if is_named and member.__module__.startswith("parallel_ad."):
            member.__module__ = module
