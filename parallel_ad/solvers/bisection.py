"""A root of one unknown, by halving an interval."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from parallel_ad.core.mode import no_grad
from parallel_ad.core.tensor import Operand, Value
from parallel_ad.ops.checks import unless
from parallel_ad.ops.logic import detached
from parallel_ad.solvers.dense import solve_densely
from parallel_ad.solvers.purity import solve_from
from parallel_ad.solvers.typed import ZERO, abs
from parallel_ad.solvers.vectors import VectorLayout, like_start, on_vectors, real_layout
from parallel_ad.transforms.implicit import may_be_differentiated, with_implicit_gradient
from parallel_ad.transforms.reverse import grad
from parallel_ad.transforms.signatures import Function
from parallel_ad.transforms.while_loop import while_loop
from parallel_ad.trees import Tree

_XTOL, _HALVINGS_APART = 2e-12, 8


class _Bracket(NamedTuple):
    steps: Value
    low: Value
    high: Value
    #: The function at `low` and at `high`.
    below: Value
    above: Value
    #: `above - below` at the last two multiples of `_HALVINGS_APART` steps.
    gap: Value
    older_gap: Value

    def closes(self) -> Value:
        """Across a jump or a pole the values stay apart, however narrow the interval."""
        return (self.above - self.below <= self.older_gap / 2) | (self.low == self.high)


def bisect(
    f: Callable[..., Operand],
    a: Operand,
    b: Operand,
    args: object = (),
    xtol: float | None = None,
    rtol: float = 0.0,
    maxiter: int = 100,
) -> Value:
    """A root of the scalar `f(x, *args)` between `a` and `b`, where its signs must differ.

    `rtol` is at least four machine epsilons. Without `xtol` it continues to that precision, or
    until `maxiter`, as for a root at zero. It raises RuntimeError if it fails.
    """
    if np.ndim(a) or np.ndim(b):
        raise ValueError("bisect takes scalar ends. For many equations, use pad.vmap.")
    solve = partial(_bisect, {"a": a, "b": b}, xtol, rtol, maxiter)
    return solve_from("bisect", f, lambda: like_start([a, b])[0], args, solve)


def _bisect(bracket: Tree, xtol: float | None, rtol: float, maxiter: int, f: Function) -> Value:
    ends = real_layout(bracket, "bisect")
    with no_grad():
        a, b = detached(ends.start)[:1], detached(ends.start)[1:]
    function = on_vectors(f, VectorLayout(a[0], "bisect"), "bisect")
    eps = float(np.finfo(ends.dtype).eps)

    def is_wide(s: _Bracket, xtol: Value | float, rtol: float) -> Value:
        return abs(s.high - s.low) > xtol + max(rtol, 4 * eps) * abs(s.low)

    def going(s: _Bracket) -> Value:
        wide = is_wide(s, 0.0 if xtol is None else xtol, rtol)
        return (wide | (is_wide(s, 0.0, 0.0) & ~s.closes())) & (s.steps < maxiter)

    def halve(s: _Bracket) -> _Bracket:
        middle = s.low / 2 + s.high / 2
        y, marks = function(middle), s.steps % _HALVINGS_APART == 0
        # A NaN makes both ends NaN, and an exact root becomes both ends.
        middle = np.where(np.isnan(y), y, middle)
        return _Bracket(
            s.steps + 1,
            *(np.where(y > 0, s.low, middle), np.where(y < 0, s.high, middle)),
            *(np.where(y > 0, s.below, y), np.where(y < 0, s.above, y)),
            *(np.where(marks, s.above - s.below, s.gap), np.where(marks, s.gap, s.older_gap)),
        )

    with no_grad():
        at_a, at_b = function(a), function(b)
        brackets = np.sign(at_a) * np.sign(at_b) <= 0
        a = unless(~brackets, a, "bisect: f(a) and f(b) must have different signs.")
        span, (least, most) = abs(b - a), (np.minimum(a, b), np.maximum(a, b))
        a, b = np.where(at_b == 0, b, a), np.where(at_a == 0, a, b)
        b = np.where((at_a == 0) & (at_b == 0), a, b)
        below, above = np.minimum(at_a, at_b), np.maximum(at_a, at_b)
        low, high = np.where(at_a < 0, a, b), np.where(at_a < 0, b, a)
        start = _Bracket(ZERO, low, high, below, above, above - below, above - below)
        last = while_loop(going, halve, start)
        enough = _XTOL * np.minimum(span, 1) if xtol is None else xtol
        failed = is_wide(last, enough, rtol) | np.isnan(last.low)
        x = last.low / 2 + last.high / 2
        x = unless(failed, x, "bisect met a NaN, or needs a larger maxiter.")
        gap = last.above - last.below
        is_rounding = gap <= eps**0.5 * np.minimum(-below, above)
        closed = last.closes() | is_rounding | (last.steps == 0)
        is_root = closed & ((gap < np.inf) | (low == high))
        jump = "bisect found a jump or a pole, where f changes its sign but has no root."
        x = unless(~is_root, x, jump)
    if not may_be_differentiated(x):
        return x[0]
    with no_grad():
        # At a multiple root, the slope changes by its own size within the remaining error.
        slope = grad(lambda x: function(x).sum())
        with np.errstate(all="ignore"):
            here, nearby = slope(x), slope(np.clip(x + 2 * (last.high - last.low), least, most))
            is_simple = (abs(nearby - here) <= abs(here) / 2)[0]
    return with_implicit_gradient(x, function, solve_densely, "bisect", is_simple)[0]
