"""Discrete distributions and permutations."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.typing import ArrayLike, DTypeLike

from parallel_ad.arrays import DType, Shape
from parallel_ad.core.tensor import Value
from parallel_ad.ops.checks import unless
from parallel_ad.ops.indexing import along, getitem
from parallel_ad.ops.joining import as_value
from parallel_ad.ops.numpy_types import ShapeLike
from parallel_ad.random.continuous import exponential
from parallel_ad.random.keys import (
    Draw,
    Key,
    as_shape,
    bits,
    checked,
    fold_in,
    fractions,
    result_dtype,
    result_shape,
    split,
)
from parallel_ad.random.rejection import constant_double, first_accepted
from parallel_ad.transforms.cond import cond
from parallel_ad.transforms.fallback import trusted
from parallel_ad.transforms.while_loop import while_loop

_LOW_WORD = (1 << 32) - 1
# Up to this, a product with 32 bits fits in an int64.
_SHORT_SPAN = 1 << 31
# Poisson numbers come from rejection from this mean on. Below it none exceeds the next number.
_LARGE_MEAN, _MOST_EVENTS = 10.0, 100
_LARGEST_MEAN = 2.0**62


def bernoulli(key: Key, p: ArrayLike = 0.5, shape: ShapeLike | None = None) -> Draw:
    """Booleans that are true with the probability `p`."""
    p = constant_double(p, "bernoulli")
    return (fractions(checked(key, "bernoulli"), result_shape(shape, "bernoulli", p.shape)) < p)[()]


def categorical(
    key: Key,
    logits: ArrayLike,
    axis: int = -1,
    shape: ShapeLike | None = None,
    replace: bool = True,
) -> Draw:
    """Positions along `axis`, with the probabilities `softmax(logits, axis)`.

    `shape` must end with that of the other axes. Unless they `replace`, the draws along its
    leading axes all differ.
    """
    scores: Any = constant_double(logits, "categorical")
    *batch, classes = (scores := np.moveaxis(scores, axis, -1)).shape
    shape = result_shape(shape, "categorical", tuple(batch))
    leading, own = shape[: len(shape) - len(batch)], shape[len(shape) - len(batch) :]
    if not classes or (not replace and math.prod(leading) > classes):
        raise ValueError(
            f"random.categorical cannot draw {math.prod(leading)} of {classes} classes."
        )
    # Each class waits for an exponential time at its own rate, and the first wins.
    waits = exponential(checked(key, "categorical"), (*(shape if replace else own), classes))
    times = np.log(waits) - scores
    if replace:
        return np.argmin(times, -1)
    order = np.argsort(times, -1, kind="stable")[..., : math.prod(leading)]
    return np.moveaxis(order, -1, 0).reshape(shape)[()]


def permutation(key: Key, x: ArrayLike, axis: int = 0, independent: bool = False) -> Draw:
    """`x` shuffled along `axis`, or for an integer, `np.arange(x)` shuffled.

    If `independent`, each vector along the axis has an order of its own.
    """
    key = checked(key, "permutation")
    if not np.ndim(x := x if isinstance(x, int) else as_value(x)):
        return np.argsort(
            fractions(key, as_shape(x, "random.permutation: a scalar x")), kind="stable"
        )
    x = as_value(x)
    axis = normalize_axis_index(axis, x.ndim)
    if independent:
        return np.take_along_axis(x, np.argsort(fractions(key, x.shape), axis, kind="stable"), axis)
    return getitem(x, along(axis, permutation(key, x.shape[axis])))


def randint(
    key: Key, shape: ShapeLike, minval: ArrayLike, maxval: ArrayLike, dtype: DTypeLike | None = None
) -> Draw:
    """Integers from `minval` up to, but without, `maxval`. If there are none, it gives `minval`."""
    dtype = result_dtype(dtype, "randint", int)
    low, high = _bound(minval, dtype, 0), _bound(maxval, dtype, 1)
    shape = result_shape(shape, "randint", low.shape, high.shape)
    # The span times a fraction of 64 bits, or of 128 if the span is long, so that none is favoured.
    first = bits(key := checked(key, "randint"), shape)
    with np.errstate(over="ignore"):
        span = np.where(high > low, high - low, 0)
        offset = ((first >> 32 & _LOW_WORD) * span + ((first & _LOW_WORD) * span >> 32)) >> 32
        if not (type(minval) is int and type(maxval) is int and maxval - minval < _SHORT_SPAN):
            wide = _scaled(first, bits(fold_in(key, 0), shape), span)
            offset = np.where((span >= 0) & (span < _SHORT_SPAN), offset, wide)
        return (low + offset).astype(dtype, copy=False)[()]


def _bound(x: ArrayLike, dtype: DType, beyond: int) -> Value:
    """As int64. It may lie that far `beyond` the largest number of the dtype."""
    if (bound := as_value(x)).dtype.kind not in "iu":
        raise TypeError(
            f"random.randint needs integer bounds of at most 64 bits, not {bound.dtype}."
        )
    limits, signed = np.iinfo(dtype), bound.astype(np.int64)
    message = f"random.randint: a bound does not fit both {dtype} and int64."
    if type(x) is int and not limits.min <= x <= min(limits.max + beyond, 2**63 - 1):
        raise OverflowError(message)
    if type(x) is int or (dtype == np.int64 and bound.dtype != np.uint64):
        return signed
    return unless(
        (signed < limits.min) | (bound > limits.max + beyond) | ((signed < 0) & (bound > 0)),
        signed,
        message,
    )


def _scaled(first: Value, second: Value, span: Value) -> Value:
    """The whole part of `span * (first + second / 2**64) / 2**64`, for unsigned words."""
    first, second, span = (x.astype(np.uint64) for x in (first, second, span))
    rest = _high_product(second, span)
    return (_high_product(first, span) + (first * span + rest < rest)).astype(np.int64)


def _high_product(a: Value, b: Value) -> Value:
    a_high, a_low, b_high, b_low = a >> 32, a & _LOW_WORD, b >> 32, b & _LOW_WORD
    middle = a_high * b_low + (a_low * b_low >> 32)
    return a_high * b_high + (middle >> 32) + (a_low * b_high + (middle & _LOW_WORD) >> 32)


def poisson(
    key: Key, lam: ArrayLike, shape: ShapeLike | None = None, dtype: DTypeLike | None = None
) -> Draw:
    """Counts of events that come independently, `lam` of them on average."""
    mean, dtype = constant_double(lam, "poisson"), result_dtype(dtype, "poisson", int)
    shape = result_shape(shape, "poisson", mean.shape)
    is_valid = (mean >= 0) & (mean <= _LARGEST_MEAN)
    mean = unless(~is_valid, mean, "random.poisson: lam must be from 0 to 2**62.")
    first, second = split(checked(key, "poisson"))
    is_small = mean < _LARGE_MEAN
    few = _by_inversion(first, np.where(is_small, mean, 0.0), shape)

    def with_many() -> Value:
        return np.where(
            is_small, few, _by_rejection(second, np.where(is_small, _LARGE_MEAN, mean), shape)
        )

    with trusted():
        counts = cond(np.all(is_small), lambda: few, with_many)
    if dtype.itemsize < 8:
        counts = unless(
            counts > np.iinfo(dtype).max, counts, f"random.poisson: a count does not fit {dtype}."
        )
    return counts.astype(dtype)[()]


def _by_inversion(key: Key, mean: Value, shape: Shape) -> Value:
    """Take each count's probability from a uniform number, until nothing is left of that."""

    def step(state: tuple[Value, ...]) -> tuple[Value, ...]:
        events, counts, left, mass = state
        mass = mass * mean / (events + 1)
        return events + 1, counts + (left >= 0), left - mass, mass

    def is_unfinished(state: tuple[Value, ...]) -> Value:
        return np.any(state[2] >= 0) & (state[0] < _MOST_EVENTS)

    mass = np.exp(-mean)
    start = np.float64(0), np.zeros(shape), fractions(key, shape) - mass, mass
    with trusted(), np.errstate(under="ignore"):
        counts: Value = while_loop(is_unfinished, step, start)[1]
    return counts


