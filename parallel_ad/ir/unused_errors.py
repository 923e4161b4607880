"""Keeps the errors of a body's unused work, as of a `cholesky` that only checks a matrix."""

import sys
from collections.abc import Sequence
from types import FrameType

import numpy as np

from parallel_ad.core.tensor import Tensor
from parallel_ad.ir.graph import Step, Var
from parallel_ad.ops.failures import unless

# These leave much unused that no Python loop would have computed. An assignment takes views again.
_DERIVING = tuple(f"parallel_ad.{x}" for x in ("transforms", "engine", "solvers", "ops.assignment"))


def is_users_call() -> bool:
    """Whether the user's code asked for the operation that is being recorded."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if not (module := frame.f_globals.get("__name__", "")).startswith(("parallel_ad", "numpy")):
            return True
        if module.startswith(_DERIVING):
            break
        frame = frame.f_back
    return False


def unused_among(
    risky: Sequence[Tensor], steps: Sequence[Step], outputs: list[Var]
) -> list[Tensor]:
    """`risky` has the first result of each Step that may raise."""
    needed = set(outputs)
    for step in reversed(steps) if risky else ():
        if not needed.isdisjoint(step.outputs):
            needed.update(step.inputs, step.outputs)
    return [x for x in risky if x._slot not in needed]


def depending_on(unused: Sequence[Tensor], results: Sequence[Tensor]) -> list[Tensor]:
    """The same results, which now cannot be computed without that work."""
    never = np.any(np.stack([np.any(x != x) for x in unused])) & False
    # A plan would call Python to pass an integer on, such as a loop's counter.
    kinds = "f" if any(y.dtype.kind == "f" for y in results) else "biuc"
    return [unless(never, y, "Never raised.") if y.dtype.kind in kinds else y for y in results]
