"""What kinds of value a Module's attributes hold, and whether they have changed since it was built.

The only difference between a setting and state such as a counter is that a setting stays as
`__init__` left it. So a checkpoint compares each attribute with a fingerprint taken at that time.
"""

import argparse
import enum
import functools
import inspect
import io
import os
import random
import sys
import sysconfig
import weakref
import zlib
from collections import ChainMap, Counter, OrderedDict, UserDict, UserList, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType, MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any, Literal, TypeAlias

import numpy as np

from parallel_ad.core.introspection import cached_by_identity, ops_of, with_inner
from parallel_ad.core.tensor import Tensor, guard_of
from parallel_ad.core.views import ParameterView
from parallel_ad.state.torch_layouts import as_array, is_torch_tensor

#: A "helper" is an object of the user's own class. A "fixture" holds no state of its own for a
#: checkpoint: a layer, a function, a lock. "opaque" is anything else, which may.
Kind: TypeAlias = Literal[
    "scalar", "enum", "array", "generator", "container", "helper", "fixture", "opaque"
]
#: Two checksums: of the scalars and shapes, and of what a checkpoint cannot restore (0 if nothing).
Fingerprint: TypeAlias = tuple[int, int]

MAX_DEPTH = 25
WAY_OUT = "or name the attribute in its Module's `excluded_attributes`."
SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
CONTAINERS = (list, tuple, dict, set, frozenset, deque)
#: The standard library's classes that count as helpers. Others, like loggers, refer to too much.
HOLDERS = (SimpleNamespace, argparse.Namespace, UserDict, UserList, ChainMap)
#: The containers that can be made by name, and that a defaultdict may have as its factory.
BY_NAME: dict[str, type] = {
    kind.__name__: kind for kind in (*CONTAINERS, OrderedDict, Counter, defaultdict, int, float)
}
_VALUE_MODULES = {"array", "datetime", "decimal", "fractions", "pathlib"}
_OUR_FOLDER = f"{Path(__file__).parents[1]}{os.sep}"
_STANDARD = ("<frozen", sysconfig.get_path("stdlib") + os.sep)
_INSTALLED = (f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}")


def kind_of(value: object) -> Kind:
    kind = type(value)
    if kind in SCALARS:
        return "scalar"
    if kind in weakref.ProxyTypes:
        return "fixture"
    if isinstance(value, enum.Enum):
        return "enum"
    if isinstance(value, np.generic | np.ndarray):
        if value.dtype.kind not in "biufcU" or isinstance(value, np.ma.MaskedArray):
            return "opaque"
        return "array" if isinstance(value, np.ndarray) else "scalar"
    if isinstance(value, Tensor):
        is_weight = isinstance(value, ParameterView) or (kind is not Tensor and guard_of(value))
        return "fixture" if is_weight else "array"
    if isinstance(value, np.random.Generator | np.random.RandomState) or kind is random.Random:
        return "generator"
    if isinstance(value, CONTAINERS):
        return "container"
    if isinstance(value, type | io.IOBase) or is_of_pytorch(value):
        return "fixture"
    if "parallel_ad" in map(package_of, kind.__mro__):
        return "fixture"
    if kind in HOLDERS or is_users(kind):
        return "helper"
    package = package_of(kind)
    if isinstance(value, Iterator | bytearray | range | slice) or package in _VALUE_MODULES:
        return "opaque"
    return "fixture" if package in sys.stdlib_module_names or callable(value) else "opaque"


def package_of(thing: type | FunctionType | ModuleType) -> str:
    module = thing.__name__ if isinstance(thing, ModuleType) else thing.__module__
    return str(module).partition(".")[0]


def is_users(kind: type) -> bool:
    """False for this library, the standard library, and installed modules that do not import us."""
    file = getattr(sys.modules.get(module := kind.__module__), "__file__", None)
    return _is_users(file, module) if file else module not in sys.stdlib_module_names


@functools.lru_cache(maxsize=1024)
def _is_users(file: str, module: str) -> bool:
    if file.startswith(_OUR_FOLDER):
        return False
    if any(folder in file for folder in _INSTALLED):
        members = list(getattr(sys.modules.get(module), "__dict__", {}).values())
        named = (x for x in members if isinstance(x, type | FunctionType | ModuleType))
        return "parallel_ad" in map(package_of, named)
    return not file.startswith(_STANDARD)


def is_of_pytorch(value: object) -> bool:
    """Whether it is a layer or a Parameter of PyTorch's, which is not imported to find out."""
    layers: Any = sys.modules.get("torch.nn")
    return hasattr(layers, "Module") and issubclass(type(value), (layers.Module, layers.Parameter))


def is_plain_key(key: object) -> bool:
    return all(map(is_plain_key, key)) if type(key) is tuple else kind_of(key) == "scalar"


def items_of(container: Any) -> list[tuple[Any, Any]]:
    """Pairs of key or position, and item. Sets are sorted, so every process has the same order."""
    if isinstance(container, dict):
        return list(container.items())
    unordered = isinstance(container, set | frozenset)
    return list(enumerate(sorted(container, key=repr) if unordered else list(container)))


