"""Whether a function could tell a ContainerView from the list or dict that it stands for.

`type` can, and so can C code that goes straight to the storage, as `heapq` and `list.append(x, y)`
do. The answer is needed before the first call, so this reads the code that the function can reach
by name.
"""

import dis
import gc
import heapq
from collections import Counter, OrderedDict, deque
from collections.abc import Iterator
from enum import EnumType
from functools import partial
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from parallel_ad.core.introspection import ATTRIBUTE_LOADS, ops_of, with_inner
from parallel_ad.observation.classes import C_METHODS, home_of
from parallel_ad.observation.trust import is_trusted, is_trusted_code, module_of

_MOST_OBJECTS = 2000
_OF_HEAPS = frozenset(name for name in heapq.__all__ if name.startswith("heap"))
_VIEWED = {kind.__name__: kind for kind in (list, dict, OrderedDict)}


def way_past_views(function: object) -> str | None:
    """The name of something that it uses which would see through a view, or None."""
    for thing in _reached(function):
        if type(thing) is BuiltinFunctionType and thing.__name__ in _OF_HEAPS:
            return thing.__name__
        if any(map(_keeps_a_type, codes := _users_code(thing))):
            return "type"
        names = {name for code in codes for name in code.co_names}
        for name in filter(None, [*sorted(names & _OF_HEAPS), *map(_unbound_method, codes)]):
            return name
    return None


def identity_test(function: object) -> str | None:
    """`id` or `is`, if it uses one in a way that could tell a dataclass from its view."""
    for thing in _reached(function):
        for code in _users_code(thing):
            ops = list(ops_of(code))
            for k, op in enumerate(ops):
                if op.name == "LOAD_GLOBAL" and op.argument == "id":
                    return "id"
                if op.name == "IS_OP" and not _ends_in_a_constant(ops[:k], thing.__globals__):
                    return "is"
    return None


def _ends_in_a_constant(ops: list[Any], scope: dict[str, Any]) -> bool:
    """Whether they last load what is no dataclass, such as `None`, `Mode.FAST` or `np.tanh`."""
    start = next(x for x in reversed(ops) if x.name not in ATTRIBUTE_LOADS)
    owner = scope.get(start.argument) if start.name == "LOAD_GLOBAL" else None
    is_library = type(owner) is ModuleType and is_trusted(module_of(vars(owner)))
    return start.name == "LOAD_CONST" or is_library or isinstance(owner, EnumType)


def _users_code(thing: object) -> list[CodeType]:
    if type(thing) is not FunctionType or is_trusted_code(thing.__code__, thing.__globals__):
        return []
    is_of_dataclass = thing.__code__.co_qualname.startswith("__create_fn__")
    return [] if is_of_dataclass else list(with_inner(thing.__code__))


def _reached(function: object) -> Iterator[Any]:
    waiting, seen = deque[Any]([function]), dict[int, object]()
    while waiting and len(seen) < _MOST_OBJECTS:
        if id(thing := waiting.popleft()) in seen:
            continue
        seen[id(thing)] = thing
        yield thing
        if names := {name for code in _users_code(thing) for name in code.co_names}:
            waiting += filter(callable, _named(names, thing.__globals__))
        waiting += filter(callable, _parts(thing))


def _unbound_method(code: CodeType) -> str | None:
    """A call such as `list.append(x, y)`, unless it is on `self`, which is never a view."""
    ops = [] if _VIEWED.keys().isdisjoint(code.co_names) else list(ops_of(code))
    for owner, method, first in zip(ops, ops[1:], ops[2:], strict=False):
        kind = _VIEWED.get(owner.argument) if owner.name == "LOAD_GLOBAL" else None
        if kind and method.name in ATTRIBUTE_LOADS and first.argument != "self":
            found = getattr(kind, method.argument, None)
            if type(found) in C_METHODS:
                return f"{owner.argument}.{method.argument}"
    return None


def _keeps_a_type(code: CodeType) -> bool:
    """Whether it uses `type(x)` other than as in `type(x)(items)` or `type(x).__name__`.

    In those, two calls or loads start at the same place in the source as `type`.
    """
    if "type" not in code.co_names:
        return False
    starts, uses = [], Counter[object]()
    for x in dis.get_instructions(code):
        start = x.positions and (x.positions.lineno, x.positions.col_offset)
        if x.opname in ("LOAD_GLOBAL", "LOAD_NAME") and x.argval == "type":
            starts.append(start)
        uses[start] += x.opname.startswith("CALL") or x.opname in ("LOAD_ATTR", "LOAD_METHOD")
    return any(uses[start] < 2 for start in starts)


def _named(names: set[str], scope: dict[str, Any]) -> Iterator[object]:
    for name in sorted(names & scope.keys()):
        if type(value := scope[name]) is not ModuleType:
            yield from (value, type(value))
        elif not is_trusted(module_of(inner := vars(value))):
            yield from map(inner.get, sorted(names))


def _parts(thing: Any) -> list[object]:
    kind = type(thing)
    if kind is FunctionType:
        held = gc.get_referents(*thing.__closure__ or ())
        return [*held, *map(type, held)]
    if kind is MethodType:
        return [thing.__func__, thing.__self__, type(thing.__self__), *_attributes(thing.__self__)]
    if kind is partial:
        return [thing.func, *thing.args, *thing.keywords.values()]
    if issubclass(kind, type):
        own = [base for base in thing.__mro__ if not is_trusted(home_of(base))]
        return [x for base in own for x in list(vars(base).values())]
    return [kind, *_attributes(thing)]


def _attributes(thing: object) -> list[object]:
    return list(vars(thing).values()) if type(thing).__dictoffset__ else []
