"""jvp and linearize, and the Graph of a Graph's tangents."""

from collections.abc import Sequence

import numpy as np

from parallel_ad import trees
from parallel_ad.arrays import read_only
from parallel_ad.core.mode import changed_mode, current_mode
from parallel_ad.core.node import Node
from parallel_ad.core.tensor import Tensor, Value, alias, outline, unwrap
from parallel_ad.engine.backward import seed_for
from parallel_ad.engine.tape import Tape
from parallel_ad.ir.graph import Grads, Graph, Mask, chosen, merged, split, spread
from parallel_ad.ir.replay import replay
from parallel_ad.transforms.forward_pass import ForwardPass, RunningPass
from parallel_ad.transforms.pullbacks import derive, not_none, present
from parallel_ad.transforms.signatures import Function
from parallel_ad.trees import Tree


def jvp(function: Function, args: Sequence[Tree], tangents: Sequence[Tree]) -> tuple[Tree, Tree]:
    """Return `function(*args)` and its derivative in the direction `tangents`.

    `tangents` is nested like `args`, and the derivative like the value.
    """
    if not isinstance(args, tuple | list) or not isinstance(tangents, tuple | list):
        raise TypeError("jvp: args and tangents must be tuples. For one argument, write `(x,)`.")
    directions, outer = _directions(args, tangents, "jvp"), current_mode()
    is_plain = outer.tracer is None and outer.watcher is None and outer.partition is None
    sweeps: list[ForwardPass] = []

    def watched(*given: Tree) -> Tree:
        nodes = [x._node for x in not_none(trees.flatten_inexact(given)[0])]
        if any(x.edges for x in nodes) or (outer.recording and _have_graphs(directions)):
            return function(*given)
        level, seeds = current_mode().levels[-1], _seeds(nodes, directions, "jvp")
        sweeps.append(sweep := RunningPass(level, nodes, seeds, not outer.recording))
        with changed_mode(watcher=sweep):
            return function(*given)

    tape = Tape(watched if is_plain else function, args, "jvp", has_aux=False)
    return tape.value(), _nested(tape, push_forward(tape, directions, next(iter(sweeps), None)))


def linearize(function: Function, *args: Tree, has_aux: bool = False) -> tuple[Tree, ...]:
    """Return `function(*args)`, and a function from tangents like `args` to the value's tangent.

    That may be called any number of times, and never calls `function` again. With `has_aux`,
    `function` returns `(value, aux)`, and `aux` is a third result.
    """
    tape = Tape(function, args, "linearize", has_aux)
    like, aux = trees.map_leaves(outline, args), [tape.aux()] if has_aux else []

    def pushforward(*tangents: Tree) -> Tree:
        return _nested(tape, push_forward(tape, _directions(like, tangents, "linearize")))

    return tape.copied_value(), pushforward, *aux


def push_forward(
    tape: Tape,
    directions: Sequence[Value],
    sweep: ForwardPass | None = None,
    is_curved: bool = False,
) -> Grads:
    """From a tangent for each array of the arguments, a tangent or None for each output."""
    differentiable = current_mode().recording and (tape.differentiable or _have_graphs(directions))
    if sweep is None:
        seeds = _seeds(tape.targets, directions, "jvp")
        sweep = ForwardPass(tape.level, tape.targets, seeds, not tape.differentiable)
    nodes = [y._node for y in tape.outputs]
    pushed = spread(sweep.push(not_none(nodes), differentiable, is_curved), present(nodes))
    return [x if x is None else tape.exported(x, differentiable) for x in pushed]


def _have_graphs(values: Sequence[Value]) -> bool:
    return any(getattr(x, "requires_grad", False) for x in values)


def _directions(args: Sequence[Tree], tangents: Sequence[Tree], caller: str) -> list[Value]:
    leaves, structure = trees.flatten_inexact(tuple(args))
    pairs = zip(
        leaves, trees.flatten_like(structure, tangents, f"{caller}: the tangents"), strict=True
    )
    for x, tangent in (given := [(x, tangent) for x, tangent in pairs if x is not None]):
        if tangent is None or np.shape(tangent) != np.shape(x):
            found = None if tangent is None else np.shape(tangent)
            raise ValueError(
                f"{caller}: an argument has shape {np.shape(x)}, but its tangent {found}."
            )
    return [tangent for _, tangent in given]


def _seeds(nodes: Sequence[Node], directions: Sequence[Value], caller: str) -> list[Value]:
    """The directions in their arguments' dtypes, safe from what the function may write."""
    seeds = [seed_for(node, x, caller) for node, x in zip(nodes, directions, strict=True)]
    if current_mode().tracer is not None:
        return list(map(alias, seeds))
    return [alias(x) if _have_graphs([x]) else read_only(np.array(unwrap(x))) for x in seeds]


def _nested(tape: Tape, tangents: Grads) -> Tree:
    def finished(y: Tensor, tangent: Value | None) -> Value:
        if isinstance(tangent, Tensor):
            return tangent
        zeros = np.zeros(y.shape, y.dtype if y.dtype.kind in "fc" else float)
        if tangent is None:
            return tape.exported(zeros, tape.differentiable and y.dtype.kind in "fc")
        return np.array(tangent, order="C")[()]  # It may be a view, or another result too.

    return trees.unflatten(tape.output_structure, map(finished, tape.outputs, tangents))


def with_tangents(
    graph: Graph, inputs: Sequence[Value], tangents: Grads, is_curved: bool
) -> tuple[list[Value], Grads]:
    """The Graph's outputs and their tangents."""
    moving, outputs = present(tangents), list[Value]()

    def of_moving(*values: Value) -> list[Value]:
        outputs.extend(replay(graph, merged(values, moving, inputs)))
        return outputs

    tape = Tape(of_moving, chosen(inputs, moving), "jvp", has_aux=False)
    return outputs, push_forward(tape, not_none(tangents), is_curved=is_curved)


def pushforward_of(graph: Graph, moving: Mask, is_curved: bool) -> tuple[Graph, Mask]:
    """The Graph from the inputs and the tangents of the `moving` ones to the outputs' tangents.

    Also gives which outputs have one.
    """

    def tangents(*values: Value) -> Grads:
        inputs, given = split(values, len(graph.inputs))
        return with_tangents(graph, inputs, spread(given, moving), is_curved)[1]

    inputs = [*graph.inputs, *chosen(graph.inputs, moving)]
    return graph.derived(("pushforward", moving, is_curved), lambda: derive(tangents, inputs))
