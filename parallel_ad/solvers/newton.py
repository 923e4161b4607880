"""Newton's method. A root is found outside the graph, and then given implicit gradients."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from parallel_ad.core.mode import no_grad
from parallel_ad.core.tensor import Value
from parallel_ad.ops.logic import detached
from parallel_ad.solvers.dense import Factored, solve_densely
from parallel_ad.solvers.purity import traced_if_pure
from parallel_ad.solvers.vectors import as_arguments, joined, like_start, real_layout
from parallel_ad.transforms.cond import cond
from parallel_ad.transforms.containers import traced
from parallel_ad.transforms.implicit import Map, with_implicit_gradient
from parallel_ad.transforms.jacobians import jacrev
from parallel_ad.transforms.while_loop import while_loop

_SHORTEST_SHARE, _SUFFICIENT_FALL = 2.0**-30, 1e-4


def root(
    fun: Callable[..., Any],
    x0: Any,
    args: Any = (),
    *,
    tol: float | None = None,
    options: dict[str, Any] | None = None,
) -> Any:
    """Solve `fun(x, *args) = 0` by Newton's method, with a line search and a dense Jacobian.

    It returns SciPy's OptimizeResult with `x`, `fun`, `nit` and `success`, which says that each
    unknown is within `tol` of a root, relative to itself, or as near as rounding allows. Without
    success the gradient is NaN. The one option is "maxiter", 100 by default.
    """
    if unknown := set(options or ()) - {"maxiter"}:
        raise TypeError(f"root has the option 'maxiter', but not {min(unknown)!r}.")
    args = as_arguments(args)
    solve = partial(_root, fun, x0, args, tol, (options or {}).get("maxiter", 100))
    return traced_if_pure("root", [fun, *args], lambda: fun(like_start(x0), *args), solve)


def _root(fun: Callable[..., Any], x0: Any, args: tuple[Any, ...], tol: Value, limit: int) -> Any:
    from scipy.optimize import OptimizeResult

    layout = real_layout(x0, "root")
    eps = float(np.finfo(layout.dtype).eps)

    def residual(x: Value) -> Value:
        y = traced(joined(fun(layout.nested(x.copy()), *args))).reshape(-1)
        if y.shape != x.shape or y.dtype.kind == "c":
            raise ValueError(
                f"root needs {x.size} real equations for as many unknowns, not {y.size} of dtype "
                f"{y.dtype}."
            )
        return y.astype(x.dtype, copy=False)

    with no_grad(), np.errstate(all="ignore"):
        tol = eps**0.5 if tol is None else np.maximum(tol, 4 * eps).astype(layout.dtype)
        search = _Search(residual, detached(layout.start), tol)
        last = search.run(limit)
        found, is_simple = search.verdict(last)
    x = with_implicit_gradient(last.x, residual, solve_densely, "root", found & is_simple)
    result: Any = OptimizeResult()
    result.update(x=layout.nested(x), fun=last.y, success=found, nit=last.count)
    return result


class _Iterate(NamedTuple):
    going: Value
    found: Value
    count: Value
    x: Value
    y: Value
    #: What was subtracted to come here.
    taken: Value


class _Search:
    """A residual is only ever measured by the step that would remove it, so its units are free."""

    def __init__(self, residual: Map, start: Value, tol: Value) -> None:
        self._residual, self._start, self._tol = residual, start, tol
        self._first = residual(start)
        self._eps, self._tiny = np.finfo(start.dtype).eps, np.finfo(start.dtype).tiny
        # An unknown whose solution is zero has no scale but this.
        self._typical = np.where(start == 0, 1.0, abs(start))

    def run(self, limit: int) -> _Iterate:
        x = self._start
        start = _Iterate(np.True_, np.False_, np.int64(0), x, self._first, np.zeros_like(x))
        last: _Iterate = while_loop(lambda s: s.going & (s.count < limit), self._improved, start)
        return last

    def _linearised(self, x: Value, y: Value) -> tuple[Factored, Value]:
        """The Jacobian and Newton's step. An infinite slope gives no step, not one of zero."""
        slopes = Factored(jacrev(self._residual)(x))
        step = np.where(np.isfinite(slopes.matrix).all(), slopes.solve(y), np.nan)
        return slopes, np.where((y == 0).all(), 0.0, step)

    def _noise(self, slopes: Factored, x: Value) -> Value:
        """How much of each residual the rounding of its terms explains."""
        return 4 * self._eps * (abs(slopes.matrix) @ abs(x))

    def _improved(self, state: _Iterate) -> _Iterate:
        _, _, count, x, y, taken = state
        slopes, step = self._linearised(x, y)
        allowed, exact = self._tol * abs(x), (y == 0).all()
        is_rounding = (abs(y) <= self._noise(slopes, x)).all()
        is_short = ((abs(step) <= allowed) | (is_rounding & np.isfinite(step))).all()

        def is_root() -> Value:
            width = 4 * np.where(abs(step) <= allowed, allowed, 256 * abs(step))
            rises, is_linear = self._rises_around(slopes, x, step, width)
            # Where it bends within the tolerance, further steps are worth their while.
            return rises & (
                is_rounding | (is_linear | (abs(step) <= 16 * self._eps * abs(x))).all()
            )

        found = cond(is_short & ~exact, is_root, lambda: np.False_)
        # An unknown that is still at zero may yet move as far as the others do, for their sizes.
        stride = np.maximum((abs(step) / (abs(x) + self._typical)).max(), self._tol)
        units = abs(x) + abs(step) + stride * self._typical

        def distance(correction: Value) -> Value:
            # The rounding of an unknown that has settled must not hide the progress of another.
            excess = np.maximum(abs(correction) - 16 * self._eps * abs(x), 0) / units
            return np.sqrt((excess * excess).sum())

        def falls(share: Value, new: Value) -> Value:
            enough = distance(slopes.solve(new)) <= (1 - _SUFFICIENT_FALL * share) * distance(step)
            # Near the end, the distance may be all rounding, in an unknown that tends to zero.
            plunges = abs(new / rows).max() <= abs(y / rows).max() / 16
            return np.isfinite(new).all() & (found | enough | plunges)

        rows = abs(slopes.matrix) @ units + self._tiny
        usable = np.isfinite(step).all() & ~exact
        share, new = while_loop(
            lambda trial: usable & ~falls(*trial) & (trial[0] > _SHORTEST_SHARE),
            lambda trial: (trial[0] / 2, self._residual(x - trial[0] / 2 * step)),
            (x.dtype.type(1), self._residual(np.where(usable, x - step, x))),
        )
        moves = usable & falls(share, new) & (x - share * step != x).any()
        pairs = (x - share * step, x), (new, y), (share * step, taken)
        kept = [np.where(moves, *pair) for pair in pairs]
        return _Iterate(moves & ~found, found, count + 1, *kept)

    def _rises_around(
        self, slopes: Factored, x: Value, step: Value, width: Value
    ) -> tuple[Value, Value]:
        """Whether the residual is larger on both sides, and whether it is nearly linear there.

        Steps are also short next to a pole or a cliff, but there it is not larger.
        """
        offset = np.where(step < 0, -width, width)
        ahead, behind = (slopes.solve(self._residual(x + d)) for d in (-offset, offset))
        # One side may be outside the function's domain.
        rises = np.fmin(abs(ahead), abs(behind)) >= 2 * abs(step)
        bends = np.maximum(abs(ahead - step + offset), abs(behind - step - offset))
        return rises.all(), bends <= width / 2

    def verdict(self, last: _Iterate) -> tuple[Value, Value]:
        """Whether it is a root, and whether its slopes are known well enough for a gradient."""
        _, found, _, x, y, taken = last
        slopes, step = self._linearised(x, y)
        allowed, exact, noise = self._tol * abs(x), (y == 0).all(), self._noise(slopes, x)

        def is_zero() -> Value:
            """A residual that has underflowed is zero all around."""
            far = abs(x) + self._typical
            below, above = (self._residual(x + d * far) == 0 for d in (-self._tol, self._tol))
            flat = below & above

            def saturates() -> Value:
                """One that has rounded to its limit stays zero, though its slope says otherwise."""
                stays = (self._residual(x - far) == 0) | (self._residual(x + far) == 0)
                return stays & (abs(slopes.matrix @ far) >= abs(slopes.matrix) @ far / 2)

            is_level = abs(slopes.matrix).max(axis=1) < self._tiny
            flat = flat & (is_level | cond(flat.any(), saturates, lambda: flat))
            return ~flat.any() | (x == self._start).all()

        def is_at_rounding() -> Value:
            """An unknown that tends to zero, or that others drown, never settles by itself."""
            floor = 4 * abs(slopes.inverse()) @ noise + 256 * self._eps * self._typical
            floor = np.minimum(floor, self._tol * (abs(x) + self._typical))
            least = np.maximum(allowed, self._eps * self._typical)
            width = np.maximum(4 * allowed, 256 * abs(step))
            rises, is_linear = self._rises_around(slopes, x, step, width)
            # Rounding makes steps of the residual, so its slope shows only over some distance.
            is_linear = is_linear | self._rises_around(slopes, x, step, 4 * floor + 4 * allowed)[1]
            vanishes = (abs(step) <= least) & (abs(step) <= abs(taken) + allowed)
            return ((rises & vanishes) | (is_linear & (abs(step) <= floor + allowed))).all()

        found = cond(exact, is_zero, lambda: cond(found, lambda: np.True_, is_at_rounding))
        is_singular = ~slopes.is_regular()
        # Far enough out, rounding swallows the very terms by which equations contradict each other.
        swallowed = noise > (abs(self._first) + abs(slopes.matrix) @ self._typical) / 10
        found = (
            found & np.isfinite(x).all() & np.isfinite(y).all() & ~(swallowed.all() & is_singular)
        )
        # At a multiple root, the slopes change by their own size within what is left of the error.
        doubt = np.where(exact, np.clip(taken, -allowed, allowed), step)
        change = slopes.solve((jacrev(self._residual)(x + doubt) - slopes.matrix) @ doubt)
        units = allowed + abs(doubt) + self._eps * self._typical
        return found, abs(change / units).max() <= abs(doubt / units).max() / 4
