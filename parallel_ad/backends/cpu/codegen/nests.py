"""Turns Statements into loops within loops, down to ones small enough to unroll.

h[i, j] = exp(x[i, j])              for i:  for j, a vector at a time:  h[j] = exp(x[i, j])
s[i] += h[i, j]             =>                                          s += h[j]
y[i, j] = h[i, j] / s[i]                    for j, a vector at a time:  y[i, j] = h[j] / s

Memory that only one loop uses shrinks to what one iteration needs, which is often a register.
"""

import itertools
import math
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import numpy as np

from parallel_ad.backends.cpu.codegen.elementwise import same
from parallel_ad.backends.cpu.codegen.groups import Axis, Slice, Unit, grouped, touched_only_by
from parallel_ad.backends.cpu.codegen.machine import vector_bytes
from parallel_ad.backends.cpu.codegen.statements import (
    Access,
    ControlFlow,
    Item,
    Known,
    Reducer,
    Statement,
    replaced,
)
from parallel_ad.backends.cpu.codegen.values import FLOAT64, Scalar
from parallel_ad.backends.cpu.instructions.views import fresh

_SHORTEST_VECTOR = 4
# How many elements are unrolled: where no axis would fill a vector, and within a vector's loop.
_UNROLLED, _UNROLLED_VECTORS = 36, 12
# Up to this much work, an iteration takes two registers' worth, so that two chains of work overlap.
_MOST_DOUBLED = 150
# A longer sum of float32 is kept in float64.
_NARROW_TERMS = 32
_SHORT_SUM = 16


class Storage(NamedTuple):
    """Memory as one kernel knows it. Nothing outside the kernel touches it if it is `local`."""

    name: Hashable
    local: bool


class Lanes(NamedTuple):
    """Among an Access's terms, this says that each element is a vector of `width` lanes."""

    width: int


@dataclass(eq=False)
class LoopNest:
    """A loop. With several `lanes`, its last iteration steps back to end at `length`."""

    length: int
    lanes: int
    body: list["Node"] = field(default_factory=list)
    #: Whether it changes memory in place, so that lanes which come twice must not be stored twice.
    in_place: bool = False

    @property
    def outputs(self) -> tuple[Access, ...]:
        return tuple([x for node in self.body for x in node.outputs])


Node: TypeAlias = Statement | ControlFlow | LoopNest


def is_unrolled(statement: Statement, in_vector: bool = False) -> bool:
    size = statement.size
    if statement.work > 10:
        return size == 1 or (size == 2 and statement.work <= 50)
    if in_vector:
        return size <= _UNROLLED_VECTORS
    return size <= _UNROLLED and max(statement.shape, default=0) < _SHORTEST_VECTOR


def unit_of(item: Item, in_vector: bool = False) -> Unit:
    looped = item if isinstance(item, Statement) and not is_unrolled(item, in_vector) else None
    reads = [x.memory for x in item.inputs if x.is_stored]
    return Unit(reads, [x.memory for x in item.outputs], looped)


def _touches(items: Iterable[Item]) -> list[Hashable]:
    return [x.memory for item in items for x in item.operands]


def nests(items: Sequence[Item], own: set[Hashable], in_vector: bool = False) -> list[Node]:
    """`own` is the memory that nothing but these items touches."""
    uses, nodes = Counter(_touches(items)), list[Node]()

    def only_in(part: Iterable[Item]) -> set[Hashable]:
        return touched_only_by(_touches(part), uses) & own

    for group in grouped([unit_of(item, in_vector) for item in items], own):
        first = items[group.members[0]]
        if group.axes:
            members = {k: x for k in group.members if isinstance(x := items[k], Statement)}
            nodes += _looped(members, group.axes, only_in(members.values()), in_vector)
        elif isinstance(first, ControlFlow):
            bodies = [tuple(nests(body, only_in(body))) for body in first.bodies]
            nodes.append(first._replace(bodies=tuple(bodies)))
        else:
            nodes.append(first)
    return nodes


def _looped(
    members: dict[int, Statement], axes: list[Axis], own: set[Hashable], in_vector: bool
) -> list[Node]:
    axis = max(_merged(members, axes), key=lambda axis: _merit(members, axis, own))
    along = [(statement, axis.of[k]) for k, statement in members.items()]
    nest = LoopNest(axis.length, 1 if in_vector else _lanes(along, axis.length, own))
    shrunk = {
        memory: touched.stride
        for memory, touched in axis.slices.items()
        if memory in own
        and type(touched) is Slice
        and all(type(loop) is Lanes for loop, _ in touched.terms)
    }
    before, body, after = list[Node](), list[Item](), list[Node]()
    read: set[Hashable] = set()
    for statement, k in along:
        read.update([x.memory for x in statement.inputs])
        if statement.reduces(k) and (nest.lanes > 1 or not statement.accumulates):
            start, statement, finish = _with_accumulator(statement, nest.lanes)
            before += nests([start], set(), in_vector or nest.lanes > 1)
            after += nests([finish], set(), in_vector or nest.lanes > 1)
        elif (out := statement.outputs[0].memory) not in shrunk:
            nest.in_place |= statement.accumulates or out in read
        body.append(_within(nest, statement, k, shrunk))
    nest.body = nests(body, set(shrunk), in_vector or nest.lanes > 1)
    return [*before, nest, *after]


