"""`odeint`: checks its arguments, and puts the equation in the form that `Flow` solves."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from parallel_ad.arrays import Value
from parallel_ad.graph.mode import current_mode
from parallel_ad.graph.tensor import Tensor
from parallel_ad.ir.bodies import Recording, record
from parallel_ad.ops.activations import as_real
from parallel_ad.ops.logic import Constant, detached
from parallel_ad.solvers.ode.fields import Recorded, Slope, in_real_parts, taking_real_parts
from parallel_ad.solvers.ode.flow import Flow, Problem, numerically
from parallel_ad.solvers.ode.runge_kutta import Limits, Stepper
from parallel_ad.solvers.ode.untraceable import Untraceable, refuse_draws
from parallel_ad.solvers.vectors import Layout, as_arguments
from parallel_ad.transforms.containers import traced

_TOLERANCE, _MOST_STEPS = 1.49012e-8, 10_000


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
    raises RuntimeError after `mxstep` steps between two times, or 10,000 if that is 0. The
    tolerances also hold for derivatives, in `y0`, `t` and all that `func` uses.
    """
    times, args = traced(as_real(t, "odeint")), as_arguments(args)
    if times.ndim != 1 or not len(times):
        raise ValueError(f"odeint: t must be a vector of times, not of shape {times.shape}.")
    if min(h0, hmax, mxstep) < 0:
        raise ValueError("odeint: h0, hmax and mxstep must not be negative.")
    alone = not isinstance(y0, dict | list | tuple) and not np.ndim(y0)
    layout = Layout([y0] if alone else y0, "odeint: y0")
    clock = np.result_type(times.dtype, np.finfo(layout.dtype).dtype)
    is_complex, size = layout.dtype.kind == "c", len(layout.start)

    def to_real(y: Value) -> Value:
        return np.concatenate([y.real, y.imag]) if is_complex else y

    def from_real(y: Value) -> Value:
        return y[..., :size] + 1j * y[..., size:] if is_complex else y

    def slope(y: Value, time: Value) -> Value:
        given = layout.nested(from_real(y).copy()), time.astype(clock)[()]
        result = func(*given[:: -1 if tfirst else 1], *args)
        return to_real(layout.vector(result, "odeint: func's result"))

    start = to_real(layout.start)
    rtol, atol = (np.tile(_tolerance(x, layout), 1 + is_complex) for x in (rtol, atol))
    problem = Problem(rtol, atol, times.astype(float), start, ())
    limits = Limits(float(h0), float(hmax) or math.inf, int(mxstep) or _MOST_STEPS)
    recording = _record(slope, problem)
    if len(times) == 1:
        return layout.nested(layout.start[None].copy())
    if recording is None:
        later = _solve_untraceable(slope, problem, limits)
    else:
        flow = Flow(Recorded(taking_real_parts(recording.graph)), limits)
        later = flow.solve(problem._replace(parameters=in_real_parts(recording.captured)))
    return layout.nested(from_real(np.concatenate([start[None], later])))


def _tolerance(given: Value, layout: Layout) -> Value:
    precision = np.finfo(layout.dtype)
    if given is None:
        given = max(_TOLERANCE, 50 * float(precision.eps))
    if not isinstance(given, int | float):
        return abs(detached(layout.vector(given, "odeint: a tolerance", broadcast=True)))
    if not given >= 0:
        raise ValueError(f"odeint: a tolerance must not be negative, as {given} is.")
    return np.broadcast_to(traced(precision.dtype.type(given)), layout.start.shape)


def _record(slope: Slope, problem: Problem) -> Recording | None:
    """None if the function needs real values, and this is eager mode, where it can have them."""
    is_eager = current_mode().tracer is None
    try:
        recording = record(slope, [problem.start, problem.times[0]], "odeint")
    except Exception:  # One that is not about tracing comes again from the first plain call.
        if is_eager:
            return None
        raise
    if recording.draws.sources:
        refuse_draws()
    shapes_may_change = any(
        (step.kind is Constant and not step.settings["cores"])
        or any(var.sample is not None for var in step.inputs)
        for step in recording.graph.all_steps()
    )
    return None if is_eager and shapes_may_change else recording


def _solve_untraceable(slope: Slope, problem: Problem, limits: Limits) -> Value:
    times = problem.times
    field = Untraceable(slope, isinstance(times, Tensor) and times.requires_grad)

    def values(rtol: Value, atol: Value, times: Value, start: Value) -> Sequence[Value]:
        stepper = Stepper(field.explore, rtol, atol, limits, switches=True, cut=None)
        return stepper.watching(start, times, is_driven=True).solve(start, times)

    found = numerically(values, *problem.arrays())
    parameters = in_real_parts(list(field.captured.values()))
    return Flow(field, limits).differentiable(problem._replace(parameters=parameters), *found)
