"""Densities of the form `exp(rest) * base**exponent * ...`, whose bases may be zero."""

from typing import NamedTuple

import numpy as np

from parallel_ad.core.tensor import Value, known
from parallel_ad.ops.scipy_special import sp


class Factor(NamedTuple):
    """`x**exponent`, or with `complement`, `(1 - x)**exponent`."""

    exponent: Value
    x: Value
    complement: bool = False

    def logarithm(self) -> Value:
        if self.complement:
            return sp.xlog1py(self.exponent, -self.x)
        return sp.xlogy(self.exponent, self.x)

    def split(self) -> tuple[Value, Value | None]:
        """The power as `exp(logarithm) * multiplier`. A multiplier of None stands for 1.

        A zero base goes in the multiplier, since `exp(log(x))` has no finite derivative at 0.
        """
        vanishes = self.x == int(self.complement)
        if nowhere(vanishes):
            return self.logarithm(), None
        regular = self._replace(x=np.where(vanishes, int(not self.complement), self.x))
        base = np.where(vanishes, 1 - self.x if self.complement else self.x, 1.0)
        return regular.logarithm(), base**self.exponent


class Density:
    def __init__(self, rest: Value | float, *factors: Factor) -> None:
        self.rest, self.factors = rest, factors

    def logarithm(self) -> Value:
        first, *others = (factor.logarithm() for factor in self.factors)
        return sum(others, self.rest + first)

    def value(self) -> Value:
        parts = [factor.split() for factor in self.factors]
        y: Value = np.exp(sum((logarithm for logarithm, _ in parts), self.rest))
        for _, multiplier in parts:
            y = scaled(y, multiplier)
        return y


def scaled(y: Value, multiplier: Value | None) -> Value:
    """`y * multiplier`. A multiplier of 0 or infinity wins, even if `y` over- or underflowed."""
    if multiplier is None:
        return y
    beyond = ((multiplier == 0) & (y == np.inf)) | ((multiplier == np.inf) & (y == 0))
    return np.where(beyond, 1.0, y) * multiplier


def nowhere(mask: Value) -> bool:
    """Whether a mask is sure to be all False, so that the work for its elements can be skipped."""
    return (values := known(mask)) is not None and not values.any()
