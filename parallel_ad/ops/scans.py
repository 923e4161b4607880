"""Running sums, products and extremes, and `prod`. No rule divides by an input."""

from collections.abc import Callable
from typing import Any

import numpy as np

from parallel_ad.arrays import Array
from parallel_ad.core.dispatch import implements
from parallel_ad.core.operation import Gradients
from parallel_ad.core.tensor import Value
from parallel_ad.kernels.sums import WIDER
from parallel_ad.ops.batching import AlongAxis, Broadcasting
from parallel_ad.ops.elementwise import chain
from parallel_ad.ops.joining import as_value
from parallel_ad.ops.logic import without_gradient
from parallel_ad.ops.numpy_types import Axes, DTypeLike, Mask
from parallel_ad.ops.reductions import as_rows, axes_of, in_dtype, masked
from parallel_ad.ops.selection import flat_or_axis

_SHORT_SCAN = 128  # Longer sums accumulate in a wider dtype, to limit rounding error.


class Cumsum(AlongAxis):
    cost = 2.0

    def forward(self, x: Array) -> Array:
        if x.dtype.char in WIDER and x.shape[self.axis] > _SHORT_SCAN:
            return np.cumsum(x, self.axis, WIDER[x.dtype.char]).astype(x.dtype)
        return np.cumsum(x, self.axis)

    def backward(self, grad: Value) -> Gradients:
        return np.flip(Cumsum.apply(np.flip(grad, self.axis), axis=self.axis), self.axis)


def _after_one(x: Value) -> Value:
    """Each row moved one place on, with a one in front."""
    return np.concatenate([np.ones((*x.shape[:-1], 1), x.dtype), x], -1)[..., :-1]


def _carried_back(grad: Value, links: Value, times: Callable[[Value, Value], Value]) -> Value:
    """Solve `r[i] = grad[i] + links[i + 1] * r[i + 1]` along each row, by recursive doubling."""
    links, step = links[..., 1:], 1
    while step < grad.shape[-1]:
        reached = grad[..., :-step] + times(grad[..., step:], links)
        grad = np.concatenate([reached, grad[..., -step:]], -1)
        links, step = chain(links[..., :-step], links[..., step:]), 2 * step
    return grad


class Cumprod(Broadcasting):
    """Along the last axis."""

    cost = 10.0

    def forward(self, x: Array) -> Array:
        y = np.cumprod(x, -1)
        self.save(x, y)
        return y

    def backward(self, grad: Value, x: Value, y: Value) -> Gradients:
        return chain(_carried_back(grad, x, chain), _after_one(y))


class Prod(Broadcasting):
    """Along the last axis."""

    def forward(self, x: Array) -> Any:
        self.save(x)
        self.cost = 6.0 * x.shape[-1]
        return np.prod(x, -1)

    def backward(self, grad: Value, x: Value) -> Gradients:
        before = np.cumprod(_after_one(x), -1)
        after = np.cumprod(_after_one(x[..., ::-1]), -1)[..., ::-1]
        return chain(grad[..., None], before * after)


@implements(np.prod)
def prod(
    a: Value,
    axis: Axes = None,
    dtype: DTypeLike = None,
    *,
    keepdims: bool = False,
    initial: Value | None = None,
    where: Mask = True,
) -> Value:
    axes = axes_of(a, axis)
    product = in_dtype(Prod.apply(as_rows(masked(in_dtype(a, dtype), where, 1), axes)), dtype)
    if initial is not None:
        product = product * as_value(initial).astype(product.dtype)
    return np.expand_dims(product, axes) if keepdims else product


@implements(np.cumsum)
def cumsum(a: Value, axis: int | None = None, dtype: DTypeLike = None) -> Value:
    a, axis = flat_or_axis(in_dtype(a, dtype), axis)
    return in_dtype(Cumsum.apply(a, axis=axis), dtype)


@implements(np.cumprod)
def cumprod(a: Value, axis: int | None = None, dtype: DTypeLike = None) -> Value:
    a, axis = flat_or_axis(in_dtype(a, dtype), axis)
    return in_dtype(Cumprod.apply(a.swapaxes(axis, -1)), dtype).swapaxes(axis, -1)


def _with_initial(name: str, scan: Callable[..., Value], identity: int) -> None:
    def cumulative(
        x: Value,
        /,
        *,
        axis: int | None = None,
        dtype: DTypeLike = None,
        include_initial: bool = False,
    ) -> Value:
        if axis is None and x.ndim > 1:
            raise ValueError(f"{name} needs `axis` for more than one dimension.")
        y = scan(x, axis, dtype)
        return np.insert(y, 0, identity, axis) if include_initial else y

    if hasattr(np, name):  # NumPy 2.1
        implements(getattr(np, name))(cumulative)


_with_initial("cumulative_sum", cumsum, 0)
_with_initial("cumulative_prod", cumprod, 1)


class RunningExtreme(Broadcasting):
    """Along the last axis. Each output's gradient is shared by the ties up to that place."""

    cost = 10.0

    def __init__(self, ufunc: np.ufunc) -> None:
        self.extreme = ufunc

    def forward(self, x: Array) -> Array:
        y = self.extreme.accumulate(x, -1)
        self.save(x, y)
        return y

    def backward(self, grad: Value, x: Value, y: Value) -> Gradients:
        chosen, continues, ties = without_gradient(running_ties, x, y, cores=(1, 1))
        # No gradient passes back beyond a new extreme, not even an infinite one.
        carried = _carried_back(grad / ties, continues, lambda later, link: chain(link, later))
        return np.where(chosen, carried, 0.0)


def running_ties(x: Value, y: Value) -> tuple[Value, Value, Value]:
    """Where `x` is the extreme so far, where that is unchanged, and how often it has occurred."""
    chosen, previous = (x == y) | (x != x), np.roll(y, 1, -1)
    continues = ((y == previous) | (previous != previous)) & (np.arange(y.shape[-1]) > 0)
    seen = np.cumsum(chosen, -1)
    ties = seen - np.maximum.accumulate(np.where(continues, 0, seen - 1), -1)
    return chosen, continues.astype(x.dtype), ties.astype(x.dtype)


def running_extreme(ufunc: np.ufunc, a: Value, axis: int) -> Value:
    return RunningExtreme.apply(a.swapaxes(axis, -1), ufunc=ufunc).swapaxes(axis, -1)
