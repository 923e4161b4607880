"""Compiles a group's kernel, and makes the instructions that call it."""

import dataclasses
import functools
import itertools
from collections import Counter
from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

from parallel_ad.backends.cpu.codegen.emission import CompiledKernel, compile_kernel
from parallel_ad.backends.cpu.codegen.estimates import FUSED_SHARE
from parallel_ad.backends.cpu.codegen.memory import Region
from parallel_ad.backends.cpu.codegen.nests import Storage
from parallel_ad.backends.cpu.codegen.statements import (
    Access,
    Item,
    Reducer,
    Statement,
    with_accesses,
)
from parallel_ad.backends.cpu.instructions.costs import cost_of
from parallel_ad.backends.cpu.instructions.program import (
    Control,
    Generated,
    Instruction,
    Program,
    Routine,
    is_unbounded,
)
from parallel_ad.backends.cpu.instructions.views import BYTE, Buffer, View, fresh
from parallel_ad.runtime.tiles import (
    PIECE_NS,
    TILE_NS,
    blocks_for,
    even_slices,
    power_of_two,
    tile_count,
)

# About 30 times what it costs to start, store and add up a partial result.
_NS_PER_PARTIAL_BYTE = 2.0
_MOST_PARTIALS = 256
_compiled = functools.lru_cache(maxsize=1024)(compile_kernel)


class Source(NamedTuple):
    """A kernel's items, with its buffers numbered, and each Storage's buffer and start in that."""

    items: tuple[Item, ...]
    places: dict[Storage, tuple[Buffer, int]]


def numbered(items: Sequence[Item], own: Collection[Hashable]) -> Source:
    """Number the buffers, so that groups that differ only in those share one kernel."""
    offsets: dict[Hashable, set[int]] = {}
    written = {x.memory: x.terms for item in items for x in item.outputs}
    for x in (x for item in items for x in item.operands if x.is_stored):
        offsets.setdefault(x.memory, set()).add(x.offset)
    storages: dict[Hashable, tuple[Storage, int]] = {}
    places = {}
    for number, (memory, found) in enumerate(offsets.items()):
        assert isinstance(memory, Buffer)
        # Slices of written memory are compared by their offsets, so keep those aligned.
        start = min(found)
        if memory in written and len(found) > 1:
            start -= start % abs(written[memory][-1][1]) if written[memory] else start
        storages[memory] = Storage(number, memory in own), start
        places[storages[memory][0]] = memory, start

    def renamed(x: Access) -> Access:
        if not x.is_stored:
            return x
        storage, start = storages[x.memory]
        return x._replace(memory=storage, offset=x.offset - start)

    return Source(tuple([with_accesses(item, renamed) for item in items]), places)


def _names(steps: Program) -> str:
    """Their routines with their counts, and those within each loop or branch."""

    def name_of(step: Instruction) -> str:
        if isinstance(control := step.routine, Control):
            return f"{step}: {'; '.join(_names(body.program) for body in control.bodies)}"
        return step.routine.__name__

    counts = Counter(map(name_of, steps))
    return ", ".join(f"{n} {name}" if n > 1 else name for name, n in counts.items())


