"""What a piece of code names: all that it could read or write, whichever branches it takes."""

import dis
import re
import weakref
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import takewhile
from types import CodeType
from typing import NamedTuple

from parallel_ad.observation.trust import WRITERS, WRITING_KEYWORDS

_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_ATTRIBUTE_STORES = ("STORE_ATTR", "DELETE_ATTR")
_OTHER_ATTRIBUTES = ("LOAD_SUPER_ATTR", "IMPORT_FROM", *_ATTRIBUTE_STORES)
_GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_FREE_LOADS = ("LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF")
_NOISE = ("EXTENDED_ARG", "PRECALL", "NOP", "NOT_TAKEN")
# The arguments of `getattr(a.b, "name")` and `getattr(a.b, "name", default)`.
_LOAD = r"LOAD_(?:FAST|DEREF|GLOBAL|CONST|SMALL_INT)"
_LITERAL = re.compile(rf"{_LOAD} (?:LOAD_ATTR )*(LOAD_CONST )({_LOAD} )?CALL ")


class Op(NamedTuple):
    name: str
    argument: object
    line: int
    is_target: bool


class Use(NamedTuple):
    """A global or a free variable, and the attributes that are taken straight from it."""

    variable: str
    attributes: tuple[str, ...]
    line: int


class Store(NamedTuple):
    """`variable.attribute = ...`. Either is empty if it has none."""

    variable: str
    attribute: str
    line: int


class Summary:
    def __init__(self, code: CodeType) -> None:
        self.globals: dict[tuple[str, tuple[str, ...]], Use] = {}
        self.free: dict[tuple[str, tuple[str, ...]], Use] = {}
        #: The attributes of anything else, each with a line that names it.
        self.attributes: dict[str, int] = {}
        #: The module, the level, whether it is `from ... import`, and the line.
        self.imports: list[tuple[str, object, bool, int]] = []
        self.stores: list[Store] = []
        self.rebound: set[str] = set()
        #: A line that could change a container or an array, or 0.
        self.writes = 0
        self.catches = code.co_name == "__exit__"
        nested = [inner for inner in code.co_consts if type(inner) is CodeType]
        self.nested = list(map(id, nested))
        #: The variables that inner functions use.
        self.handed_on = {name for inner in nested for name in inner.co_freevars}
        ops, taken = list(_ops_of(code)), 0
        for k, op in enumerate(ops):
            if k >= taken:
                taken = k + 1 + self._note(code, ops, k)
            if _could_write(op):
                self.writes = self.writes or op.line

    def _note(self, code: CodeType, ops: Sequence[Op], k: int) -> int:
        """Returns how many of the next instructions it has dealt with too."""
        kind, argument, line, is_target = ops[k]
        name = argument if isinstance(argument, str) else ""
        is_free = name in code.co_freevars
        if kind in _GLOBAL_LOADS or (kind in _FREE_LOADS and is_free):
            if name in ("getattr", "hasattr") and (literal := _literal_name(ops[k + 1 : k + 12])):
                self.attributes.setdefault(literal, line)
                return 0
            loads = takewhile(lambda op: op.name in _ATTRIBUTE_LOADS, ops[k + 1 : k + 8])
            chain = tuple(str(op.argument) for op in takewhile(lambda op: not op.is_target, loads))
            uses = self.globals if kind in _GLOBAL_LOADS else self.free
            uses.setdefault((name, chain), Use(name, chain, line))
            return len(chain)
        if kind in _ATTRIBUTE_LOADS or kind in _OTHER_ATTRIBUTES:
            self.attributes.setdefault(name, line)
        if kind in _ATTRIBUTE_STORES:
            is_variable = ops[k - 1].name in ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL")
            variable = str(ops[k - 1].argument) if is_variable and not is_target else "?"
            self.stores.append(Store(variable, name, line))
        elif kind in ("STORE_GLOBAL", "DELETE_GLOBAL"):
            self.globals.setdefault((name, ()), Use(name, (), line))
            self.stores.append(Store(name, "", line))
        elif kind in ("STORE_DEREF", "DELETE_DEREF") and is_free:
            self.free.setdefault((name, ()), Use(name, (), line))
            self.stores.append(Store(name, "", line))
        elif kind in ("STORE_FAST", "STORE_DEREF"):
            self.rebound.add(name)
        elif kind == "IMPORT_NAME":
            self.imports.append((name, ops[k - 2].argument, bool(ops[k - 1].argument), line))
        elif kind == "MATCH_CLASS" and isinstance(keywords := ops[k - 1].argument, tuple):
            self.attributes.update(dict.fromkeys(("__match_args__", *keywords), line))
        elif kind == "PUSH_EXC_INFO" and ops[k + 1].name != "WITH_EXCEPT_START":
            self.catches = True
        return 0


def _ops_of(code: CodeType) -> Iterator[Op]:
    """Without the variants and pairs that later versions of Python have."""
    line, is_target = code.co_firstlineno, False
    for instruction in dis.get_instructions(code):
        line = (instruction.positions and instruction.positions.lineno) or line
        name = instruction.opname.replace("_BORROW", "").replace("FAST_CHECK", "FAST")
        argument, is_target = instruction.argval, is_target or instruction.is_jump_target
        if name in _NOISE:
            continue
        if name.count("_FAST") == 2:
            first, second, _ = name.split("_FAST")
            yield Op(f"{first}_FAST", argument[0], line, is_target)
            yield Op(f"{second[1:]}_FAST", argument[1], line, False)
        elif name == "KW_NAMES":
            yield Op(name, code.co_consts[instruction.arg or 0], line, is_target)
        else:
            yield Op(
                name, instruction.argrepr if name == "BINARY_OP" else argument, line, is_target
            )
        is_target = False


def _literal_name(ops: Sequence[Op]) -> str:
    text = "".join(f"{op.name} " for op in takewhile(lambda op: not op.is_target, ops))
    if match := _LITERAL.match(text):
        name = ops[text.count(" ", 0, match.start(1))].argument
        count = ops[match[0].count(" ") - 1].argument
        if isinstance(name, str) and count == (3 if match[2] else 2):
            return name
    return ""


def _could_write(op: Op) -> bool:
    if op.name in ("LOAD_CONST", "KW_NAMES"):
        words = op.argument if type(op.argument) is tuple else (op.argument,)
        return any(type(word) is str and word in WRITING_KEYWORDS for word in words)
    if op.name == "BINARY_OP":
        return str(op.argument).endswith("=")
    if op.name in _ATTRIBUTE_LOADS:
        return op.argument in WRITERS
    return op.name in ("STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE")


_summaries: dict[int, tuple[Summary, object]] = {}


def summary_of(code: CodeType) -> Summary:
    if (known := _summaries.get(key := id(code))) is None:
        forget = weakref.ref(code, partial(_summaries.pop, key))
        known = _summaries[key] = Summary(code), forget
    return known[0]
