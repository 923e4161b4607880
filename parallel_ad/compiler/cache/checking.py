"""`jit(check=True)`: compares a replay with running the function's Python again."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from parallel_ad.compiler.buffers.plan import Values
from parallel_ad.compiler.buffers.views import View
from parallel_ad.compiler.trace import Trace
from parallel_ad.errors import TraceError


def checked_replay(cached: Trace, eager: Trace, arguments: Sequence[Any]) -> Any:
    """`eager` is a new trace of this call, whose example values are the eager results.

    A trace performs no effects, so its values are true only up to the first. Beyond that, we
    compare what the two traces froze.
    """
    old, new = _leaving(cached), _leaving(eager)
    reads = [view for _, view in cached.segments[0].reads]
    drawn = eager.drawn or []
    if (len(old), len(reads)) != (len(new), len(drawn)) or not all(map(_alike, old, new)):
        raise _stale("results or effects")
    values = cached.bind(arguments)
    if cached.frozen() != eager.frozen():
        raise _stale("constants")
    values.update((view.buffer, value) for view, value in zip(reads, drawn, strict=True))
    return cached.replay(arguments, values, lambda: _compare(old, new, values, eager))


def _leaving(trace: Trace) -> list[Any]:
    effects = [segment.effect for segment in trace.segments if segment.effect]
    return [*(x for effect in effects for x in effect.operands if type(x) is View), *trace.results]


def _alike(old: Any, new: Any) -> bool:
    if type(old) is View and type(new) is View:
        return (old.shape, old.dtype) == (new.shape, new.dtype)
    return repr(old) == repr(new)


def _compare(old: list[Any], new: list[Any], values: Values, eager: Trace) -> None:
    for replayed, traced in zip(old, new, strict=True):
        if type(replayed) is not View or replayed.buffer not in values:
            continue
        expected = eager.examples[traced.buffer]
        tolerance = np.finfo(expected.dtype).eps ** 0.5 if expected.dtype.kind in "fc" else 0
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=0) if tolerance else 0
        actual = values[replayed.buffer]
        if not np.allclose(actual, expected, tolerance, tolerance * scale, equal_nan=True):
            raise _stale("values")


def _stale(what: str) -> TraceError:
    return TraceError(
        f"jit(check=True): the compiled and the eager run differ in their {what}. The function "
        "depends on something that Python computed while it was traced, such as a global number, "
        "an attribute or a NumPy call on plain arrays. Pass that as an argument."
    )
