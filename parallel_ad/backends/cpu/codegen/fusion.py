"""Replaces groups of instructions by generated kernels, where that should repay compiling them.

a = exp(x)
b = a * y       =>      s = fused(exp, multiply, row_sum)(x, y)
s = sum(b)

The choice depends on the program alone, so a function gives the same bits at every call.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from parallel_ad.backends.cpu.codegen.estimates import KERNEL_NS, READING_NS, compile_time, saving
from parallel_ad.backends.cpu.codegen.expansions import repeat_expansions
from parallel_ad.backends.cpu.codegen.groups import MOST_MEMBERS, Unit, grouped, touched_only_by
from parallel_ad.backends.cpu.codegen.launches import (
    Source,
    launches,
    numbered,
    with_writes_ordered,
)
from parallel_ad.backends.cpu.codegen.machine import UnavailableError, is_available
from parallel_ad.backends.cpu.codegen.nests import unit_of
from parallel_ad.backends.cpu.codegen.reading import Reader, with_addends_apart
from parallel_ad.backends.cpu.codegen.repeats import fuse_repeats
from parallel_ad.backends.cpu.codegen.statements import Item
from parallel_ad.backends.cpu.codegen.windows import read_through_windows
from parallel_ad.backends.cpu.instructions.costs import cost_of
from parallel_ad.backends.cpu.instructions.inner_loops import loop_of
from parallel_ad.backends.cpu.instructions.program import (
    Control,
    Generated,
    Instruction,
    PaddedCopy,
    Program,
)
from parallel_ad.backends.cpu.instructions.views import Buffer
from parallel_ad.backends.cpu.passes.dead_code import drop_dead_code

#: A kernel is compiled if this many calls of the function would repay that.
REPAYING_CALLS = 2000.0
# Shorter groups that follow each other make one kernel.
_SHORT_NS = 2_000.0
_SLOW_IN_NUMPY = (np.logaddexp, np.tanh)


class _Candidate(NamedTuple):
    """Instructions that may become one kernel, by their numbers."""

    members: list[int]
    one_loop: bool


def generate_kernels(program: Program, repeats: int, fine: bool) -> Program:
    """`repeats` is how often a call runs the program. With `fine`, its tiles are small."""
    runs = repeats * REPAYING_CALLS
    if not is_available() or (saved := saving(program) * runs) < KERNEL_NS:
        return program
    try:
        rewritten = fuse_repeats(program, runs)
        if rewritten is not program:
            rewritten, saved = with_writes_ordered(rewritten), saving(rewritten) * runs
        if saved >= KERNEL_NS + READING_NS * len(rewritten):
            rewritten = read_through_windows(with_addends_apart(rewritten), repeats)
            rewritten = _fuse_groups(repeat_expansions(drop_dead_code(rewritten)), runs, fine)
    except UnavailableError:
        return program
    changed = any(type(step.routine) is Generated for step in rewritten)
    return with_writes_ordered(rewritten) if changed else program


def _fuse_groups(program: Program, runs: float, fine: bool) -> Program:
    items = list(map(Reader().item, program))
    pairs = list(zip(program, items, strict=True))
    units = [_opaque(step) if item is None else unit_of(item) for step, item in pairs]
    touches = [{*unit.reads, *unit.writes} for unit in units]
    everyone = Counter(itertools.chain(*touches))
    stored = {x.buffer for step, item in pairs if item is None for x in step.operands}
    internal = {x for x in everyone if isinstance(x, Buffer) and not x.external}

    def steps_of(part: _Candidate) -> Program:
        return [program[k] for k in part.members]

    def source_of(part: _Candidate) -> Source | None:
        members = part.members
        if items[members[0]] is None or (len(members) == 1 and not _gains_alone(*steps_of(part))):
            return None
        own = touched_only_by([m for k in members for m in touches[k]], everyone) & internal
        return numbered([x for k in members if (x := items[k])], own)

    def generated(part: _Candidate, source: Source | None) -> Program:
        """One kernel, or several where one would have too many operands."""
        steps, half = steps_of(part), len(part.members) // 2
        if (
            source is not None
            and (calls := launches(source, steps, part.one_loop, fine)) is not None
        ):
            return calls
        if source is None or not half:
            return steps
        halves = [_Candidate(x, part.one_loop) for x in (part.members[:half], part.members[half:])]
        return [step for x in halves for step in generated(x, source_of(x))]

    found = [(x, source_of(x)) for x in _candidates(program, items, units, internal - stored)]
    savings: defaultdict[tuple[Item, ...], float] = defaultdict(float)
    for part, source in found:
        if source is not None:
            needed = any(type(step.routine) is PaddedCopy for step in steps_of(part))
            savings[source.items] += np.inf if needed else saving(steps_of(part))
    rewritten: Program = []
    for part, source in found:
        repaid = source is not None and savings[source.items] * runs >= compile_time(source.items)
        rewritten += generated(part, source if repaid else None)
    return rewritten


def _opaque(step: Instruction) -> Unit:
    return Unit([x.buffer for x in step.inputs], [x.buffer for x in step.outputs], None)


def _gains_alone(step: Instruction) -> bool:
    """Whether one instruction is worth a kernel: a loop, a slow routine, or many tiny matrices."""
    if isinstance(step.routine, Control | PaddedCopy) or loop_of(step) is None:
        return True
    out, count = step.outputs[0], step.loop_axes
    batched = np.prod(out.shape[:count]) >= 8 and len(out.shape) - count == 2
    return bool(batched and np.prod(out.shape[count:]) <= 64) or step.routine in _SLOW_IN_NUMPY


def _candidates(
    program: Program, items: Sequence[Item | None], units: Sequence[Unit], temporaries: set[Buffer]
) -> Iterator[_Candidate]:
    run: list[int] = []
    for group in grouped(units, temporaries):
        members = group.members
        short = sum(cost_of(program[k]) for k in members) < _SHORT_NS
        if run and not (short and items[members[0]] is not None and len(run) < MOST_MEMBERS):
            yield _Candidate(run, one_loop=False)
            run = []
        if short and items[members[0]] is not None:
            run += members
        else:
            yield _Candidate(members, one_loop=bool(group.axes))
    if run:
        yield _Candidate(run, one_loop=False)
