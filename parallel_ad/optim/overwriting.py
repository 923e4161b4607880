"""Lets a large step write over the arrays that it has done with, instead of making new ones.

Gradients and running arrays are read only under their Parameter's lock, which the step holds. So
one that nothing else refers to can be overwritten unseen: a running array by its next value, and a
gradient by the next weight. Weights are read with no lock, and are never overwritten.

This is for the rules that run in NumPy. native/python/updates.c does the same for its own,
at any size.
"""

import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from parallel_ad.core.ownership import is_donatable
from parallel_ad.optim.groups import Slot
from parallel_ad.runtime import sync

#: Elements. A smaller step would lose more to holding back signals than it gains.
WORTH_OVERWRITING = 1 << 19


def may_run_to_the_end(error_modes: Mapping[str, Any]) -> bool:
    return {"ignore", "warn"}.issuperset(error_modes.values())


def spare_arrays(slots: Iterable[Slot]) -> set[int]:
    """The ids of the gradients and running arrays that may be overwritten. Needs the locks."""
    spare: set[int] = set()
    if not may_run_to_the_end(np.geterr()):
        return spare
    for slot in slots:
        leaf, buffers = slot.parameter._node, slot.history[1]
        if leaf.grad is None:
            continue
        if type(leaf.grad) is not np.ndarray:  # Updates of rows may fail after the others ran.
            return set()
        if leaf.dtype.char in "fd":
            spare.update(id(buffers[name]) for name in buffers if is_donatable(buffers, name))
            if is_donatable(leaf, "grad"):
                spare.add(id(leaf.grad))
    return spare


def to_the_end(step: Callable[[], object]) -> None:
    """Run a step that cannot be undone. Signals, and warnings, which may be errors, come after."""
    noticed: set[str] = set()
    modes: Any = {kind: "call" for kind, mode in np.geterr().items() if mode == "warn"}
    with np.errstate(call=lambda kind, _: noticed.add(kind), **modes):
        sync.uninterrupted(step)
    for kind in sorted(noticed):
        warn_of(kind)


def warn_of(kind: str) -> None:
    warnings.warn(f"{kind} encountered in an optimizer's step", RuntimeWarning, stacklevel=2)
