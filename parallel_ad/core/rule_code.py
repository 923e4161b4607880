"""The names that a user's `backward` may read, found in its code and the methods it calls."""

import functools
import itertools
import types
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from parallel_ad.core.introspection import ATTRIBUTE_LOADS, Op, ops_of, with_inner

# Code such as `x.shape` reads none of the values of `x`.
_VALUE_FREE = frozenset({"shape", "ndim", "size", "dtype", "append"})
_VARIABLE_LOADS = ("LOAD_FAST", "LOAD_DEREF")
_NAME_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_SUPER_ATTR", *ATTRIBUTE_LOADS)


class Reads(NamedTuple):
    #: The names of attributes, globals and free variables.
    names: tuple[str, ...]
    #: The globals and the classes in which to look them up.
    namespaces: tuple[Mapping[str, object], ...]
    cells: tuple[types.CellType, ...]
    #: Whether other code gets the instance, and so may read any attribute.
    passes_self: bool


@functools.lru_cache(maxsize=256)
def reads_of(kind: type) -> Reads:
    # Without the library's own base classes, Operation and Builtin.
    classes = [x for x in kind.__mro__[:-1] if "_builtin" not in vars(x)]
    functions, names, pending, passes_self = [], {"backward": None}, ["backward"], False
    while pending:
        name = pending.pop()
        for member in (vars(base).get(name) for base in classes):
            function = getattr(member, "__func__", getattr(member, "fget", member))
            if isinstance(function, types.FunctionType):
                functions.append(function)
                passes_self |= _passes_self(function.__code__)
                new = [x for x in _names_in(function.__code__) if x not in names]
                names |= dict.fromkeys(new)
                pending += new
            else:
                passes_self |= hasattr(member, "__get__")
    closures = (zip(f.__code__.co_freevars, f.__closure__ or (), strict=True) for f in functions)
    cells = [cell for closure in closures for name, cell in closure if name in names]
    modules = {id(function.__globals__): function.__globals__ for function in functions}
    passes_self |= any(name.startswith("__") or name in ("super", "locals") for name in names)
    del names["backward"]
    return Reads(tuple(names), (*modules.values(), *map(vars, classes)), tuple(cells), passes_self)


def _ops(code: types.CodeType) -> Iterator[tuple[Op, str | None]]:
    """Each instruction, with the attribute that the next one takes of its result, if any."""
    for inner in with_inner(code):
        for op, following in itertools.pairwise(ops_of(inner)):
            yield op, following.argument if following.name in ATTRIBUTE_LOADS else None


def _names_in(code: types.CodeType) -> list[str]:
    return [op.argument for op, x in _ops(code) if op.name in _NAME_LOADS and x not in _VALUE_FREE]


def _passes_self(code: types.CodeType) -> bool:
    loads = (op for op, x in _ops(code) if op.name.startswith(_VARIABLE_LOADS) and not x)
    return not code.co_argcount or any(op.argument == code.co_varnames[0] for op in loads)