def _by_rejection(key: Key, mean: Value, shape: Shape) -> Value:
    """Hörmann's transformed rejection (1993), for means from 10."""
    b = 0.931 + 2.53 * np.sqrt(mean)
    a = -0.059 + 0.02483 * b

    def propose(key: Key) -> tuple[Value, Value]:
        u, v = fractions(key, (2, *shape))
        margin = 0.5 - np.abs(u - 0.5)
        k = np.floor((2 * a / margin + b) * (u - 0.5) + mean + 0.43)
        height = np.log(v * (1.1239 + 1.1328 / (b - 3.4)) / (a / (margin * margin) + b))
        return k, (k >= 0) & (height <= _log_probability(np.abs(k), mean))

    return first_accepted(key, shape, propose)


def _log_probability(k: Value, mean: Value) -> Value:
    """By Stirling's series for (k + 6)!, arranged so that a large mean cancels nothing."""
    n = k + 6
    raised = (k + 1) * (k + 2) * (k + 3) * (k + 4) * (k + 5) * n / mean**6
    series = (1 / 12 - (1 / 360 - 1 / (1260 * n * n)) / (n * n)) / n
    deviance = n * np.log1p((n - mean) / mean) - (n - mean)
    log_mass: Value = np.log(raised) - deviance - np.log(math.tau * n) / 2 - series
    return log_mass
