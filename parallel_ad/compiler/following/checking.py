"""`jit(check=True)`: compares what a plan gave with what its operations give eagerly."""

from collections.abc import Iterable, Sequence

import numpy as np

from parallel_ad.arrays import Array
from parallel_ad.errors import TraceError

_ROUNDINGS = 64


def compare(compiled: Sequence[Array], eager: Sequence[Array], terms: Iterable[Array]) -> None:
    """`terms` are the intermediate values, whose size sets the tolerance where they cancel."""
    largest = max(map(_largest, terms), default=0.0)
    if not all(_agree(a, b, largest) for a, b in zip(compiled, eager, strict=False)):
        raise TraceError(
            "jit(check=True): the compiled and the eager run differ by more than rounding. Either "
            "the function magnifies rounding errors, or the compiler is at fault."
        )


def _agree(actual: Array, expected: Array, largest_term: float) -> bool:
    unit = float(np.finfo(expected.dtype).eps) if expected.dtype.kind in "fc" else 0.0
    slack = unit**0.5 * _largest(expected) + _ROUNDINGS * unit * largest_term
    return bool(np.allclose(actual, expected, unit**0.5, slack, equal_nan=True))


def _largest(array: Array) -> float:
    is_inexact = array.dtype.kind in "fc"
    return float(np.abs(array[np.isfinite(array)]).max(initial=0)) if is_inexact else 0.0
