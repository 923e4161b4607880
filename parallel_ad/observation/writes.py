"""Where a piece of code could write, for the writes that give a profile hook no event.

A speculative run needs this to know what to copy first, and whether a change that it finds
afterwards could be its own or must be another thread's. When in doubt, a write is reported.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from types import CodeType
from typing import NamedTuple

import numpy as np

from parallel_ad.core.introspection import ATTRIBUTE_LOADS, Op, cached_by_identity, ops_of
from parallel_ad.observation import trust
from parallel_ad.observation.code import ATTRIBUTE_STORES

#: In place of a variable: any object at all.
UNKNOWN = "?"
_VARIABLES = ("LOAD_FAST", "LOAD_DEREF")
_STORES = ("STORE_FAST", "STORE_DEREF")
_LITERALS = ("LOAD_CONST", "LOAD_SMALL_INT")
_CALLS = ("CALL", "CALL_KW")
_ITEM_STORES = {"STORE_SUBSCR": 2, "DELETE_SUBSCR": 2, "STORE_SLICE": 3}
# These give new arrays, if they are NumPy's.
_MAKERS = {"zeros", "ones", "full", "empty", "eye"}
_MAKERS |= {f"{name}_like" for name in _MAKERS} | {"where", "stack", "concatenate", "dot", "sum"}
_MAKERS |= {name for name, x in vars(np).items() if type(x) is np.ufunc}


class Store(NamedTuple):
    """`variable.attribute = ...`, or with no attribute, to a global or a free variable."""

    variable: str
    attribute: str
    line: int


class Writes:
    def __init__(self, code: CodeType) -> None:
        self.stores: list[Store] = []
        #: The variables that lead to what is changed in place: `x[i] = v`, `x += v`, `x.fill(v)`.
        self.targets: set[str] = set()
        #: The variables on which a container's method is called: `x.append(v)`.
        self.containers: set[str] = set()
        #: For each variable that is assigned to, those whose objects it may be given.
        self.sources: defaultdict[str, set[str]] = defaultdict(set)
        #: The variables that may be given one object after another.
        self.unsteady: set[str] = set()
        #: The most positional arguments that each name is called with. One could be an `out`.
        self.arguments: dict[str, int] = {}
        self._inputs = set(code.co_varnames[: _count_of_parameters(code)] + code.co_freevars)
        ops = list(ops_of(code))
        # Only what lies between the first target and the last jump back can run twice.
        first = next((k for k, op in enumerate(ops) if op.is_target), 0)
        last = max((k for k, op in enumerate(ops) if "BACKWARD" in op.name), default=0)
        for k, op in enumerate(ops):
            if op.name in _STORES and not _is_in_place(ops[k - 1]):
                variable = op.argument
                if variable in self.sources or variable in self._inputs or first <= k < last:
                    self.unsteady.add(variable)
                self.sources[variable] |= _sources_of(ops, k)
            self._note(code, ops, k)
        if any(op.name in ("DELETE_FAST", "LOAD_FAST_AND_CLEAR") for op in ops):
            # At the end, such a variable would look as if it had never been assigned.
            for found in self.targets, self.containers:
                found.update([UNKNOWN] if found & self.sources.keys() else [])

    def origins(self, variable: str) -> set[str]:
        """The variables from outside whose objects it may hold, or parts of them."""
        found, pending = set(), [variable]
        while pending:
            if (name := pending.pop()) not in found:
                found.add(name)
                pending += self.sources.get(name, ())
        return {name for name in found if name in self._inputs or name not in self.sources}

    def _note(self, code: CodeType, ops: Sequence[Op], k: int) -> None:
        kind, argument, line, *_ = op = ops[k]
        if kind in ATTRIBUTE_STORES:
            self.stores.append(Store(_owner_at(ops, k), argument, line))
            if argument in ("flat", "real", "imag", "shape"):
                self.targets.add(_variable_at(ops, _start_of(ops, k, 1), k))
        elif kind in ("STORE_GLOBAL", "DELETE_GLOBAL") or (
            kind in ("STORE_DEREF", "DELETE_DEREF") and argument in code.co_freevars
        ):
            self.stores.append(Store(argument, "", line))
        elif _is_in_place(op):
            start = _start_of(ops, k, 2)
            if start and ops[start].name == "COPY":  # Of the `x` and `i` in `x[i] += v`.
                start = _start_of(ops, start, ops[start].argument)
            self.targets.add(_variable_at(ops, start, k))
        elif kind in _ITEM_STORES and ops[k - 1].name != "SWAP":  # Else it ends `x[i] += v`.
            self.targets.add(_variable_at(ops, _start_of(ops, k, _ITEM_STORES[kind]), k))
        elif kind in ATTRIBUTE_LOADS and argument in trust.WRITING_METHODS:
            targets = self.containers if argument in trust.CONTAINER_METHODS else self.targets
            if ops[k - 1].name != "LOAD_GLOBAL":  # It may be `np.sort`, which Reach can tell.
                targets.add(_variable_at(ops, _start_of(ops, k, 1), k))
        elif kind in ("LOAD_CONST", "KW_NAMES"):
            words = argument if type(argument) is tuple else (argument,)
            if any(type(word) is str and word in trust.WRITING_KEYWORDS for word in words):
                self.targets.add(UNKNOWN)
        elif kind.startswith("CALL") and "INTRINSIC" not in kind:
            has_keywords = kind == "CALL_KW" or ops[k - 1].name == "KW_NAMES"
            count = argument if kind in _CALLS else 99
            count -= len(ops[k - 1].argument) if has_keywords else 0
            name = _callee_of(ops, k)
            self.arguments[name] = max(count, self.arguments.get(name, 0))


writes_of = cached_by_identity(Writes)


def _count_of_parameters(code: CodeType) -> int:
    starred = (code.co_flags & 0b1100).bit_count()  # CO_VARARGS, CO_VARKEYWORDS
    return code.co_argcount + code.co_kwonlyargcount + starred


def _is_in_place(op: Op) -> bool:
    return op.name == "BINARY_OP" and str(op.argument).endswith("=")


def _start_of(ops: Sequence[Op], k: int, operands: int) -> int | None:
    """Where the last `operands` expressions before instruction `k` begin, if they do not branch."""
    while operands > 0 and k > 0 and not ops[k].is_target:
        k -= 1
        operands -= ops[k].growth
    return None if operands else k


def _variable_at(ops: Sequence[Op], start: int | None, end: int) -> str:
    """The `x` of an expression such as `x.a[i]`. What a call gives may be anything."""
    if start is None or ops[start].name not in (*_VARIABLES, "LOAD_GLOBAL"):
        return UNKNOWN
    depths = accumulate(op.growth for op in ops[start:end])
    pairs = zip(ops[start:end], depths, strict=True)
    is_called = any(op.name.startswith("CALL") and depth <= 1 for op, depth in pairs)
    return UNKNOWN if is_called else str(ops[start].argument)


def _owner_at(ops: Sequence[Op], k: int) -> str:
    """The `x` of the `x.a = v` or `x.a += v` that instruction `k` ends."""
    if ops[k - 1].name == "SWAP" and ops[start := _start_of(ops, k - 1, 1) or 0].name == "COPY":
        k = start
    is_variable = ops[k - 1].name in (*_VARIABLES, "LOAD_GLOBAL") and not ops[k].is_target
    return str(ops[k - 1].argument) if is_variable else UNKNOWN


def _callee_of(ops: Sequence[Op], k: int) -> str:
    """The global, free variable or attribute that instruction `k` calls."""
    if ops[k].name not in _CALLS:
        return UNKNOWN
    if not (start := _start_of(ops, k, ops[k].argument + (ops[k].name == "CALL_KW"))):
        return UNKNOWN
    op = ops[start - 2 if ops[start - 1].name == "PUSH_NULL" else start - 1]
    is_named = op.name in (*ATTRIBUTE_LOADS, "LOAD_GLOBAL", "LOAD_DEREF")
    return str(op.argument) if is_named and not ops[start].is_target else UNKNOWN


def _sources_of(ops: Sequence[Op], k: int) -> set[str]:
    """The variables whose objects the store at `k` may assign. None for `0.0` or `a @ b`."""
    while ops[k - 1].name in (*_STORES, "UNPACK_SEQUENCE") and not ops[k].is_target:
        k -= 1
        if ops[k].name == "UNPACK_SEQUENCE" and ops[k - 1].name in _VARIABLES:
            break
    last = ops[k - 1]
    is_first = ops[k].name == "UNPACK_SEQUENCE" or not ops[k + 1].name.startswith("STORE")
    if ops[k].is_target or not is_first:
        return {UNKNOWN}
    if last.name in _VARIABLES:
        return {last.argument}
    if last.name == "BINARY_SUBSCR" or (last.name, last.argument) == ("BINARY_OP", "[]"):
        return {_variable_at(ops, _start_of(ops, k, 1), k)}
    if _callee_of(ops, k - 1) in _MAKERS:  # The value is new if the `np` of `np.zeros` is NumPy.
        start = _start_of(ops, k, 1) or 0
        owner, method, *_ = (op for op in ops[start:] if op.name != "PUSH_NULL")
        is_named = owner.name in (*_VARIABLES, "LOAD_GLOBAL") and method.name in ATTRIBUTE_LOADS
        if is_named and method.argument in _MAKERS:
            return {owner.argument}
    return set() if last.name in _LITERALS or _is_arithmetic(ops, k - 1) else {UNKNOWN}


def _is_arithmetic(ops: Sequence[Op], k: int) -> bool:
    """Whether instruction `k` gives numbers. A sum of lists is new, but what it holds is not."""
    if ops[k].name != "BINARY_OP" or ops[k].argument == "[]":
        return ops[k].name == "UNARY_NEGATIVE" or type(ops[k].argument) is float
    if (symbol := str(ops[k].argument).rstrip("=")) not in ("+", "*", "|"):
        return True
    right = _start_of(ops, k, 1)
    if not right or ops[right].is_target:
        return False
    if symbol == "*":  # The count of a list's repetitions is a number too.
        return float in (type(ops[k - 1].argument), type(ops[right - 1].argument))
    return _is_arithmetic(ops, k - 1) or _is_arithmetic(ops, right - 1)
