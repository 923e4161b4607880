"""`jit(check=True)`: compares what a plan gave with what its operations give eagerly."""

from collections.abc import Sequence

import numpy as np

from parallel_ad.arrays import Array
from parallel_ad.errors import TraceError


def compare(compiled: Sequence[Array], eager: Sequence[Array]) -> None:
    if not all(map(_agree, compiled, eager)):
        raise TraceError(
            "jit(check=True): the compiled and the eager run differ by more than rounding. Either "
            "the function magnifies rounding errors, or the compiler is at fault."
        )


def _agree(actual: Array, expected: Array) -> bool:
    tolerance = np.finfo(expected.dtype).eps ** 0.5 if expected.dtype.kind in "fc" else 0
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0) if tolerance else 0
    return bool(np.allclose(actual, expected, tolerance, tolerance * scale, equal_nan=True))
