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
    waiting, seen = deque[Any]([function]), dict[int, object]()
    while waiting and len(seen) < _MOST_OBJECTS:
        if id(thing := waiting.popleft()) in seen:
            continue
        seen[id(thing)] = thing
        if type(thing) is BuiltinFunctionType and thing.__name__ in _OF_HEAPS:
            return thing.__name__
        if type(thing) is FunctionType and not is_trusted_code(thing.__code__, thing.__globals__):
            codes = with_inner(thing.__code__)
            if any(map(_keeps_a_type, codes)):
                return "type"
            names = {name for code in codes for name in code.co_names}
            for name in filter(None, [*sorted(names & _OF_HEAPS), *map(_unbound_method, codes)]):
                return name
            waiting += filter(callable, _named(names, thing.__globals__))
        waiting += filter(callable, _parts(thing))
    return None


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
