"""jacobian, jacfwd, jacrev, hessian and hvp."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from parallel_ad import trees
from parallel_ad.core.tensor import Tensor, Value, outline
from parallel_ad.engine.tape import Tape
from parallel_ad.ir.graph import spread
from parallel_ad.ir.nested import Nested
from parallel_ad.ops.numpy_types import moveaxis
from parallel_ad.transforms.forward import push_forward
from parallel_ad.transforms.pullbacks import not_none, present
from parallel_ad.transforms.reverse import Argnums, grad, select_arguments
from parallel_ad.transforms.signatures import Function, P, Transformed, wraps
from parallel_ad.transforms.vmap import BatchedInput, map_over
from parallel_ad.trees import Tree

# Forward mode computes a loop again, so it is chosen only if cheaper by this factor.
_FORWARD_HANDICAP = 2


def jacobian(function: Callable[P, Tree], argnums: Argnums = 0) -> Transformed[P, Tree]:
    """Make a function that returns the Jacobian, of shape `output.shape + argument.shape`.

    Containers give a container like the output, of containers like the argument. The function
    runs once, and then one batched pass of `jacfwd` or of `jacrev`, whichever is cheaper.
    """
    return _jacobian(function, argnums, "jacobian", forward=None)


def jacfwd(function: Callable[P, Tree], argnums: Argnums = 0) -> Transformed[P, Tree]:
    """`jacobian` column by column, at a cost that follows the size of the arguments."""
    return _jacobian(function, argnums, "jacfwd", forward=True)


def jacrev(function: Callable[P, Tree], argnums: Argnums = 0) -> Transformed[P, Tree]:
    """`jacobian` row by row, at a cost that follows the size of the result."""
    return _jacobian(function, argnums, "jacrev", forward=False)


def _jacobian(
    function: Callable[P, Tree], argnums: Argnums, caller: str, forward: bool | None
) -> Transformed[P, Tree]:
    @wraps(function)
    def differentiated(*args: Tree, **kwargs: Tree) -> Tree:
        of_chosen, chosen = select_arguments(function, argnums, args, kwargs, caller)
        tape = Tape(of_chosen, chosen, caller, has_aux=False)
        leaves, structure = trees.flatten_inexact(tuple(chosen))
        inputs = [np.asarray(outline(x)) for x in leaves if x is not None]
        if any(map(np.iscomplexobj, inputs)) and any(map(np.iscomplexobj, tape.outputs)):
            raise TypeError(
                f"{caller}: a complex result of a complex argument has no single Jacobian unless "
                "it is holomorphic. Take the real and imaginary parts of either, or use jvp or vjp."
            )
        by_columns = _forward_is_cheaper(tape, inputs) if forward is None else forward
        if by_columns:
            rows = _by_columns(tape, inputs, caller)
        elif [(y.shape, y.dtype.kind) for y in tape.outputs] == [((), "f")]:
            rows = [_gradients(tape, None)]
        else:
            rows = _images_of_units(partial(_gradients, tape), tape.outputs, inputs, caller)
        results = []
        for blocks in rows:
            nested = trees.unflatten(structure, spread(map(_finished, blocks), present(leaves)))
            results.append(nested if isinstance(argnums, Sequence) else nested[0])
        return trees.unflatten(tape.output_structure, results)

    return differentiated


def _forward_is_cheaper(tape: Tape, inputs: Sequence[Value]) -> bool:
    if _FORWARD_HANDICAP * sum(x.size for x in inputs) >= sum(y.size for y in tape.outputs):
        return False
    # Forward mode differentiates a user's rule, which may not allow that.
    operations: list[Any] = [node.operation for node in tape.nodes()]
    graphs = [graph for x in operations if isinstance(x, Nested) for graph in x.graphs()]
    return not any(graph.calls_users for graph in graphs) and all(
        x._builtin
        and not getattr(x, "calls_users", False)
        and not getattr(x, "has_user_code", False)
        for x in operations
    )


def _gradients(tape: Tape, *seeds: Value | None) -> list[Value]:
    """The gradient in each array of the tape's arguments."""
    return not_none(trees.flatten(tape.pull_back(seeds, retain=True))[0])


