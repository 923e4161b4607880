"""One step of an optimizer: plan each Parameter's update, compute it, and swap all in at once.

An update writes over the arrays that `is_donatable` allows, and otherwise into new ones: a new
weight goes over its gradient, and a running array over its last value. Both are read only under the
Parameter's lock, which the step holds. A weight is read with no lock, so it is never overwritten.

`DenseStep` in native/python/updates.c is the twin of `_plan_dense` and the rules of SGD and Adam.
"""

import math
import warnings
from collections.abc import Callable, Container, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from parallel_ad.arrays import Array
from parallel_ad.core.ownership import is_donatable
from parallel_ad.core.sparse_gradient import SparseGradient
from parallel_ad.native import extension
from parallel_ad.optim.clipping import clip_values, total_norm
from parallel_ad.optim.groups import Group, Slot, buffer_dtype, fitted_buffer
from parallel_ad.optim.rows import RowUpdate, swap_and_queue
from parallel_ad.optim.tiles import Rule, Update, run_updates
from parallel_ad.runtime import sync
from parallel_ad.state.iterations import Assignment
from parallel_ad.state.row_store import Queue

if TYPE_CHECKING:
    from parallel_ad.optim.optimizer import Optimizer

#: Elements. In NumPy, a smaller step loses more by holding back signals than it gains in place.
WORTH_OVERWRITING = 1 << 19
_NEVER_RAISING = frozenset({"ignore", "warn"})
_DenseStep: "type[extension.DenseStep] | None" = extension.DenseStep


def take_step(
    optimizer: "Optimizer",
    groups: Sequence[Group],
    clip_norm: float | None,
    clip_value: float | None,
) -> Queue:
    """Needs the optimizer's locks. Returns the updates of rows, to be finished without them."""
    swaps: list[Assignment] = []
    scale = 1.0
    if clip_norm is not None and (norm := _norm(groups, clip_value)) is not None:
        if clip_norm < math.inf:
            scale = min(clip_norm / (norm + 1e-6), 1.0)  # As in PyTorch's `clip_grad_norm_`.
        swaps.append((optimizer, "_grad_norm", norm))

    # A step that overwrites cannot be undone, so nothing may stop it once it has begun to write.
    error_modes, logged = np.geterr(), optimizer._must_log_next_step()
    in_c, may_overwrite = None, False
    if _NEVER_RAISING.issuperset(error_modes.values()):
        if clip_value is None and _DenseStep and optimizer._native_rule(groups[0]._settings, 1):
            in_c = _DenseStep(logged)
        elif optimizer._elements >= WORTH_OVERWRITING:
            grads = (slot.parameter._node.grad for group in groups for slot in group._slots)
            may_overwrite = SparseGradient not in map(type, grads)  # Their updates may fail.

    updates: list[Update] = []
    row_updates: list[RowUpdate] = []
    overwrites = False
    for group in groups:
        settings = group._settings
        slots: Sequence[Slot] = group._slots
        names, factor = optimizer._buffers(settings), -scale if settings["maximize"] else scale
        if in_c:  # It returns the slots that it leaves to NumPy.
            rule_at = partial(optimizer._native_rule, settings)
            slots = in_c.take(group._slots, names, rule_at, factor, swaps)
        rules: dict[int, Rule] = {}
        for slot in slots:
            spare = _spare_arrays(slot, logged) if may_overwrite else ()
            if (grad := slot.parameter._node.grad) is None:
                continue
            if clip_value is not None:
                grad = clip_values(grad, clip_value)
            count, buffers = slot.history
            if isinstance(grad, SparseGradient):
                by_row = optimizer._row_rule(settings, count + 1)
                if by_row is not None and len(buffers) <= len(names):
                    row_updates.append(RowUpdate(slot, grad, by_row, factor, names, settings))
                    continue
                grad = grad.to_dense()
            elif not optimizer._takes_dense:
                raise TypeError(
                    f"{type(optimizer).__name__} takes only sparse gradients, but one of shape "
                    f"{grad.shape} is dense. Give that Parameter to Adam, or use it only in "
                    "lookups with sparse=True, outside scan, vmap and the like."
                )
            age = count + 1 if buffers else 1  # Momentum that is switched on late begins then.
            if age not in rules:
                rules[age] = optimizer._scaled_rule(settings, age, factor)
            arrays = _plan_dense(slot, grad, names, optimizer._start(settings), spare, swaps)
            updates.append((rules[age], arrays))
            overwrites |= bool(spare)
    optimizer._note_step(swaps, logged and not row_updates)  # Rows are updated in place.

    def commit() -> Queue:
        if updates:
            run_updates(updates)
        return swap_and_queue(optimizer, swaps, [in_c] if in_c else [], row_updates)

    if overwrites:
        _without_interruption(commit)
        return ()
    accesses = commit()
    for mode, kind in in_c.troubles() if in_c else ():
        if error_modes.get(mode) == "warn":
            _warn_of(kind)
    return accesses


def _spare_arrays(slot: Slot, logged: bool) -> set[int]:
    """The ids of the arrays that may be overwritten. The undo log needs the old running arrays."""
    leaf, buffers = slot.parameter._node, {} if logged else slot.history[1]
    if leaf.dtype.char not in "fd":
        return set()
    spare = {id(buffers[name]) for name in buffers if is_donatable(buffers, name)}
    return spare | {id(leaf.grad)} if is_donatable(leaf, "grad") else spare


def _plan_dense(
    slot: Slot,
    grad: Array,
    names: Sequence[str],
    start: float,
    spare: Container[int],
    swaps: list[Assignment],
) -> list[Array]:
    """Return a rule's operands, and add the swaps that install its results."""
    parameter, (count, buffers) = slot.parameter, slot.history
    weight = parameter._data
    shape, dtype, kept = weight.shape, weight.dtype, buffer_dtype(weight)
    new_weight = grad if id(grad) in spare else np.empty(shape, dtype)
    arrays, new_buffers = [grad, weight], {}
    for name in names:
        old = buffers.get(name)
        if old is None or old.shape != shape or old.dtype != kept:
            old = fitted_buffer(old, parameter, start)
        arrays.append(old)
        new_buffers[name] = old if id(old) in spare else np.empty(shape, kept)
    arrays += (new_weight, *new_buffers.values())
    swaps += (
        (parameter, "_data", new_weight),
        (parameter._node, "grad", None),
        # A running array whose setting is switched off is kept, in case it is switched on again.
        (slot, "history", (count + 1, buffers | new_buffers)),
    )
    if dtype.kind == "c":  # As in PyTorch, the two parts are two real weights.
        return [array.ravel().view(weight.real.dtype) for array in arrays]
    return arrays


def _norm(groups: Sequence[Group], clip_value: float | None) -> float | None:
    grads = [
        grad if clip_value is None else clip_values(grad, clip_value)
        for group in groups
        for slot in group._slots
        if (grad := slot.parameter._node.grad) is not None
    ]
    return total_norm(grads) if grads else None


def _without_interruption(work: Callable[[], object]) -> None:
    """Signals come after `work`, and so do warnings, which a filter may turn into errors."""
    noticed: set[str] = set()
    modes: Any = {kind: "call" for kind, mode in np.geterr().items() if mode == "warn"}
    with np.errstate(call=lambda kind, _: noticed.add(kind), **modes):
        sync.uninterrupted(work)
    for kind in sorted(noticed):
        _warn_of(kind)


def _warn_of(kind: str) -> None:
    warnings.warn(f"{kind} encountered in an optimizer's step", RuntimeWarning, stacklevel=2)
