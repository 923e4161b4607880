"""A trace's plan, as text for people."""

from collections.abc import Iterator

from parallel_ad.compiler.buffers.plan import Plan
from parallel_ad.compiler.trace import Trace


def list_trace(trace: Trace) -> str:
    lines: list[str] = []
    for segment in trace.segments:
        if segment.plan is not None:
            lines += _list_plan(segment.plan)
        if segment.effect is not None:
            action = getattr(segment.effect.action, "func", segment.effect.action)
            lines.append(f"effect: {getattr(action, '__qualname__', type(action).__name__)}")
    return "\n".join(lines)


def _list_plan(plan: Plan) -> Iterator[str]:
    yield (
        f"segment: {sum(len(task.instructions) for task in plan.tasks)} instructions in "
        f"{len(plan.tasks)} tasks, {'in parallel' if plan.schedule.parallel else 'on one thread'}; "
        f"estimated work {sum(task.cost for task in plan.tasks) / 1000:.0f} us, critical path "
        f"{plan.tasks[0].urgency / 1000:.0f} us; arena {plan.memory.arena_bytes / 1024:.0f} KiB, "
        f"scratch {plan.memory.scratch_bytes / 1024:.0f} KiB a thread"
    )
    for task in plan.tasks:
        after = ", ".join(map(str, sorted(needed.number for needed in task.needs)))
        yield (
            f"  task {task.number}: {task.cost / 1000:.1f} us"
            + (", in Python" if task.in_python else "")
            + (f", after {after}" if after else "")
        )
        yield from (f"    {step}" for step in task.instructions)
