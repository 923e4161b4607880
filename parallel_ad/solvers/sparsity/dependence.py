"""Finds the pattern of a Graph's Jacobian, by following its Steps into loops and branches."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np

from parallel_ad.arrays import Array
from parallel_ad.ir.fallible import INDEXING
from parallel_ad.ir.graph import Graph, Literal, Step, Var, chosen, split
from parallel_ad.ir.replay import Detach, replay
from parallel_ad.runtime.signals import raise_if_signalled
from parallel_ad.solvers.sparsity.knowledge import (
    Knowledge,
    Lazy,
    Steadiness,
    Unavailable,
    given,
    unknown,
    values_of,
)
from parallel_ad.solvers.sparsity.links import NOTHING, Links
from parallel_ad.solvers.sparsity.rules import (
    Nodes,
    Site,
    leads_with_its_axes,
    no_derivative,
    rule_for,
)
from parallel_ad.transforms.call import Call
from parallel_ad.transforms.checkpoint import Recompute
from parallel_ad.transforms.cond import Cond
from parallel_ad.transforms.pullbacks import pullback_of
from parallel_ad.transforms.scan import Scan
from parallel_ad.transforms.while_loop import While

# A loop that would take more links than this is worth the powers of its body's pattern.
_MANY_LINKS = 1 << 19


def pattern_of(graph: Graph, knowledge: Knowledge) -> Any:
    """A boolean CSR array, for the Graph's one output and its last input."""
    links, (result,) = Links(), graph.outputs
    unknowns = links.new(graph.inputs[-1].shape)
    inputs = [*[None] * (len(graph.inputs) - 1), unknowns]
    with np.errstate(all="ignore"):
        (nodes,) = _Walk(links, knowledge).outputs(graph, inputs, knowledge.values)
    return links.paths(_or_nothing(nodes, result), unknowns)


def _or_nothing(nodes: Nodes, var: Var) -> Array:
    return np.broadcast_to(NOTHING, var.shape) if nodes is None else nodes


def _joined(parts: Sequence[Nodes]) -> Array:
    return np.concatenate([np.empty(0, np.int32), *(x.ravel() for x in parts if x is not None)])


def _parted(flat: Array, like: Sequence[Nodes]) -> list[Nodes]:
    """The inverse of `_joined`."""
    ends = np.cumsum([0 if x is None else x.size for x in like])
    pairs = zip(like, np.split(flat, ends), strict=False)
    return [None if x is None else part.reshape(x.shape) for x, part in pairs]


class _DiffersByStep(Exception):
    """A rule wants a value that changes from one step of this loop to the next."""

    def __init__(self, loop: Site) -> None:
        self.loop = loop


