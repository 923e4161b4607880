"""Names that let a type checker treat NumPy's scalars and `abs` as Values, at no cost in a loop."""

import builtins
from collections.abc import Callable
from typing import cast

import numpy as np

from parallel_ad.core.tensor import Value

abs: Callable[[Value], Value] = builtins.abs  # type: ignore[assignment]
FALSE, TRUE, ZERO = cast(tuple[Value, ...], (np.False_, np.True_, np.int64(0)))
