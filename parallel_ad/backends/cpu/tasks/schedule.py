"""Groups instructions into tasks, and orders the tasks by how urgent they are.

A task should be long enough to repay scheduling it, and should keep a chain on the core that has
its data. But it must not hold up other work. None of this changes a bit of any result.
"""

import heapq
import itertools
from collections import Counter
from dataclasses import dataclass, field

from parallel_ad.backends.cpu.instructions.costs import cost_of, pieces_worth
from parallel_ad.backends.cpu.instructions.program import (
    Control,
    Instruction,
    Program,
    overwritten_in,
    writers_of,
)
from parallel_ad.backends.cpu.instructions.views import Buffer
from parallel_ad.runtime.engine import MAX_WORKERS
from parallel_ad.runtime.tiles import PIECE_NS

_GRAIN_NS = 3_000.0
#: About what it costs for a result to reach another core.
HANDOVER_NS = 1_500.0
_MIN_PARALLEL_NS = 60_000.0
_MIN_NESTED_NS = 20_000.0  # Within a loop, the helpers are awake already.
_MIN_PARALLELISM, _MIN_NESTED_PARALLELISM = 1.5, 1.25
_LONGEST_TASK_NS = 2_000_000.0  # Ctrl-C is noticed between tasks.
# Bounds that keep planning linear: how many tasks back we know ancestors, and how many writers
# of one buffer we tell apart.
_WINDOW = (1 << 4096) - 1
_MAX_WRITERS = 256


@dataclass(eq=False)
class Task:
    number: int
    #: Whether it is one instruction that takes no others: a Python call, or a control.
    alone: bool
    instructions: list[Instruction] = field(default_factory=list)
    needs: set["Task"] = field(default_factory=set)
    #: The numbers of the tasks that need this one.
    successors: list[int] = field(default_factory=list)
    cost: float = 0.0
    #: The longest chain of work from this task's start to the end of the program.
    urgency: float = 0.0
    #: Bit k is set if the task k places before this one is known to finish before it starts.
    ancestors: int = 0
    #: About how many tasks can run beside it, itself included. Its kernels share the other workers.
    breadth: int = 1
    #: Its buffers that lie in the running thread's scratch memory.
    private: set[Buffer] = field(default_factory=set)

    @property
    def bytes_moved(self) -> int:
        """What it reads and writes outside its scratch memory, each part of an array once."""
        if (control := self.control) is not None:
            each = [sum(task.bytes_moved for task in part.tasks) for part in control.parts]
            return max(each) if control.branches else sum(each) * control.expected_steps
        moved: Counter[Buffer] = Counter()
        for view, tile in {(x, step.tile) for step in self.instructions for x in step.operands}:
            low, high = view.extent
            # Generated code gives only the reach of each turn. Where those interleave, so do tiles.
            tiles = tile[1] if tile and view.distinct_bytes > high - low else 1
            moved[view.buffer] += min(view.distinct_bytes, high - low) // tiles
        return sum(min(n, x.nbytes) for x, n in moved.items() if x not in self.private)

    @property
    def control(self) -> Control | None:
        routine = self.instructions[0].routine if self.instructions else None
        return routine if isinstance(routine, Control) else None

    @property
    def in_python(self) -> bool:
        return self.alone and self.control is None

    def follows(self, other: "Task") -> bool:
        distance = self.number - other.number
        return distance > 0 and bool(self.ancestors >> distance & 1)

    def wait_for(self, other: "Task") -> None:
        self.needs.add(other)
        if (distance := self.number - other.number) < _WINDOW.bit_length():
            self.ancestors |= (other.ancestors | 1) << distance & _WINDOW


