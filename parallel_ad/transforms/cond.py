"""cond: one of two branches, and the Operation that stands for it in a Graph."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, count
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from parallel_ad import trees
from parallel_ad.arrays import Array, DType
from parallel_ad.core.mode import current_mode
from parallel_ad.core.pending import Pending
from parallel_ad.core.tensor import Operand, Tensor, Value, outline, settled
from parallel_ad.errors import TraceError
from parallel_ad.ir.bodies import is_array, record
from parallel_ad.ir.graph import Grads, Graph, Mask, Step, Var, chosen, either, spread
from parallel_ad.ir.integers import Bounds
from parallel_ad.ir.nested import Nested
from parallel_ad.ir.numbers import bounds_of, is_number, number
from parallel_ad.ir.replay import Detach, replay
from parallel_ad.ir.simplify import keeping_outputs
from parallel_ad.ir.versions import changed_inputs
from parallel_ad.ops.batching import batch_size
from parallel_ad.ops.logic import Where
from parallel_ad.stand_ins.arrays import as_plain
from parallel_ad.stand_ins.pieces import Sharded, first_part
from parallel_ad.stand_ins.traced_arrays import is_plain
from parallel_ad.stand_ins.work_arrays import WorkArray
from parallel_ad.transforms import fallback
from parallel_ad.transforms.batching import as_batch, batched_graph, replay_batched, stacked
from parallel_ad.transforms.containers import (
    ArrayTree,
    as_given,
    as_predicate,
    describe,
    objects_among,
    or_zeros,
    own,
    takes_dtype,
    traced,
)
from parallel_ad.transforms.forward import pushforward_of
from parallel_ad.transforms.masking import (
    can_fail,
    confined_branches,
    per_member,
    replay_masked,
)
from parallel_ad.transforms.pullbacks import derive, not_none, present, pullback_of
from parallel_ad.transforms.residuals import narrowed_branches
from parallel_ad.transforms.signatures import Function, R
from parallel_ad.trees import Tree

S = TypeVar("S")


def cond(
    predicate: Operand, if_true: Callable[..., R], if_false: Callable[..., S], *operands: Tree
) -> R | S:
    """`if_true(*operands) if predicate else if_false(*operands)`, for a traced predicate too.

    Both branches must return the same containers, shapes and dtypes. Only the chosen one runs.
    """
    predicate = as_predicate(predicate, "cond: the predicate")
    named = {"if_true": if_true, "if_false": if_false}
    branches = Branches("cond", named, lambda x: int(not x), on_predicate)
    return cast("R | S", branches.run(predicate, operands))


def on_predicate(
    graphs: Sequence[Graph], predicate: Value, inputs: Sequence[Value]
) -> Sequence[Value]:
    return Cond.apply(predicate, *inputs, **_settings(graphs))


class Branches(NamedTuple):
    """Functions of which a value chooses one."""

    caller: str
    #: By their names in messages.
    functions: Mapping[str, Function]
    #: From a value that is known, the position of the one that it chooses.
    position: Callable[[Any], int]
    #: From their Graphs, a traced value and the Graphs' inputs, the results of the chosen one.
    select: Callable[[Sequence[Graph], Value, Sequence[Value]], Sequence[Value]]

    def run(self, chooser: Operand, operands: Sequence[Tree]) -> Tree:
        def call(branch: Function) -> Tree:
            return branch(*trees.map_leaves(_own, operands))

        def choose() -> Tree:
            # As when it is traced, an assignment to a result reaches nothing else.
            return trees.map_leaves(own, call(functions[self.position(chooser)]))

        functions = list(self.functions.values())
        if current_mode().tracer is None or not isinstance(chooser, Tensor):
            return choose()
        roots = [*functions, *objects_among(operands)]
        trace = partial(_record, self, chooser, [partial(call, x) for x in functions])
        return fallback.traced_or_looped(self.caller, roots, trace, choose, runs_once=True)


def _record(choice: Branches, chooser: Tensor, calls: Sequence[Function]) -> Callable[[], Tree]:
    caller, names = choice.caller, list(choice.functions)
    first = record(calls[0], [], caller)
    nest = ArrayTree(first.result, f"{caller}: the result")

    def like_first(name: str, call: Function) -> list[Value]:
        return nest.arrays_in(call(), f"{caller}: the branches disagree. The result of {name}")

    others = [
        record(partial(like_first, name, call), [], caller)
        for name, call in zip(names[1:], calls[1:], strict=True)
    ]
    branches, results = [first, *others], [nest.arrays, *(x.result for x in others)]
    columns = list(zip(*results, strict=True))
    models = [_agreed(caller, nest.path, k, names, column) for k, column in enumerate(columns)]
    for branch in branches:
        fallback.refuse_draws(branch.draws, caller)
    # Under a tracer, all that a body captures is a Tensor.
    values = cast(list[list[Tensor]], [x.captured for x in branches])
    # Each branch takes the inputs of all, and a shared input only once.
    keys = list(map(_keys_of, values))
    inputs = dict(zip(chain(*keys), chain(*values), strict=True))
    taken = [dict(zip(k, x.graph.inputs, strict=True)) for k, x in zip(keys, branches, strict=True)]
    known = {key: var for mine in taken for key, var in mine.items()}
    graphs = [
        _fitted(branch.graph, [mine.get(key) or known[key].twin() for key in inputs], ys, models)
        for mine, branch, ys in zip(taken, branches, results, strict=True)
    ]
    live = [x.requires_grad for x in inputs.values()]
    sources = [_gradient_sources(graph, live) for graph in graphs]
    if any(x != sources[0] for x in sources) and fallback.may_commit_gradients():
        # Inputs of the branch not taken would get a zero gradient, on which an optimizer acts.
        raise TraceError("its branches give gradients to different Tensors.")
    # A frozen Parameter stays in the graph, since it may be unfrozen before the backward pass.
    in_graph = [getattr(first_part(x), "_node", None) is not None for x in inputs.values()]
    reaching = [_gradient_sources(graph, in_graph) for graph in graphs]
    plain = [all(map(is_plain, column)) for column in columns]

    def apply() -> Tree:
        outputs = list(choice.select(graphs, chooser, list(inputs.values())))
        for k, y in enumerate(outputs):
            if isinstance(y, Pending) and not any(x[k] for x in reaching):
                outputs[k] = as_plain(y.detach()) if plain[k] else y.detach()
        return nest.of(map(as_given, outputs, models))

    return apply


def _gradient_sources(graph: Graph, live: Sequence[bool]) -> list[frozenset[int]]:
    """For each output, the positions of the `live` inputs that its gradient would reach."""
    none = frozenset[int]()
    found = {var: frozenset([k]) for k, var in enumerate(graph.inputs) if live[k]}
    for step in graph.steps:
        if step.kind is not Detach:
            reached = none.union(*(found.get(x, none) for x in step.inputs))
            found.update((y, reached) for y in step.outputs if y.is_inexact)
    return [found.get(y, none) for y in graph.outputs]


def _keys_of(captured: Sequence[Tensor]) -> list[Hashable]:
    """Keys that match the values which several branches capture. A branch may capture one twice."""
    counts: defaultdict[object, Iterator[int]] = defaultdict(count)
    keys = [x.pieces if type(x) is Sharded else (x._slot, x._node, type(x)) for x in captured]
    return [(key, next(counts[key])) for key in keys]


def _own(leaf: Tree) -> Tree:
    if current_mode().tracer is None and type(leaf) is not WorkArray:
        leaf = settled(leaf)
    return own(traced(leaf)) if is_array(leaf) and not is_number(leaf) else leaf


def _agreed(
    caller: str, path: Callable[[int], str], position: int, names: list[str], ys: Sequence[Value]
) -> Value:
    """Of the branches' results at one position, the one that decides the dtype."""
    source, model = names[0], ys[0]
    for name, y in zip(names[1:], ys[1:], strict=True):
        if takes_dtype(model, y):
            source, model = name, y
        elif not takes_dtype(y, model) and describe(model) != describe(y):
            raise TypeError(
                f"{caller}: the branches disagree. The result{path(position)} is "
                f"{describe(model)} from {source}, but {describe(y)} from {name}."
            )
    return model


