"""A trace's Graphs and plans, as text for people."""

import textwrap
from collections.abc import Iterable, Iterator

from parallel_ad.compiler.buffers.plan import Plan
from parallel_ad.compiler.segments import optimized_pieces
from parallel_ad.compiler.trace import Trace
from parallel_ad.ir.graph import Graph
from parallel_ad.ir.printing import show


def list_graphs(trace: Trace) -> str:
    def both(before: Graph, after: Graph) -> list[str]:
        return [show(before, "recorded"), show(after, "optimised")] if before.outputs else []

    pairs = zip(trace.pieces, optimized_pieces(trace.pieces), strict=True)
    return _with_effects(trace, [both(before.graph, after.graph) for before, after in pairs])


def list_trace(trace: Trace) -> str:
    plans = [stage.plan for stage in trace.stages()]
    return _with_effects(trace, [_list_plan(plan, "segment") if plan else [] for plan in plans])


def _with_effects(trace: Trace, texts: list[Iterable[str]]) -> str:
    lines: list[str] = []
    for segment, text in zip(trace.segments, texts, strict=True):
        lines += text
        if segment.effect is not None:
            action = getattr(segment.effect.action, "func", segment.effect.action)
            lines.append(f"effect: {getattr(action, '__qualname__', type(action).__name__)}")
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
