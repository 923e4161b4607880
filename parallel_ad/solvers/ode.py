"""Dormand and Prince's Runge-Kutta pair of orders 5 and 4, with steps that adapt."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from parallel_ad.arrays import Value
from parallel_ad.graph.mode import no_grad
from parallel_ad.ops.activations import as_real
from parallel_ad.ops.failures import unless
from parallel_ad.ops.logic import detached
from parallel_ad.solvers.vectors import Layout, as_arguments, squared
from parallel_ad.transforms.containers import traced
from parallel_ad.transforms.scan import scan
from parallel_ad.transforms.while_loop import while_loop

# For each stage after the first: its share of the step, and the weights of the earlier slopes.
# The last stage is at the result, so its slope is the next step's first.
_STAGES = (
    (1 / 5, (1 / 5,)),
    (3 / 10, (3 / 40, 9 / 40)),
    (4 / 5, (44 / 45, -56 / 15, 32 / 9)),
    (8 / 9, (19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729)),
    (1, (9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656)),
    (1, (35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84)),
)
_ERROR = (71 / 57600, 0, -71 / 16695, 71 / 1920, -17253 / 339200, 22 / 525, -1 / 40)
_SAFETY, _LEAST_FACTOR, _MOST_FACTOR = 0.9, 0.2, 10.0
_TOLERANCE, _MOST_STEPS, _SHORTEST_SHARE = 1.49012e-8, 10_000, 1e-18
# A solution is at rest within this many tolerances of an equilibrium.
_RESTING = 100


def odeint(
    func: Callable[..., Any],
    y0: Any,
    t: Value,
    args: Any = (),
    *,
    rtol: Value = None,
    atol: Value = None,
    h0: float = 0.0,
    hmax: float = 0.0,
    mxstep: int = 0,
    tfirst: bool = False,
) -> Any:
    """The solution of `dy/dt = func(y, t, *args)` at each of `t`, from `y0` at `t[0]`.

    `y0` may be a container of arrays. The method is explicit, and so not for stiff problems. It
    raises RuntimeError after `mxstep` steps between two times, or 10,000 if that is 0. Gradients,
    in `y0`, `t` and all that `func` uses, are exactly those of the steps that were taken.
    """
    times, args = traced(as_real(t, "odeint")).astype(float), as_arguments(args)
    if times.ndim != 1 or not len(times):
        raise ValueError(f"odeint: t must be a vector of times, not of shape {times.shape}.")
    if min(h0, hmax, mxstep) < 0:
        raise ValueError("odeint: h0, hmax and mxstep must not be negative.")
    alone = not isinstance(y0, dict | list | tuple) and not np.ndim(y0)
    layout = Layout([y0] if alone else y0, "odeint: y0")
    precision = np.finfo(layout.dtype)
    rtol, atol = (_tolerance(x, layout) for x in (rtol, atol))

    def slope(y: Value, time: Value) -> Value:
        given = layout.nested(y.copy()), time.astype(precision.dtype)
        return layout.vector(func(*given[:: -1 if tfirst else 1], *args), "odeint: func's result")

    def size(x: Value, y: Value) -> Value:
        """The mean square, in units of the tolerance."""
        return squared(x / (atol + rtol * y + precision.tiny)).mean().astype(float)

    def attempt(target: Value, state: tuple[Value, ...]) -> tuple[Value, ...]:
        _, count, time, y, first, longest, reach = state
        # Equal steps to the target leave no tiny last one, and carry the gradient in the times.
        pieces = np.maximum(np.ceil(abs(detached(target) - detached(time)) / reach), 1)
        step = (target - time) / pieces
        length, slopes = step.astype(precision.dtype), [first]
        for share, weights in _STAGES:
            new = y + length * _combined(weights, slopes)
            slopes.append(slope(new, time + share * step))
        with no_grad():
            error = size(length * _combined(_ERROR, slopes), np.maximum(abs(y), abs(new)))
            longest = np.where(size(first, abs(y)) <= at_rest, longest, hmax or math.inf)
            good, reach = error <= 1, _next_reach(reach, abs(step), error, longest)
        pairs = (time + step, time), (new, y), (slopes[-1], first)
        kept = [np.where(good, *pair) for pair in pairs]
        return good & (pieces == 1), count + 1, *kept, longest, reach

    def interval(carry: tuple[Value, ...], ends: tuple[Value, Value]) -> Any:
        start, target = ends
        shortest = _SHORTEST_SHARE * abs(detached(target) - detached(start))
        arrived, _, _, y, *rest = while_loop(
            lambda state: ~state[0] & (state[1] < (mxstep or _MOST_STEPS)) & (state[-1] > shortest),
            functools.partial(attempt, target),
            (np.False_, np.int64(0), start, *carry),
        )
        y = unless(
            ~arrived,
            y,
            "odeint could not reach the next time: the solution is not finite, or the problem is "
            "stiff. If it only needs more steps, raise mxstep or the tolerances.",
        )
        return (y, *rest), y

    y, first = layout.start, slope(layout.start, times[0])
    with no_grad():
        height, rise = size(y, abs(y)), size(first, abs(y))
        usable = (height > 1e-10) & (rise > 1e-10) & (rise < math.inf)
        guess = 0.01 * np.sqrt(height / np.where(usable, rise, 1.0))
        span = abs(times[-1] - times[0]) + abs(times[:2][-1] - times[0])
        reach = np.where(usable, guess, 1e-6 * np.where(span > 0, span, 1.0))
        # A solution that starts at rest has no error, so steps would grow far too long for its
        # gradients. Until it moves, they are short enough to follow a disturbance.
        rate = _response_rate(lambda y: slope(y, times[0]), detached(y), first)
        at_rest, accuracy = np.square(_RESTING * rate), np.mean(rtol + atol).astype(float)
        followed = 4 * (accuracy + precision.eps) ** 0.2 / np.where(rate > 0, rate, 1.0)
        resting = (rate > 0) & (rise <= at_rest)
        longest = np.minimum(np.where(resting, followed, math.inf), hmax or math.inf)
        reach = np.minimum(np.where(h0 > 0, h0, reach), longest)
    later = scan(interval, (y, first, longest, reach), (times[:-1], times[1:]))[1]
    return layout.nested(np.concatenate([y[None], later]))


def _tolerance(given: Value, layout: Layout) -> Value:
    precision = np.finfo(layout.dtype)
    if given is None:
        return max(_TOLERANCE, 50 * float(precision.eps))
    if isinstance(given, int | float):
        if not given >= 0:
            raise ValueError(f"odeint: a tolerance must not be negative, as {given} is.")
        return given
    return abs(detached(layout.vector(given, "odeint: a tolerance", broadcast=True)))


def _response_rate(slope: Callable[[Value], Value], y: Value, first: Value) -> Value:
    """How fast a small disturbance of no special pattern changes, or 0 if that is not finite."""
    precision = np.finfo(y.dtype)
    pattern = (np.arange(1, y.size + 1) * 0.618 % 1).astype(precision.dtype)
    with np.errstate(all="ignore"):
        nudge = (abs(y) + 1) * (pattern * precision.eps**0.5)
        rate = np.sqrt(squared(slope(y + nudge) - first).sum() / squared(nudge).sum())
    return np.where(rate < math.inf, rate, 0.0).astype(float)


def _combined(weights: Sequence[float], slopes: Sequence[Value]) -> Value:
    terms = (weight * slope for weight, slope in zip(weights, slopes, strict=True) if weight)
    return functools.reduce(operator.add, terms)


def _next_reach(reach: Value, length: Value, error: Value, longest: Value) -> Value:
    """The longest step to try next. One that the target cut short does not lower it."""
    factor = np.minimum(_SAFETY * (error + 1e-30) ** -0.1, _MOST_FACTOR)
    factor = np.where(factor > _LEAST_FACTOR, factor, _LEAST_FACTOR)  # Also for a NaN.
    return np.minimum(np.maximum(length * factor, np.where(factor >= 1, reach, 0.0)), longest)
