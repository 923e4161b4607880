"""Base classes of elementwise operations, and the products that their rules are made of."""

from collections.abc import Callable
from functools import singledispatch
from typing import Any, ClassVar

import numpy as np
from numpy import ndarray

from parallel_ad.arrays import Array, DType
from parallel_ad.core.dispatch import implements
from parallel_ad.core.operation import Gradients
from parallel_ad.core.tensor import Operand, Value
from parallel_ad.kernels import elementwise as kernels
from parallel_ad.kernels.kernel import on_workers
from parallel_ad.ops.batching import Broadcasting

#: The operations that have a `scalar` form, by their ufunc or Kernel.
WITH_SCALAR_FORM: dict[object, type["Elementwise"]] = {}


class Elementwise(Broadcasting):
    """`class Add(Elementwise, ufunc=np.add)` is the operation for that ufunc or Kernel.

    `jit` calls the ufunc's own inner loop, so `forward` must give exactly what the ufunc gives.

    The static method `scalar` does the same in generated code. It is written as for ndarrays, with
    `where` and the ufuncs that the generator knows itself, such as `add` and `exp`. Its operands
    are really Scalars (backends/cpu/codegen/values.py), of the `scalar_dtypes`.
    """

    ufunc: ClassVar[Callable[..., Array]]
    scalar: ClassVar[Callable[..., Any]]
    #: Booleans, signed and unsigned integers, float32 and float64 are b, i, u, f and d.
    scalar_dtypes = "fd"
    #: The dtype that a Kernel takes, if it is not that of its result.
    operand_dtype: ClassVar[DType | None] = None
    cost = 0.3
    _takes_scalars = True

    def __init_subclass__(cls, ufunc: Callable[..., Any] | None = None) -> None:
        if ufunc is not None:
            cls.ufunc = ufunc
            if "scalar" in vars(cls):
                WITH_SCALAR_FORM[ufunc] = cls
            if isinstance(ufunc, np.ufunc):
                implements(ufunc)(cls)

    def forward(self, *inputs: Array) -> Array:
        return on_workers(self.ufunc, *inputs)


class SavesInputs(Elementwise):
    def forward(self, *inputs: Array) -> Array:
        self._saved = inputs
        return on_workers(self.ufunc, *inputs)


class SavesBoth(Elementwise):
    """Saves the inputs from `first_saved` on, and then the output."""

    first_saved: ClassVar[int] = 0

    def forward(self, *inputs: Array) -> Array:
        y = on_workers(self.ufunc, *inputs)
        self._saved = (*inputs[self.first_saved :], y)
        return y


class SavesOutput(Elementwise):
    def forward(self, *inputs: Array) -> Array:
        y = on_workers(self.ufunc, *inputs)
        self.save(y)
        return y


@singledispatch
def zero_wins(result: Array, has_zero: Array) -> Array:
    """For a `scalar` form: a product or quotient, but zero in place of the NaN that a zero gave."""
    return np.where(has_zero, 0, result)


def weighted(weight: Array, x: Array) -> Array:
    """`chain`, for a `scalar` form."""
    return weight * x if _is_ordinary(x) else zero_wins(weight * x, weight == 0)


def _is_ordinary(x: Array) -> bool:
    """Whether it is a constant in generated code, and neither zero nor infinite nor NaN."""
    return 0 < abs(getattr(x, "known", None) or 0) < np.inf


class Chain(SavesInputs, ufunc=kernels.chain):
    def backward(self, grad: Value, factor: Value, slope: Value) -> Gradients:
        # The derivative in `factor` is the slope even at zero, or second orders would break there.
        return lambda: chain(grad, slope), lambda: mutual_chain(grad, factor)

    scalar = weighted


class MutualChain(SavesInputs, ufunc=kernels.mutual_chain):
    def backward(self, grad: Value, a: Value, b: Value) -> Gradients:
        return lambda: mutual_chain(grad, b), lambda: mutual_chain(grad, a)

    @staticmethod
    def scalar(a: Array, b: Array) -> Array:
        return zero_wins(a * b, (a == 0) | (b == 0))


class ChainDivide(SavesInputs, ufunc=kernels.chain_divide):
    def backward(self, grad: Value, factor: Value, divisor: Value) -> Gradients:
        scaled = chain_divide(grad, divisor)
        return scaled, lambda: -mutual_chain(chain_divide(factor, divisor), scaled)

    @staticmethod
    def scalar(grad: Array, divisor: Array) -> Array:
        return grad / divisor if _is_ordinary(divisor) else zero_wins(grad / divisor, grad == 0)


_PLAIN = frozenset({ndarray, float, int})
_chain: Callable[..., Array] = kernels.chain.ufunc or kernels.chain.definition
_chain_divide: Callable[..., Array] = kernels.chain_divide


def chain(grad: Operand, slope: Operand) -> Value:
    """`grad * slope`, where a zero gradient wins, so that masked branches poison nothing."""
    if type(grad) is ndarray and type(slope) in _PLAIN:
        return on_workers(_chain, grad, slope)
    return Chain.apply(grad, slope)


def mutual_chain(a: Value, b: Value) -> Value:
    """The product of two gradients, where a zero in either wins."""
    return MutualChain.apply(a, b)


def chain_divide(grad: Operand, divisor: Operand) -> Value:
    """`grad / divisor`, where a zero gradient wins."""
    if type(grad) is ndarray and type(divisor) in _PLAIN:
        return _chain_divide(grad, divisor)
    return ChainDivide.apply(grad, divisor)
