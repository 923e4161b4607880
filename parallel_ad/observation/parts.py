"""Guards only part of a large array or container.

That is enough if code uses it only as in `data[:32]`, `len(data)` or `data.shape`.
"""

from collections.abc import Sequence
from types import CodeType
from typing import Any

import numpy as np

from parallel_ad.core.introspection import ATTRIBUTE_LOADS, Op, cached_by_identity, ops_of
from parallel_ad.observation.code import summary_of
from parallel_ad.observation.records import COMPARED_BYTES, MISSING, Record

#: What code takes of a name: a constant index, or one of these.
WHOLE, LENGTH, LAYOUT = object(), object(), object()
#: The names by which code can get from a view to the rest of its array.
BEYOND_A_VIEW = frozenset({"base", "as_strided"})
_LONG = 1000
_LAYOUT = frozenset({"shape", "dtype", "ndim", "size", "nbytes"})
_LOCALS = ("LOAD_FAST", "STORE_FAST", "LOAD_CLOSURE", "MAKE_CELL")
_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT")
_VARIABLES = ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_FAST")


def is_large(thing: Any) -> bool:
    if (kind := type(thing)) is np.ndarray:
        return bool(thing.nbytes > COMPARED_BYTES and thing.dtype.kind in "biufc")
    return kind in (list, tuple, dict) and len(thing) > _LONG


@cached_by_identity
def parts_of(code: CodeType) -> dict[str, list[object]]:
    """For each global, variable of a closure and attribute: what each mention of it takes."""
    ops, parts = list(ops_of(code)), dict[str, list[object]]()
    for k, (kind, name, *_) in enumerate(ops):
        if isinstance(name, str) and kind not in (*_LOCALS, *_CONSTANTS):
            is_load = kind in (*_VARIABLES, *ATTRIBUTE_LOADS)
            parts.setdefault(name, []).append(_taken_after(ops, k) if is_load else WHOLE)
    # `getattr` and `match` take attributes whose names are constants.
    texts = [y for x in code.co_consts for y in (x if type(x) is tuple else (x,))]
    for name in summary_of(code).attributes.keys() & {x for x in texts if type(x) is str}:
        parts.setdefault(name, []).append(WHOLE)
    return parts


def _taken_after(ops: Sequence[Op], k: int) -> object:
    after = ops[k + 1]
    if after.name == "LOAD_ATTR" and after.argument in _LAYOUT:
        return LAYOUT
    if after[:2] == ("CALL", 1):
        while ops[k].name == "LOAD_ATTR" and not ops[k].is_target:
            k -= 1
        is_simple = ops[k].name in _VARIABLES and not ops[k].is_target
        return LENGTH if is_simple and ops[k - 1][:2] == ("LOAD_GLOBAL", "len") else WHOLE
    stack: list[Any] = []
    for kind, argument, *_ in ops[k + 1 : k + 20]:
        if kind in _CONSTANTS:
            stack.append(argument)
        elif kind in ("BUILD_SLICE", "BUILD_TUPLE") and argument in range(1, len(stack) + 1):
            items = [stack.pop() for _ in range(argument)][::-1]
            stack.append(slice(*items) if kind == "BUILD_SLICE" else tuple(items))
        elif kind == "BINARY_SLICE" and len(stack) == 2:
            return slice(*stack)
        else:
            picks = kind == "BINARY_SUBSCR" or (kind, argument) == ("BINARY_OP", "[]")
            return stack[0] if picks and len(stack) == 1 else WHOLE
    return WHOLE


class PartialContents(Record):
    """The length or layout of a container or an array, and what one index gives of it."""

    def __init__(self, holder: object, name: str, index: object) -> None:
        super().__init__(holder, name)
        self.index = index

    def pick(self, holder: Any) -> Any:
        if self.index is LENGTH or self.index is LAYOUT:
            return None
        try:
            return holder[self.index]
        except (LookupError, TypeError, ValueError):
            return MISSING

    def get(self, holder: Any, key: Any) -> tuple[object, ...]:
        picked = self.pick(holder)
        if type(holder) is np.ndarray:
            contents = picked if picked is None or picked is MISSING else picked.tobytes()
            return *holder.shape, *holder.strides, holder.dtype.str, contents
        is_slice = type(self.index) is slice and picked is not MISSING
        return len(holder), *(picked if is_slice else (picked,))

    def nanoseconds(self) -> float:
        found = self.found[...]
        return 2000 + 20 * len(found) + (len(found[-1]) / 6 if type(found[-1]) is bytes else 0)
