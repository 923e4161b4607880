"""jacobian, hessian and hvp."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from parallel_ad.arrays import Value
from parallel_ad.graph import trees
from parallel_ad.graph.mode import current_mode
from parallel_ad.graph.tensor import Tensor
from parallel_ad.threads import scheduler
from parallel_ad.transforms.reverse import Function, grad, select_arguments
from parallel_ad.transforms.tape import Tape

T = TypeVar("T")


def over_the_pool(calls: Sequence[Callable[[], T]], worthwhile: bool = True) -> list[T]:
    """Make independent calls, in turn if `jit` is tracing, since a trace belongs to one thread."""
    if worthwhile and current_mode().tracer is None:
        return scheduler.spread(calls)
    return [call() for call in calls]


def jacobian(function: Function, argnums: int | Sequence[int] = 0) -> Function:
    """Make a function that returns the Jacobian, of shape `output.shape + argument.shape`.

    Containers give a container like the output, of containers like the argument. The function
    runs once, and each output element costs one backward pass.
    """

    @functools.wraps(function, updated=())
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        of_chosen, chosen = select_arguments(function, argnums, args, kwargs, "jacobian")
        tape = Tape(of_chosen, chosen, "jacobian", has_aux=False)
        inputs, structure = trees.flatten(tuple(chosen))
        blocks = [
            trees.unflatten(structure, _blocks(tape, position, inputs))
            for position in range(len(tape.outputs))
        ]
        if not isinstance(argnums, Sequence):
            blocks = [block[0] for block in blocks]
        return trees.unflatten(tape.output_structure, blocks)

    return differentiated


def _blocks(tape: Tape, position: int, inputs: list[Value]) -> list[Value]:
    """The Jacobians of one output in each input."""
    output = tape.outputs[position]
    is_complex = output.dtype.kind == "c"
    if is_complex and any(map(np.iscomplexobj, inputs)):
        raise TypeError(
            "jacobian: a complex result of a complex argument has no single Jacobian unless it is "
            "holomorphic. Take the real and imaginary parts of either, or use jvp or vjp."
        )

    def pulled(element: int, unit: complex) -> list[Value]:
        seeds = [np.zeros(y.shape, y.dtype) for y in tape.outputs]
        seeds[position].flat[element] = unit
        return trees.flatten(tape.pull_back(seeds, retain=True))[0]

    def row(element: int) -> list[Value]:
        if not is_complex:
            return pulled(element, 1)
        parts = zip(pulled(element, 1), pulled(element, 1j), strict=True)
        return [None if real is None else real + 1j * imag for real, imag in parts]

    # With the GIL, only the time inside NumPy overlaps, so a row must have enough of that.
    worthwhile = tape.cost >= scheduler.WORTH_A_THREAD_NS or not scheduler.gil_enabled()
    rows = over_the_pool([functools.partial(row, k) for k in range(output.size)], worthwhile)

    def block(column: int, x: Value) -> Value:
        shape = output.shape + np.shape(x)
        if not rows:
            return np.zeros(shape, np.result_type(x))
        joined = np.stack([row[column] for row in rows]).reshape(shape)
        return joined if shape or isinstance(joined, Tensor) else joined[()]

    return [None if x is None else block(column, x) for column, x in enumerate(inputs)]


def hessian(function: Function, argnums: int | Sequence[int] = 0) -> Function:
    """Make a function that returns the Hessian of a real scalar function of real arguments."""
    return jacobian(grad(function, argnums), argnums)


def hvp(function: Function) -> Function:
    """Make `hessp(x, p, *args)`: the Hessian of `function(x, *args)` in `x`, times `p`.

    That is the signature which `scipy.optimize.minimize` expects. No Hessian is formed.
    """
    gradient = grad(function)

    def hessp(x: Any, p: Any, /, *args: Any, **kwargs: Any) -> Any:
        inputs, structure = trees.flatten(x)
        pairs = zip(inputs, trees.flatten_like(structure, p, "hvp: the vector"), strict=True)
        directions = [direction for leaf, direction in pairs if leaf is not None]
        if any(direction is None for direction in directions):
            raise TypeError("hvp: the vector holds None where `x` has an array.")

        def gradients(point: Any) -> list[Value]:
            leaves = trees.flatten(gradient(point, *args, **kwargs))[0]
            return [leaf for leaf in leaves if leaf is not None]

        return Tape(gradients, [x], "hvp", has_aux=False).pull_back(directions, retain=False)[0]

    return hessp
