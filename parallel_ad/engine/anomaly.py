"""Anomaly mode: stop at the operation that first makes a NaN, and name the user's line."""

import linecache
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from parallel_ad.core.deferred import Deferred
from parallel_ad.core.introspection import LIBRARIES, callers, module_name
from parallel_ad.core.mode import Watcher, changed_mode, current_mode
from parallel_ad.core.operation import Operation, name_of
from parallel_ad.core.sparse_gradient import Gradient, stored_values
from parallel_ad.core.tensor import Tensor, Value, unwrap
from parallel_ad.errors import AnomalyError

T = TypeVar("T")


def _has_nan(value: object) -> bool:
    if isinstance(value, tuple | list):
        return any(map(_has_nan, value))
    if isinstance(value, Deferred):
        fields: Sequence[str] = value.__slots__
        return any(_has_nan(getattr(value, field)) for field in fields)
    value = unwrap(value)
    return isinstance(value, np.ndarray | np.generic | float | complex) and bool(
        np.any(value != value)
    )


def _users_line() -> str:
    for frame in callers():
        if not module_name(frame).startswith(LIBRARIES):
            file, line = frame.f_code.co_filename, frame.f_lineno
            return f"{file}, line {line}\n    {linecache.getline(file, line).strip()}"
        # A built-in rule may run on a worker, whose stack has none of the user's code.
        if frame.f_code is _NanWatcher.backward.__code__:
            return _origin(frame.f_locals["operation"])
    return "an unknown line"


def _origin(operation: Operation) -> str:
    return operation._origin_line or "a line that ran outside detect_anomaly"


class _NanWatcher:
    def forward(self, operation: Operation, inputs: Sequence[Value], run: Callable[[], T]) -> T:
        operation._origin_line = _users_line()
        operation._constant_inputs = {
            k for k, x in enumerate(inputs) if not (isinstance(x, Tensor) and x.requires_grad)
        }
        result = run()
        if _has_nan(result):
            verb = "was given" if _has_nan(inputs) else "made"
            raise AnomalyError(
                f"{name_of(operation)}.forward {verb} a NaN, at {operation._origin_line}"
            )
        return result

    def backward(self, operation: Operation, grad: Value | None, run: Callable[[], T]) -> T:
        if _has_nan(grad):
            raise AnomalyError(
                f"{name_of(operation)}.backward was given a NaN, from the seed or from a sum of "
                f"infinite gradients. Its forward was called at {_origin(operation)}"
            )
        result = run()
        entries = result if isinstance(result, tuple | list) else [result]
        # `grad` is None for a function that a rule returned, which runs only if it is needed.
        unused = () if grad is None else operation._constant_inputs
        if any(_has_nan(entry) for k, entry in enumerate(entries) if k not in unused):
            raise AnomalyError(
                f"{name_of(operation)}.backward made a NaN. Its forward was called at "
                f"{_origin(operation)}"
            )
        return result


def check_totals(watcher: Watcher, gradients: Sequence[Value | Gradient]) -> None:
    """Infinities can cancel in the last sums of a pass, which no rule sees."""
    if isinstance(watcher, _NanWatcher):
        for gradient in (x for x in gradients if _has_nan(stored_values(unwrap(x)))):
            raise AnomalyError(
                f"Adding up a gradient of shape {gradient.shape} made a NaN, from infinite "
                f"parts, in the pass started at {_users_line()}"
            )


def is_detecting() -> bool:
    return isinstance(current_mode().watcher, _NanWatcher)


def detect_anomaly() -> changed_mode:
    """Raise AnomalyError at the first NaN, forward or backward.

    Compiled functions run eagerly, and `vmap` takes one member at a time.
    """
    return changed_mode(watcher=_NanWatcher())
