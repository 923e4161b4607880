"""Finds Statements that can share a loop, so that what one writes is still at hand for the next.

Two can share an axis if, in all memory that one writes and the other touches, each iteration
has a slice to itself, and the same slice for both. A group keeps every axis that is still possible.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import NamedTuple, TypeVar

from parallel_ad.arrays import Shape
from parallel_ad.backends.cpu.codegen.statements import Access, Statement
from parallel_ad.ir.graph import delayed

# LLVM's time grows faster than the size of a loop's body.
MOST_MEMBERS = 400
_MOST_BETWEEN = 300
_WORTH_SHARING, _LONG_ROW = 8, 16
_LARGEST_ACCUMULATOR = 1024
# Reading a large array in more places than this at a time, and in shorter runs, is slow.
_MOST_STREAMS, _LONG_RUN_BYTES, _CACHED_BYTES = 32, 1024, 1 << 18
_Memory = TypeVar("_Memory", bound=Hashable)


class Unit(NamedTuple):
    """Anything in a program. Only a `statement` can join a group."""

    reads: Collection[Hashable]
    writes: Collection[Hashable]
    statement: Statement | None


class Slice(NamedTuple):
    """In every row, each iteration of a loop has the next `stride` bytes."""

    stride: int
    terms: tuple[tuple[Hashable, int], ...]


@dataclass(eq=False)
class Axis:
    length: int
    #: In the largest operand.
    stride: int
    #: For each member, which of its axes this is.
    of: dict[int, int]
    #: For each memory, what an iteration touches: a Slice, or else a key of that exact access.
    slices: dict[Hashable, object]


@dataclass(eq=False)
class LoopGroup:
    members: list[int]
    axes: list[Axis]
    writes: set[Hashable]
    #: The size of its largest Statement.
    size: int
    #: The work of those Statements that take more than a few instructions.
    costly: int
    #: Its place in a valid order: greater than that of every group that it needs.
    place: int
    needs: set["LoopGroup"] = field(default_factory=set)
    users: set["LoopGroup"] = field(default_factory=set)


def touched_only_by(touches: Iterable[_Memory], everyone: Counter[_Memory]) -> set[_Memory]:
    """The memory that is touched nowhere else, given the counts of `everyone`'s touches."""
    return {memory for memory, n in Counter(touches).items() if n == everyone[memory]}


def grouped(units: Sequence[Unit], temporaries: Collection[Hashable]) -> list[LoopGroup]:
    """The groups, in dependency order. `temporaries` may never have to be stored."""
    written = {memory for unit in units for memory in unit.writes}
    last_writer: dict[Hashable, int] = {}
    readers: dict[Hashable, list[int]] = {}  # Since the last writer.
    group_of: list[LoopGroup] = []
    links = []
    for number, (reads, writes, statement) in enumerate(units):
        axes = [] if statement is None else _axes_of(number, statement, written, temporaries)
        size, work = (0, 0) if statement is None else (statement.size, statement.work)
        if statement is not None and work > 10:  # A small matrix counts as its elements.
            size *= max(math.prod([n for n, _ in x.core]) for x in statement.operands)
        group = LoopGroup([number], axes, set(writes), size, work * (work > 10), number)
        group_of.append(group)
        for k in {last_writer[memory] for memory in (*reads, *writes) if memory in last_writer}:
            group.needs.add(source := group_of[k])
            source.users.add(group)
            if axes and (maker := units[k].statement) is not None:
                links.append((-min(math.prod(maker.kept_shape), size), number, -k))
        for k in [k for memory in writes for k in readers.pop(memory, ())]:
            group.needs.add(group_of[k])
            group_of[k].users.add(group)
        for memory in written.intersection(reads).difference(writes):
            readers.setdefault(memory, []).append(number)
        # Each writer waits for the one before, so the last stands for all.
        last_writer.update(dict.fromkeys(writes, number))
    # One join may rule out another, so the largest arrays go first.
    for size, number, k in sorted(links):
        source, user = group_of[-k], group_of[number]
        if source is not user and (joined := _joined(source, user, -size)):
            for member in (source if joined is user else user).members:
                group_of[member] = joined
    return _in_order(list(dict.fromkeys(group_of)))


