"""A call's Graphs and plans, as text for people."""

from collections.abc import Callable, Iterable

from parallel_ad.compiler.following.journal import Journal
from parallel_ad.compiler.following.stretches import compiled_alone
from parallel_ad.compiler.passes import optimized
from parallel_ad.compiler.programs.plans import CompiledGraph
from parallel_ad.ir.printing import show


def list_graphs(journal: Journal) -> str:
    def both(plan: CompiledGraph) -> list[str]:
        graph = plan.graph
        return [show(graph, "recorded"), show(optimized(graph), "optimised")] if graph.steps else []

    return _with_effects(journal, both)


def list_plans(journal: Journal) -> str:
    return _with_effects(journal, lambda plan: plan.executable.listing())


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
