"""Makes one loop of two that carry the same values, as a loop and its derivative's do.

h, ys = scan(f, h0)                     h, ys, saved = scan(f and g, h0)
_, saved = scan(f and g, h0)     =>

Two branches on one predicate become one too, so that an array which both change is changed once.
"""

from collections.abc import Hashable

import numpy as np

from parallel_ad.compiler.passes.loop_parts import Carried, LoopParts
from parallel_ad.ir.graph import Graph, Literal, Step, Var
from parallel_ad.ir.simplify import identity, merge_common_work
from parallel_ad.ops.indexing import Assign
from parallel_ad.transforms.cond import Cond
from parallel_ad.transforms.scan import Scan
from parallel_ad.transforms.while_loop import While


def fuse_loops(graph: Graph) -> Graph:
    steps: list[Step] = []
    replaced: dict[Var, Var] = {}
    earlier: dict[Hashable, Step] = {}  # By each value that a carry starts with.
    for step in graph.steps:
        steps.append(step := step.reading(replaced))
        if step.kind not in (Scan, While, Cond):
            continue
        for first in {id(x): x for key in _starts(step) if (x := earlier.get(key))}.values():
            place = next((k for k in reversed(range(len(steps))) if steps[k] is first), None)
            between = [] if place is None else steps[place + 1 : -1]
            later = Graph((), between, ()).depending_on(first.outputs)
            if (
                place is not None
                and later.isdisjoint(step.inputs)
                and (fused := (_fused_branches if step.kind is Cond else _fused)(first, step))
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
    if step.kind is Cond:
        return [identity(step.inputs[0])] * any(x.kind is Assign for x in step.all_steps())
    order = [step.settings.get(name) for name in ("length", "reverse", "max_steps")]
    return [(*order, _first_value(carry)) for carry in LoopParts(step).carries]


def _first_value(carry: Carried) -> Hashable:
    """A loop starts alike from a Python number and from the array of one."""
    init = carry.init
    return identity(
        Literal(np.asarray(init.value)) if isinstance(init, Literal) and not init.ndim else init
    )


def _fused_branches(first: Step, second: Step) -> tuple[Step, dict[Var, Var]]:
    outer = list(dict.fromkeys([*first.inputs[1:], *second.inputs[1:]]))
    inner, branches = {x: x.twin() for x in outer}, {}
    for name in first.settings:
        steps, outputs = list[Step](), list[Var]()
        for step in first, second:
            outputs += step.settings[name].inlined([inner[x] for x in step.inputs[1:]], steps)
        branches[name] = _merged(Graph(list(inner.values()), steps, outputs))
    results = (*first.outputs, *second.outputs)
    kept: dict[Hashable, Var] = {}
    values = zip(*(map(identity, x.outputs) for x in branches.values()), strict=True)
    same = {y: kept.setdefault(key, y) for y, key in zip(results, values, strict=True)}
    step = Step(Cond, branches, (first.inputs[0], *outer), results)
    return step, {old: new for old, new in same.items() if old is not new}


def _merged(graph: Graph) -> Graph:
    """The work of two Graphs side by side, with what they have in common done once."""
    return merge_common_work(fuse_loops(merge_common_work(graph)))


def _fused(first: Step, second: Step) -> tuple[Step, dict[Var, Var]] | None:
    """The one loop, and the results that are the same as others. None if they share no carry."""
    loops = LoopParts(first), LoopParts(second)
    carries = [*loops[0].carries, *loops[1].carries]
    count = len(loops[0].carries)
    # Carries that start equal are taken to stay equal, until a step is seen to tell them apart.
    classes: list[Hashable] = list(map(_first_value, carries))
    while not set(classes[:count]).isdisjoint(classes[count:]):
        fused, news = _joined(first, loops, classes)
        finer: list[Hashable] = list(zip(classes, map(identity, news), strict=True))
        if len(set(finer)) == len(set(classes)):
            if first.kind is While and classes[0] != classes[count]:
                return None  # They may take different numbers of steps.
            kept = dict(zip(classes[::-1], fused.carries[::-1], strict=True))
            same = {x.final: kept[key].final for key, x in zip(classes, carries, strict=True)}
            same |= {second.outputs[-1]: first.outputs[-1]} if first.kind is While else {}
            fused.carries = [kept[key] for key in dict.fromkeys(classes)]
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
    body = _merged(Graph((), steps, [*news, *ys]))
    news, ys = list(body.outputs[: len(news)]), list(body.outputs[len(news) :])
    fused.steps = list(body.steps)
    fused.carries = [x._replace(new=new) for x, new in zip(fused.carries, news, strict=True)]
    fused.ys = list(zip(ys, [stack for loop in loops for _, stack in loop.ys], strict=True))
    return fused, news
