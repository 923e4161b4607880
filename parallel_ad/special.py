"""Differentiable forms of the functions in `scipy.special` that cannot dispatch on Tensors.

SciPy's ufuncs, such as `erf` and `gammaln`, take Tensors as they are.
"""

import math
import operator
from typing import overload

import numpy as np
from numpy.typing import ArrayLike

from parallel_ad.arrays import Array
from parallel_ad.core.tensor import Value
from parallel_ad.ops.activations import as_inexact, as_real
from parallel_ad.ops.checks import Checked
from parallel_ad.ops.elementwise import chain
from parallel_ad.ops.joining import as_value
from parallel_ad.ops.logic import detached
from parallel_ad.ops.numpy_types import Axes
from parallel_ad.ops.piecewise import CapAbove, capped
from parallel_ad.ops.reductions import axes_of, summed
from parallel_ad.ops.scipy_special import sp
from parallel_ad.ops.special_ufuncs import Polygamma

__all__ = ["logsumexp", "multigammaln", "polygamma"]


@overload
def logsumexp(
    a: ArrayLike, axis: Axes = ..., b: ArrayLike | None = ..., keepdims: bool = ...
) -> Value: ...
@overload
def logsumexp(
    a: ArrayLike,
    axis: Axes = ...,
    b: ArrayLike | None = ...,
    keepdims: bool = ...,
    return_sign: bool = ...,
) -> Value | tuple[Value, Value]: ...
def logsumexp(
    a: ArrayLike,
    axis: Axes = None,
    b: ArrayLike | None = None,
    keepdims: bool = False,
    return_sign: bool = False,
) -> Value | tuple[Value, Value]:
    """`log(sum(b * exp(a)))` without overflow, as SciPy's.

    A slice that is all -inf has zero gradient, and entries of +inf share the whole of it.
    """
    a = as_inexact(a)
    if b is not None:
        b = b if isinstance(b, int | float) else as_value(b)
        a = np.broadcast_to(a, np.broadcast_shapes(a.shape, np.shape(b)))
    axes = axes_of(a, axis if a.ndim else None)
    heights = detached(a).real if b is None else np.where(b == 0, -math.inf, detached(a).real)
    peak = heights.max(axes, keepdims=True) if a.size else heights.sum(axes, keepdims=True)
    finite = a if a.dtype.kind == "c" else CapAbove.apply(a, np.finfo(a.dtype).max)
    terms = np.exp(finite - capped(peak))
    total = summed(terms if b is None else chain(b, terms), axes, keepdims=True)
    vanishes = total == 0
    logarithm = np.log(np.where(vanishes, 1.0, np.abs(total) if return_sign else total))
    result = np.where(vanishes, -math.inf, logarithm + peak)
    if not keepdims:
        result, total = result.squeeze(axes)[()], total.squeeze(axes)
    return (result, np.sign(total)) if return_sign else result


def polygamma(n: ArrayLike, x: ArrayLike) -> Value:
    """The derivative of order `n` of the digamma function, differentiable in `x`."""
    if (n := as_value(n)).dtype.kind not in "iu":
        raise TypeError(f"polygamma: the order must be an integer, not {n.dtype}.")
    return Polygamma.apply(n, as_inexact(x))


def multigammaln(a: ArrayLike, d: int) -> Value:
    """The logarithm of the gamma function of `d` dimensions, for `a > (d - 1) / 2`."""
    a, d = as_real(a, "multigammaln"), operator.index(d)

    def check(values: Array) -> None:
        if (values <= (d - 1) / 2).any():
            raise ValueError(f"a must be above (d - 1) / 2, which is {(d - 1) / 2}.")

    a = Checked.apply(a, check=check, name="multigammaln")
    terms = sp.gammaln(a[..., None] - np.arange(d, dtype=a.dtype) / 2)
    return terms.sum(axis=-1) + d * (d - 1) / 4 * math.log(math.pi)