def launches(source: Source, steps: Program, one_loop: bool, fine: bool) -> Program | None:
    """What takes the place of `steps`, or None if they have too many operands for one kernel.

    In a reduction over all iterations, each unit of a tile makes a partial result, and those are
    combined. Units follow from shapes alone, so it does not matter how workers share them.
    """
    if (kernel := _compiled(source.items, one_loop)) is None:
        return None
    name, cost = f"fused({_names(steps)})", FUSED_SHARE * sum(map(cost_of, steps))
    unbounded = is_unbounded(steps)
    totals = {
        x.storage: step
        for x in kernel.operands
        if x.written and not x.stride and kernel.iterations > 1
        for step in steps
        if step.outputs[0].buffer is source.places[x.storage][0]
    }
    # Only floats have a native routine to combine them.
    divisible = all(step.outputs[0].dtype.kind in "fc" for step in totals.values())
    cuts = _cuts(kernel, cost, fine) if divisible else [slice(0, kernel.iterations)]
    sizes = {x.storage: x.high - x.low for x in kernel.operands if x.storage in totals}
    unit = _unit(kernel, cost, sum(sizes.values())) if divisible else kernel.iterations
    firsts = [0, *itertools.accumulate(max((x.stop - x.start) // unit, 1) for x in cuts)]
    parts = {key: fresh((firsts[-1], size), BYTE) for key, size in sizes.items() if firsts[-1] > 1}

    def view(x: Region, number: int, cut: slice) -> View:
        if x.storage in parts:
            return parts[x.storage].sliced(0, firsts[number], firsts[number + 1])
        buffer, start = source.places[x.storage]
        shape = cut.stop - cut.start, x.high - x.low
        return View(buffer, start + x.low + cut.start * x.stride, shape, (x.stride, 1), BYTE)

    # Every instruction has an output, also a loop that only hands its carries on.
    room = kernel.workspace_bytes or int(not any(x.written for x in kernel.operands))
    moves = [sizes[x.storage] if x.storage in parts else x.stride * unit for x in kernel.operands]
    sharing = unit, (*moves, *[0] * bool(room)), bool(parts), room
    tiles = []
    for number, cut in enumerate(cuts):
        views = [(x, view(x, number, cut)) for x in kernel.operands]
        inputs = [v for x, v in views if not x.written]
        outputs = [v for x, v in views if x.written]
        workspace = [fresh((room,), BYTE)] if room else []
        count = cut.stop - cut.start
        share = cost * count / kernel.iterations
        code = Generated(name, kernel.code, count, cut.start, share, 0, unbounded, *sharing)
        tile = (number, len(cuts)) if len(cuts) > 1 else None
        tiles.append(Instruction(code, tuple(inputs), (*outputs, *workspace), tile))
    for x in kernel.operands:
        if x.storage in parts:
            (out,), part = totals[x.storage].outputs, parts[x.storage]
            start = out.offset - source.places[x.storage][1] - x.low
            shape, strides = (*out.shape, firsts[-1]), (*out.strides, part.strides[0])
            across = View(part.buffer, start, shape, strides, out.dtype)
            tiles.append(Instruction(_combiner(source, x.storage), (across,), (out,)))
    return tiles


def with_writes_ordered(program: Program) -> Program:
    """Has each kernel wait for those that wrote where it writes, by listing that as an input.

    It may also read what they wrote, so other passes may see kernels only after this one.
    """
    steps: Program = []
    written, own = set[Buffer](), set[Buffer]()
    for step in program:
        # The tiles of one kernel do not wait for each other.
        if step.tile is None or not step.tile[0]:
            written |= own
            own = set()
        again = [x for x in step.outputs if x.buffer in written]
        own.update([x.buffer for x in step.outputs])
        if type(code := step.routine) is Generated and (again or code.awaited):
            inputs = (*again, *step.inputs[code.awaited :])
            code = dataclasses.replace(code, awaited=len(again))
            step = Instruction(code, inputs, step.outputs, step.tile)
        steps.append(step)
    return steps


def _combiner(source: Source, storage: Storage) -> Routine:
    (reduction,) = [
        item.form
        for item in source.items
        if isinstance(item, Statement) and item.outputs[0].memory == storage
    ]
    assert isinstance(reduction, Reducer)
    return reduction.routine


def _unit(kernel: CompiledKernel, cost: float, total_bytes: int) -> int:
    """The fewest iterations that a worker may take. They must repay any partial result."""
    if not total_bytes:
        return kernel.lanes
    shortest = max(PIECE_NS, total_bytes * _NS_PER_PARTIAL_BYTE)
    count = power_of_two(min(cost / shortest, _MOST_PARTIALS))
    return -(-kernel.iterations // (count * kernel.lanes)) * kernel.lanes


def _cuts(kernel: CompiledKernel, cost: float, fine: bool) -> list[slice]:
    """Cut as other instructions are cut, so that a block of rows can stay with one core."""
    moved = max([min(abs(x.stride), x.high - x.low) for x in kernel.operands], default=0)
    wanted = max(blocks_for(moved * kernel.iterations, fine), cost / TILE_NS)
    count = tile_count(min(wanted, kernel.iterations // kernel.lanes))
    cuts = even_slices(kernel.iterations, count, kernel.lanes)
    if cuts[-1].stop - cuts[-1].start < kernel.lanes:
        cuts[-2:] = [slice(cuts[-2].start, kernel.iterations)]
    return cuts
