"""`odeint`: checks its arguments, and puts the equation in the form that `OdeFlow` solves."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from parallel_ad.core.tensor import Tensor, Value
from parallel_ad.ir.bodies import RecordedBody, record
from parallel_ad.ops.activations import as_real
from parallel_ad.ops.logic import detached
from parallel_ad.solvers.ode.fields import RecordedField, Slope, in_real_parts, taking_real_parts
from parallel_ad.solvers.ode.flow import OdeFlow, Problem, numerically
from parallel_ad.solvers.ode.runge_kutta import Limits, Stepper
from parallel_ad.solvers.ode.untraceable import UntraceableField
from parallel_ad.solvers.typed import abs
from parallel_ad.solvers.vectors import VectorLayout, as_arguments
from parallel_ad.transforms.containers import traced
from parallel_ad.transforms.fallback import refuse_draws, traced_or_looped, trusted
from parallel_ad.transforms.signatures import Function
from parallel_ad.trees import Tree

_TOLERANCE, _MOST_STEPS = 1.49012e-8, 10_000


def odeint(
    func: Function,
    y0: Tree,
    t: ArrayLike,
    args: object = (),
    *,
    rtol: Tree = None,
    atol: Tree = None,
    h0: float = 0.0,
    hmax: float = 0.0,
    mxstep: int = 0,
    tfirst: bool = False,
) -> Tree:
    """The solution of `dy/dt = func(y, t, *args)` at each of `t`, from `y0` at `t[0]`.

    `y0` may be a container of arrays. The method is explicit, and so not for stiff problems. It
    raises RuntimeError after `mxstep` steps between two times, or 10,000 if that is 0. The
    tolerances also hold for derivatives, in `y0`, `t` and all that `func` uses.
    """
    if min(h0, hmax, mxstep) < 0:
        raise ValueError("odeint: h0, hmax and mxstep must not be negative.")
    extra = as_arguments(args)
    limits = Limits(float(h0), float(hmax) or math.inf, int(mxstep) or _MOST_STEPS)

    def equation() -> _Equation:
        order = -1 if tfirst else 1
        return _Equation(lambda *given: func(*given[::order], *extra), y0, t, rtol, atol)

    def trace() -> Callable[[], Tree]:
        posed = equation()
        recording = record(posed.slope, [posed.problem.start, posed.problem.times[0]], "odeint")
        refuse_draws(recording.draws, "odeint")
        return partial(posed.solved, partial(_solve_recorded, recording, limits))

    def loop() -> Tree:
        posed = equation()
        return posed.solved(partial(_solve_untraceable, posed.slope, limits))

    return traced_or_looped("odeint", [func, *extra], trace, loop)


class _Equation:
    """The user's equation, for a state that is one real vector."""

    def __init__(self, func: Function, y0: Tree, t: Tree, rtol: Tree, atol: Tree) -> None:
        times = traced(as_real(t, "odeint"))
        if times.ndim != 1 or not len(times):
            raise ValueError(f"odeint: t must be a vector of times, not of shape {times.shape}.")
        alone = not isinstance(y0, dict | list | tuple) and not np.ndim(y0)
        self._func = func
        self._layout = layout = VectorLayout([y0] if alone else y0, "odeint: y0")
        self._clock = np.result_type(times.dtype, np.finfo(layout.dtype).dtype)
        self._is_complex = layout.dtype.kind == "c"
        rtol, atol = (np.tile(_tolerance(x, layout), 1 + self._is_complex) for x in (rtol, atol))
        self.problem = Problem(rtol, atol, times.astype(float), self._to_real(layout.start), ())

    def _to_real(self, y: Value) -> Value:
        return np.concatenate([y.real, y.imag]) if self._is_complex else y

    def _from_real(self, y: Value) -> Value:
        size = len(self._layout.start)
        return y[..., :size] + 1j * y[..., size:] if self._is_complex else y

    def slope(self, y: Value, time: Value) -> Value:
        state = self._layout.nested(self._from_real(y).copy())
        result = self._func(state, time.astype(self._clock)[()])
        return self._to_real(self._layout.vector(result, "odeint: func's result"))

    def solved(self, solve: Callable[[Problem], Value]) -> Tree:
        """The states at all the times, of which `solve` gives those after the first."""
        if len(self.problem.times) == 1:
            return self._layout.nested(self._layout.start[None].copy())
        states = np.concatenate([self.problem.start[None], solve(self.problem)])
        return self._layout.nested(self._from_real(states))


def _tolerance(given: Tree, layout: VectorLayout) -> Value:
    precision = np.finfo(layout.dtype)
    if given is None:
        given = max(_TOLERANCE, 50 * float(precision.eps))
    if not isinstance(given, int | float):
        return abs(detached(layout.vector(given, "odeint: a tolerance", broadcast=True)))
    if not given >= 0:
        raise ValueError(f"odeint: a tolerance must not be negative, as {given} is.")
    return np.broadcast_to(traced(precision.dtype.type(given)), layout.start.shape)


def _solve_recorded(recording: RecordedBody, limits: Limits, problem: Problem) -> Value:
    flow = OdeFlow(RecordedField(taking_real_parts(recording.graph)), limits)
    with trusted():
        return flow.solve(problem._replace(parameters=in_real_parts(recording.captured)))


def _solve_untraceable(slope: Slope, limits: Limits, problem: Problem) -> Value:
    times = problem.times
    field = UntraceableField(slope, isinstance(times, Tensor) and times.requires_grad)

    def values(rtol: Value, atol: Value, times: Value, start: Value) -> Sequence[Value]:
        stepper = Stepper(field.explore, rtol, atol, limits, switches=True, cut=None)
        return stepper.with_resting_limit(start, times, is_driven=True).solve(start, times)

    found = numerically(values, *problem.arrays())
    parameters = in_real_parts(list(field.captured.values()))
    return OdeFlow(field, limits).differentiable(problem._replace(parameters=parameters), *found)
