"""The one walker of the call stack, and the one reader of bytecode.

A few promises depend on who is calling, which Python's protocols do not tell an object. What is
specific to CPython, or to one version of it, is here and in observation/.
"""

import dis
import sys
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from types import CodeType, FrameType
from typing import Any, NamedTuple, TypeVar

K = TypeVar("K")
V = TypeVar("V")
#: The prefixes of the modules that lie between a user's line and an operation.
LIBRARIES = ("parallel_ad.", "numpy.")
ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_IGNORED = ("EXTENDED_ARG", "PRECALL", "NOP", "NOT_TAKEN")


def callers() -> Iterator[FrameType]:
    """The frames on the stack, from the one that iterates over this outwards."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def caller(skipped: tuple[str, ...] = ()) -> FrameType:
    """In a method's helper: who called the method, passing over modules with these prefixes."""
    frame = sys._getframe(2)
    frame = frame.f_back or frame
    while skipped and module_name(frame).startswith(skipped) and frame.f_back:
        frame = frame.f_back
    return frame


def module_name(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def is_sparse_product() -> bool:
    """Whether SciPy called the calling function, to convert the `x` of `sparse @ x`."""
    frame = caller()
    return frame.f_code.co_name == "_matmul_dispatch" and module_name(frame).startswith("scipy.")


def is_shuffling() -> bool:
    """Whether NumPy's `shuffle`, which has no frame, may have called the calling function."""
    code = (frame := caller()).f_code
    return "shuffle" in code.co_names and "CALL" in dis.opname[code.co_code[frame.f_lasti]]


def cached_by_identity(compute: Callable[[K], V]) -> Callable[[K], V]:
    """A cache for code objects and classes, which neither hashes them nor keeps them alive."""
    results: dict[int, tuple[V, object]] = {}

    def cached(thing: K) -> V:
        if (known := results.get(key := id(thing))) is None:
            known = results[key] = compute(thing), weakref.ref(thing, partial(results.pop, key))
        return known[0]

    return cached


class Op(NamedTuple):
    """One instruction. `growth` is the change in the height of the stack."""

    name: str
    argument: Any
    line: int
    is_target: bool
    growth: int
    offset: int


def ops_of(code: CodeType) -> Iterator[Op]:
    """Its instructions, with the variants and fused pairs of some Python versions made plain."""
    line, is_target, growth = code.co_firstlineno, False, 0
    for instruction in dis.get_instructions(code):
        line = (instruction.positions and instruction.positions.lineno) or line
        name = instruction.opname.replace("_BORROW", "").replace("FAST_CHECK", "FAST")
        argument, is_target = instruction.argval, is_target or instruction.is_jump_target
        growth += dis.stack_effect(instruction.opcode, instruction.arg, jump=False)
        if name in _IGNORED:
            continue
        if name == "KW_NAMES":
            argument = code.co_consts[instruction.arg or 0]
        elif name == "BINARY_OP":
            argument = instruction.argrepr
        elif type(argument) is CodeType:
            argument = None
        if name.count("_FAST") == 2:
            for verb, variable in zip(name.split("_")[::2], argument, strict=True):
                growth = 1 if verb == "LOAD" else -1
                yield Op(f"{verb}_FAST", variable, line, is_target, growth, instruction.offset)
                is_target = False
        else:
            yield Op(name, argument, line, is_target, growth, instruction.offset)
        is_target, growth = False, 0


def with_inner(code: object) -> list[CodeType]:
    """A code object, and those of the functions, classes and comprehensions inside it."""
    if type(code) is not CodeType:
        return []
    return [code, *(inner for constant in code.co_consts for inner in with_inner(constant))]
