"""Fixed points by plain iteration, which also serves for their gradients."""

from functools import partial
from typing import NamedTuple, cast

import numpy as np

from parallel_ad.core.mode import no_grad
from parallel_ad.core.tensor import Value
from parallel_ad.ops.checks import unless
from parallel_ad.ops.logic import detached
from parallel_ad.solvers.purity import solve_from
from parallel_ad.solvers.typed import FALSE, ZERO, abs
from parallel_ad.solvers.vectors import VectorLayout, largest_response, like_start, on_vectors
from parallel_ad.transforms.cond import cond
from parallel_ad.transforms.implicit import Map, scale_of, with_implicit_gradient
from parallel_ad.transforms.signatures import Function
from parallel_ad.transforms.while_loop import while_loop
from parallel_ad.trees import Tree

# A slow drift may hide beneath a fast one, so changes must fall this far below the tolerance.
_MARGIN = 1e-3
# Rounding errors vary in sign, so over this many steps they do not add up as a slow drift does.
_WINDOW = 16


def fixed_point(
    func: Function,
    x0: Tree,
    args: object = (),
    xtol: float = 1e-8,
    maxiter: int = 2000,
    method: str = "iteration",
) -> Tree:
    """Repeat `x = func(x, *args)` until each unknown is within `xtol` of its limit, relatively.

    It forms no Jacobian, not even for the gradient. It raises RuntimeError if it does not converge.
    """
    if method != "iteration":
        raise ValueError(f"fixed_point has only the method 'iteration', not {method!r}. Use root.")

    def solve(f: Function) -> Tree:
        layout = VectorLayout(x0, "fixed_point: x0")
        function = on_vectors(f, layout, "fixed_point")
        tolerance = max(float(xtol), 4 * float(np.finfo(layout.dtype).eps))
        return layout.nested(_iterate(function, layout.start, tolerance, int(maxiter)))

    return solve_from("fixed_point", func, lambda: like_start(x0), args, solve)


class _IterationState(NamedTuple):
    found: Value
    steps: Value
    x: Value
    change: Value
    #: `x` when the window began, and the largest magnitude that each unknown has had.
    mark: Value
    peak: Value


def _iterate(function: Map, start: Value, xtol: float, limit: int) -> Value:
    eps, tiny = float(np.finfo(start.dtype).eps), np.finfo(start.dtype).tiny

    def step(state: _IterationState) -> _IterationState:
        new, count = function(state.x), state.steps + 1
        change, size, is_last = new - state.x, abs(new), count == limit
        length, peak = abs(change), np.maximum(state.peak, size)
        # If each change shrinks by a fraction b, the remaining distance is the last change over b.
        bend = np.clip(abs(change - state.change) - 2 * eps * size, 0, length) / (length + tiny)
        bend = bend * (count > 1)
        settled = length <= xtol * size * np.minimum(bend, np.where(is_last, 1.0, _MARGIN))
        # An unknown that tends to zero can only be measured against its peak.
        faded = np.maximum(size, length) <= peak * np.where(is_last, eps, eps * eps)
        settled, looks = settled | faded, (count % _WINDOW == 0) | is_last

        def closer_look() -> Value:
            nudge = eps**0.6

            def rounding(v: Value) -> Value:
                """The rounding error of the terms in x, plus what a second difference shows."""
                up, down = (function(state.x + d * v) - new for d in (nudge, -nudge))
                return cast(Value, abs(up) * (eps / nudge) + abs(up + down))

            noise = (eps * size + largest_response(rounding, state.x)) * np.where(is_last, 8.0, 4.0)
            is_rounding = np.maximum(length, abs(new - state.mark)) <= noise
            # An unknown also counts as settled if Aitken's estimate of its limit is zero.
            second = change - state.change
            to_go = change * (change / np.where(second == 0, 1.0, second))
            vanishes = is_last & (size <= xtol * peak) & (abs(new - to_go) <= eps**0.5 * size)
            return cast(Value, (settled | is_rounding | vanishes).all())

        is_near = is_last | (np.where(settled, 0.0, length).max() <= 1000 * eps * size.max())
        found = cond(looks & is_near & ~settled.all(), closer_look, lambda: settled.all())
        mark = np.where(looks & (count + _WINDOW <= limit), new, state.mark)
        return _IterationState(found & np.isfinite(peak).all(), count, new, change, mark, peak)

    with no_grad():
        x = detached(start)
        last = while_loop(
            lambda state: ~state.found & (state.steps < limit),
            step,
            _IterationState(FALSE, ZERO, x, np.zeros_like(x), x, np.zeros_like(abs(x))),
        )
        x = unless(
            ~last.found,
            last.x,
            "fixed_point did not converge, for the value or for its gradient. Raise maxiter, or "
            "use root if func does not contract.",
        )
    solve = partial(_solve_by_iteration, xtol, limit)
    return with_implicit_gradient(x, lambda x: x - function(x), solve, "fixed_point")


def _solve_by_iteration(xtol: float, limit: int, product: Map, b: Value, _: Map) -> Value:
    scale = scale_of(b)
    # A seed that is not finite gives NaN, without counting as a failure to converge.
    b = np.where(np.isfinite(scale), b / scale, 0.0)
    return scale * _iterate(lambda u: u - product(u) + b, b, xtol, limit)
