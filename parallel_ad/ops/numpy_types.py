"""Types for calling NumPy on a `Value`, where NumPy's stubs know only of ndarrays.

Two more gaps need no help from here. The builtin `abs` of a union is inferred as `object`, so write
`np.abs`. Where a stub returns `Any`, name the result in an annotated assignment.
"""

from collections.abc import Callable, Sequence
from typing import Literal, TypeAlias

import numpy as np

from parallel_ad.core.tensor import Value

#: One axis or several.
Axes: TypeAlias = int | Sequence[int]
ShapeLike: TypeAlias = int | Sequence[int]
Casting: TypeAlias = Literal["no", "equiv", "safe", "same_kind", "unsafe"]

#: NumPy's own function, which takes Tensors although its stub does not.
moveaxis: Callable[[Value, Axes, Axes], Value] = np.moveaxis  # type: ignore[assignment]
