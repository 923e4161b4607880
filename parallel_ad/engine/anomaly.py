"""Anomaly mode: stop at the operation that first makes a NaN, and name the user's line."""

import inspect
import linecache
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from parallel_ad.arrays import Value
from parallel_ad.errors import AnomalyError
from parallel_ad.graph.deferred import Deferred
from parallel_ad.graph.mode import changed_mode
from parallel_ad.graph.operation import name_of
from parallel_ad.graph.tensor import unwrap

T = TypeVar("T")
_LIBRARIES = tuple(f"{Path(file).parents[up]}/" for file, up in ((__file__, 1), (np.__file__, 0)))


def _has_nan(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return any(map(_has_nan, value))
    if isinstance(value, Deferred):
        fields: Sequence[str] = value.__slots__
        return any(_has_nan(getattr(value, field)) for field in fields)
    value = unwrap(value)
    return isinstance(value, np.ndarray | np.generic | float) and bool(np.any(value != value))


def _users_line() -> str:
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    if frame is None:
        return "an unknown line"
    file, line = frame.f_code.co_filename, frame.f_lineno
    return f"{file}, line {line}\n    {linecache.getline(file, line).strip()}"


class _NanWatcher:
    def forward(self, operation: Any, inputs: Sequence[Value], run: Callable[[], T]) -> T:
        operation._origin_line = _users_line()
        result = run()
        if _has_nan(result):
            verb = "was given" if _has_nan(inputs) else "made"
            raise AnomalyError(
                f"{name_of(operation)}.forward {verb} a NaN, at {operation._origin_line}"
            )
        return result

    def backward(self, operation: Any, grad: Value, run: Callable[[], T]) -> T:
        result = run()
        if _has_nan(result):
            line = operation._origin_line or "a line that ran outside detect_anomaly"
            raise AnomalyError(
                f"{name_of(operation)}.backward made a NaN. Its forward was called at {line}"
            )
        return result


def detect_anomaly() -> changed_mode:
    """Raise AnomalyError at the first NaN, forward or backward. Compiled functions run eagerly."""
    return changed_mode(watcher=_NanWatcher())