def _joined(source: LoopGroup, user: LoopGroup, handed_on: int) -> LoopGroup | None:
    """One of the two, grown to hold both. `handed_on` counts the elements that link them."""
    if len(source.members) + len(user.members) > MOST_MEMBERS:
        return None
    small, large = sorted((source, user), key=lambda group: len(group.members))
    pairs = [(a, b) for a in large.axes for b in small.axes if _agree(a, large, b, small)]
    least = min(_WORTH_SHARING, _iterations(small.axes), _iterations(large.axes))
    if not pairs or _iterations([a for a, _ in pairs]) < least:
        return None
    for group, kept in zip((large, small), zip(*pairs, strict=True), strict=True):
        # Saving a small array is not worth losing the axis that reads the large ones in order.
        best = max(group.axes, key=lambda axis: (axis.length >= _WORTH_SHARING, axis.stride))
        if best not in kept and handed_on * _WORTH_SHARING <= group.size:
            return None
    # Costly work on one number for each row would have no vectors, if those run along the rows.
    light, heavy = sorted((source, user), key=lambda group: group.size)
    row, across = heavy.size // light.size, pairs[0][heavy is small]
    if _LONG_ROW <= row < light.costly * _LONG_ROW and across.stride >= _LONG_ROW * 4:
        return None
    # Nothing may have to run between the two.
    if (earlier := _between(user, source, lambda group: group.needs)) is None:
        return None
    if (later := _between(source, user, lambda group: group.users)) is None:
        return None
    for a, b in pairs:
        a.stride = b.stride if small.size > large.size else a.stride
        a.of |= b.of
        for memory, touched in b.slices.items():
            if a.slices.setdefault(memory, touched) != touched:
                a.slices[memory] = object()
    large.axes = [a for a, _ in pairs]
    large.size = max(large.size, small.size)
    large.costly = sum(x.costly for x in (source, user) if x.size == large.size)
    large.members += small.members
    large.writes |= small.writes
    for other in small.needs - {large}:
        other.users.remove(small)
        other.users.add(large)
    for other in small.users - {large}:
        other.needs.remove(small)
        other.needs.add(large)
    large.needs = (large.needs | small.needs) - {small, large}
    large.users = (large.users | small.users) - {small, large}
    # The places stay in an order that the groups can run in.
    places = sorted(group.place for group in (*earlier, source, user, *later))
    before, after = (sorted(x, key=lambda group: group.place) for x in (earlier, later))
    for group, place in zip([*before, large], places, strict=False):
        group.place = place
    for group, place in zip(after[::-1], places[::-1], strict=False):
        group.place = place
    return large


def _between(
    start: LoopGroup, end: LoopGroup, following: Callable[[LoopGroup], set[LoopGroup]]
) -> set[LoopGroup] | None:
    """The groups between the two that `start` reaches. None if they reach `end`, or are many."""
    low, high = sorted((start.place, end.place))
    found, pending = set[LoopGroup](), list(following(start) - {end})
    while pending:
        if (group := pending.pop()) is end or len(found) > _MOST_BETWEEN:
            return None
        if low < group.place < high and group not in found:
            found.add(group)
            pending += following(group)
    return found


def _iterations(axes: Sequence[Axis]) -> int:
    return math.prod([axis.length for axis in axes])


def _agree(a: Axis, first: LoopGroup, b: Axis, second: LoopGroup) -> bool:
    return a.length == b.length and all(
        a.slices.get(memory, touched) == touched
        for memory, touched in b.slices.items()
        if memory in first.writes or memory in second.writes
    )


def _axes_of(
    number: int, statement: Statement, written: set[Hashable], temporaries: Collection[Hashable]
) -> list[Axis]:
    shape, operands = statement.shape, statement.operands
    usable = [axis for axis, length in enumerate(shape) if length > 1]
    if math.prod(statement.kept_shape) > _LARGEST_ACCUMULATOR:
        usable = [axis for axis in usable if not statement.reduces(axis)]
    stored = [x for x in operands if x.is_stored and x.memory not in temporaries]
    usable = [k for k in usable if not any(_scatters(x, shape, k) for x in stored)] or usable
    largest = max(operands[::-1], key=lambda x: math.prod(compress(shape, x.strides)))
    axes = []
    for axis in usable:
        slices: dict[Hashable, object] = {}
        for operand in operands:
            if operand.memory in written:
                touched = _touched(operand, shape, axis)
                if slices.setdefault(operand.memory, touched) != touched:
                    slices[operand.memory] = object()
        axes.append(Axis(shape[axis], abs(largest.strides[axis]), {number: axis}, slices))
    return axes


def _scatters(operand: Access, shape: Shape, axis: int) -> bool:
    stride = abs(operand.strides[axis])
    if not 0 < stride < _LONG_RUN_BYTES:
        return False
    streams = math.prod([n for n, s in zip(shape, operand.strides, strict=True) if abs(s) > stride])
    return streams > _MOST_STREAMS and streams * stride * shape[axis] > _CACHED_BYTES


def _touched(operand: Access, shape: Shape, axis: int) -> object:
    stride = operand.strides[axis]
    # The rows of a table may overlap (lowering/lookups.py), and then so may two iterations.
    overlaps = any(
        step and not stride % step and abs(stride) < n * abs(step) for n, step in operand.core
    )
    if not stride or operand.window or overlaps:
        return object()
    row, within = stride * shape[axis], operand.offset % abs(stride)
    others = [pair for k, pair in enumerate(zip(shape, operand.strides, strict=True)) if k != axis]
    for length, step in (*others, *operand.core):
        if length > 1 and (step < 0 or step % row):
            within += (length - 1) * step if step > 0 else abs(stride)
    if 0 <= within < stride and operand.offset % row < stride:
        return Slice(stride, operand.terms)
    return operand, shape, axis


def _in_order(groups: list[LoopGroup]) -> list[LoopGroup]:
    """Sort by last member, as far as dependencies allow."""
    for group in groups:
        group.members.sort()
    groups.sort(key=lambda group: group.members[-1])
    numbers = {group: k for k, group in enumerate(groups)}
    return delayed(groups, [[numbers[x] for x in group.needs] for group in groups])
