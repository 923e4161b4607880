"""jvp. A pullback is linear in its seed, so pulling back through it pushes a tangent forward.

That takes two backward passes, and no second set of rules.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from parallel_ad import trees
from parallel_ad.arrays import Array
from parallel_ad.core.operation import Operation
from parallel_ad.core.tensor import Operand, Tensor, Value, known
from parallel_ad.engine.tape import Tape
from parallel_ad.ir.graph import Grads
from parallel_ad.ir.nested import Nested
from parallel_ad.ops.decompositions import unknown_where
from parallel_ad.ops.eigen import Eig, Eigh
from parallel_ad.ops.kinks import Kinked
from parallel_ad.ops.svd_qr import Qr, Svd
from parallel_ad.transforms.pullbacks import not_none
from parallel_ad.transforms.signatures import Function
from parallel_ad.trees import Tree


def jvp(function: Function, args: Sequence[Tree], tangents: Sequence[Tree]) -> tuple[Tree, Tree]:
    """Return `function(*args)` and its derivative in the direction `tangents`.

    `tangents` is nested like `args`, and the derivative like the value.
    """
    if not isinstance(args, tuple | list) or not isinstance(tangents, tuple | list):
        raise TypeError("jvp: args and tangents must be tuples. For one argument, write `(x,)`.")
    leaves, structure = trees.flatten(tuple(args))
    pairs = zip(leaves, trees.flatten_like(structure, tangents, "jvp: the tangents"), strict=True)
    directions = [_checked(tangent, x) for x, tangent in pairs if x is not None]
    tape = Tape(function, args, "jvp", has_aux=False)
    pushed = zip(pushforward_of(tape)(directions), tape.outputs, strict=True)
    results = (_like(y, tangent) for tangent, y in pushed)
    return tape.value(), trees.unflatten(tape.output_structure, results)


def leaf_gradients(tape: Tape, *seeds: Value | None) -> list[Value]:
    """The gradient in each array of the tape's arguments."""
    return not_none(trees.flatten(tape.pull_back(seeds, retain=True))[0])


def pushforward_of(tape: Tape) -> Callable[[Sequence[Value]], Grads]:
    """From a tangent for each array of the arguments, one for each output that can have one."""
    # Some rules inspect the gradient: for a dependence on an arbitrary basis, or for the curvature
    # at a kink. Seeds of zero would hide both.
    kinds = kinds_on(tape)
    decomposes = not kinds.isdisjoint({Eig, Eigh, Qr, Svd})
    kinked = tape.differentiable and any(issubclass(kind, Kinked) for kind in kinds)
    rng = np.random.default_rng(0) if decomposes or kinked else None
    seeds = [_seed(y, rng) if y.dtype.kind in "fc" else None for y in tape.outputs]
    transposed = Tape(partial(leaf_gradients, tape), seeds, "jvp", has_aux=False)
    # It also reaches the first tape's arguments, but no outer transform differentiates those.
    transposed.differentiable = tape.differentiable
    push = partial(transposed.pull_back, retain=True)
    if not decomposes:
        return push

    def push_unless_lost(directions: Sequence[Value]) -> Grads:
        # An undefined tangent of an eigenvector is NaN, which a later factor of zero would erase.
        pairs = zip(transposed.outputs, directions, strict=True)
        lost: Any = sum((np.isnan(gradient) & (x != 0)).any() for gradient, x in pairs) > 0
        lost = lost if (value := known(lost)) is None else value
        return [x if x is None else unknown_where(lost, x) for x in push(directions)]

    return push_unless_lost


def kinds_on(tape: Tape) -> set[type[Operation]]:
    """The classes of the tape's operations, including those inside loops and branches."""
    operations = tape.operations()
    kinds = set(map(type, operations))
    if any(issubclass(kind, Nested) for kind in kinds):
        graphs = (graph for x in operations if isinstance(x, Nested) for graph in x.graphs())
        kinds.update(step.kind for graph in graphs for step in graph.all_steps())
    return kinds


def _seed(y: Tensor, rng: np.random.Generator | None) -> Array:
    if rng is None:
        return np.zeros(y.shape, y.dtype)
    real, imaginary = rng.uniform(0.5, 1.5, (2, *y.shape))
    return np.asarray(real + 1j * imaginary if y.dtype.kind == "c" else real, y.dtype)


def _checked(tangent: Value | None, x: Operand) -> Value:
    if tangent is None or np.shape(tangent) != np.shape(x):
        found = None if tangent is None else np.shape(tangent)
        raise ValueError(f"jvp: an argument has shape {np.shape(x)}, but its tangent {found}.")
    return tangent


def _like(output: Tensor, tangent: Value | None) -> Value:
    tangent = np.zeros(output.shape) if tangent is None else tangent
    return tangent if isinstance(tangent, Tensor) or tangent.ndim else tangent[()]