def _by_columns(tape: Tape, inputs: Sequence[Value], caller: str) -> list[list[Value]]:
    """For each output, its block for each input."""

    def tangents(*directions: Value) -> list[Value]:
        pairs = zip(push_forward(tape, directions), tape.outputs, strict=True)
        return [np.zeros(y.shape) if tangent is None else tangent for tangent, y in pairs]

    def block(x: Value, y: Value, images: Value) -> Value:
        dtype = np.result_type(x.dtype, np.complex64) if np.iscomplexobj(y) else x.dtype
        return moveaxis(images, range(x.ndim), range(-x.ndim, 0)).astype(dtype, copy=False)

    columns = _images_of_units(tangents, inputs, tape.outputs, caller)
    return [
        [block(x, y, column[k]) for x, column in zip(inputs, columns, strict=True)]
        for k, y in enumerate(tape.outputs)
    ]


def _images_of_units(
    linear: Function, sources: Sequence[Value], targets: Sequence[Value], caller: str
) -> list[list[Value]]:
    """For each source and target, the block of `linear`'s matrix: its images of unit vectors."""
    starts = [0, *itertools.accumulate(x.size for x in sources)]

    def image(index: Value) -> list[Value]:
        units = [
            (index == np.arange(start, start + x.size).reshape(x.shape)).astype(x.dtype)
            for start, x in zip(starts, sources, strict=False)
        ]
        real: list[Value] = linear(*units)
        if not any(map(np.iscomplexobj, sources)):
            return real
        imaginary = linear(*[x * 1j if np.iscomplexobj(x) else x * False for x in units])
        return [a + 1j * b for a, b in zip(real, imaginary, strict=True)]

    stacks = map_over(image, [BatchedInput(np.arange(starts[-1]))], caller, in_chunks=True)

    def block(start: int, x: Value, y: Value, stack: Value) -> Value:
        part = stack[start : start + x.size].reshape((*x.shape, *y.shape))
        return part if np.iscomplexobj(x) or np.iscomplexobj(y) else part.real

    return [
        [block(start, x, y, stack) for y, stack in zip(targets, stacks, strict=True)]
        for start, x in zip(starts, sources, strict=False)
    ]


def _finished(block: Value) -> Value:
    if isinstance(block, Tensor):
        if block._node is not None or block._slot is not None:
            return block
        block = block._data
    return np.require(block, requirements="C") if block.ndim else block[()]


def hessian(function: Callable[P, Tree], argnums: Argnums = 0) -> Transformed[P, Tree]:
    """Make a function that returns the second derivatives in real arguments.

    Their shape is `output.shape + argument.shape + argument.shape`.
    """
    return _jacobian(
        _jacobian(function, argnums, "hessian", forward=False), argnums, "hessian", forward=None
    )


def hvp(function: Function) -> Function:
    """Make `hessp(x, p, *args)`: the Hessian of `function(x, *args)` in `x`, times `p`.

    That is the signature which `scipy.optimize.minimize` expects. No Hessian is formed.
    """
    gradient = grad(function)

    def hessp(x: Tree, p: Tree, /, *args: Tree, **kwargs: Tree) -> Tree:
        inputs, structure = trees.flatten_inexact(x)
        pairs = zip(inputs, trees.flatten_like(structure, p, "hvp: the vector"), strict=True)
        directions = [direction for leaf, direction in pairs if leaf is not None]
        if any(direction is None for direction in directions):
            raise TypeError("hvp: the vector holds None where `x` has an array.")

        def gradients(point: Tree) -> list[Value]:
            return not_none(trees.flatten(gradient(point, *args, **kwargs))[0])

        return Tape(gradients, [x], "hvp", has_aux=False).pull_back(directions, retain=False)[0]

    return hessp
