"""jvp. A pullback is linear in its seed, so pulling back through it pushes a tangent forward.

That takes two backward passes, and no second set of rules.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from parallel_ad.arrays import Value
from parallel_ad.engine.tape import Tape
from parallel_ad.graph import trees
from parallel_ad.graph.tensor import Tensor
from parallel_ad.transforms.reverse import Function


def jvp(function: Function, args: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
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


def pushforward_of(tape: Tape) -> Callable[[Sequence[Value]], Sequence[Value]]:
    """From a tangent for each array of the arguments, one for each output that can have one."""

    def pullback(*seeds: Value) -> list[Value]:
        gradients = trees.flatten(tape.pull_back(seeds, retain=True))[0]
        return [gradient for gradient in gradients if gradient is not None]

    seeds = [np.zeros(y.shape, y.dtype) if y.dtype.kind in "fc" else None for y in tape.outputs]
    transposed = Tape(pullback, seeds, "jvp", has_aux=False)
    # It reaches the first tape's arguments too, but nothing outside can differentiate those.
    transposed.differentiable = tape.differentiable
    return partial(transposed.pull_back, retain=True)


def _checked(tangent: Value, x: Value) -> Value:
    if tangent is None or np.shape(tangent) != np.shape(x):
        found = None if tangent is None else np.shape(tangent)
        raise ValueError(f"jvp: an argument has shape {np.shape(x)}, but its tangent {found}.")
    return tangent


def _like(output: Tensor, tangent: Value) -> Value:
    tangent = np.zeros(output.shape) if tangent is None else tangent
    return tangent if isinstance(tangent, Tensor) or tangent.ndim else tangent[()]
