"""Roots and fixed points. Each is found outside the graph, and then given implicit gradients."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from parallel_ad.arrays import Value
from parallel_ad.graph.mode import no_grad
from parallel_ad.ops.failures import unless
from parallel_ad.ops.logic import detached
from parallel_ad.ops.lu import LuFactor, LuSolve
from parallel_ad.solvers.vectors import Layout, as_arguments, joined, squared
from parallel_ad.transforms.containers import traced
from parallel_ad.transforms.implicit import Map, size_of, with_implicit_gradient
from parallel_ad.transforms.jacobians import jacrev
from parallel_ad.transforms.vmap import vmap
from parallel_ad.transforms.while_loop import while_loop

_SHORTEST_SHARE, _SUFFICIENT_FALL = 2.0**-30, 1e-4


def _on_vectors(function: Callable[..., Any], layout: Layout, args: Any, caller: str) -> Map:
    args = as_arguments(args)
    return lambda x: layout.vector(
        function(layout.nested(x.copy()), *args), f"{caller}: the result"
    )


def _real_layout(x0: Any, caller: str) -> Layout:
    if (layout := Layout(x0, f"{caller}: the start")).dtype.kind == "c":
        raise TypeError(f"{caller} needs real unknowns: give real and imaginary parts.")
    return layout


def _solve_densely(product: Map, b: Value, _: Map) -> Value:
    if b.size == 1:
        return b / product(traced(np.ones(1, b.dtype)))
    return np.linalg.solve(vmap(product, out_axes=1)(np.eye(b.size, dtype=b.dtype)), b)


def root(
    fun: Callable[..., Any],
    x0: Any,
    args: Any = (),
    *,
    tol: float | None = None,
    options: dict[str, Any] | None = None,
) -> Any:
    """Solve `fun(x, *args) = 0` by Newton's method, with a line search and a dense Jacobian.

    It returns SciPy's OptimizeResult with `x`, `fun`, `nit` and `success`, which says that the last
    step was below `tol` relative to `x`. The one option is "maxiter", 100 by default.
    """
    from scipy.optimize import OptimizeResult

    if unknown := set(options or ()) - {"maxiter"}:
        raise TypeError(f"root has the option 'maxiter', but not {min(unknown)!r}.")
    layout, args = _real_layout(x0, "root"), as_arguments(args)
    limit = (options or {}).get("maxiter", 100)
    tol = float(np.finfo(layout.dtype).eps) ** 0.5 if tol is None else tol

    def residual(x: Value) -> Value:
        y = traced(joined(fun(layout.nested(x.copy()), *args))).reshape(-1)
        if y.shape != x.shape or y.dtype.kind == "c":
            raise ValueError(
                f"root needs {x.size} real equations for as many unknowns, not {y.size} of dtype "
                f"{y.dtype}."
            )
        return y.astype(x.dtype, copy=False)

    def newton_step(state: tuple[Value, ...]) -> tuple[Value, ...]:
        _, _, count, x, y = state
        # Unlike `solve`, these raise nothing at a singular Jacobian, where the search then fails.
        factors, pivots, _ = LuFactor.apply(jacrev(residual)(x))
        before = squared(y).sum()
        step = LuSolve.apply(factors, pivots, y[:, None], transposed=False)[:, 0]
        step = np.where(abs(y).max() == 0, 0.0, step)
        found = abs(step).max() <= tol * (abs(x).max() + tol)

        def falls(share: Value, y: Value) -> Value:
            return found | (squared(y).sum() <= (1 - _SUFFICIENT_FALL * share) * before)

        share, new = while_loop(
            lambda trial: ~falls(*trial) & (trial[0] > _SHORTEST_SHARE),
            lambda trial: (trial[0] / 2, residual(x - trial[0] / 2 * step)),
            (x.dtype.type(1), residual(x - step)),
        )
        moves = falls(share, new)
        x, y = np.where(moves, x - share * step, x), np.where(moves, new, y)
        return moves & ~found, found, count + 1, x, y

    with no_grad(), np.errstate(all="ignore"):
        start = detached(layout.start)
        _, found, count, x, y = while_loop(
            lambda state: state[0] & (state[2] < limit),
            newton_step,
            (np.True_, np.False_, np.int64(0), start, residual(start)),
        )
    x = with_implicit_gradient(x, residual, _solve_densely, "root")
    result: Any = OptimizeResult()
    result.update(x=layout.nested(x), fun=y, success=found, nit=count)
    return result


def bisect(
    f: Callable[..., Value],
    a: Value,
    b: Value,
    args: Any = (),
    xtol: float = 2e-12,
    rtol: float = 0.0,
    maxiter: int = 100,
) -> Value:
    """A root of the scalar `f(x, *args)` between `a` and `b`, where its signs must differ.

    `rtol` is at least four roundings. It raises RuntimeError if it fails.
    """
    if np.ndim(a) or np.ndim(b):
        raise ValueError("bisect takes scalar ends. For many equations, use pad.vmap.")
    ends = _real_layout({"a": a, "b": b}, "bisect")
    with no_grad():
        a, b = detached(ends.start)[:1], detached(ends.start)[1:]
    function = _on_vectors(f, Layout(a[0], "bisect"), args, "bisect")
    rtol = max(rtol, 4 * float(np.finfo(ends.dtype).eps))

    def is_wide(low: Value, high: Value) -> Value:
        return abs(high - low) > xtol + rtol * abs(low)

    def halve(state: tuple[Value, ...]) -> tuple[Value, ...]:
        count, low, high = state
        middle = low / 2 + high / 2
        y = function(middle)
        # A NaN spoils both ends, and an exact root becomes both.
        middle = np.where(np.isnan(y), y, middle)
        return count + 1, np.where(y > 0, low, middle), np.where(y < 0, high, middle)

    with no_grad():
        at_a, at_b = function(a), function(b)
        a = unless(
            ~(np.sign(at_a) * np.sign(at_b) <= 0),
            a,
            "bisect: f(a) and f(b) must have different signs.",
        )
        a, b = np.where(at_b == 0, b, a), np.where(at_a == 0, a, b)
        b = np.where((at_a == 0) & (at_b == 0), a, b)
        _, low, high = while_loop(
            lambda state: is_wide(*state[1:]) & (state[0] < maxiter),
            halve,
            (np.int64(0), np.where(at_a < 0, a, b), np.where(at_a < 0, b, a)),
        )
        failed = is_wide(low, high) | np.isnan(low)
        x = unless(failed, low / 2 + high / 2, "bisect met a NaN, or needs a larger maxiter.")
    return with_implicit_gradient(x, function, _solve_densely, "bisect")[0]


def fixed_point(
    func: Callable[..., Any],
    x0: Any,
    args: Any = (),
    xtol: float = 1e-8,
    maxiter: int = 500,
    method: str = "iteration",
) -> Any:
    """Repeat `x = func(x, *args)` until it changes by less than `xtol`, relative to its largest.

    It forms no Jacobian, not even for the gradient. It raises RuntimeError if it does not converge.
    """
    if method != "iteration":
        raise ValueError(f"fixed_point has only the method 'iteration', not {method!r}. Use root.")
    layout = Layout(x0, "fixed_point: x0")
    function = _on_vectors(func, layout, args, "fixed_point")
    xtol = max(float(xtol), 4 * float(np.finfo(layout.dtype).eps))
    return layout.nested(_settled(function, layout.start, xtol, int(maxiter)))


def _settled(function: Map, start: Value, xtol: float, limit: int) -> Value:
    def step(state: tuple[Value, ...]) -> tuple[Value, ...]:
        _, count, x = state
        new = function(x)
        size = abs(new).max()
        return (abs(new - x).max() <= xtol * (size + xtol)) & (size < np.inf), count + 1, new

    with no_grad():
        found, _, x = while_loop(
            lambda state: ~state[0] & (state[1] < limit),
            step,
            (np.False_, np.int64(0), detached(start)),
        )
        x = unless(
            ~found,
            x,
            "fixed_point did not converge, for the value or for its gradient. Raise maxiter, or "
            "use root if func does not contract.",
        )
    solve = partial(_solve_by_iteration, xtol, limit)
    return with_implicit_gradient(x, lambda x: x - function(x), solve, "fixed_point")


def _solve_by_iteration(xtol: float, limit: int, product: Map, b: Value, _: Map) -> Value:
    scale = size_of(b)
    b = b / scale
    return scale * _settled(lambda u: u - product(u) + b, b, xtol, limit)