def slots_of(owner: object) -> dict[str, Any]:
    values = {}
    for base in type(owner).__mro__:
        for name, slot in vars(base).items() if "__slots__" in vars(base) else ():
            if isinstance(slot, MemberDescriptorType):
                with suppress(AttributeError):  # It is empty.
                    values[name] = slot.__get__(owner)
    return values


def attributes_of(owner: object) -> dict[str, Any]:
    """The stored attributes, read without running any code of the owner's class."""
    try:
        return {**object.__getattribute__(owner, "__dict__"), **slots_of(owner)}
    except AttributeError:
        return slots_of(owner)


def storing(owner: object, key: str, value: object) -> Callable[[], object]:
    """One C call that sets an attribute, without running `__setattr__` or a property again."""
    if any(isinstance(vars(base).get(key), MemberDescriptorType) for base in type(owner).__mro__):
        return functools.partial(object.__setattr__, owner, key, value)
    return functools.partial(vars(owner).__setitem__, key, value)


def contents_of(value: object) -> list[object]:
    """The items of a container, or else a list of just the value."""
    if not issubclass(type(value), CONTAINERS):
        return [value]
    container: Any = value
    return list(container.values() if isinstance(container, dict) else container)


def is_made_by_name(container: object) -> bool:
    factory = container.default_factory if isinstance(container, defaultdict) else None
    return type(container) in BY_NAME.values() and (factory is None or factory in BY_NAME.values())


def fingerprint(value: object) -> Fingerprint:
    if type(value) in SCALARS:
        return zlib.crc32(_spelling(value).encode()), 0
    plain: list[object] = []
    others: list[object] = []
    seen: set[int] = set()

    def visit(value: Any, depth: int) -> None:
        match kind_of(value) if depth else "fixture":
            case "scalar":
                plain.append(value.tobytes() if isinstance(value, np.generic) else value)
            case "enum":
                plain.append(value.name)
                others.append(type(value).__name__)
            case "array":
                plain.append(value.shape)
            case "generator":
                plain.append("generator")
            case "opaque":
                others.append(_outline(value))
            case "container" | "helper" as kind if id(value) not in seen:
                if not isinstance(value, tuple):  # Python may or may not share equal tuples.
                    seen.add(id(value))
                if kind == "helper" or not is_made_by_name(value):
                    others.append(type(value).__name__)
                items = attributes_of(value).items() if kind == "helper" else items_of(value)
                plain.append(len(items))
                for key, item in items:
                    if type(key) in SCALARS and type(item) in SCALARS:
                        plain.extend((key, item))
                        continue
                    visit(key, depth - 1)
                    start = len(plain)
                    visit(item, depth - 1)
                    if not is_plain_key(key):  # A checkpoint cannot store this key.
                        others.extend(plain[start:])

    visit(value, MAX_DEPTH)
    return _checksum(plain), _checksum(others) if others else 0


def _checksum(parts: list[object]) -> int:
    return zlib.crc32(",".join(map(_spelling, parts)).encode())


def _spelling(value: object) -> str:
    # Python refuses to write a very large int in decimal.
    return hex(value) if type(value) is int else ascii(value)


def _outline(value: Any) -> object:
    """A summary of another library's object that changes when it does, ignoring its caches."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.hasobject:
        return [x if type(x) in SCALARS else None for x in np.ravel(value)]
    if isinstance(value, np.ndarray | np.generic):
        return zlib.crc32(value.tobytes())
    if is_torch_tensor(value):
        try:
            return _outline(as_array(value))
        except (TypeError, RuntimeError):  # It is sparse, or has no values that NumPy can read.
            return repr(value)
    if isinstance(value, Iterator):
        return None
    if isinstance(value, np.random.BitGenerator):
        return value.state
    if package_of(type(value)) == "torch" and hasattr(value, "get_state"):  # A generator.
        return _outline(value.get_state())
    if package_of(type(value)) in sys.stdlib_module_names:
        return repr(value)
    return type(value).__name__, [
        (name, _outline(x) if isinstance(x, np.ndarray | np.generic) else x)
        for name, x in attributes_of(value).items()
        if not str(name).startswith("_")
        and (type(x) in SCALARS or isinstance(x, np.ndarray | np.generic))
    ]


def assigned_by_methods(kinds: Iterable[type]) -> set[str]:
    """The attributes that the user's code in these classes assigns, outside their constructors."""
    return {name for code in _methods_of(kinds) for name in _stored_by(code)}


def named_by_methods(kinds: Iterable[type]) -> set[str]:
    """The names that those methods use, which include the classes that they instantiate."""
    return {name for code in _methods_of(kinds) for name in code.co_names}


def _methods_of(kinds: Iterable[type]) -> list[CodeType]:
    return [
        code
        for base in {base for kind in kinds for base in kind.__mro__}
        if is_users(base)
        for method, function in list(vars(base).items())
        if method not in ("__init__", "__post_init__") and inspect.isfunction(function)
        if inspect.isfunction(plain := inspect.unwrap(function))
        for code in with_inner(plain.__code__)
    ]


@cached_by_identity
def _stored_by(code: CodeType) -> frozenset[str]:
    return frozenset(op.argument for op in ops_of(code) if op.name == "STORE_ATTR")
