"""Replaces groups of instructions by generated kernels, where that should repay compiling them.

a = exp(x)
b = a * y       =>      s = fused(exp, multiply, row_sum)(x, y)
s = sum(b)

The choice depends on the program alone, so a function gives the same bits at every call.
"""

import functools
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from parallel_ad.compiler.buffers.costs import cost_of
from parallel_ad.compiler.buffers.encoding import loop_of
from parallel_ad.compiler.buffers.program import (
    Control,
    Generated,
    Instruction,
    Program,
    Routine,
    Window,
)
from parallel_ad.compiler.buffers.views import Buffer, View, fresh
from parallel_ad.compiler.codegen.emission import Kernel, Operand, compile_kernel
from parallel_ad.compiler.codegen.expansions import repeat_expansions
from parallel_ad.compiler.codegen.groups import Unit, grouped
from parallel_ad.compiler.codegen.machine import is_available
from parallel_ad.compiler.codegen.nests import Storage, unit_of
from parallel_ad.compiler.codegen.reading import Reader, with_addends_apart
from parallel_ad.compiler.codegen.statements import (
    Access,
    Item,
    Reduction,
    Statement,
    statements_in,
    with_accesses,
)
from parallel_ad.compiler.codegen.windows import read_through_windows
from parallel_ad.kernels.tiling import MAX_TILES, even_slices

#: A kernel is compiled if this many calls of the function would repay that.
REPAYING_CALLS = 2000.0
_KERNEL_NS, _STATEMENT_NS, _READING_NS = 5e6, 4e5, 3e5
_PYTHON_CALL_NS = 10_000.0
# What is left of the instructions' time.
_FUSED_SHARE = 0.4
# Shorter groups that follow each other make one kernel.
_SHORT_NS = 2_000.0
_TILE_BYTES, _TILE_NS = 44 * 1024, 40_000.0
_MOST_OPERANDS = 500
_BYTE = np.dtype(np.uint8)


class _Part(NamedTuple):
    """Instructions that may become one kernel, by their numbers."""

    members: list[int]
    one_loop: bool


class _Source(NamedTuple):
    """A kernel's items, with its buffers numbered, and each Storage's buffer and start in that."""

    items: tuple[Item, ...]
    places: dict[Storage, tuple[Buffer, int]]


def generate_kernels(original: Program, repeats: int) -> Program:
    runs = repeats * REPAYING_CALLS
    if not is_available() or _saving(original) * runs < _KERNEL_NS + _READING_NS * len(original):
        return original
    program = repeat_expansions(read_through_windows(with_addends_apart(original), repeats))
    items = list(map(Reader().item, program))
    pairs = list(zip(program, items, strict=True))
    units = [_opaque(step) if item is None else unit_of(item) for step, item in pairs]
    touches = Counter([memory for unit in units for memory in {*unit.reads, *unit.writes}])
    stored = {x.buffer for step, item in pairs if item is None for x in step.operands}
    internal = {x for x in touches if isinstance(x, Buffer) and not x.external}
    parts = list(_parts(program, items, units, internal - stored))

    sources: dict[int, _Source] = {}
    savings: defaultdict[tuple[Item, ...], float] = defaultdict(float)
    for number, part in enumerate(parts):
        steps = [program[k] for k in part.members]
        if items[part.members[0]] is not None and (len(steps) > 1 or _gains_alone(steps[0])):
            within = Counter([m for k in part.members for m in {*units[k].reads, *units[k].writes}])
            own = {m for m, n in within.items() if n == touches[m] and m in internal}
            source = sources[number] = _numbered([x for k in part.members if (x := items[k])], own)
            needed = any(type(step.routine) is Window for step in steps)
            savings[source.items] += np.inf if needed else _saving(steps)

    rewritten: Program = []
    written: set[Buffer] = set()
    for number, part in enumerate(parts):
        steps = [program[k] for k in part.members]
        found = sources.get(number)
        if found and savings[found.items] * runs >= _compile_time(found.items):
            kernel = _compiled(found.items, part.one_loop)
            if len(kernel.operands) <= _MOST_OPERANDS:
                steps = _tiles(kernel, found, steps, written)
        rewritten += steps
        written.update([view.buffer for step in steps for view in step.outputs])
    return rewritten if any(type(x.routine) is Generated for x in rewritten) else original


_compiled = functools.lru_cache(maxsize=1024)(compile_kernel)


def _opaque(step: Instruction) -> Unit:
    return Unit([x.buffer for x in step.inputs], [x.buffer for x in step.outputs], None)


def _cost(step: Instruction) -> float:
    if type(step.routine) is Window:
        return step.outputs[0].nbytes * 0.03
    return cost_of(step)


def _saving(steps: Sequence[Instruction]) -> float:
    in_python = sum(
        not (step.stands_alone or type(step.routine) is Window or loop_of(step)) for step in steps
    )
    return (1 - _FUSED_SHARE) * sum(map(_cost, steps)) + _PYTHON_CALL_NS * in_python


