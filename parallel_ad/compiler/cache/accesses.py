"""What a function's bytecode may read and write outside its own frame.

`self.cfg["scale"] * x` gives an access whose root is the variable `self`, and whose steps are the
attribute `cfg` and the item "scale". Watching the interpreter instead would slow all of tracing.
"""

import dis
import functools
from collections.abc import Iterator
from enum import Enum, auto
from types import CodeType
from typing import Any, NamedTuple


class Use(Enum):
    """What happens to the value at the end of an access."""

    READ = auto()
    PROBE = auto()  # A read of an attribute that may be absent, by `getattr` or `hasattr`.
    ASSIGN = auto()  # Or delete.
    UPDATE = auto()  # `+=` and its like.
    COUNT = auto()  # `+= 1`, with any constant.
    INSPECT = auto()  # Any of its attributes may be read, as by `vars`.
    ALTER = auto()  # Any may be assigned, by `setattr`.
    ADVANCE = auto()  # `next`.


class Variable(NamedTuple):
    name: str
    is_global: bool = False


class Item(NamedTuple):
    #: A constant, the Variable that holds the key, or ANY.
    key: Any


ANY = object()
#: A string is an attribute.
Step = str | Item


class Access(NamedTuple):
    #: None for a value that the function computed, or got from a call.
    root: Variable | None
    steps: tuple[Step, ...]
    use: Use


class Accesses(NamedTuple):
    paths: tuple[Access, ...]
    rebound: frozenset[str]
    imports: tuple[str, ...]


class _Op(NamedTuple):
    """An instruction, under one name for all versions of Python."""

    name: str
    argument: Any
    pushes: int
    is_target: bool = False


_NAMES = {
    "LOAD_METHOD": "LOAD_ATTR",
    "LOAD_SMALL_INT": "LOAD_CONST",
    "LOAD_NAME": "LOAD_GLOBAL",
    "BINARY_SLICE": "BINARY_SUBSCR",
    **dict.fromkeys(("STORE_SLICE", "DELETE_SUBSCR"), "STORE_SUBSCR"),
    "DELETE_ATTR": "STORE_ATTR",
    "DELETE_GLOBAL": "STORE_GLOBAL",
    **dict.fromkeys(("LOAD_DEREF", "LOAD_FAST_CHECK", "LOAD_FAST_BORROW"), "LOAD_FAST"),
    **dict.fromkeys(("STORE_DEREF", "DELETE_DEREF"), "STORE_FAST"),
}
_PAIRS = {
    "LOAD_FAST_LOAD_FAST": ("LOAD_FAST", "LOAD_FAST"),
    "LOAD_FAST_BORROW_LOAD_FAST_BORROW": ("LOAD_FAST", "LOAD_FAST"),
    "STORE_FAST_LOAD_FAST": ("STORE_FAST", "LOAD_FAST"),
    "STORE_FAST_STORE_FAST": ("STORE_FAST", "STORE_FAST"),
}
_SLICES = {"BINARY_SLICE", "STORE_SLICE"}
_IGNORED = {"EXTENDED_ARG", "NOP", "NOT_TAKEN"}
_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_BY_NAME = {
    "getattr": Use.PROBE,
    "hasattr": Use.PROBE,
    "setattr": Use.ASSIGN,
    "delattr": Use.ASSIGN,
}
#: What these functions do to their first argument.
_CALLS = {
    **dict.fromkeys(("getattr", "hasattr", "vars", "asdict", "astuple"), Use.INSPECT),
    **dict.fromkeys(("replace", "copy", "deepcopy"), Use.INSPECT),
    **dict.fromkeys(("setattr", "delattr"), Use.ALTER),
    "next": Use.ADVANCE,
}
_END = _Op("END", None, 0, True)
_LONGEST_KEY = 64  # In instructions.


@functools.lru_cache(maxsize=1024)
def accesses_of(code: CodeType) -> Accesses:
    """Those of `code`, and of the lambdas, comprehensions and functions inside it."""
    ops = [*_operations(code), *[_END] * 6]
    paths = list(_paths(ops, code))
    rebound = {op.argument for op in ops if op.name == "STORE_FAST"}
    imports = [op.argument for op in ops if op.name == "IMPORT_NAME"]
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            found = accesses_of(inner)
            paths += (_seen_from_outside(path, inner) for path in found.paths)
            rebound |= found.rebound.intersection(inner.co_freevars)
            imports += found.imports
    return Accesses(tuple(dict.fromkeys(paths)), frozenset(rebound), tuple(imports))


def _operations(code: CodeType) -> Iterator[_Op]:
    is_target = False
    for instruction in dis.get_instructions(code):
        name, argument = instruction.opname, instruction.argval
        is_target |= instruction.is_jump_target
        if name in _IGNORED:
            continue
        if name in _PAIRS:
            yield _Op(_PAIRS[name][0], argument[0], 1 if name[0] == "L" else -1, is_target)
            yield _Op(_PAIRS[name][1], argument[1], 1 if "LOAD" in name else -1)
        else:
            if name == "BINARY_OP" and instruction.argrepr == "[]":
                name = "BINARY_SUBSCR"
            if name.endswith(("_SUBSCR", "_SLICE")) and name != "BUILD_SLICE":
                argument = 2 if name in _SLICES else 1  # How many values make the key.
            name = "JUMP" if instruction.opcode in _JUMPS else _NAMES.get(name, name)
            pushes = dis.stack_effect(instruction.opcode, instruction.arg, jump=False)
            yield _Op(name, argument, pushes, is_target)
        is_target = False


