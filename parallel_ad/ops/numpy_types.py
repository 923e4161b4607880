"""Types for calling NumPy on a `Value`, where NumPy's stubs know only of ndarrays.

Two more gaps need no help from here. The builtin `abs` of a union is inferred as `object`, so write
`np.abs`. Where a stub returns `Any`, name the result in an annotated assignment.
"""

from collections.abc import Callable, Sequence
from typing import Literal, TypeAlias

import numpy as np
import numpy.typing as npt

from parallel_ad.core.tensor import Value

#: One axis, several, or None for all.
Axes: TypeAlias = int | Sequence[int] | None
ShapeLike: TypeAlias = int | Sequence[int]
DTypeLike: TypeAlias = npt.DTypeLike | None
#: A boolean array, or one bool for all of its elements.
Mask: TypeAlias = Value | bool
Casting: TypeAlias = Literal["no", "equiv", "safe", "same_kind", "unsafe"]

#: NumPy's own function, which takes Tensors although its stub does not.
moveaxis: Callable[[Value, ShapeLike, ShapeLike], Value] = np.moveaxis  # type: ignore[assignment]