def _compile_time(items: Sequence[Item]) -> float:
    work = sum(1 + x.work // 10 for item in items for x in statements_in(item))
    return _KERNEL_NS + _STATEMENT_NS * work


def _gains_alone(step: Instruction) -> bool:
    """A loop, or what has no native form, or many small problems."""
    if isinstance(step.routine, Control | Window) or loop_of(step) is None:
        return True
    out, count = step.outputs[0], step.loop_axes
    batched = np.prod(out.shape[:count]) >= 8 and len(out.shape) - count == 2
    return bool(batched and np.prod(out.shape[count:]) <= 64) or step.routine is np.logaddexp


def _parts(
    program: Program, items: Sequence[Item | None], units: Sequence[Unit], temporaries: set[Buffer]
) -> Iterator[_Part]:
    run: list[int] = []
    for group in grouped(units, temporaries):
        members = group.members
        short = sum(_cost(program[k]) for k in members) < _SHORT_NS
        if run and not (short and items[members[0]] is not None and len(run) < 400):
            yield _Part(run, one_loop=False)
            run = []
        if short and items[members[0]] is not None:
            run += members
        else:
            yield _Part(members, one_loop=bool(group.axes))
    if run:
        yield _Part(run, one_loop=False)


def _numbered(items: Sequence[Item], own: Collection[Hashable]) -> _Source:
    """Equal for groups that do the same to other memory, such as the layers of a network."""
    offsets: dict[Hashable, set[int]] = {}
    written = {x.memory: x.terms for item in items for x in item.outputs}
    for x in (x for item in items for x in item.operands if x.is_stored):
        offsets.setdefault(x.memory, set()).add(x.offset)
    storages: dict[Hashable, tuple[Storage, int]] = {}
    places = {}
    for number, (memory, found) in enumerate(offsets.items()):
        assert isinstance(memory, Buffer)
        # Which slices of written memory are alike is told from where they begin.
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

    return _Source(tuple([with_accesses(item, renamed) for item in items]), places)


def _name(steps: Sequence[Instruction]) -> str:
    def names(steps: Sequence[Instruction]) -> Iterator[str]:
        for step in steps:
            if isinstance(control := step.routine, Control):
                yield f"{step}: {'; '.join(_counted(names(x.program)) for x in control.bodies)}"
            else:
                yield step.routine.__name__

    return f"fused({_counted(names(steps))})"


def _counted(names: Iterator[str]) -> str:
    return ", ".join(f"{n} {name}" if n > 1 else name for name, n in Counter(names).items())


def _tiles(kernel: Kernel, source: _Source, steps: Program, earlier: set[Buffer]) -> Program:
    """The instructions that call a kernel. Each tile makes its own part of a total over all."""
    name, cost = _name(steps), _FUSED_SHARE * sum(map(_cost, steps))
    unbounded = any(x.routine.is_unbounded for x in steps if isinstance(x.routine, Control))
    totals = {
        x.storage: step
        for x in kernel.operands
        if x.written and not x.stride and kernel.turns > 1
        for step in steps
        if step.outputs[0].buffer is source.places[x.storage][0]
    }
    # Only floats have a native routine to combine them.
    divisible = all(step.outputs[0].dtype.kind == "f" for step in totals.values())
    cuts = _cuts(kernel, cost) if divisible else [slice(0, kernel.turns)]
    parts = {
        x.storage: fresh((len(cuts), x.high - x.low), _BYTE)
        for x in kernel.operands
        if x.storage in totals and len(cuts) > 1
    }

    def view(x: Operand, number: int, cut: slice) -> View:
        if x.storage in parts:
            return parts[x.storage].indexed((number,))
        buffer, start = source.places[x.storage]
        shape = cut.stop - cut.start, x.high - x.low
        return View(buffer, start + x.low + cut.start * x.stride, shape, (x.stride, 1), _BYTE)

    tiles = []
    for number, cut in enumerate(cuts):
        views = [(x, view(x, number, cut)) for x in kernel.operands]
        inputs = [v for x, v in views if not x.written]
        outputs = [v for x, v in views if x.written]
        workspace = [fresh((kernel.workspace_bytes,), _BYTE)] if kernel.workspace_bytes else []
        # Listed as inputs too, so that the kernel runs after those who wrote there before.
        again = [v for v in outputs if v.buffer in earlier]
        count = cut.stop - cut.start
        share = cost * count / kernel.turns
        code = Generated(name, kernel.address, count, cut.start, share, len(again), unbounded)
        tile = (number, len(cuts)) if len(cuts) > 1 else None
        tiles.append(Instruction(code, (*again, *inputs), (*outputs, *workspace), tile))
    for x in kernel.operands:
        if x.storage in parts:
            (out,), part = totals[x.storage].outputs, parts[x.storage]
            start = out.offset - source.places[x.storage][1] - x.low
            across = View(
                part.buffer,
                start,
                (*out.shape, len(cuts)),
                (*out.strides, part.strides[0]),
                out.dtype,
            )
            tiles.append(Instruction(_combiner(source, x.storage), (across,), (out,)))
    return tiles


def _combiner(source: _Source, storage: Storage) -> Routine:
    (reduction,) = [
        item.form
        for item in source.items
        if isinstance(item, Statement) and item.outputs[0].memory == storage
    ]
    assert isinstance(reduction, Reduction)
    return reduction.routine


def _cuts(kernel: Kernel, cost: float) -> list[slice]:
    """As the tiles of other instructions, so that a block of rows can stay with one core."""
    moved = max([min(abs(x.stride), x.high - x.low) for x in kernel.operands], default=0)
    wanted = max(moved * kernel.turns / _TILE_BYTES, cost / _TILE_NS, 1)
    count = 1 << int(min(wanted, MAX_TILES, kernel.turns // kernel.lanes)).bit_length() - 1
    cuts = even_slices(kernel.turns, count, kernel.lanes)
    if cuts[-1].stop - cuts[-1].start < kernel.lanes:
        cuts[-2:] = [slice(cuts[-2].start, kernel.turns)]
    return cuts
