"""Computes before a scan, for all its steps at once, costly work that no step has to wait for.

scan: z = normal(fold_in(key, i))           zs = normal(fold_in(key, arange(n)))
      x = f(x) + z                  =>      scan: x = f(x) + zs[i]

A step that has only a few numbers cannot fill a vector, or use a second core. All steps can.
"""

import numpy as np

from parallel_ad.compiler.passes.loop_parts import Carried, LoopParts
from parallel_ad.compiler.passes.markers import drop_markers
from parallel_ad.core.tensor import Value
from parallel_ad.ir.fallible import may_raise
from parallel_ad.ir.graph import Graph, Literal, Step, Var, leading_to
from parallel_ad.ops.activations import Tanh
from parallel_ad.ops.arithmetic import Add
from parallel_ad.ops.exponential import Exp, Expm1, Log, Log1p, LogAddExp
from parallel_ad.ops.random import RandomBits
from parallel_ad.ops.trigonometric import Cos, Sin, Tan
from parallel_ad.transforms.batching import as_batch, replay_batched
from parallel_ad.transforms.pullbacks import derive
from parallel_ad.transforms.scan import Scan

_COSTLY = (RandomBits, Exp, Expm1, Log, Log1p, LogAddExp, Sin, Cos, Tan, Tanh)
_FEWEST_STEPS, _MOST_ELEMENTS = 256, 7
# The results of more steps would no longer be read from the cache.
_MOST_STACKED_BYTES = 1 << 25


def lift_costly_work(graph: Graph) -> Graph:
    steps: list[Step] = []
    for step in graph.steps:
        is_long = step.kind is Scan and step.settings["length"] >= _FEWEST_STEPS
        steps += _lifted(step) if is_long else [step]
    return Graph(graph.inputs, steps, graph.outputs)


def _lifted(step: Step) -> list[Step]:
    loop = LoopParts(step)
    makers = loop.body.makers()
    counters = {x.old: (x.init, n) for x in loop.carries if (n := _increment(x, makers))}
    free, costly, work = {*loop.constants, *loop.rows, *counters}, set[Var](), list[Step]()
    for inner in loop.steps:
        is_free = all(x in free or type(x) is Literal for x in inner.inputs)
        if is_free and hasattr(inner.kind, "batch") and not (inner.graphs() or may_raise(inner)):
            work.append(inner)
            free.update(inner.outputs)
            is_narrow = issubclass(inner.kind, _COSTLY) and inner.outputs[0].size <= _MOST_ELEMENTS
            if is_narrow or not costly.isdisjoint(inner.inputs):
                costly.update(inner.outputs)
    staying = [x for x in loop.steps if costly.isdisjoint(x.outputs)]
    read = Graph((), staying, loop.body.outputs).read()
    results = [y for x in work for y in x.outputs if y in costly and y in read]
    work = leading_to(results, work)
    needed = [
        x for x in (*loop.constants, *loop.rows, *counters) if x in Graph((), work, ()).read()
    ]
    widest = max([y.nbytes for x in work for y in x.outputs], default=0)
    stacked_bytes = loop.length * max(widest, sum(y.nbytes for y in results))
    if not results or stacked_bytes > _MOST_STACKED_BYTES:
        return [step]
    order = np.arange(loop.length)[:: -1 if step.settings["reverse"] else 1]
    for_one = Graph(needed, work, results)

    def for_all(*given: Value) -> list[Value]:
        values = [
            x + (order * counters[var][1]).astype(var.dtype) if var in counters else x
            for var, x in zip(needed, given, strict=True)
        ]
        found = replay_batched(for_one, values)
        return [as_batch(y, var, loop.length) for y, var in zip(found, results, strict=True)]

    outside = [counters[x][0] if x in counters else (loop.constants | loop.rows)[x] for x in needed]
    before: list[Step] = []
    stacks = drop_markers(derive(for_all, outside, varied=False)[0]).inlined(outside, before)
    loop.rows.update(zip(results, stacks, strict=True))
    loop.steps = staying
    return [*before, loop.joined()]


def _increment(carry: Carried, makers: dict[Var, Step]) -> int:
    """What each step adds to an integer that only counts, or else 0."""
    step = makers.get(carry.new)
    if step is None or step.kind is not Add or carry.old.shape or carry.old.dtype.kind != "i":
        return 0
    old, change = step.inputs
    return int(change.value) if old is carry.old and isinstance(change, Literal) else 0
