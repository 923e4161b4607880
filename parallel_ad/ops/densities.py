"""Densities of the form `exp(rest) * base**exponent * ...`, whose bases may be zero."""

from typing import Any, NamedTuple

import numpy as np

from parallel_ad.core.tensor import Value, known


class Factor(NamedTuple):
    """`x**exponent`, or with `complement`, `(1 - x)**exponent`."""

    exponent: Value
    x: Value
    complement: bool = False

    def logarithm(self, sp: Any) -> Value:
        if self.complement:
            return sp.xlog1py(self.exponent, -self.x)
        return sp.xlogy(self.exponent, self.x)

    def split(self, sp: Any) -> tuple[Value, Value]:
        """A logarithm and a multiplier, which together make the power.

        A zero base goes in the multiplier, since `exp(log(x))` has lost its slope at 0.
        """
        vanishes = self.x == int(self.complement)
        if nowhere(vanishes):
            return self.logarithm(sp), 1.0
        regular = self._replace(x=np.where(vanishes, int(not self.complement), self.x))
        base = np.where(vanishes, 1 - self.x if self.complement else self.x, 1.0)
        return regular.logarithm(sp), base**self.exponent


class Density:
    def __init__(self, rest: Value, *factors: Factor) -> None:
        self.rest, self.factors = rest, factors

    def logarithm(self, sp: Any) -> Value:
        return sum((factor.logarithm(sp) for factor in self.factors), self.rest)

    def value(self, sp: Any) -> Value:
        parts = [factor.split(sp) for factor in self.factors]
        y = np.exp(sum((logarithm for logarithm, _ in parts), self.rest))
        for _, multiplier in parts:
            y = scaled(y, multiplier)
        return y


def scaled(y: Value, multiplier: Value) -> Value:
    """Their product, which is 0 or infinite with the multiplier, even if `y` is out of range."""
    if type(multiplier) is float:
        return y
    beyond = ((multiplier == 0) & (y == np.inf)) | ((multiplier == np.inf) & (y == 0))
    return np.where(beyond, 1.0, y) * multiplier


def nowhere(mask: Value) -> bool:
    """Whether a mask is sure to be all False, so that the work for its elements can be skipped."""
    return (values := known(mask)) is not None and not values.any()
