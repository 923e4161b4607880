"""Recognises the calls that make up an augmented assignment, from the caller's bytecode.

Python runs `p[i] += v` as a read, an addition and a store, and an object cannot tell these from
three statements. Only the single statement may be made atomic. A statement that is not recognised
runs as separate calls.
"""

from collections.abc import Iterator, Sequence
from enum import Enum, auto
from itertools import islice
from types import CodeType

from parallel_ad.core.introspection import Op, cached_by_identity, caller, ops_of


class StatementPart(Enum):
    ITEM_UPDATE = auto()  # The operator or the store of `a[i] += v`.
    ATTRIBUTE_UPDATE = auto()  # The operator or the store of `a.b += v`.
    WRITTEN_DATA = auto()  # The read of `data` in `a.data += v`, `a.data[i] += v`, `a.data[i] = v`.


# Each with the number of stack entries that its index takes.
_ITEM_STORES = {"STORE_SUBSCR": 1, "STORE_SLICE": 2}
_UPDATES = {
    "STORE_ATTR": StatementPart.ATTRIBUTE_UPDATE,
    **dict.fromkeys(_ITEM_STORES, StatementPart.ITEM_UPDATE),
}
_TENSOR_MODULES = tuple(f"parallel_ad.{part}." for part in ("core", "state", "stand_ins", "ops"))


def callers_part() -> StatementPart | None:
    """Which part of such a statement the nearest code outside Tensors and operations is running."""
    frame = caller(_TENSOR_MODULES)
    return _parts_by_offset(frame.f_code).get(frame.f_lasti)


@cached_by_identity
def _parts_by_offset(code: CodeType) -> dict[int, StatementPart]:
    ops = list(ops_of(code))
    # A frame may point anywhere into the inline cache that follows an instruction.
    return {x: part for k, part in _parts(ops) for x in range(ops[k].offset, ops[k + 1].offset)}


def _parts(ops: Sequence[Op]) -> Iterator[tuple[int, StatementPart]]:
    for at, op in enumerate(ops):
        if op.name == "BINARY_OP" and op.argument.endswith("="):
            store = next(k for k in range(at + 1, len(ops)) if ops[k].name != "SWAP")
            if part := _UPDATES.get(ops[store].name):
                yield from ((at, part), (store, part))
        elif op[:2] == ("LOAD_ATTR", "data") and _is_written(ops, at):
            yield at, StatementPart.WRITTEN_DATA


def _is_written(ops: Sequence[Op], load: int) -> bool:
    """Whether the value that `ops[load]` pushes is only there to be written to."""
    if ops[load - 1][:2] == ("COPY", 1):
        return True  # Only `owner.data += v` keeps the owner for a store.
    above, resume = 0, 0  # How many values lie on top of it, and the target of the last jump.
    for at, op in islice(enumerate(ops), load + 1, None):
        if op.offset < resume:
            continue
        if above == _ITEM_STORES.get(op.name):
            return True
        if op.name == "COPY" and op.argument > above:
            # `owner.data[i] += v` keeps it and its index for the store.
            return above > 0 and all(x[:2] == ("COPY", above + 1) for x in ops[at : at + 2])
        if op.name == "JUMP_FORWARD":
            resume = op.argument
        elif op.name.startswith(("JUMP", "RETURN", "RAISE")) or op.name == "SWAP":
            return False
        above += op.growth
        if above < 1 and (above < 0 or "POP_JUMP" not in op.name):
            return False  # An instruction has consumed it.
    return False
