"""A call's Graphs and plans, as text for people."""

import textwrap
from collections.abc import Callable, Iterable, Iterator

from parallel_ad.compiler.buffers.plan import Plan
from parallel_ad.compiler.following.stretches import compiled_alone
from parallel_ad.compiler.graph_passes import optimized
from parallel_ad.compiler.plans import CompiledGraph
from parallel_ad.compiler.replaying.journal import Journal
from parallel_ad.ir.printing import show


def list_graphs(journal: Journal) -> str:
    def both(plan: CompiledGraph) -> list[str]:
        graph = plan.graph
        return [show(graph, "recorded"), show(optimized(graph), "optimised")] if graph.steps else []

    return _with_effects(journal, both)


def list_plans(journal: Journal) -> str:
    return _with_effects(
        journal, lambda x: _list_plan(x.stage.plan, "segment") if x.stage.plan else []
    )


def _with_effects(journal: Journal, describe: Callable[[CompiledGraph], Iterable[str]]) -> str:
    lines: list[str] = []
    for segment in journal.segments():
        if segment.plan is not None:
            lines += describe(segment.plan)
        if segment.effect is not None:
            action = getattr(segment.effect.action, "func", segment.effect.action)
            lines.append(f"effect: {getattr(action, '__qualname__', type(action).__name__)}")
    if journal.ending is not None:
        lines += describe(compiled_alone(journal.ending.graph))
    return "\n".join(lines)


def _list_plan(plan: Plan, title: str) -> Iterator[str]:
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
                yield textwrap.indent("\n".join(_list_plan(part, name)), "      ")