def _paths(ops: list[_Op], code: CodeType) -> Iterator[Access]:
    done: set[int] = set()
    for at, op in enumerate(ops):
        if at in done:
            continue
        root = _variable(op)
        if op.name.startswith("STORE") and root:
            if root.is_global or root.name in code.co_freevars:
                yield Access(root, (), Use.ASSIGN)
        elif root and _adds_constant(ops, at + 1) and _variable(ops[at + 3], "STORE") == root:
            done.add(at + 3)
            yield Access(root, (), Use.COUNT)
        elif root:
            callee = ops[at - 2 if ops[at - 1].name == "PUSH_NULL" else at - 1]
            called = callee.argument if callee.name in ("LOAD_GLOBAL", "LOAD_ATTR") else ""
            yield Access(root, *_steps(ops, at + 1, done, called))
        elif op.name in ("LOAD_ATTR", "STORE_ATTR"):
            ops[at] = op._replace(is_target=False)
            yield Access(None, *_steps(ops, at, done))
        elif op.name in ("LOAD_SUPER_ATTR", "IMPORT_FROM"):
            steps, use = _steps(ops, at + 1, done)
            yield Access(None, (op.argument, *steps), use)


def _variable(op: _Op, verb: str | tuple[str, ...] = ("LOAD", "STORE")) -> Variable | None:
    if op.name.startswith(verb) and op.name.endswith(("_FAST", "_GLOBAL")):
        return Variable(op.argument, op.name.endswith("_GLOBAL"))
    return None


def _adds_constant(ops: list[_Op], at: int) -> bool:
    return ops[at].name == "LOAD_CONST" and ops[at + 1].name == "BINARY_OP"


def _steps(
    ops: list[_Op], at: int, done: set[int], called: str = ""
) -> tuple[tuple[Step, ...], Use]:
    """Follow the value on top of the stack. `called` is the name that was loaded before it."""
    steps: list[Step] = []
    while not (op := ops[at]).is_target:
        if op.name == "LOAD_ATTR":
            done.add(at)
            steps.append(op.argument)
            if op.argument == "get" and _is_whole_argument(ops, at + 1):
                steps.append(Item(ops[at + 1].argument))
                break
        elif op.name == "STORE_ATTR":
            done.add(at)
            return (*steps, op.argument), Use.ASSIGN
        elif op[:2] == ("COPY", 1) and ops[at + 1].name == "LOAD_ATTR":
            done.add(at + 1)
            return (*steps, ops[at + 1].argument), _update(ops, at + 2, done)
        elif (end := _end_of_key(ops, at)) is not None:
            key = ANY if end > at + 1 else _variable(op) or op.argument
            steps.append(Item(ANY if isinstance(key, slice | tuple) and _slices(key) else key))
            if ops[end].name == "STORE_SUBSCR":
                return tuple(steps), Use.ASSIGN
            if ops[end].name == "COPY":
                return tuple(steps), _update(ops, end + ops[end].argument + 1, done)
            at = end
        elif called in _BY_NAME and _is_whole_argument(ops, at) and type(op.argument) is str:
            return (*steps, op.argument), _BY_NAME[called]
        else:
            break
        at += 1
    return tuple(steps), _CALLS.get(called, Use.READ)


def _slices(key: slice | tuple[Any, ...]) -> bool:
    return isinstance(key, slice) or any(isinstance(part, slice) for part in key)


def _is_whole_argument(ops: list[_Op], at: int) -> bool:
    """Whether a constant there ends an argument, or is followed by one simple last argument."""
    calls = ("PRECALL", "CALL")
    if ops[at].name != "LOAD_CONST":
        return False
    if not ops[at + 1].name.startswith("LOAD") or ops[at + 1].name == "LOAD_ATTR":
        return ops[at + 1].name in calls
    return ops[at + 2].name in calls


def _update(ops: list[_Op], at: int, done: set[int]) -> Use:
    """The kind of an augmented assignment, whose right side starts at `at`."""
    if not _adds_constant(ops, at):
        return Use.UPDATE
    done.add(at + 3)  # The store, after a swap.
    return Use.COUNT


def _end_of_key(ops: list[_Op], start: int) -> int | None:
    """Where the value under the code at `start` is subscripted, if that is what becomes of it."""
    if not ops[start].name.startswith(("LOAD", "BUILD")):
        return None
    depth = 0
    for at in range(start, start + _LONGEST_KEY):
        op = ops[at]
        if op.is_target or op.name == "JUMP":
            break
        if op.name.endswith("_SUBSCR") and depth == op.argument:
            return at
        if op[:2] == ops[at + 1][:2] == ("COPY", depth + 1):
            return at
        if (depth := depth + op.pushes) < 1:
            break
    return None


def _seen_from_outside(path: Access, inner: CodeType) -> Access:
    def is_local(variable: object) -> bool:
        return isinstance(variable, Variable) and not (
            variable.is_global or variable.name in inner.co_freevars
        )

    steps = (
        Item(ANY) if type(step) is Item and is_local(step.key) else step for step in path.steps
    )
    return Access(None if is_local(path.root) else path.root, tuple(steps), path.use)
