"""Joins a routine's NumPy definition to the C ufunc of the same name."""

import functools
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from parallel_ad.arrays import Array
from parallel_ad.native import extension

#: `on_workers(function, *inputs)` calls it. A plain ufunc on large blocks is shared out in tiles.
on_workers = extension.elementwise
KERNELS: dict[str, "Kernel"] = {}
_NUMBERS = frozenset({float, int})
_IN_C = frozenset(map(np.dtype, "fd?i"))


class Kernel:
    """Runs in C on float32 and float64, and as the decorated function on anything else.

    `signature` gives the core dimensions, as for a generalised ufunc. None means elementwise.
    """

    #: The time of its arithmetic, for plans. At 0, backends/cpu/instructions/costs.py decides.
    ns_per_byte = 0.0
    #: Whether its C shares a long call among idle workers (native/kernels/loops.h).
    makes_pieces = False

    def __init__(self, definition: Callable[..., Any], signature: str | None, name: str) -> None:
        self.definition = definition
        self.signature = signature
        self.__name__ = name
        self.ufunc: np.ufunc | None = getattr(extension, self.__name__, None)
        KERNELS[self.__name__] = self

    def __call__(self, *arrays: Any, out: tuple[Array, ...] | None = None) -> Any:
        if self.ufunc is not None and (out is None or out[0].dtype.char in "fd"):
            for array in arrays:
                if type(array) not in _NUMBERS and getattr(array, "dtype", None) not in _IN_C:
                    break
            else:
                return (
                    on_workers(self.ufunc, *arrays) if out is None else self.ufunc(*arrays, out=out)
                )
        result = self.definition(*arrays)
        if out is None:
            return result
        for target, value in zip(out, result if len(out) > 1 else [result], strict=True):
            target[...] = value
        return out if len(out) > 1 else out[0]


def kernel(
    signature: str | None = None, makes_pieces: bool = False
) -> Callable[[Callable[..., Any]], Kernel]:
    def decorate(definition: Callable[..., Any]) -> Kernel:
        made = Kernel(definition, signature, definition.__name__)
        made.makes_pieces = makes_pieces and made.ufunc is not None
        return made

    return decorate


@functools.cache
def core_dimensions(signature: str | None) -> list[list[str]]:
    """The names of each operand's core dimensions. Empty for an elementwise routine."""
    return [re.findall(r"\w+", operand) for operand in re.findall(r"\((.*?)\)", signature or "")]