class _Walk(NamedTuple):
    links: Links
    knowledge: Knowledge
    #: Whether this is the Graph of an operation's rule, which may hold that operation again.
    is_in_rule: bool = False
    may_not_run: bool = False

    def outputs(self, graph: Graph, nodes: Sequence[Nodes], values: dict[Var, Lazy]) -> list[Nodes]:
        def interpret(step: Step, operands: list[Any]) -> Sequence[Any]:
            own = _nodes_among(step.inputs, operands)
            if all(x is None for x in own) or not any(y.is_inexact for y in step.outputs):
                return [None] * len(step.outputs)
            site = Site(step, own, [values[x] for x in step.inputs], self.links, self.knowledge)
            return list(map(_fitted, self._results(site), step.outputs))

        return _nodes_among(graph.outputs, replay(graph, cast(Any, nodes), interpret))

    def through(self, graph: Graph, nodes: Sequence[Nodes], values: Sequence[Lazy]) -> list[Nodes]:
        return self.outputs(graph, nodes, values_of(graph, values))

    def _results(self, site: Site) -> Sequence[Nodes]:
        step = site.step
        try:
            # Not for subclasses, whose derivatives need not be those of their Graphs.
            if nested := _NESTED.get(step.kind):
                return nested(self, site)
            if (rule := rule_for(step.kind)) is None:
                return self._by_its_rule(site)
            if self.is_in_rule and rule is no_derivative:  # A seed may pass where no gradient does.
                if step.kind is not Detach:
                    raise Unavailable
                return site.nodes
            if (nodes := rule(site)) is None or not leads_with_its_axes(rule):
                return [nodes] * len(step.outputs)
            return [nodes[(..., *[None] * (y.ndim - nodes.ndim))] for y in step.outputs]
        except Unavailable:
            return [self.links.union(*map(self.links.reduced, site.nodes))] * len(step.outputs)
        except IndexError:  # With these indices the Step can only be skipped.
            if step.kind in INDEXING and self.may_not_run:
                return [None] * len(step.outputs)
            raise

    def _by_its_rule(self, site: Site) -> Sequence[Nodes]:
        """An input's gradient depends on just those seeds whose results depend on that input."""
        step, links = site.step, self.links
        if self.is_in_rule or step.runs_unused:
            raise Unavailable
        inputs = [x if isinstance(x, Literal) else x.twin() for x in step.inputs]
        is_given = [not isinstance(x, Literal) for x in inputs]
        alone = Graph(chosen(inputs, is_given), [step._replace(inputs=tuple(inputs))], step.outputs)
        nodes, used = chosen(site.nodes, is_given), tuple([y.is_inexact for y in step.outputs])
        try:
            pullback = pullback_of(alone, tuple([x is not None for x in nodes]), used)
        except Exception as error:
            raise_if_signalled(error)
            raise Unavailable from None
        results = [links.new(y.shape) if y.is_inexact else None for y in step.outputs]
        seeds = chosen(results, used)
        values = [*chosen(site.values, is_given), *(unknown() for _ in seeds)]
        links.is_reversed = True
        try:
            walk = self._replace(is_in_rule=True)
            gradients = walk.through(pullback.graph, [*[None] * len(nodes), *seeds], values)
        finally:
            links.is_reversed = False
        for gradient, sources in zip(gradients, chosen(nodes, pullback.reached), strict=True):
            if gradient is not None:
                links.link(gradient, sources)
        return results

    def _call(self, site: Site) -> Sequence[Nodes]:
        count = len((graph := site.step.settings["graph"]).inputs)
        return self.through(graph, site.nodes[:count], site.values[:count])

    def _cond(self, site: Site) -> Sequence[Nodes]:
        graphs, predicate = site.step.graphs(), site.values[0]
        if predicate.steadiness is Steadiness.CONSTANT and predicate.number is None:
            # As in a loop that treats its first step apart.
            graphs = [
                site.step.settings["if_true" if self.knowledge.read(predicate) else "if_false"]
            ]
        walk = self._replace(may_not_run=True)
        results = [walk.through(graph, site.nodes[1:], site.values[1:]) for graph in graphs]
        return [self.links.union(*each) for each in zip(*results, strict=True)]

    def _while(self, site: Site) -> Sequence[Nodes]:
        """Each carry depends on what it starts from and on what a step makes of it."""
        body, links, fixed = site.step.settings["body"], self.links, site.step.settings["constants"]
        carries = [links.new(y.shape) if y.is_inexact else None for y in body.outputs]
        values = [*site.values[:fixed], *(unknown() for _ in carries)]
        walk = self._replace(may_not_run=True)
        results = walk.through(body, [*site.nodes[:fixed], *carries], values)
        for carry, first, later in zip(carries, site.nodes[fixed:], results, strict=True):
            if carry is not None:
                links.link(carry, first)
                links.link(carry, later)
        links.has_cycles = True
        return [*carries, None]

    def _scan(self, site: Site) -> Sequence[Nodes]:
        scan = cast(Scan, site.step.operation())
        if not scan.length:
            return [*scan.parts(site.nodes)[1], *[None] * (len(site.step.outputs) - scan.carries)]
        steadiness = _steadiness_in(scan, site.values)
        try:
            return self._all_steps_alike(site, scan, steadiness)
        except _DiffersByStep as differing:
            if differing.loop is not site:
                raise
        return self._step_by_step(site, scan, steadiness)

    def _all_steps_alike(
        self, site: Site, scan: Scan, steadiness: Sequence[Steadiness]
    ) -> Sequence[Nodes]:
        def differs() -> None:
            raise _DiffersByStep(site)

        body, links, inner = scan.body, self.links, Links()
        constants, firsts, sequences = scan.parts(site.nodes)
        shared = _joined(constants)
        inputs = _parted(inner.new(shared.shape), constants)
        pairs = zip(body.inputs, _dependent_in(scan, site.nodes), strict=True)
        inputs += [inner.new(x.shape) if flag else None for x, flag in list(pairs)[len(inputs) :]]
        values = [*site.values[: scan.constants]]
        values += [Lazy(x, differs) if x else unknown() for x in steadiness[scan.constants :]]
        results, ys = split(self._replace(links=inner).through(body, inputs, values), scan.carries)
        _, carries, rows = scan.parts(inputs)
        results = [
            None if carry is None else _or_nothing(result, var)
            for carry, result, var in zip(carries, results, body.outputs, strict=False)
        ]
        if scan.length * inner.size > _MANY_LINKS and all(x is None for x in (*rows, *ys)):
            starts = [
                None if carry is None else _or_nothing(first, var)
                for carry, first, var in zip(carries, firsts, body.outputs, strict=False)
            ]
            step = inner.paths(_joined([*inputs[: scan.constants], *results]), _joined(inputs))
            power = _power(step, scan.length)[len(shared) :].tocoo()
            last = links.new(power.shape[:1])
            links.link(last[power.row], _joined([shared, *starts])[power.col])
            return [*_parted(last, carries), *ys]
        copies, order = links.repeat(inner, scan.length, shared), -1 if scan.reverse else 1
        for row, sequence in zip(rows, sequences, strict=True):
            if row is not None:
                links.link(copies(row)[::order], sequence)
        finals: list[Nodes] = []
        for carry, first, result in zip(carries, firsts, results, strict=True):
            if carry is None or result is None:
                finals.append(None)
                continue
            before, after = copies(carry), copies(result)
            links.link(before[0, ...], first)
            links.link(before[1:], after[:-1])
            finals.append(after[-1, ...])
        return [*finals, *(None if y is None else copies(y)[::order] for y in ys)]

    def _step_by_step(
        self, site: Site, scan: Scan, steadiness: Sequence[Steadiness]
    ) -> Sequence[Nodes]:
        body, read = scan.body, self.knowledge.read
        constants, carries, sequences = scan.parts(site.nodes)
        fixed, carried, whole = scan.parts(site.values)
        of_carries, of_rows = scan.parts(steadiness)[1:]
        stacks = [np.zeros(y.shape, np.int32) for y in site.step.outputs[scan.carries :]]
        for index in range(scan.length)[:: -1 if scan.reverse else 1]:
            # They are computed now, or each would hold the work of all the steps before.
            pairs = zip(carried, of_carries, strict=True)
            carried = [given(read(x), level) if level else unknown() for x, level in pairs]
            pairs = zip(whole, of_rows, strict=True)
            rows = [Lazy(level, partial(_row, index), [x]) for x, level in pairs]
            values = values_of(body, [*fixed, *carried, *rows])
            nodes = [*constants, *carries, *(x if x is None else x[index, ...] for x in sequences)]
            carries, ys = split(self.outputs(body, nodes, values), scan.carries)
            carried = [values[y] for y in body.outputs[: scan.carries]]
            for stack, y in zip(stacks, ys, strict=True):
                stack[index] = NOTHING if y is None else y
        return [*carries, *stacks]