def _fitted(graph: Graph, inputs: list[Var], results: list[Value], models: list[Value]) -> Graph:
    """A branch that takes `inputs`, and converts its Python numbers to the dtypes of `models`."""
    steps, outputs = list(graph.steps), list(graph.outputs)
    for position, (var, model) in enumerate(zip(graph.outputs, models, strict=True)):
        if var.dtype != (dtype := np.result_type(outline(model))):
            cast = _conversion(var, bounds_of(results[position]), dtype)
            steps += [step.reading({cast.inputs[0]: var}) for step in cast.steps]
            outputs[position] = cast.outputs[0]
    return Graph(inputs, steps, outputs)


def _conversion(var: Var, bounds: Bounds, dtype: DType) -> Graph:
    """A cast for the end of a branch, so that an int's range is checked only if it is taken."""
    return derive(lambda x: [number(x, bounds=bounds).astype(dtype)], [Var((), var.dtype)])[0]


class Cond(Nested):
    """Inputs: the predicate, then those of either branch."""

    def __init__(self, if_true: Graph, if_false: Graph) -> None:
        self.if_true, self.if_false = self.branches = if_true, if_false

    def results(self) -> Sequence[Var]:
        return self.branches[0].outputs

    def run(self, *inputs: Array) -> list[Array]:
        return list(map(np.asarray, replay(self.branches[not inputs[0]], inputs[1:])))

    def versions(self) -> dict[int, int]:
        return {k: 1 + j for k, j in changed_inputs(self.branches).items()}

    def pruned(self, step: Step, used: Mask) -> Step:
        graphs, taken = keeping_outputs(self.branches, used)
        if all(used) and all(taken):
            return step
        inputs = tuple(chosen(step.inputs, [True, *taken]))
        return Step(Cond, _settings(graphs), inputs, tuple(chosen(step.outputs, used)))

    def backward(self, grads: Grads, predicate: Value, *inputs: Value) -> Grads:
        used = present(grads)
        pullbacks = [pullback_of(branch, self._varied[1:], used) for branch in self.branches]
        reached = either(pullbacks[0].reached, pullbacks[1].reached)
        graphs = [_padded(x.graph, x.reached, reached, self.branches[0].inputs) for x in pullbacks]
        picking, graphs = narrowed_branches(graphs, len(inputs))
        picks = Cond.apply(predicate, *inputs, **_settings(picking)) if picking else ()
        found = Cond.apply(predicate, *inputs, *not_none(grads), *picks, **_settings(graphs))
        return [None, *spread(found, reached)]

    def push(self, tangents: Grads, is_curved: bool, predicate: Value, *inputs: Value) -> Grads:
        found = [pushforward_of(x, present(tangents[1:]), is_curved) for x in self.branches]
        if not any(reached := either(found[0][1], found[1][1])):
            return spread((), reached)
        graphs = [_padded(*each, reached, self.results()) for each in found]
        given = *inputs, *not_none(tangents[1:])
        return spread(Cond.apply(predicate, *given, **_settings(graphs)), reached)

    def batch(self, batched: Mask, predicate: Value, *inputs: Value) -> Sequence[Value]:
        size = batch_size(batched, [predicate, *inputs])
        if batched[0] and (straight := confined_branches(self.branches)):
            with np.errstate(all="ignore"):
                return replay_batched(straight, [predicate, *inputs])
        if batched[0]:
            masks = predicate, ~predicate
            results = map(partial(_for_members, inputs=inputs), self.branches, masks)
            # An input that both branches return unchanged needs no Where, and may stay unbatched.
            passed = [dict(zip(g.inputs, inputs, strict=True)) for g in self.branches]
            given = [map(xs.get, g.outputs) for xs, g in zip(passed, self.branches, strict=True)]
            return [
                x if x is y and x is not None else Where.apply(per_member(predicate, a), a, b)
                for x, y, a, b in zip(*given, *results, strict=True)
            ]
        none = (False,) * len(self.results())
        found = [batched_graph(graph, batched[1:], size, none) for graph in self.branches]
        if found[0][1] != found[1][1]:
            forced = either(found[0][1], found[1][1])
            found = [batched_graph(graph, batched[1:], size, forced) for graph in self.branches]
        return Cond.apply(predicate, *inputs, **_settings([g for g, _ in found]))


def _padded(graph: Graph, found: Mask, wanted: Mask, like: Sequence[Var]) -> Graph:
    """From a Graph that gives the `found` values, one with zeros for the other `wanted` ones."""

    def with_zeros(*values: Value) -> list[Value]:
        results = spread(replay(graph, values), found)
        return list(map(or_zeros, chosen(results, wanted), chosen(like, wanted)))

    return graph if found == wanted else derive(with_zeros, graph.inputs)[0]


def _settings(branches: Sequence[Graph]) -> dict[str, Graph]:
    return dict(zip(("if_true", "if_false"), branches, strict=True))


def _for_members(graph: Graph, mask: Value, inputs: Sequence[Value]) -> list[Value]:
    """A branch's results for the whole batch, which are right for the members in `mask`."""

    def taken() -> list[Value]:
        results = zip(replay_masked(graph, mask, inputs), graph.outputs, strict=True)
        return [as_batch(traced(y), var, len(mask)) for y, var in results]

    def skipped() -> list[Value]:
        return [or_zeros(None, var) for var in stacked(graph.outputs, len(mask))]

    with fallback.trusted():
        return cond(np.any(mask), taken, skipped) if can_fail(graph) else taken()
