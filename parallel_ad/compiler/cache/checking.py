"""`jit(check=True)`: compares a replay with running the function's Python again."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from parallel_ad.arrays import Array, Value
from parallel_ad.compiler.trace import Trace
from parallel_ad.errors import TraceError
from parallel_ad.graph.mode import no_grad
from parallel_ad.graph.tensor import resolved, unwrap
from parallel_ad.ir.replay import replay


def checked_replay(cached: Trace, fresh: Trace, arguments: Sequence[Any]) -> Any:
    """`fresh` is a new trace of this call. Its segments run eagerly, beside the cached ones.

    Only the cached trace reads outside state and takes effects, so those happen once.
    """
    if _outline(cached) != _outline(fresh):
        raise _stale("results or effects")
    values = fresh.start([resolved(x) if hasattr(x, "_slot") else x for x in arguments])

    def compare(number: int, outside: Sequence[Value], leaving: Sequence[Value]) -> None:
        old, new = cached.segments[number].tensors.values(), fresh.segments[number].tensors.values()
        seen = dict(zip(map(id, old), outside, strict=False))
        given = [*(seen.get(id(tensor), tensor) for tensor in new), *outside[len(old) :]]
        with no_grad(), np.errstate(all="ignore"):
            expected = fresh.advance(number, values, given, replay)
        if not all(map(_agree, map(unwrap, leaving), map(unwrap, expected))):
            raise _stale("values")

    return cached.replay(arguments, compare)


def _outline(trace: Trace) -> list[object]:
    outline: list[object] = [repr(trace.constants)]
    for segment in trace.segments:
        variables = [*segment.leaving, *segment.outside_vars()[len(segment.tensors) :]]
        outline.append([(var.shape, var.dtype) for var in variables])
        operands = segment.effect.operands if segment.effect else ()
        outline.append([repr(x) for x in operands if isinstance(x, int | float | str)])
    return outline


def _agree(actual: Array, expected: Array) -> bool:
    expected = np.asarray(expected)
    tolerance = np.finfo(expected.dtype).eps ** 0.5 if expected.dtype.kind in "fc" else 0
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0) if tolerance else 0
    return bool(np.allclose(actual, expected, tolerance, tolerance * scale, equal_nan=True))


def _stale(what: str) -> TraceError:
    return TraceError(
        f"jit(check=True): the compiled and the eager run differ in their {what}. The function "
        "depends on something that Python computed while it was traced, such as a global number, "
        "an attribute or a NumPy call on plain arrays. Pass that as an argument."
    )
