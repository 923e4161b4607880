"""Shares one kernel among the iterations of an unrolled Python loop over small arrays.

a = w * x0;  x1 = tanh(a)               x1 = fused(multiply, tanh)(w, x0)
b = w * x1;  x2 = tanh(b)       =>      x2 = fused(multiply, tanh)(w, x1)

Searching all of it for groups would cost more than it saves, so only one iteration is read.
"""

import itertools
from collections import Counter
from collections.abc import Hashable, Iterator

import numpy as np

from parallel_ad.arrays import Array
from parallel_ad.backends.cpu.codegen.estimates import compile_time, saving
from parallel_ad.backends.cpu.codegen.groups import touched_only_by
from parallel_ad.backends.cpu.codegen.launches import launches, numbered
from parallel_ad.backends.cpu.codegen.reading import Reader, with_addends_apart
from parallel_ad.backends.cpu.instructions.constants import Constants
from parallel_ad.backends.cpu.instructions.costs import cost_of
from parallel_ad.backends.cpu.instructions.program import Instruction, Program
from parallel_ad.backends.cpu.instructions.views import Buffer, View

_SHORTEST_ITERATION, _LONGEST_ITERATION, _FEWEST_ITERATIONS = 8, 400, 12
_SMALL_NS = 200.0
# Below this share of the program's estimated time, LLVM is not worth loading.
_LEAST_SHARE = 0.2


def fuse_repeats(program: Program, runs: float) -> Program:
    if len(program) < _SHORTEST_ITERATION * _FEWEST_ITERATIONS:
        return program
    numbers: dict[Hashable, int] = {}
    kinds = [
        numbers.setdefault((x.routine, *[view[2:] for view in x.operands]), len(numbers))
        for x in program
    ]
    examples = dict(zip(kinds, program, strict=True))
    small = {kind: _is_small(step) for kind, step in examples.items()}
    stretches = [
        range(run[0], run[-1] + 1)
        for iteration in _iterations(np.array(kinds))
        for fits, numbers_in_run in itertools.groupby(iteration, lambda k: small[kinds[k]])
        if fits and len(run := list(numbers_in_run)) > 1
    ]
    costs = np.array([cost_of(step) for step in examples.values()])[kinds]
    if sum(costs[x.start : x.stop].sum() for x in stretches) < _LEAST_SHARE * costs.sum():
        return program
    uses = Counter([x.buffer for step in program for x in step.operands])
    alike: dict[Hashable, list[tuple[range, dict[Buffer, int]]]] = {}
    for stretch in stretches:
        pattern, starts = _pattern(program[stretch.start : stretch.stop], uses)
        key = tuple(kinds[stretch.start : stretch.stop]), pattern
        alike.setdefault(key, []).append((stretch, starts))

    replaced: dict[int, tuple[int, Program]] = {}
    for same in alike.values():
        (first, starts), *_ = same
        steps = program[first.start : first.stop]
        if (calls := _calls(steps, uses, runs * len(same))) is not None:
            for stretch, own in same:
                moves = dict(zip(starts, own, strict=True))
                shifts = {old: own[new] - starts[old] for old, new in moves.items()}
                moved = [call.on(_moved(x, moves, shifts) for x in call.operands) for call in calls]
                replaced[stretch.start] = stretch.stop, moved
    rewritten, at = list[Instruction](), 0
    while replaced and at < len(program):
        at, steps = replaced.get(at) or (at + 1, [program[at]])
        rewritten += steps
    return rewritten or program


def _is_small(step: Instruction) -> bool:
    if step.stands_alone or cost_of(step) > _SMALL_NS:
        return False
    return None not in map(Reader().item, with_addends_apart([step]))


def _iterations(kinds: Array) -> Iterator[range]:
    """Each repetition of a sequence of instruction kinds that repeats many times in a row."""
    free = np.ones(len(kinds), bool)
    longest = min(_LONGEST_ITERATION, len(kinds) // _FEWEST_ITERATIONS)
    for length in range(_SHORTEST_ITERATION, longest + 1):
        again = (kinds[length:] == kinds[:-length]) & free[length:] & free[:-length]
        edges = np.flatnonzero(np.diff(again, prepend=False, append=False)).reshape(-1, 2)
        long_enough = edges[:, 1] - edges[:, 0] >= length * (_FEWEST_ITERATIONS - 1)
        for start, stop in edges[long_enough].tolist():
            for first in range(start, stop + 1, length):
                if free[first : first + length].all():
                    free[first : first + length] = False
                    yield range(first, first + length)


def _own(steps: Program, uses: Counter[Buffer]) -> set[Buffer]:
    touches = [x.buffer for step in steps for x in step.operands]
    return {buffer for buffer in touched_only_by(touches, uses) if not buffer.external}


def _pattern(steps: Program, uses: Counter[Buffer]) -> tuple[Hashable, dict[Buffer, int]]:
    """How the operands relate to each other, and where each buffer is first touched."""
    starts: dict[Buffer, int] = {}
    names: dict[Buffer, int] = {}
    places = []
    for step in steps:
        for buffer, offset, shape, strides, _ in step.operands:
            if uniform := type(buffer) is Constants and not any(strides):
                places.append((-1, offset))  # The code may hold its value.
            if not uniform or (shape and step.routine.signature):
                name = names.setdefault(buffer, len(names))
                places.append((name, offset - starts.setdefault(buffer, offset)))
    own = _own(steps, uses)
    return (*places, *[buffer in own for buffer in starts]), starts


def _calls(steps: Program, uses: Counter[Buffer], runs: float) -> Program | None:
    apart = with_addends_apart(steps)
    items = [item for item in map(Reader().item, apart) if item is not None]
    if len(items) < len(apart) or saving(steps) * runs < compile_time(items):
        return None
    between = {step.outputs[0].buffer for step in apart} - set(uses)
    source = numbered(items, _own(steps, uses) | between)
    return launches(source, apart, one_loop=False, fine=False)


def _moved(x: View, moves: dict[Buffer, Buffer], shifts: dict[Buffer, int]) -> View:
    # A buffer that is not among the moves is the kernel's workspace.
    buffer = moves.get(x.buffer) or Buffer(x.buffer.nbytes)
    return View(buffer, x.offset + shifts.get(x.buffer, 0), x.shape, x.strides, x.dtype)
