"""grad, value_and_grad and vjp."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from parallel_ad import trees
from parallel_ad.engine.tape import Tape

Function = Callable[..., Any]


def whole_if_compiled(
    transformed: Function, transform: Callable[..., Function], function: Function, *options: object
) -> Function:
    """`transformed` is `transform(function, *options)`. A compiled function takes it over."""
    if not hasattr(type(function), "_run_transformed"):
        return transformed

    @functools.wraps(function, updated=())
    def whole(*args: Any, **kwargs: Any) -> Any:
        result = function._run_transformed(transform, options, args, kwargs)  # type: ignore[attr-defined]
        return transformed(*args, **kwargs) if result is NotImplemented else result

    return whole


def select_arguments(
    function: Function,
    argnums: int | Sequence[int],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    caller: str,
) -> tuple[Function, list[Any]]:
    """A function of the chosen arguments alone, and those arguments."""
    positions = list(argnums) if isinstance(argnums, Sequence) else [argnums]
    if not all(-len(args) <= position < len(args) for position in positions):
        raise TypeError(
            f"{caller}: argnums is {argnums}, but the call has {len(args)} positional arguments."
        )
    if len({position % len(args) for position in positions}) != len(positions):
        raise ValueError(f"{caller}: argnums {argnums} names an argument twice.")

    def of_chosen(*chosen: Any) -> Any:
        complete = list(args)
        for position, argument in zip(positions, chosen, strict=True):
            complete[position] = argument
        return function(*complete, **kwargs)

    return of_chosen, [args[position] for position in positions]


def value_and_grad(
    function: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Function:
    """Make a function that returns `(value, gradient)` of a function with a real scalar result.

    The gradient is nested like the argument, and is a tuple if `argnums` is. With `has_aux`,
    `function` returns `(value, aux)` and the result is `((value, aux), gradient)`.
    """

    @functools.wraps(function, updated=())
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        tape = Tape(*select_arguments(function, argnums, args, kwargs, "grad"), "grad", has_aux)
        _check_real_scalar(tape)
        value = (tape.value(), tape.aux()) if has_aux else tape.value()
        gradients = tape.pull_back([None], retain=False)
        return value, gradients if isinstance(argnums, Sequence) else gradients[0]

    return whole_if_compiled(differentiated, value_and_grad, function, argnums, has_aux)


def grad(function: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Function:
    """Make a function that returns the gradient, or with `has_aux`, `(gradient, aux)`."""
    both = value_and_grad(function, argnums, has_aux)

    @functools.wraps(function, updated=())
    def gradient(*args: Any, **kwargs: Any) -> Any:
        value, gradients = both(*args, **kwargs)
        return (gradients, value[1]) if has_aux else gradients

    return gradient


def vjp(function: Function, *args: Any) -> tuple[Any, Callable[[Any], tuple[Any, ...]]]:
    """Return `function(*args)` and its pullback, which may be called any number of times.

    `pullback(g)`, with `g` nested like the value, gives one gradient for each argument.
    """
    tape = Tape(function, args, "vjp", has_aux=False)

    def pullback(cotangent: Any) -> tuple[Any, ...]:
        seeds = trees.flatten_like(tape.output_structure, cotangent, "vjp: the cotangent")
        return tape.pull_back(seeds, retain=True)

    # The graph may have saved these very arrays, and the caller is free to change what it gets.
    value = trees.map_leaves(lambda y: y.copy() if type(y) is np.ndarray else y, tape.value())
    return value, pullback


def _check_real_scalar(tape: Tape) -> None:
    if tape.output_structure is not None:
        found = "a container (pass has_aux=True to return more)"
    elif (output := tape.outputs[0]).size != 1:
        found = f"shape {output.shape} (sum it, or use vjp or jacobian)"
    elif output.dtype.kind == "c":
        found = "a complex number (take np.real or np.abs of it, or use vjp)"
    else:
        return
    raise TypeError(f"grad needs a function that returns a real scalar, but it returned {found}.")
