"""The ufuncs of `scipy.special`, imported on first use because SciPy is slow to import."""

import inspect
from collections.abc import Callable

import numpy as np

from parallel_ad.core.tensor import Value


class _SpecialUfuncs:
    def __getattr__(self, name: str) -> Callable[..., Value]:
        from scipy import special

        # With SCIPY_ARRAY_API set, SciPy wraps its ufuncs in functions.
        if not isinstance(ufunc := inspect.unwrap(getattr(special, name)), np.ufunc):
            raise AttributeError(f"scipy.special.{name} is not a ufunc.")
        setattr(self, name, ufunc)
        return ufunc


sp = _SpecialUfuncs()
