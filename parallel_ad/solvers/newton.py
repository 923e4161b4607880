"""Newton's method. A root is found outside the graph, and then given implicit gradients."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np

from parallel_ad.core.mode import no_grad
from parallel_ad.core.tensor import Value
from parallel_ad.ops.logic import detached
from parallel_ad.solvers.dense import LuFactors, solve_densely
from parallel_ad.solvers.purity import solve_from
from parallel_ad.solvers.typed import FALSE, TRUE, ZERO, abs
from parallel_ad.solvers.vectors import joined, like_start, real_layout
from parallel_ad.transforms.cond import cond
from parallel_ad.transforms.containers import traced
from parallel_ad.transforms.implicit import Map, with_implicit_gradient
from parallel_ad.transforms.jacobians import jacrev
from parallel_ad.transforms.signatures import Function
from parallel_ad.transforms.while_loop import while_loop
from parallel_ad.trees import Tree

_SHORTEST_FRACTION, _SUFFICIENT_FALL = 2.0**-30, 1e-4


def root(
    fun: Function,
    x0: Tree,
    args: object = (),
    *,
    tol: float | None = None,
    options: Mapping[str, int] | None = None,
) -> Any:
    """Solve `fun(x, *args) = 0` by Newton's method, with a line search and a dense Jacobian.

    It returns SciPy's OptimizeResult with `x`, `fun`, `nit` and `success`, which says that each
    unknown is within `tol` of a root, relative to itself, or as near as rounding allows. Without
    success the gradient is NaN. The one option is "maxiter", 100 by default.
    """
    if unknown := set(options or ()) - {"maxiter"}:
        raise TypeError(f"root has the option 'maxiter', but not {min(unknown)!r}.")
    solve = partial(_root, x0, tol, (options or {}).get("maxiter", 100))
    return solve_from("root", fun, lambda: like_start(x0), args, solve)


def _root(x0: Tree, tol: float | None, limit: int, fun: Function) -> Any:
    from scipy.optimize import OptimizeResult

    layout = real_layout(x0, "root")
    eps = float(np.finfo(layout.dtype).eps)

    def residual(x: Value) -> Value:
        y = traced(joined(fun(layout.nested(x.copy())))).reshape(-1)
        if y.shape != x.shape or y.dtype.kind == "c":
            raise ValueError(
                f"root needs {x.size} real equations for as many unknowns, not {y.size} of dtype "
                f"{y.dtype}."
            )
        return y.astype(x.dtype, copy=False)

    with no_grad(), np.errstate(all="ignore"):
        tol = eps**0.5 if tol is None else np.maximum(tol, 4 * eps).astype(layout.dtype)
        search = _Newton(residual, detached(layout.start), tol)
        last = search.run(limit)
        found, is_simple = search.verdict(last)
    x = with_implicit_gradient(last.x, residual, solve_densely, "root", found & is_simple)
    result: Any = OptimizeResult()
    result.update(x=layout.nested(x), fun=last.y, success=found, nit=last.steps)
    return result


class _NewtonState(NamedTuple):
    going: Value
    found: Value
    steps: Value
    x: Value
    y: Value
    #: The last step, which was subtracted from `x`.
    taken: Value


class _Newton:
    """A residual is measured by the Newton step that would remove it, so its units cancel."""

    def __init__(self, residual: Map, start: Value, tol: float) -> None:
        self._residual, self._start, self._tol = residual, start, tol
        self._first = residual(start)
        self._eps, self._tiny = np.finfo(start.dtype).eps, np.finfo(start.dtype).tiny
        # The scale of each unknown, for when its solution is zero.
        self._typical = np.where(start == 0, 1.0, abs(start))

    def run(self, limit: int) -> _NewtonState:
        x = self._start
        start = _NewtonState(TRUE, FALSE, ZERO, x, self._first, np.zeros_like(x))
        return while_loop(lambda s: s.going & (s.steps < limit), self._improved, start)

    def _linearised(self, x: Value, y: Value) -> tuple[LuFactors, Value]:
        """The Jacobian and Newton's step. An infinite slope gives a step of NaN, not of zero."""
        slopes = LuFactors(jacrev(self._residual)(x))
        step = np.where(np.isfinite(slopes.matrix).all(), slopes.solve(y), np.nan)
        return slopes, np.where((y == 0).all(), 0.0, step)

    def _noise(self, slopes: LuFactors, x: Value) -> Value:
        """How much of each residual the rounding of its terms explains."""
        return cast(Value, 4 * self._eps * (abs(slopes.matrix) @ abs(x)))

    def _improved(self, state: _NewtonState) -> _NewtonState:
        _, _, count, x, y, taken = state
        slopes, step = self._linearised(x, y)
        allowed, exact = self._tol * abs(x), (y == 0).all()
        is_rounding = (abs(y) <= self._noise(slopes, x)).all()
        is_short = ((abs(step) <= allowed) | (is_rounding & np.isfinite(step))).all()

        def is_root() -> Value:
            width = 4 * np.where(abs(step) <= allowed, allowed, 256 * abs(step))
            rises, is_linear = self._rises_around(slopes, x, step, width)
            # If the residual is curved within the tolerance, further steps still help.
            is_final = is_linear | (abs(step) <= 16 * self._eps * abs(x))
            return cast(Value, rises & (is_rounding | is_final.all()))

        found = cond(is_short & ~exact, is_root, lambda: FALSE)
        # An unknown that is still zero may move as far as the others do, relative to their scales.
        stride = np.maximum((abs(step) / (abs(x) + self._typical)).max(), self._tol)
        units = abs(x) + abs(step) + stride * self._typical

        def distance(correction: Value) -> Value:
            # The rounding of an unknown that has settled must not hide the progress of another.
            excess = np.maximum(abs(correction) - 16 * self._eps * abs(x), 0) / units
            return cast(Value, np.sqrt((excess * excess).sum()))

        def falls(fraction: Value, new: Value) -> Value:
            left = distance(slopes.solve(new))
            enough = left <= (1 - _SUFFICIENT_FALL * fraction) * distance(step)
            # Near the root, `distance` may be only the rounding of an unknown that tends to zero.
            plunges = abs(new / rows).max() <= abs(y / rows).max() / 16
            return np.isfinite(new).all() & (found | enough | plunges)

        rows = abs(slopes.matrix) @ units + self._tiny
        usable = np.isfinite(step).all() & ~exact
        fraction, new = while_loop(
            lambda trial: usable & ~falls(*trial) & (trial[0] > _SHORTEST_FRACTION),
            lambda trial: (trial[0] / 2, self._residual(x - trial[0] / 2 * step)),
            (x.dtype.type(1), self._residual(np.where(usable, x - step, x))),
        )
        moves = usable & falls(fraction, new) & (x - fraction * step != x).any()
        pairs = (x - fraction * step, x), (new, y), (fraction * step, taken)
        kept = [np.where(moves, *pair) for pair in pairs]
        return _NewtonState(moves & ~found, found, count + 1, *kept)

    def _rises_around(
        self, slopes: LuFactors, x: Value, step: Value, width: Value
    ) -> tuple[Value, Value]:
        """Whether the residual is larger on both sides, and whether it is nearly linear there.

        Steps are also short next to a pole or a jump, but there the residual is not larger.
        """
        offset = np.where(step < 0, -width, width)
        ahead, behind = (slopes.solve(self._residual(x + d)) for d in (-offset, offset))
        # One side may be outside the function's domain.
        rises = np.fmin(abs(ahead), abs(behind)) >= 2 * abs(step)
        bends = np.maximum(abs(ahead - step + offset), abs(behind - step - offset))
        return cast(Value, rises.all()), bends <= width / 2

    def verdict(self, last: _NewtonState) -> tuple[Value, Value]:
        """Whether it is a root, and whether its slopes are known well enough for a gradient."""
        _, found, _, x, y, taken = last
        slopes, step = self._linearised(x, y)
        allowed, exact, noise = self._tol * abs(x), (y == 0).all(), self._noise(slopes, x)

        def is_zero() -> Value:
            """Whether a residual of zero is a root. One that has underflowed is zero nearby too."""
            far = abs(x) + self._typical
            below, above = (self._residual(x + d * far) == 0 for d in (-self._tol, self._tol))
            flat = below & above

            def saturates() -> Value:
                """A saturated function, like tanh, stays zero far out, despite its slope."""
                stays = (self._residual(x - far) == 0) | (self._residual(x + far) == 0)
                return stays & (abs(slopes.matrix @ far) >= abs(slopes.matrix) @ far / 2)

            is_level = abs(slopes.matrix).max(axis=1) < self._tiny
            flat = flat & (is_level | cond(flat.any(), saturates, lambda: flat))
            return cast(Value, ~flat.any() | (x == self._start).all())

        def is_at_rounding() -> Value:
            """For unknowns that never meet `tol`: they tend to zero, or others swamp them."""
            floor = 4 * abs(slopes.inverse()) @ noise + 256 * self._eps * self._typical
            floor = np.minimum(floor, self._tol * (abs(x) + self._typical))
            least = np.maximum(allowed, self._eps * self._typical)
            width = np.maximum(4 * allowed, 256 * abs(step))
            rises, is_linear = self._rises_around(slopes, x, step, width)
            # Rounding makes the residual a staircase, whose slope shows only over some distance.
            is_linear = is_linear | self._rises_around(slopes, x, step, 4 * floor + 4 * allowed)[1]
            vanishes = (abs(step) <= least) & (abs(step) <= abs(taken) + allowed)
            is_near = is_linear & (abs(step) <= floor + allowed)
            return cast(Value, ((rises & vanishes) | is_near).all())

        found = cond(exact, is_zero, lambda: cond(found, lambda: TRUE, is_at_rounding))
        is_singular = ~slopes.is_regular()
        # Far from the start, rounding can erase the terms by which equations contradict each other.
        erased = noise > (abs(self._first) + abs(slopes.matrix) @ self._typical) / 10
        found = found & np.isfinite(x).all() & np.isfinite(y).all() & ~(erased.all() & is_singular)
        # At a multiple root, the slopes change by their own size within the remaining error.
        doubt = np.where(exact, np.clip(taken, -allowed, allowed), step)
        change = slopes.solve((jacrev(self._residual)(x + doubt) - slopes.matrix) @ doubt)
        units = allowed + abs(doubt) + self._eps * self._typical
        return found, abs(change / units).max() <= abs(doubt / units).max() / 4
