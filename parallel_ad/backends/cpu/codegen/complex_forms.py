"""The elementwise routines of complex numbers that are more than an operator.

Where a formula would not give NumPy's infinities and NaNs, those lanes go to NumPy's own loop.
"""

import math
import operator
from collections.abc import Callable

import numpy as np

from parallel_ad.backends.cpu.codegen import maths
from parallel_ad.backends.cpu.codegen.calls import by_numpy
from parallel_ad.backends.cpu.codegen.complex_values import Complex
from parallel_ad.backends.cpu.codegen.values import Scalar, where
from parallel_ad.ops.arithmetic import Positive, Square
from parallel_ad.ops.elementwise import Chain, ChainDivide, MutualChain


def _is_finite(z: Complex) -> Scalar:
    return (abs(z.real) < math.inf) & (abs(z.imag) < math.inf)


def _exp(z: Complex) -> Scalar:
    length = maths.exp(z.real)
    usual = Complex(length * maths.cos(z.imag), length * maths.sin(z.imag))
    return by_numpy(np.exp, [z], z.dtype, only=~_is_finite(usual), otherwise=usual)


def sign(z: Complex) -> Scalar:
    length = abs(z)
    usual = where(length == 0, 0, Complex(z.real / length, z.imag / length))
    return by_numpy(np.sign, [z], z.dtype, only=~(length < math.inf), otherwise=usual)


FORMS: dict[object, Callable[..., object]] = {
    **{x.ufunc: x.scalar for x in (Chain, ChainDivide, MutualChain, Positive, Square)},
    np.divide: operator.truediv,
    np.conjugate: Complex.conjugate,
    np.exp: _exp,
    np.sign: sign,
    np.isfinite: _is_finite,
    np.isinf: lambda z: (abs(z.real) == math.inf) | (abs(z.imag) == math.inf),
}
