"""What a piece of code names: all that it could read, whichever branches it takes."""

import dis
import re
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import takewhile
from types import CodeType
from typing import NamedTuple, TypeVar

K = TypeVar("K")
V = TypeVar("V")
ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
ATTRIBUTE_STORES = ("STORE_ATTR", "DELETE_ATTR")
_ATTRIBUTES = ("LOAD_SUPER_ATTR", "IMPORT_FROM", *ATTRIBUTE_LOADS, *ATTRIBUTE_STORES)
#: It counts among the attributes of code that could compare two objects, or turn one into text.
COMPARES_OR_PRINTS = "=="
_GLOBALS = ("LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_NOISE = ("EXTENDED_ARG", "PRECALL", "NOP", "NOT_TAKEN")
# The arguments of `getattr(a.b, "name")` and `getattr(a.b, "name", default)`.
_LOAD = r"LOAD_(?:FAST|DEREF|GLOBAL|CONST|SMALL_INT)"
_LITERAL = re.compile(rf"{_LOAD} (?:LOAD_ATTR )*(LOAD_CONST )({_LOAD} )?CALL ")
_FIELD_WITH_ATTRIBUTE = re.compile(r"\{[^{}:]*\.")


def cached_by_identity(compute: Callable[[K], V]) -> Callable[[K], V]:
    """For code and classes. It neither hashes them nor keeps them alive."""
    results: dict[int, tuple[V, object]] = {}

    def cached(thing: K) -> V:
        if (known := results.get(key := id(thing))) is None:
            known = results[key] = compute(thing), weakref.ref(thing, partial(results.pop, key))
        return known[0]

    return cached


class Op(NamedTuple):
    name: str
    argument: object
    line: int
    is_target: bool
    growth: int  # Of the stack.


class Use(NamedTuple):
    """A global, and the attributes that are taken straight from it."""

    variable: str
    attributes: tuple[str, ...]


class Import(NamedTuple):
    module: str
    names: tuple[str, ...]
    line: int


class Summary:
    def __init__(self, code: CodeType) -> None:
        #: Each with the first line that has it.
        self.globals: dict[Use, int] = {}
        #: The attributes of anything else.
        self.attributes: dict[str, int] = {}
        self.imports: list[Import] = []
        self.catches = False
        self.nested = [id(inner) for inner in code.co_consts if type(inner) is CodeType]
        ops, k = list(ops_of(code)), 0
        #: The free variables that it uses, and does not just declare.
        self.cells = {x for x in code.co_freevars if any(op.argument == x for op in ops)}
        self.cells.add("__class__")  # `super()` takes it without naming it.
        while k < len(ops):
            k += 1 + self._note(ops, k)

    def _note(self, ops: Sequence[Op], k: int) -> int:
        """Returns how many of the next instructions it has dealt with too."""
        kind, argument, line, is_target, _ = ops[k]
        name, before = argument if isinstance(argument, str) else "", ops[k - 1].argument
        compares = kind == "CONTAINS_OP" or (kind == "COMPARE_OP" and argument in ("==", "!="))
        after_literal = ops[k - 1].name in ("LOAD_CONST", "LOAD_SMALL_INT") and not is_target
        is_template = kind == "BINARY_OP" and argument == "%" and not after_literal
        if kind.startswith("FORMAT_") or is_template or (compares and not after_literal):
            self.attributes.setdefault(COMPARES_OR_PRINTS, line)
        if kind.endswith("_GLOBAL") or kind in _GLOBALS:
            if name in ("getattr", "hasattr") and (literal := _literal_name(ops[k + 1 : k + 12])):
                self.attributes.setdefault(literal, line)
                return 0
            loads = takewhile(lambda op: op.name in ATTRIBUTE_LOADS, ops[k + 1 : k + 8])
            chain = tuple(str(op.argument) for op in takewhile(lambda op: not op.is_target, loads))
            self.globals.setdefault(Use(name, chain), line)
            return len(chain)
        if kind in _ATTRIBUTES:
            if name == "format" and after_literal and not _FIELD_WITH_ATTRIBUTE.search(str(before)):
                name = COMPARES_OR_PRINTS
            self.attributes.setdefault(name, line)
        elif kind == "IMPORT_NAME" and isinstance(level := ops[k - 2].argument, int):
            names = before if isinstance(before, tuple) else ()
            self.imports.append(Import("." * level + name, names, line))
        elif kind == "MATCH_CLASS" and isinstance(before, tuple):
            self.attributes.update(dict.fromkeys(("__match_args__", *before), line))
        elif kind == "PUSH_EXC_INFO" and ops[k + 1].name != "WITH_EXCEPT_START":
            self.catches = True
        return 0


summary_of = cached_by_identity(Summary)


def with_inner(code: object) -> list[CodeType]:
    """With the code of the functions, classes and comprehensions that it makes."""
    if type(code) is not CodeType:
        return []
    return [code, *(inner for constant in code.co_consts for inner in with_inner(constant))]


def ops_of(code: CodeType) -> Iterator[Op]:
    """Without the variants and pairs that some versions of Python have."""
    line, is_target, growth = code.co_firstlineno, False, 0
    for instruction in dis.get_instructions(code):
        line = (instruction.positions and instruction.positions.lineno) or line
        name = instruction.opname.replace("_BORROW", "").replace("FAST_CHECK", "FAST")
        argument, is_target = instruction.argval, is_target or instruction.is_jump_target
        growth += dis.stack_effect(instruction.opcode, instruction.arg, jump=False)
        if name in _NOISE:
            continue
        if name == "KW_NAMES":
            argument = code.co_consts[instruction.arg or 0]
        elif name == "BINARY_OP":
            argument = instruction.argrepr
        elif type(argument) is CodeType:
            argument = None
        if name.count("_FAST") == 2:
            for verb, variable in zip(name.split("_")[::2], argument, strict=True):
                yield Op(f"{verb}_FAST", variable, line, is_target, 1 if verb == "LOAD" else -1)
                is_target = False
        else:
            yield Op(name, argument, line, is_target, growth)
        is_target, growth = False, 0


def _literal_name(ops: Sequence[Op]) -> str:
    text = "".join(f"{op.name} " for op in takewhile(lambda op: not op.is_target, ops))
    if match := _LITERAL.match(text):
        name = ops[text.count(" ", 0, match.start(1))].argument
        count = ops[match[0].count(" ") - 1].argument
        if isinstance(name, str) and count == (3 if match[2] else 2):
            return name
    return ""
