"""grad, value_and_grad and vjp."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from parallel_ad import trees
from parallel_ad.engine.tape import Tape
from parallel_ad.transforms.signatures import Function, P, R, Transformed, wraps
from parallel_ad.trees import Tree

#: The position of an argument, or the positions of several.
Argnums: TypeAlias = int | Sequence[int]


def whole_if_compiled(
    transformed: Transformed[P, R],
    transform: Function,
    function: Callable[P, Tree],
    *options: object,
) -> Transformed[P, R]:
    """`transformed`, which is `transform(function, *options)`, compiled if `function` is."""
    if not hasattr(type(function), "_run_transformed"):
        return transformed

    @wraps(function)
    def whole(*args: Tree, **kwargs: Tree) -> Tree:
        result = function._run_transformed(transform, options, args, kwargs)  # type: ignore[attr-defined]
        return transformed(*args, **kwargs) if result is NotImplemented else result

    return whole


def positions_of(argnums: Argnums, count: int, what: str) -> list[int]:
    positions = list(argnums) if isinstance(argnums, Sequence) else [argnums]
    if not all(-count <= position < count for position in positions):
        raise TypeError(f"{what} is {argnums}, but the call has {count} positional arguments.")
    return [position % count for position in positions]


def select_arguments(
    function: Function, argnums: Argnums, args: Sequence[Tree], kwargs: dict[str, Tree], caller: str
) -> tuple[Function, list[Tree]]:
    """A function of the chosen arguments alone, and those arguments."""
    positions = positions_of(argnums, len(args), f"{caller}: argnums")
    if len(set(positions)) != len(positions):
        raise ValueError(f"{caller}: argnums {argnums} names an argument twice.")

    def of_chosen(*chosen: Tree) -> Tree:
        complete = list(args)
        for position, argument in zip(positions, chosen, strict=True):
            complete[position] = argument
        return function(*complete, **kwargs)

    return of_chosen, [args[position] for position in positions]


def value_and_grad(
    function: Callable[P, Tree], argnums: Argnums = 0, has_aux: bool = False
) -> Transformed[P, tuple[Tree, Tree]]:
    """Make a function that returns `(value, gradient)` of a function with a real scalar result.

    The gradient is nested like the argument, and is a tuple if `argnums` is. With `has_aux`,
    `function` returns `(value, aux)` and the result is `((value, aux), gradient)`.
    """

    @wraps(function)
    def differentiated(*args: Tree, **kwargs: Tree) -> tuple[Tree, Tree]:
        tape = Tape(*select_arguments(function, argnums, args, kwargs, "grad"), "grad", has_aux)
        _check_real_scalar(tape)
        value = (tape.value(), tape.aux()) if has_aux else tape.value()
        gradients = tape.pull_back([None], retain=False)
        return value, gradients if isinstance(argnums, Sequence) else gradients[0]

    return whole_if_compiled(differentiated, value_and_grad, function, argnums, has_aux)


def grad(
    function: Callable[P, Tree], argnums: Argnums = 0, has_aux: bool = False
) -> Transformed[P, Tree]:
    """Make a function that returns the gradient, or with `has_aux`, `(gradient, aux)`."""
    both = value_and_grad(function, argnums, has_aux)

    @wraps(function)
    def gradient(*args: P.args, **kwargs: P.kwargs) -> Tree:
        value, gradients = both(*args, **kwargs)
        return (gradients, value[1]) if has_aux else gradients

    return gradient


def vjp(function: Function, *args: Tree) -> tuple[Tree, Callable[[Tree], tuple[Tree, ...]]]:
    """Return `function(*args)` and its pullback, which may be called any number of times.

    `pullback(g)`, with `g` nested like the value, gives one gradient for each argument.
    """
    tape = Tape(function, args, "vjp", has_aux=False)

    def pullback(cotangent: Tree) -> tuple[Tree, ...]:
        seeds = trees.flatten_like(tape.output_structure, cotangent, "vjp: the cotangent")
        return tape.pull_back(seeds, retain=True)

    return tape.copied_value(), pullback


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
