"""Whether a function may ask for an exact type, which is all that tells a view from a container.

No hook sees a call of `type`, and the answer is needed before the first call. So this reads the
code that the function can reach by name.
"""

import dis
import gc
from collections import Counter, deque
from collections.abc import Iterator
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from parallel_ad.observation.classes import home_of
from parallel_ad.observation.code import with_inner
from parallel_ad.observation.trust import is_trusted, is_trusted_code, module_of

_MOST_OBJECTS = 2000


def asks_for_exact_types(function: object) -> bool:
    waiting, seen = deque[Any]([function]), dict[int, object]()
    while waiting and len(seen) < _MOST_OBJECTS:
        if id(thing := waiting.popleft()) in seen:
            continue
        seen[id(thing)] = thing
        if type(thing) is FunctionType and not is_trusted_code(thing.__code__, thing.__globals__):
            codes = with_inner(thing.__code__)
            if any(map(_keeps_a_type, codes)):
                return True
            names = {name for code in codes for name in code.co_names}
            waiting += filter(callable, _named(names, thing.__globals__))
        waiting += filter(callable, _parts(thing))
    return False


def _keeps_a_type(code: CodeType) -> bool:
    """In `type(x)(items)` and `type(x).__name__`, two calls or loads start where `type` does."""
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