_NESTED: dict[type, Callable[[_Walk, Site], Sequence[Nodes]]] = {
    Call: _Walk._call,
    Recompute: _Walk._call,
    Cond: _Walk._cond,
    While: _Walk._while,
    Scan: _Walk._scan,
}


def _nodes_among(variables: Sequence[Var], found: Sequence[Any]) -> list[Nodes]:
    """`replay` gives the value of a Literal, where we want None."""
    return [None if type(var) is Literal else x for var, x in zip(variables, found, strict=True)]


def _fitted(nodes: Nodes, var: Var) -> Nodes:
    if nodes is None or not var.is_inexact:
        return None
    return nodes if nodes.shape == var.shape else np.broadcast_to(nodes, var.shape)


def _row(index: int, sequence: Array) -> Array:
    return sequence[index, ...]


def _steadiness_in(scan: Scan, values: Sequence[Lazy]) -> list[Steadiness]:
    """For each input of the body. Of its carries, only counters and flags are followed."""
    found, body = [x.steadiness for x in values], scan.body
    while True:
        inner = values_of(body, [given(None, level) for level in found])
        before = list(found)
        for k, y in enumerate(body.outputs[: scan.carries], scan.constants):
            found[k] = Steadiness.VARYING if y.is_inexact else min(found[k], inner[y].steadiness)
        if found == before:
            return found


def _dependent_in(scan: Scan, nodes: Sequence[Nodes]) -> list[bool]:
    """Which inputs of the body may depend on the unknowns at some step."""
    found, body = [x is not None for x in nodes], scan.body
    while True:
        reached, before = body.depending_on(chosen(body.inputs, found)), list(found)
        for k, y in enumerate(body.outputs[: scan.carries], scan.constants):
            found[k] = found[k] or (y in reached and y.is_inexact)
        if found == before:
            return found


def _power(matrix: Any, exponent: int) -> Any:
    """Of a boolean matrix, by squaring."""
    if exponent == 1:
        return matrix
    if not ((square := matrix @ matrix) != matrix).nnz:
        return matrix
    half = _power(square, exponent // 2)
    return half @ matrix if exponent % 2 else half
