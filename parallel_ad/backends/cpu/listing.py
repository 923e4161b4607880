"""A Plan as text for people."""

import textwrap
from collections.abc import Iterator

from parallel_ad.backends.cpu.plan import Plan


def list_plan(plan: Plan, title: str) -> Iterator[str]:
    urgency = max([task.urgency for task in plan.tasks], default=0.0)
    yield (
        f"{title}: {sum(len(task.instructions) for task in plan.tasks)} instructions in "
        f"{len(plan.tasks)} tasks, {'in parallel' if plan.schedule.parallel else 'on one thread'}; "
        f"estimated work {sum(task.cost for task in plan.tasks) / 1000:.0f} us, critical path "
        f"{urgency / 1000:.0f} us; arena {plan.memory.arena_bytes / 1024:.0f} KiB, "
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
        if (control := task.control) is not None:
            titles = ("if true", "if false") if control.branches else ("body", "then in place")
            for part, name in zip(control.parts, titles, strict=False):
                yield textwrap.indent("\n".join(list_plan(part, name)), "      ")
