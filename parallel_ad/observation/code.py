"""The globals and attributes that a code object names, and so could read on any branch."""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import takewhile
from types import CodeType
from typing import NamedTuple

from parallel_ad.core.introspection import ATTRIBUTE_LOADS, Op, cached_by_identity, ops_of

ATTRIBUTE_STORES = ("STORE_ATTR", "DELETE_ATTR")
_ATTRIBUTES = ("LOAD_SUPER_ATTR", "IMPORT_FROM", *ATTRIBUTE_LOADS, *ATTRIBUTE_STORES)
#: A pseudo-attribute, listed for code that could compare two objects or turn one into text.
COMPARES_OR_PRINTS = "=="
_GLOBALS = ("LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
# The arguments of `getattr(a.b, "name")` and `getattr(a.b, "name", default)`.
_LOAD = r"LOAD_(?:FAST|DEREF|GLOBAL|CONST|SMALL_INT)"
_LITERAL = re.compile(rf"{_LOAD} (?:LOAD_ATTR )*(LOAD_CONST )({_LOAD} )?CALL ")
_FIELD_WITH_ATTRIBUTE = re.compile(r"\{[^{}:]*\.")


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
        #: The globals that it uses, each with the first line that does.
        self.globals: dict[Use, int] = {}
        #: Likewise the attributes that it takes of anything but a global.
        self.attributes: dict[str, int] = {}
        #: For each of those, the free variables that it is taken from, and "" for anything else.
        self.owners = defaultdict[str, set[str]](set)
        self.imports: list[Import] = []
        self.catches = False
        self.nested = [id(inner) for inner in code.co_consts if type(inner) is CodeType]
        ops, k = list(ops_of(code)), 0
        #: The free variables that it uses, and does not just declare.
        self.cells = {x for x in code.co_freevars if any(op.argument == x for op in ops)}
        self.cells.add("__class__")  # `super()` takes it without naming it.
        #: The variables of closures that it makes or assigns.
        self.bound = {*code.co_cellvars, *(x.argument for x in ops if x.name == "STORE_DEREF")}
        while k < len(ops):
            k += 1 + self._note(ops, k)

    def _note(self, ops: Sequence[Op], k: int) -> int:
        """Record instruction `k`, and return how many of the following ones that covers."""
        kind, argument, line, is_target, *_ = ops[k]
        name, before = argument if isinstance(argument, str) else "", ops[k - 1].argument
        compares = kind == "CONTAINS_OP" or (kind == "COMPARE_OP" and argument in ("==", "!="))
        after_literal = ops[k - 1].name in ("LOAD_CONST", "LOAD_SMALL_INT") and not is_target
        is_template = kind == "BINARY_OP" and argument == "%" and not after_literal
        if kind.startswith("FORMAT_") or is_template or (compares and not after_literal):
            self.attributes.setdefault(COMPARES_OR_PRINTS, line)
        if kind.endswith("_GLOBAL") or kind in _GLOBALS:
            if name in ("getattr", "hasattr") and (literal := _literal_name(ops[k + 1 : k + 12])):
                self.attributes.setdefault(literal, line)
                self.owners[literal].add("")
                return 0
            loads = takewhile(lambda op: op.name in ATTRIBUTE_LOADS, ops[k + 1 : k + 8])
            chain = tuple(op.argument for op in takewhile(lambda op: not op.is_target, loads))
            self.globals.setdefault(Use(name, chain), line)
            return len(chain)
        if kind in _ATTRIBUTES:
            if name == "format" and after_literal and not _FIELD_WITH_ATTRIBUTE.search(str(before)):
                name = COMPARES_OR_PRINTS
            self.attributes.setdefault(name, line)
            is_direct = ops[k - 1].name == "LOAD_DEREF" and not is_target
            self.owners[name].add(str(before) if is_direct else "")
        elif kind == "IMPORT_NAME" and isinstance(level := ops[k - 2].argument, int):
            names = before if isinstance(before, tuple) else ()
            self.imports.append(Import("." * level + name, names, line))
        elif kind == "MATCH_CLASS" and isinstance(before, tuple):
            self.attributes.update(dict.fromkeys(("__match_args__", *before), line))
            for name in before:
                self.owners[name].add("")
        elif kind == "PUSH_EXC_INFO" and ops[k + 1].name != "WITH_EXCEPT_START":
            self.catches = True
        return 0


summary_of = cached_by_identity(Summary)


def _literal_name(ops: Sequence[Op]) -> str:
    text = "".join(f"{op.name} " for op in takewhile(lambda op: not op.is_target, ops))
    if match := _LITERAL.match(text):
        name = ops[text.count(" ", 0, match.start(1))].argument
        count = ops[match[0].count(" ") - 1].argument
        if isinstance(name, str) and count == (3 if match[2] else 2):
            return name
    return ""
