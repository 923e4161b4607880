"""Tells from the caller's bytecode when a call is one part of a statement that writes.

Python runs `p[i] += v` as a read, an addition and a store, and gives an object no way to tell
these from three statements. Only as one statement may they be made one atomic act. A statement
that is not recognised runs as those separate calls.
"""

import dis
import sys
import weakref
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from functools import partial
from itertools import islice
from types import CodeType, FrameType


class Part(Enum):
    ITEM_UPDATE = auto()  # The operator or the store of `a[i] += v`.
    ATTRIBUTE_UPDATE = auto()  # Those of `a.b += v`.
    WRITTEN_DATA = auto()  # The read of `data` in `a.data += v`, `a.data[i] += v`, `a.data[i] = v`.


# With the number of values that the index takes on the stack.
_ITEM_STORES = {"STORE_SUBSCR": 1, "STORE_SLICE": 2}
_UPDATES = {"STORE_ATTR": Part.ATTRIBUTE_UPDATE, **dict.fromkeys(_ITEM_STORES, Part.ITEM_UPDATE)}
_PLUMBING = tuple(f"parallel_ad.{part}." for part in ("core", "state", "stand_ins", "ops"))
# By the id of a code object, which is slow to hash, for as long as it lives. None for plumbing.
_known: dict[int, tuple[dict[int, Part] | None, object]] = {}


def callers_part() -> Part | None:
    """What the nearest code outside Tensors and operations is in the middle of."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        parts, _ = _known.get(id(frame.f_code)) or _learn(frame)
        if parts is not None:
            return parts.get(frame.f_lasti)
        frame = frame.f_back
    return None


def _learn(frame: FrameType) -> tuple[dict[int, Part] | None, object]:
    code, is_plumbing = frame.f_code, str(frame.f_globals.get("__name__")).startswith(_PLUMBING)
    parts = None if is_plumbing else dict(_parts_by_offset(code))
    known = _known[id(code)] = parts, weakref.ref(code, partial(_known.pop, id(code)))
    return known


def _parts_by_offset(code: CodeType) -> Iterator[tuple[int, Part]]:
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for at, part in _parts(steps):
        # A frame may point anywhere into the cache that follows an instruction.
        yield from ((offset, part) for offset in range(steps[at].offset, steps[at + 1].offset))


def _parts(steps: Sequence[dis.Instruction]) -> Iterator[tuple[int, Part]]:
    for at, step in enumerate(steps):
        if step.opname == "BINARY_OP" and step.argrepr.endswith("="):
            store = next(k for k in range(at + 1, len(steps)) if steps[k].opname != "SWAP")
            if part := _UPDATES.get(steps[store].opname):
                yield from ((at, part), (store, part))
        elif step.opname == "LOAD_ATTR" and step.argval == "data" and _is_written(steps, at):
            yield at, Part.WRITTEN_DATA


def _is_written(steps: Sequence[dis.Instruction], load: int) -> bool:
    """Whether the value that `steps[load]` pushes is only there to be written to."""
    if _copies(steps[load - 1], 1):
        return True  # The owner is kept for the store, as only `owner.data += v` does.
    above, resume = 0, 0  # How many values lie on top of it, and where a jump has led.
    for at, step in islice(enumerate(steps), load + 1, None):
        if step.offset < resume:
            continue
        if above == _ITEM_STORES.get(step.opname):
            return True
        if step.opname == "COPY" and step.argval > above:
            # `owner.data[i] += v` keeps it and its index for the store.
            return above > 0 and all(_copies(each, above + 1) for each in steps[at : at + 2])
        if step.opname == "JUMP_FORWARD":
            resume = step.argval
        elif step.opname.startswith(("JUMP", "RETURN", "RAISE")) or step.opname == "SWAP":
            return False
        above += dis.stack_effect(step.opcode, step.arg, jump=False)
        if above < 1 and (above < 0 or "POP_JUMP" not in step.opname):
            return False  # It has been used.
    return False


def _copies(step: dis.Instruction, depth: int) -> bool:
    return step.opname == "COPY" and step.arg == depth
