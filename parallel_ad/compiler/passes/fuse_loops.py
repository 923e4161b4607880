"""Makes one loop of two scans that carry the same values, as a scan and its gradient's do.

h, ys = scan(f, h0)                     h, ys, saved = scan(f and g, h0)
_, saved = scan(f and g, h0)     =>
"""

from collections.abc import Hashable

from parallel_ad.compiler.passes.loop_parts import LoopParts
from parallel_ad.ir.graph import Graph, Step, Var
from parallel_ad.ir.simplify import identity, merge_common_work
from parallel_ad.transforms.scan import Scan


def fuse_loops(graph: Graph) -> Graph:
    steps: list[Step] = []
    replaced: dict[Var, Var] = {}
    earlier: dict[Hashable, Step] = {}  # By each value that a carry starts with.
    for step in graph.steps:
        steps.append(step := step.reading(replaced))
        if step.kind is not Scan:
            continue
        for first in {id(x): x for key in _starts(step) if (x := earlier.get(key))}.values():
            place = next((k for k in reversed(range(len(steps))) if steps[k] is first), None)
            between = [] if place is None else steps[place + 1 : -1]
            later = Graph((), between, ()).depending_on(first.outputs)
            if (
                place is not None
                and later.isdisjoint(step.inputs)
                and (fused := _fused(first, step))
            ):
                step, same = fused
                replaced |= same
                before = [x for x in between if later.isdisjoint(x.outputs)]
                after = [x.reading(same) for x in between if not later.isdisjoint(x.outputs)]
                steps[place:] = [*before, step, *after]
                break
        earlier |= dict.fromkeys(_starts(step), step)

    def final(var: Var) -> Var:
        return final(replaced[var]) if var in replaced else var

    replaced = {var: final(var) for var in replaced}
    return Graph(
        graph.inputs, [x.reading(replaced) for x in steps], list(map(final, graph.outputs))
    )


def _starts(step: Step) -> list[Hashable]:
    order = step.settings["length"], step.settings["reverse"]
    return [(*order, identity(carry.init)) for carry in LoopParts(step).carries]


def _fused(first: Step, second: Step) -> tuple[Step, dict[Var, Var]] | None:
    """The one loop, and the results that are the same as others. None if they share no carry."""
    loops = LoopParts(first), LoopParts(second)
    carries = [*loops[0].carries, *loops[1].carries]
    count = len(loops[0].carries)
    # Carries that start equal are taken to stay equal, until a step is seen to tell them apart.
    classes: list[Hashable] = [identity(carry.init) for carry in carries]
    while not set(classes[:count]).isdisjoint(classes[count:]):
        fused, news = _joined(first, loops, classes)
        finer: list[Hashable] = list(zip(classes, map(identity, news), strict=True))
        if len(set(finer)) == len(set(classes)):
            kept = dict(zip(classes[::-1], fused.carries[::-1], strict=True))
            same = {x.final: kept[key].final for key, x in zip(classes, carries, strict=True)}
            fused.carries = list(kept.values())[::-1]
            return fused.joined(), {old: new for old, new in same.items() if old is not new}
        classes = finer
    return None


def _joined(
    first: Step, loops: tuple[LoopParts, LoopParts], classes: list[Hashable]
) -> tuple[LoopParts, list[Var]]:
    """Both bodies on one Var for each class of carries, and each carry's value after a step."""
    fused, remaining = LoopParts(first), iter(classes)
    fused.constants, fused.rows, fused.carries, fused.ys = {}, {}, [], []
    inside: dict[Hashable, Var] = {}
    steps: list[Step] = []
    news, ys = [], []

    def shared(own: dict[Var, Var], role: str, into: dict[Var, Var]) -> list[Var]:
        found = [inside.setdefault((role, identity(x)), var.twin()) for var, x in own.items()]
        into.update(zip(found, own.values(), strict=True))
        return found

    for loop in loops:
        olds = [inside.setdefault(("carry", next(remaining)), x.old.twin()) for x in loop.carries]
        fused.carries += [x._replace(old=old) for x, old in zip(loop.carries, olds, strict=True)]
        constants = shared(loop.constants, "constant", fused.constants)
        outputs = loop.body.inlined(
            [*constants, *olds, *shared(loop.rows, "row", fused.rows)], steps
        )
        news += outputs[: len(olds)]
        ys += outputs[len(olds) :]
    body = merge_common_work(Graph((), steps, [*news, *ys]))
    news, ys = list(body.outputs[: len(news)]), list(body.outputs[len(news) :])
    fused.steps = list(body.steps)
    fused.carries = [x._replace(new=new) for x, new in zip(fused.carries, news, strict=True)]
    fused.ys = list(zip(ys, [stack for loop in loops for _, stack in loop.ys], strict=True))
    return fused, news
