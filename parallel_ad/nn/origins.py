"""Whose code a function or class is, which decides whether a checkpoint looks into it."""

import functools
import os
import sys
import sysconfig
from pathlib import Path
from types import FunctionType, ModuleType

_PACKAGE = __name__.partition(".")[0]
_LIBRARY = f"{Path(__file__).parents[1]}{os.sep}"
_STANDARD = ("<frozen", sysconfig.get_path("stdlib") + os.sep)
_INSTALLED = (f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}")


def is_users(thing: FunctionType | type) -> bool:
    """False for this library, the standard library, and installed modules that do not import us."""
    if isinstance(thing, type):
        module = thing.__module__
        file = getattr(sys.modules.get(module), "__file__", None)
        return _is_users(file, module) if file else module not in sys.stdlib_module_names
    return _is_users(thing.__code__.co_filename, thing.__globals__.get("__name__"))


@functools.lru_cache(maxsize=1024)
def _is_users(file: str, module: str) -> bool:
    if file.startswith(_LIBRARY):
        return False
    if any(folder in file for folder in _INSTALLED):
        members = list(getattr(sys.modules.get(module), "__dict__", {}).values())
        return any(_package_of(member) == _PACKAGE for member in members)
    return not file.startswith(_STANDARD)


def _package_of(member: object) -> str:
    if isinstance(member, ModuleType):
        return member.__name__.partition(".")[0]
    return (
        str(member.__module__).partition(".")[0] if isinstance(member, type | FunctionType) else ""
    )