def _merged(members: dict[int, Statement], axes: list[Axis]) -> list[Axis]:
    """Make one axis of two that follow each other in all memory. This changes `members`."""
    for outer, inner in itertools.permutations(axes, 2):
        if not all(
            x.strides[outer.of[k]] == x.strides[inner.of[k]] * inner.length
            for k, statement in members.items()
            for x in statement.operands
        ):
            continue
        inner.length *= outer.length
        for k, statement in members.items():
            shape = replaced(replaced(statement.shape, outer.of[k], 1), inner.of[k], inner.length)
            members[k] = statement._replace(shape=shape)
        for memory, touched in outer.slices.items():
            if type(touched) is not Slice:
                inner.slices[memory] = touched
        return _merged(members, [axis for axis in axes if axis is not outer])
    return axes


def _merit(members: dict[int, Statement], axis: Axis, own: set[Hashable]) -> tuple[float, ...]:
    """How good an outermost loop the axis makes. Short axes and sums are better unrolled."""
    along = [(statement, axis.of[k]) for k, statement in members.items()]
    strides = [
        (x.memory not in own, abs(x.strides[k]))
        for statement, k in along
        for x in statement.operands
        if x.strides[k] and x.is_stored
    ]
    logs = [math.log(n) for stored, n in strides if stored] or [math.log(n) for _, n in strides]
    short_sum = axis.length <= _SHORT_SUM and any(statement.reduces(k) for statement, k in along)
    return axis.length >= _SHORTEST_VECTOR, not short_sum, sum(logs) / max(len(logs), 1)


def _lanes(along: Sequence[tuple[Statement, int]], length: int, own: set[Hashable]) -> int:
    """1 if the Statements would do better to make vectors of other axes, or of none."""
    dtypes = {x.dtype for statement, _ in along for x in statement.operands}
    sizes = [np.finfo(d).bits // 8 for d in dtypes if d.kind in "fc"]
    lanes = vector_bytes() // max(sizes or [max(d.itemsize, 4) for d in dtypes])

    def cycles(statement: Statement, axis: int | None) -> float:
        stored = [x for x in statement.operands if x.is_stored and x.memory not in own]
        if axis is None:
            return statement.work + len(stored) / 2
        width = min(lanes, statement.shape[axis])
        apart = sum(x.strides[axis] not in (0, x.dtype.itemsize) for x in stored)
        folding = 6 / statement.shape[axis] * statement.reduces(axis)
        return (statement.work + len(stored) / 2) / width + apart * 0.75 + folding

    here = elsewhere = work = 0.0
    for statement, axis in along:
        others = [k for k, n in enumerate(statement.shape) if k != axis and n >= _SHORTEST_VECTOR]
        here += statement.size * cycles(statement, axis)
        elsewhere += statement.size * min(cycles(statement, k) for k in [None, *others])
        work += statement.work * min(statement.size // length, _UNROLLED_VECTORS)
    if here > elsewhere:
        return 1
    if work <= _MOST_DOUBLED and (length % (2 * lanes) == 0 or length >= 8 * lanes):
        lanes *= 2
    return length if length < lanes * 1.5 else lanes


def _within(
    nest: LoopNest, statement: Statement, axis: int, shrunk: dict[Hashable, int]
) -> Statement:
    def change(x: Access) -> Access:
        stride, strides = x.strides[axis], replaced(x.strides, axis, 0)
        if x.memory not in shrunk:
            terms = (*x.terms, (nest, stride)) if stride else x.terms
            return x._replace(strides=strides, terms=terms)

        def smaller(distance: int) -> int:
            return (distance // (stride * nest.length) * stride + distance % stride) * nest.lanes

        return x._replace(
            offset=smaller(x.offset),
            strides=tuple(map(smaller, strides)),
            core=tuple([(length, smaller(step)) for length, step in x.core]),
            terms=((Lanes(nest.lanes), x.dtype.itemsize),) if nest.lanes > 1 else x.terms,
        )

    return statement.changed(replaced(statement.shape, axis, 1), change)


def _with_accumulator(statement: Statement, lanes: int) -> tuple[Statement, Statement, Statement]:
    """Three Statements: start a total before the loop, add to it inside, and store it after."""
    reduction, (out,), shape = statement.form, statement.outputs, statement.kept_shape
    assert isinstance(reduction, Reducer)
    is_sum = reduction.identity == 0
    wide = is_sum and out.dtype.char in "fF" and statement.size > _NARROW_TERMS * math.prod(shape)
    wide = wide and statement.size > _NARROW_TERMS * lanes
    dtype = np.promote_types(out.dtype, FLOAT64) if wide else out.dtype
    width = max([lanes, *map(width_of, [loop for loop, _ in out.terms])])
    order = sorted(range(len(shape)), key=lambda axis: -abs(out.strides[axis]))
    strides = tuple([stride * width for stride in fresh(shape, dtype, order).strides])
    terms = ((Lanes(width), dtype.itemsize),) if width > 1 else ()
    total = Access(Storage(object(), local=True), 0, strides, dtype, terms=terms)
    identity = Access(Known(dtype.type(reduction.identity).tobytes()), 0, (0,) * len(shape), dtype)

    def hand_on(value: Scalar, *earlier: Scalar) -> Scalar:
        value = value.folded(reduction.combine, lanes)
        return reduction.combine(earlier[0], value.astype(out.dtype)) if earlier else value

    handed = (total, out) if statement.accumulates else (total,)
    return (
        Statement(same, shape, (identity,), (total,), is_extra=True),
        statement._replace(outputs=(total,), accumulates=True, by_lanes=lanes > 1),
        Statement(hand_on, shape, handed, (out,), is_extra=True),
    )


def width_of(loop: Hashable) -> int:
    return loop.lanes if type(loop) is LoopNest else loop.width if type(loop) is Lanes else 1
