"""Gives every internal buffer an address, reusing memory so that the working set stays in cache.

A buffer that one native task uses alone lives in the running thread's scratch memory. The others
live in the call's arena, where one may take the place of another only if every task that uses the
old one is sure to finish before any task that writes the new one starts.
"""

from dataclasses import dataclass, field

from parallel_ad.compiler.buffers.schedule import Task
from parallel_ad.compiler.buffers.views import Buffer

SCRATCH, ARENA = 0, 1
_ALIGNMENT = 64
_LARGEST_IN_SCRATCH = 2 << 20  # A thread keeps its scratch memory.
_CANDIDATES = 12


@dataclass
class MemoryPlan:
    #: SCRATCH or ARENA, and the offset there.
    places: dict[Buffer, tuple[int, int]] = field(default_factory=dict)
    scratch_bytes: int = 0
    arena_bytes: int = 0


def _rounded(buffer: Buffer) -> int:
    return -(-buffer.nbytes // _ALIGNMENT) * _ALIGNMENT


def plan_memory(tasks: list[Task], use_scratch: bool) -> MemoryPlan:
    users: dict[Buffer, list[Task]] = {}
    last_use: dict[Buffer, object] = {}
    for task in tasks:
        for step in task.instructions:
            for view in step.operands:
                if not (buffer := view.buffer).external:
                    last_use[buffer] = step
                    if (known := users.get(buffer)) is None:
                        users[buffer] = [task]
                    elif known[-1] is not task:
                        known.append(task)

    plan = MemoryPlan()
    free_in_arena: dict[int, list[tuple[int, list[Task]]]] = {}

    def arena_offset(buffer: Buffer) -> int:
        free = free_in_arena.get(size := _rounded(buffer), [])
        newest = range(len(free) - 1, max(len(free) - 1 - _CANDIDATES, 0), -1)
        for index in (*newest, 0) if free else ():
            offset, earlier = free[index]
            if len(earlier) * len(users[buffer]) <= 1024 and all(
                later is task or later.follows(task) for later in users[buffer] for task in earlier
            ):
                del free[index]
                return offset
        plan.arena_bytes += size
        return plan.arena_bytes - size

    for task in tasks:
        free_in_scratch: dict[int, list[int]] = {}
        top, local = 0, use_scratch and not task.alone
        for step in task.instructions:
            buffers = dict.fromkeys([view.buffer for view in step.operands if view.buffer in users])
            for buffer in buffers:
                if buffer in plan.places:
                    continue
                size = _rounded(buffer)
                if not (local and len(users[buffer]) == 1 and size <= _LARGEST_IN_SCRATCH):
                    plan.places[buffer] = ARENA, arena_offset(buffer)
                elif free := free_in_scratch.get(size):
                    plan.places[buffer] = SCRATCH, free.pop()
                else:
                    plan.places[buffer], top = (SCRATCH, top), top + size
            for buffer in buffers:
                if last_use[buffer] is step:
                    base, offset = plan.places[buffer]
                    if base == SCRATCH:
                        free_in_scratch.setdefault(_rounded(buffer), []).append(offset)
                    else:
                        entry = offset, users[buffer]
                        free_in_arena.setdefault(_rounded(buffer), []).append(entry)
        plan.scratch_bytes = max(plan.scratch_bytes, top)
    return plan
