"""Under `jit`, a solver is traced whole if the user's function allows it, or else not at all.

So a function that counts its calls, logs or draws is called just as it is in eager mode.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from parallel_ad.core.mode import current_mode
from parallel_ad.ir.bodies import record
from parallel_ad.solvers.vectors import as_arguments
from parallel_ad.transforms.fallback import refuse_draws, traced_or_looped, trusted
from parallel_ad.transforms.signatures import Function
from parallel_ad.trees import Tree

T = TypeVar("T")


def traced_if_pure(
    caller: str, roots: Sequence[object], example: Callable[[], object], solve: Callable[[], T]
) -> T:
    """`solve()`. `example` calls the user's functions, which are among the `roots`, once."""
    if (tracer := current_mode().tracer) is None or not tracer.is_real:
        return solve()

    def trace() -> Callable[[], T]:
        refuse_draws(record(example, [], caller).draws, caller)
        return trusted()(solve)

    return traced_or_looped(caller, roots, trace, solve)


def solve_from(
    caller: str, function: Function, start: Function, args: object, solve: Callable[[Function], T]
) -> T:
    """`solve(f)` for `f(x) = function(x, *args)`, traced whole if `function` is pure."""
    extra = as_arguments(args)

    def bound(x: Tree) -> Tree:
        return function(x, *extra)

    return traced_if_pure(caller, [function, *extra], lambda: bound(start()), partial(solve, bound))
