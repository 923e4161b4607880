"""Adds a few values to an array where they belong, without making an array of zeros for them.

s = Scatter(v, i)           =>      y = ScatterAdd(x, v, i)
y = x + s

That is how the gradient of a read reaches the gradient of the array. A loop or a branch that
collects such values from zero starts from `x` instead.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np

from parallel_ad.ir.graph import Graph, Literal, Step, Var, in_dependency_order, leading_to
from parallel_ad.ir.simplify import drop_dead_work
from parallel_ad.ir.versions import adds_to_parts, earlier_version, versions
from parallel_ad.ops.arithmetic import Add
from parallel_ad.ops.indexing import Scatter, ScatterAdd
from parallel_ad.ops.shapes import BroadcastTo, Cast, Copy, Reshape
from parallel_ad.transforms.cond import Cond

# For a smaller array, or for slices that cover more of it, one fused pass over all of it is faster.
_FEWEST_BYTES, _LARGEST_SHARE = 512, 0.25


def add_sparse_sums(graph: Graph) -> Graph:
    if not any(step.kind is Scatter for step in graph.all_steps()):
        return graph
    sums = _Sums(
        Graph(graph.inputs, [x.with_graphs(add_sparse_sums) for x in graph.steps], graph.outputs)
    )
    for step in graph.steps:
        if step.kind is Add and step.outputs[0].nbytes > _FEWEST_BYTES:
            sums.rewrite(step.outputs[0])
    return sums.result(graph.inputs, graph.outputs)


class _Sums:
    """A Graph that is being rewritten. A *sparse* value is zeros plus a few, and has one reader."""

    def __init__(self, graph: Graph) -> None:
        self._steps, self._readers = list(graph.steps), graph.readers()
        self._places = {y: k for k, step in enumerate(graph.steps) for y in step.outputs}

    def result(self, inputs: Sequence[Var], outputs: Sequence[Var]) -> Graph:
        return drop_dead_work(Graph(inputs, in_dependency_order(self._steps), outputs))

    def rewrite(self, total: Var) -> None:
        terms = self._steps[self._places[total]].inputs
        if any((x.shape, x.dtype) != (total.shape, total.dtype) for x in terms):
            return
        for x, term in terms, terms[::-1]:
            # Adding plain zeros stays, since that turns -0.0 into 0.0.
            if not self._is_zeros(term) and self.is_sparse(term, x):
                return self._define(Step(Copy, {}, (self.added(x, term),), (total,)))

    def _define(self, step: Step) -> None:
        if (place := self._places.setdefault(step.outputs[0], len(self._steps))) == len(
            self._steps
        ):
            self._steps.append(step)
        self._steps[place] = step

    def _maker(self, var: Var) -> Step | None:
        return self._steps[self._places[var]] if var in self._places else None

    def _is_zeros(self, var: Var) -> bool:
        while (step := self._maker(var)) and step.kind in (BroadcastTo, Cast):
            var = step.inputs[0]
        return isinstance(var, Literal) and not np.any(var.value)

    def is_sparse(self, var: Var, x: Var | None = None) -> bool:
        """Also whether whatever makes it can wait for `x`."""
        while not self._is_zeros(var):
            if self._readers[var] > 1 or (step := self._maker(var)) is None:
                return False
            if step.kind is Scatter:
                values = step.inputs[: len(step.settings["templates"])]
                is_few = sum(value.size for value in values) <= _LARGEST_SHARE * var.size
                return is_few or len(values) < len(step.inputs)
            if step.graphs() and x is not None:
                before = leading_to([x], in_dependency_order(self._steps))
                if any(other is step for other in before):
                    return False
            if step.kind is Cond and step.outputs.index(var) not in versions(step):
                k = step.outputs.index(var)
                return all(_Sums(branch).is_sparse(branch.outputs[k]) for branch in step.graphs())
            if (earlier := earlier_version(var, step)) is None or not adds_to_parts(step, var):
                return False
            var = earlier
        return True

    def added(self, x: Var, term: Var) -> Var:
        """`x` plus a sparse `term`, whose Steps now make that sum."""
        start, reader = term, None
        while not self._is_zeros(start) and (step := self._maker(start)):
            if (earlier := earlier_version(start, step)) is None:
                break
            reader, start = (step, versions(step).get(step.outputs.index(start), 0)), earlier
        if x.shape != start.shape:
            self._define(Step(Reshape, {"shape": start.shape}, (x,), (x := start.twin(),)))
        if self._is_zeros(start) or (step := self._maker(start)) is None:
            if reader is None:
                return x
            step, k = reader
            self._define(step._replace(inputs=(*step.inputs[:k], x, *step.inputs[k + 1 :])))
        elif step.kind is Scatter:
            settings = {"templates": step.settings["templates"]}
            self._define(Step(ScatterAdd, settings, (x, *step.inputs), step.outputs))
        else:
            into = partial(_with_sum, step.outputs.index(start))
            self._define(step.with_graphs(into)._replace(inputs=(*step.inputs, x)))
        return term


def _with_sum(position: int, branch: Graph) -> Graph:
    """The branch with one more input, to which it adds its sparse output at `position`."""
    sums, outputs = _Sums(branch), list(branch.outputs)
    outputs[position] = sums.added(x := outputs[position].twin(), outputs[position])
    return sums.result([*branch.inputs, x], outputs)
