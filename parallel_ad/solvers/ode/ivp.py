"""`solve_ivp`: checks SciPy's arguments, and arranges the solution as SciPy does."""

import math
import operator
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from parallel_ad.core.mode import current_mode
from parallel_ad.core.tensor import Value, known
from parallel_ad.ops.activations import as_real
from parallel_ad.ops.checks import unless
from parallel_ad.ops.joining import as_value
from parallel_ad.solvers.ode.dormand_prince import DORMAND_PRINCE
from parallel_ad.solvers.ode.equation import Equation, EventFunction, Path, solve
from parallel_ad.solvers.ode.events import NEVER
from parallel_ad.solvers.ode.fields import OdePoint
from parallel_ad.solvers.ode.radau import RADAU
from parallel_ad.solvers.ode.stepper import Options
from parallel_ad.solvers.ode.stops import FAILED, FINISHED, TERMINATED
from parallel_ad.state.effects import guard
from parallel_ad.transforms.containers import traced
from parallel_ad.transforms.signatures import Function
from parallel_ad.trees import Tree

_METHODS = {
    **dict.fromkeys(["RK45", "RK23", "DOP853"], DORMAND_PRINCE),
    **dict.fromkeys(["Radau", "BDF", "LSODA"], RADAU),
}
# SciPy's hints on the Jacobian and on LSODA's steps, which change no solution.
_IGNORED = frozenset({"jac", "jac_sparsity", "lband", "uband", "min_step"})
_MOST_STEPS, _FEW_ITEMS = 10_000_000, 16
_MESSAGES = {
    FAILED: "The solver failed: the solution is not finite, its steps became too short, or it "
    f"needs more than {_MOST_STEPS:,} of them between two times.",
    FINISHED: "The solver reached the end of t_span.",
    TERMINATED: "A terminal event ended the solve.",
}


class OdeResult(NamedTuple):
    """SciPy's fields. It is a tuple of arrays, so that `jit` and `vmap` can return it whole."""

    t: Tree
    y: Tree
    t_events: Tree
    y_events: Tree
    #: How often each event occurred.
    n_events: Tree
    status: Tree
    success: Tree
    nfev: Tree
    njev: Tree
    nlu: Tree

    @property
    def message(self) -> Tree:
        """It is made only when asked for, since that reads the status."""
        return _message(self.status)

    def __getitem__(self, key: Any) -> Tree:
        """SciPy's result is a dict, so a field's name is an index too."""
        return getattr(self, key) if isinstance(key, str) else tuple.__getitem__(self, key)


def _message(status: Any) -> Tree:
    return list(map(_message, status)) if np.ndim(status) else _MESSAGES[int(status)]


def solve_ivp(
    fun: Function,
    t_span: ArrayLike | Sequence[Any],
    y0: ArrayLike | Sequence[Any],
    method: str = "RK45",
    t_eval: ArrayLike | None = None,
    events: Function | Iterable[Function] | None = None,
    args: Iterable[Any] | None = None,
    rtol: ArrayLike = 1e-3,
    atol: ArrayLike = 1e-6,
    *,
    first_step: float | None = None,
    max_step: float = math.inf,
    max_events: int = 64,
    vectorized: bool = False,
    **options: object,
) -> OdeResult:
    """Solve `dy/dt = fun(t, y, *args)` over `t_span` from `y0`, as SciPy's function does.

    "RK45" is explicit, and "Radau" is for stiff problems. `t`, `y`, `t_events` and `y_events` have
    derivatives in `t_span`, `y0`, `t_eval` and all that `fun` and the events use.

    Under `jit` and `vmap`, no shape can depend on values, so NaN stands for what is absent: the
    times that were not reached, the steps between the two ends if there is no `t_eval`, and the
    unused places of an event, which has `terminal` of them or else `max_events`.
    """
    if options.pop("dense_output", False):
        raise ValueError("solve_ivp has no dense_output. Give the times that you need as t_eval.")
    if unknown := options.keys() - _IGNORED:
        raise TypeError(f"solve_ivp has no option {min(unknown)!r}.")
    if (name := getattr(method, "__name__", method)) not in _METHODS:
        raise ValueError(f"solve_ivp: method must be one of {list(_METHODS)}, not {method!r}.")
    if not max_step > 0 or not (first_step is None or first_step > 0) or max_events < 1:
        raise ValueError("solve_ivp: first_step, max_step and max_events must be positive.")
    if not isinstance(args, Iterable | None) or getattr(args, "ndim", 1) == 0:
        raise TypeError("solve_ivp: args must be a tuple. For one argument, write `(x,)`.")
    extra = () if args is None else tuple(args)
    functions = [events] if callable(events) else list(events or ())
    rules = [_rule_of(event, operator.index(max_events)) for event in functions]
    limits = float(first_step or 0), float(max_step), _MOST_STEPS
    settings = Options("solve_ivp", _METHODS[name], *limits, resting=1, failure=None)

    def slope(y: Value, time: Value) -> Tree:
        if vectorized:
            return as_value(fun(time, y[:, None], *extra)).reshape(-1)
        return fun(time, y, *extra)

    def level(event: Function, y: Value, time: Value) -> Tree:
        return event(time, y, *extra)

    def pose() -> Equation:
        if (start := _joined(y0)).ndim != 1:
            raise ValueError(f"solve_ivp: y0 must be a vector, not of shape {start.shape}.")
        pairs = zip(functions, rules, strict=True)
        watched = [EventFunction(partial(level, event), *rule) for event, rule in pairs]
        times = _times(t_span, t_eval)
        equation = Equation(settings, slope, start, times, (rtol, atol), watched, t_eval is None)
        # As in SciPy, no more is asked than rounding allows. A zero leaves it all to `atol`.
        given, finest = equation.problem.rtol, 10 * np.finfo(equation.layout.dtype).eps
        relative = np.where(given > 0, np.maximum(given, finest), given)
        equation.problem = equation.problem._replace(rtol=relative)
        return equation

    finish = partial(_result, has_events=events is not None)
    return solve("solve_ivp", [fun, *functions, *extra], pose, finish)