def schedule(program: Program, alone: list[bool], nested: bool) -> tuple[list[Task], bool]:
    """The tasks, each after all that it needs, and whether they are worth several threads."""
    costs = [cost_of(step) for step in program]
    total = sum(costs)
    # Tiny instructions never repay a second thread, and grouping them would take long.
    shareable = sum(cost for cost in costs if cost >= _GRAIN_NS / 16)
    least = _MIN_NESTED_NS if nested else _MIN_PARALLEL_NS
    if total >= least and 3 * shareable >= total:
        tasks = _by_urgency(_group(program, costs, alone))
        enough = _MIN_NESTED_PARALLELISM if nested else _MIN_PARALLELISM
        if total >= enough * tasks[0].urgency or _overlaps_between_pieces(tasks, least):
            _measure_breadths(tasks)
            return tasks, True
        # The tasks' order keeps blocks of rows in cache, but scatters a chain of small steps.
        if 4 * sum(cost for step, cost in zip(program, costs, strict=True) if step.tile) >= total:
            return tasks, False
    return _one_chain(program, costs, alone), False


def _most_pieces(step: Instruction) -> int:
    by_kernel = getattr(step.routine, "makes_pieces", False)
    return int(cost_of(step) / PIECE_NS) if by_kernel else pieces_worth(step)


def _overlaps_between_pieces(tasks: list[Task], least: float) -> bool:
    """Whether the tasks overlap well once the long instructions take no time, being in pieces."""
    ends: list[float] = []
    total = 0.0
    for task in tasks:
        own = sum(cost_of(step) / max(_most_pieces(step), 1) for step in task.instructions)
        ends.append(own + max([ends[x.number] + HANDOVER_NS for x in task.needs], default=0))
        total += own
    return total >= max(_MIN_PARALLELISM * max(ends), least)


def piece_counts(tasks: list[Task]) -> list[int]:
    """For each instruction that idle workers could share, the most pieces that it would make."""
    steps = [step for task in tasks if task.cost >= PIECE_NS for step in task.instructions]
    return [count for count in map(_most_pieces, steps) if count > 1]


def width_of(tasks: list[Task], parallel: bool, repeats: int) -> int:
    """How many threads the tasks and their pieces can keep busy, or more."""
    counts = piece_counts(tasks)
    pieces = max(counts, default=0) if sum(counts) * PIECE_NS * repeats >= _MIN_PARALLEL_NS else 0
    return min(max(len(tasks) if parallel else 1, pieces), MAX_WORKERS)


def _dependencies(program: Program) -> list[set[int]]:
    writers = writers_of(program)
    pieces: dict[Buffer, list[tuple[int, int, int]]] = {}
    latest: dict[Buffer, int] = {}
    # For each buffer that is overwritten: who has read which bytes, since a writer stood for all.
    reads: dict[Buffer, list[tuple[int, int, int]]] = {x: [] for x in overwritten_in(program)}
    dependencies = []
    for number, step in enumerate(program):
        needs = set()
        for view in step.inputs:
            if view.buffer in pieces:
                low, high = view.extent
                written = pieces[view.buffer]
                needs.update([k for start, end, k in written if start < high > low < end])
            elif view.buffer in latest:
                needs.add(latest[view.buffer])
        for view in step.outputs if reads else ():
            (low, high), earlier = view.extent, reads.get(view.buffer, [])
            in_turns = len(writers[view.buffer]) > _MAX_WRITERS
            needs.update([k for start, end, k in earlier if in_turns or start < high > low < end])
            if in_turns:
                earlier.clear()
        for view in step.inputs if reads else ():
            if view.buffer in reads:
                reads[view.buffer].append((*view.extent, number))
        for view in step.outputs:
            if 1 < len(writers[view.buffer]) <= _MAX_WRITERS:
                pieces.setdefault(view.buffer, []).append((*view.extent, number))
            else:
                # Many writers take turns, so that the last one stands for all.
                if view.buffer in latest:
                    needs.add(latest[view.buffer])
                latest[view.buffer] = number
        dependencies.append(needs)
    return dependencies


