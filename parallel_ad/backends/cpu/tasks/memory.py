"""Gives every internal buffer an address, reusing memory so that the working set stays in cache.

A buffer that one native task uses alone lives in the running thread's scratch memory. The others
live in the call's arena.
"""

from dataclasses import dataclass, field

from parallel_ad.backends.cpu.instructions.views import Buffer
from parallel_ad.backends.cpu.tasks.arena import Arena
from parallel_ad.backends.cpu.tasks.schedule import Task

SCRATCH, ARENA = 0, 1
_ALIGNMENT = 64
_LARGEST_IN_SCRATCH = 2 << 20  # A thread keeps its scratch memory.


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
                    if (known := users.setdefault(buffer, [task]))[-1] is not task:
                        known.append(task)

    plan, arena = MemoryPlan(), Arena()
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
                    plan.places[buffer] = ARENA, arena.place(size, users[buffer])
                    continue
                task.private.add(buffer)
                if free := free_in_scratch.get(size):
                    plan.places[buffer] = SCRATCH, free.pop()
                else:
                    plan.places[buffer], top = (SCRATCH, top), top + size
            for buffer in buffers:
                if last_use[buffer] is step:
                    base, offset = plan.places[buffer]
                    if base == SCRATCH:
                        free_in_scratch.setdefault(_rounded(buffer), []).append(offset)
                    else:
                        arena.release(offset, _rounded(buffer), users[buffer])
        plan.scratch_bytes = max(plan.scratch_bytes, top)
    plan.arena_bytes = arena.nbytes
    return plan
