"""Keeps unused work in a traced body if it may raise, like a `cholesky` that checks a matrix."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from parallel_ad.core.introspection import LIBRARIES, callers, module_name
from parallel_ad.core.tensor import Tensor
from parallel_ad.ir.graph import Step, Var
from parallel_ad.ops.checks import unless

# These derive operations that the Python loop would never have run, so their errors do not count.
_DERIVING = tuple(f"parallel_ad.{x}" for x in ("transforms", "engine", "solvers", "ops.assignment"))


def is_users_call() -> bool:
    """Whether the user's code asked for the operation that is being recorded."""
    for module in map(module_name, callers()):
        if module.startswith(_DERIVING) or not module.startswith(LIBRARIES):
            return not module.startswith(_DERIVING)
    return False


def unused_among(
    risky: Sequence[Tensor], steps: Sequence[Step], outputs: list[Var]
) -> list[Tensor]:
    """Those of `risky`, the first results of Steps that may raise, that no output depends on."""
    needed = set(outputs)
    for step in reversed(steps) if risky else ():
        if not needed.isdisjoint(step.outputs):
            needed.update(step.inputs, step.outputs)
    return [x for x in risky if x._slot not in needed]


def depending_on(unused: Sequence[Tensor], results: Sequence[Tensor]) -> list[Tensor]:
    """The same results, made to depend on `unused`, so that no pass drops it."""
    never: Any = np.any(np.stack([np.any(x != x) for x in unused])) & False
    # Floats are preferred, since a plan calls Python to pass on an integer such as a loop counter.
    kinds = "f" if any(y.dtype.kind == "f" for y in results) else "biuc"
    guarded = (unless(never, y, "Never raised.") if y.dtype.kind in kinds else y for y in results)
    return cast(list[Tensor], list(guarded))