def _group(program: Program, costs: list[float], alone: list[bool]) -> list[Task]:
    dependencies = _dependencies(program)
    readers: list[list[int]] = [[] for _ in program]
    urgency = list(costs)
    for number in reversed(range(len(program))):
        for needed in dependencies[number]:
            readers[needed].append(number)
            urgency[needed] = max(urgency[needed], costs[needed] + urgency[number])
    longest = min(max(sum(costs) / 48, 4 * _GRAIN_NS), _LONGEST_TASK_NS)

    tasks: list[Task] = []
    task_of: list[Task] = []
    tile_of: dict[Task, tuple[int, int] | None] = {}
    waiting: dict[Task, list[tuple[float, int]]] = {}  # A heap of the readers outside each task.

    def may_join(task: Task, number: int, needs: set[Task]) -> bool:
        cost, tile = costs[number], program[number].tile
        if task.alone or (task.cost + cost > longest and cost > _GRAIN_NS / 8):
            return False
        later = [other for other in needs if other is not task and not task.follows(other)]
        if tile is not None and tile == tile_of[task]:
            return all(tile_of[other] == tile or other.cost < _GRAIN_NS for other in later)
        if task.cost + cost < _GRAIN_NS and all(other.cost < _GRAIN_NS for other in later):
            return True
        if tile_of[task] is not None and tile is not None:
            return False
        others = waiting[task]
        while others and (
            others[0][1] == number or (others[0][1] < number and task_of[others[0][1]] is task)
        ):
            heapq.heappop(others)
        if later:
            return task.cost < _GRAIN_NS and not others
        return not others or urgency[number] - cost >= -others[0][0] - _GRAIN_NS / 4

    for number, step in enumerate(program):
        needs = {task_of[needed] for needed in dependencies[number]}
        # Joining the newest task that it needs can never make a cycle.
        task = max(needs, key=lambda needed: needed.number, default=None)
        if task is None or alone[number] or not may_join(task, number, needs):
            if task is not None:
                heapq.heappush(waiting[task], (-urgency[number], number))
            tasks.append(task := Task(len(tasks), alone[number]))
            tile_of[task], waiting[task] = step.tile, []
        for other in needs - task.needs - {task}:
            task.wait_for(other)
        task.instructions.append(step)
        task.cost += costs[number]
        task_of.append(task)
        for reader in readers[number]:
            heapq.heappush(waiting[task], (-urgency[reader], reader))
    return tasks


def _by_urgency(tasks: list[Task]) -> list[Task]:
    for task in reversed(tasks):
        task.urgency += task.cost
        for needed in task.needs:
            needed.urgency = max(needed.urgency, task.urgency + HANDOVER_NS)
    ordered = sorted(tasks, key=lambda task: -task.urgency)
    for number, task in enumerate(ordered):
        needs, task.number, task.needs, task.ancestors = task.needs, number, set(), 0
        # Nearest first, so that what it implies need not be waited for again.
        for needed in sorted(needs, key=lambda needed: -needed.number):
            if not task.follows(needed):
                task.wait_for(needed)
                needed.successors.append(number)
    return ordered


def _measure_breadths(tasks: list[Task]) -> None:
    """The mean count of running tasks during each one, if all began as early as they can."""
    ends: list[float] = []
    for task in tasks:
        ends.append(max([ends[x.number] for x in task.needs], default=0.0) + task.cost)
    starts = [end - task.cost for task, end in zip(tasks, ends, strict=True)]
    changes = sorted(itertools.chain(((x, 1) for x in starts), ((x, -1) for x in ends)))
    work_until: dict[float, float] = {}
    work = before = running = 0.0
    for moment, change in changes:
        work_until[moment] = work = work + running * (moment - before)
        before, running = moment, running + change
    for task, start, end in zip(tasks, starts, ends, strict=True):
        if task.cost >= PIECE_NS:
            task.breadth = max(round((work_until[end] - work_until[start]) / task.cost), 1)


def _one_chain(program: Program, costs: list[float], alone: list[bool]) -> list[Task]:
    tasks: list[Task] = []
    for step, cost, single in zip(program, costs, alone, strict=True):
        if single or not tasks or tasks[-1].alone or tasks[-1].cost > _LONGEST_TASK_NS:
            tasks.append(Task(len(tasks), single))
            if len(tasks) > 1:
                tasks[-1].needs.add(tasks[-2])
        tasks[-1].instructions.append(step)
        tasks[-1].cost += cost
    return _by_urgency(tasks)
