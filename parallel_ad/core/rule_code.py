"""What a user's `backward` may read, as told from its code and that of the methods it calls."""

import dis
import functools
import itertools
import types
from collections.abc import Iterator, Mapping
from typing import NamedTuple

# To follow a name with one of these reads none of its values.
_BLIND = frozenset({"shape", "ndim", "size", "dtype", "append"})
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_NAME_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_SUPER_ATTR", *_ATTRIBUTE_LOADS)


class Reads(NamedTuple):
    #: Of attributes, globals and free variables alike.
    names: tuple[str, ...]
    #: The globals and the classes in which to look them up.
    namespaces: tuple[Mapping[str, object], ...]
    cells: tuple[types.CellType, ...]
    #: Whether other code gets the instance, and so may read any attribute.
    passes_self: bool


@functools.lru_cache(maxsize=256)
def reads_of(kind: type) -> Reads:
    classes = [x for x in kind.__mro__[:-1] if x.__module__ != "parallel_ad.core.operation"]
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
    cells = [
        cell
        for function in functions
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        )
        if name in names
    ]
    modules = {id(function.__globals__): function.__globals__ for function in functions}
    passes_self |= any(name.startswith("__") or name in ("super", "locals") for name in names)
    del names["backward"]
    return Reads(tuple(names), (*modules.values(), *map(vars, classes)), tuple(cells), passes_self)


def _instructions(code: types.CodeType) -> Iterator[tuple[dis.Instruction, str | None]]:
    """Each, with the attribute that is then taken of its result. Inner functions are included."""
    steps = [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]
    for step, following in itertools.pairwise(steps):
        yield step, following.argval if following.opname in _ATTRIBUTE_LOADS else None
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _instructions(inner)


def _names_in(code: types.CodeType) -> Iterator[str]:
    for step, attribute in _instructions(code):
        if step.opname in _NAME_LOADS and attribute not in _BLIND:
            yield step.argval


def _passes_self(code: types.CodeType) -> bool:
    if not code.co_argcount:
        return True
    for step, attribute in _instructions(code):
        if "LOAD_FAST" in step.opname or step.opname == "LOAD_DEREF":
            # From Python 3.13, one instruction may load two variables.
            loaded = step.argval if isinstance(step.argval, tuple) else (step.argval,)
            if code.co_varnames[0] in (loaded[:-1] if attribute else loaded):
                return True
    return False