def _rule_of(event: Function, max_events: int) -> tuple[int, int, int]:
    """An event's direction, the occurrence that ends the solve, and its number of places."""
    if not callable(event):
        raise TypeError(f"solve_ivp: an event must be a function, not {type(event).__name__}.")
    direction, terminal = guard(partial(_attributes_of, event))
    if terminal < 0 or terminal % 1:
        raise ValueError(
            f"solve_ivp: an event's `terminal` must be a bool or a count, not {terminal}."
        )
    return (direction > 0) - (direction < 0), int(terminal) or NEVER, int(terminal) or max_events


def _attributes_of(event: Function) -> tuple[float, float]:
    return float(getattr(event, "direction", 0)), float(getattr(event, "terminal", 0) or 0)


def _joined(items: Tree) -> Value:
    """`as_value`. The floats of a short list meet a Tensor first, so `jit` lets them vary."""
    if current_mode().tracer and isinstance(items, list | tuple) and len(items) <= _FEW_ITEMS:
        zero = traced(np.float64(0))
        items = [zero + x if isinstance(x, float) else x for x in items]
    return as_value(items)


def _times(t_span: Tree, t_eval: Tree) -> Value:
    """The start, the times that were asked for, and the end."""
    span = as_real(_joined(t_span), "solve_ivp: t_span")
    if span.shape != (2,):
        raise ValueError(f"solve_ivp: t_span must be two times, not of shape {span.shape}.")
    asked = span[:0] if t_eval is None else as_real(t_eval, "solve_ivp: t_eval")
    if asked.ndim != 1:
        raise ValueError(f"solve_ivp: t_eval must be a vector, not of shape {asked.shape}.")
    times = np.concatenate([span[:1], asked, span[1:]])
    is_in_order = (times[:-1] <= times[1:]).all() | (times[:-1] >= times[1:]).all()
    is_wrong = ~(is_in_order & np.isfinite(times[:-1]).all())
    message = "solve_ivp: t_eval must be sorted from the start of t_span to its end, and within it."
    if t_eval is None:
        message = "solve_ivp: t_span must start at a finite time, and hold no NaN."
    if (verdict := known(is_wrong)) is None:
        return unless(is_wrong, times, message)
    if verdict:
        raise ValueError(message)
    return traced(times)


def _result(equation: Equation, path: Path, has_events: bool) -> OdeResult:
    stops, is_eager = path.stops, current_mode().tracer is None

    def kept(points: OdePoint, present: Value) -> OdePoint:
        """In eager mode the points that are present, which come first. Otherwise all, with NaNs."""
        y, times = equation.from_real(points.y), points.time.astype(equation.clock)
        if is_eager:
            return OdePoint(y[: present.sum()], times[: present.sum()])
        # Unlike np.where, a product makes the gradient NaN too if an absent point is used.
        factor = np.where(present, 1.0, np.nan)
        return OdePoint(
            y * factor.astype(points.y.dtype)[:, None], times * factor.astype(times.dtype)
        )

    if equation.keeps_steps:
        y, t = kept(*_with_end(equation, path))
    else:
        y, t = kept(OdePoint(*(x[1:-1] for x in path.points)), path.reached[1:-1])
    found = []
    for k, points in enumerate(path.occurrences):
        places, count = len(points.y), stops.counts[k]
        message = f"solve_ivp: an event occurred more than max_events={places} times. Raise that."
        points = OdePoint(*(unless(count > places, x, message) for x in points))
        found.append(kept(points, np.arange(places) < count))
    status, nfev, njev, nlu = (int(x) if is_eager else x for x in (stops.status, *stops.work))
    return OdeResult(
        t=t,
        y=y.T,
        t_events=[x.time for x in found] if has_events else None,
        y_events=[x.y for x in found] if has_events else None,
        n_events=stops.counts if has_events else None,
        status=status,
        success=status >= 0,
        nfev=nfev,
        njev=njev,
        nlu=nlu,
    )


def _with_end(equation: Equation, path: Path) -> tuple[OdePoint, Value]:
    """Without t_eval: the start, the steps, and the end or the terminal event, and which exist."""
    points, stops = path.points, path.stops
    end = OdePoint(points.y[-1], points.time[-1])
    for k, (event, found) in enumerate(zip(equation.events, path.occurrences, strict=True)):
        if len(found.y) == event.terminal:
            pairs = zip(found, end, strict=True)
            end = OdePoint(*(np.where(stops.counts[k] == len(x), x[-1], y) for x, y in pairs))
    if current_mode().tracer is None:
        before = [x[: path.reached[:-1].sum()] for x in points]
        present = np.append(np.ones(len(before[0]), bool), stops.status != FAILED)
    else:
        # One absent point stands for the steps, so that no sum or maximum silently lacks them.
        before = list(points)
        present = np.concatenate([np.array([True, False]), (stops.status != FAILED).reshape(1)])
    joined = (np.concatenate([x, last[None]]) for x, last in zip(before, end, strict=True))
    return OdePoint(*joined), present
