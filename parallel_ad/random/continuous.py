"""Continuous distributions. Their samples have gradients in the parameters."""

import math

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from parallel_ad.core.tensor import Value
from parallel_ad.ops.joining import as_value
from parallel_ad.ops.numpy_types import ShapeLike
from parallel_ad.ops.random import GammaSample, RandomFraction
from parallel_ad.random.keys import (
    Draw,
    Key,
    checked,
    counters,
    fractions,
    result_dtype,
    result_shape,
    split,
)
from parallel_ad.random.rejection import constant_double, first_accepted


def uniform(
    key: Key,
    shape: ShapeLike = (),
    dtype: DTypeLike | None = None,
    minval: ArrayLike = 0.0,
    maxval: ArrayLike = 1.0,
) -> Draw:
    """Uniform numbers from `minval` up to, but without, `maxval`."""
    dtype = result_dtype(dtype, "uniform", float)
    is_unit = (
        type(minval) in (int, float) and type(maxval) in (int, float) and (minval, maxval) == (0, 1)
    )
    ends = [] if is_unit else [as_value(x).astype(dtype) for x in (minval, maxval)]
    u = fractions(checked(key, "uniform"), result_shape(shape, "uniform", *(x.shape for x in ends)))
    if (digits := np.finfo(dtype).nmant) < 52:  # Rounding could give 1.
        u = np.floor(u * 2.0**digits) / 2.0**digits
    u = u.astype(dtype, copy=False)
    if ends:
        low, high = ends
        u = low + (high - low) * u
        u = np.where(u >= high, low, u)
    return u[()]


def normal(key: Key, shape: ShapeLike = (), dtype: DTypeLike | None = None) -> Draw:
    """Standard normal numbers. For others, write `mean + deviation * normal(key, shape)`."""
    shape, dtype = result_shape(shape, "normal"), result_dtype(dtype, "normal", float)
    key, size, working = (
        checked(key, "normal"),
        math.prod(shape),
        np.promote_types(dtype, np.float32),
    )
    # Box and Muller's method: a point of the plane, by its radius and its angle, is two numbers.
    even = 2 * counters(-(-size // 2))
    radius = np.sqrt(-2 * np.log((1 - RandomFraction.apply(key, even)).astype(working, copy=False)))
    angle = (math.tau * RandomFraction.apply(key, even + 1)).astype(working, copy=False)
    z = radius * np.cos(angle)
    if size > 1:
        z = np.stack([z, radius * np.sin(angle)], -1).reshape(-1)[:size]
    return z.reshape(shape).astype(dtype, copy=False)[()]


def exponential(key: Key, shape: ShapeLike = (), dtype: DTypeLike | None = None) -> Draw:
    """Exponential numbers with mean 1. For another rate, divide by it."""
    u = fractions(checked(key, "exponential"), result_shape(shape, "exponential"))
    return (0 - np.log(1 - u)).astype(result_dtype(dtype, "exponential", float), copy=False)[()]


def gamma(
    key: Key, a: ArrayLike, shape: ShapeLike | None = None, dtype: DTypeLike | None = None
) -> Draw:
    """Gamma numbers with the shape parameter `a` and scale 1. A negative `a` gives NaN.

    A sample's derivative in `a` is that of its quantile, so means of gradients are unbiased.
    """
    a, dtype = as_value(a), result_dtype(dtype, "gamma", float)
    shape, fixed = result_shape(shape, "gamma", a.shape), constant_double(a, "gamma")
    main, extra = split(checked(key, "gamma"))
    # Marsaglia and Tsang's method, which needs a >= 1. A smaller one is raised, and scaled back.
    is_small = fixed < 1
    d = np.where(is_small, np.abs(fixed) + 1, fixed) - 1 / 3

    def propose(key: Key) -> tuple[Value, Value]:
        first, second = split(key)
        z = normal(first, shape)
        root = 1 + z / np.sqrt(9 * d)
        cube = root * root * root
        threshold = z * z / 2 + d * (1 - cube + np.log(np.abs(cube)))
        is_accepted = (cube > 0) & (np.log(1 - fractions(second, shape)) <= threshold)
        return d * cube, is_accepted | ~np.isfinite(d)

    sample = first_accepted(main, shape, propose)
    with np.errstate(all="ignore"):
        scale = np.where(is_small, np.exp(-exponential(extra, shape) / fixed), 1.0)
        sample = np.where(fixed < 0, np.nan, sample * scale)
    return GammaSample.apply(a, sample).astype(dtype, copy=False)[()]
