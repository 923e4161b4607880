"""An ODE's solution, whose derivatives solve further ODEs, each with its own error control.

No derivative passes through the solver's steps, which are chosen only for the value: at an
equilibrium one step may span the whole time. The gradient comes from the adjoint equation. That is
linear in its seed, so its own derivatives come from the tangent equation, solved like the original.
"""

import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from parallel_ad.core.mode import changed_mode, current_mode
from parallel_ad.core.tensor import Value, settled, unwrap
from parallel_ad.engine.tape import Tape
from parallel_ad.ir.graph import Grads, Mask, chosen, merged, spread
from parallel_ad.ops.logic import detached
from parallel_ad.solvers.ode.adjoint import Adjoint, accuracy_of
from parallel_ad.solvers.ode.crossings import Crossings
from parallel_ad.solvers.ode.fields import Field, OdePoint, Tangent
from parallel_ad.solvers.ode.runge_kutta import Limits, Stepper, span_of
from parallel_ad.solvers.typed import abs
from parallel_ad.state.effects import eagerly
from parallel_ad.transforms.containers import traced
from parallel_ad.transforms.implicit import Solution
from parallel_ad.transforms.scan import scan


class Problem(NamedTuple):
    rtol: Value
    atol: Value
    times: Value
    start: Value
    parameters: Sequence[Value]

    def arrays(self) -> list[Value]:
        return [*self[:-1], *self.parameters]

    def crossings(self, field: Field, varied: Mask) -> Crossings:
        return Crossings(field, self.parameters, varied, self.rtol, self.atol, span_of(self.times))


def _problem(arrays: Sequence[Value]) -> Problem:
    rtol, atol, times, start, *parameters = arrays
    return Problem(rtol, atol, times, start, parameters)


def numerically(function: Callable[..., Sequence[Value]], *values: Value) -> Sequence[Value]:
    """`function(*values)` with no gradient, and on plain arrays unless it is traced."""
    plain = unwrap if current_mode().tracer is None else lambda x: traced(detached(x))
    # A step that is too long may overflow, and is then rejected.
    with changed_mode(recording=False, in_transform=False), np.errstate(all="ignore"):
        return function(*map(plain, values))


@dataclass(frozen=True)
class OdeFlow:
    """It holds no array, since its rules may run in another recording."""

    field: Field
    limits: Limits

    def _key(self) -> Hashable:
        """Lets `jit` match this call's rules to the next call's."""
        return self.field, self.limits

    def solve(self, problem: Problem) -> Value:
        """The states at all the times but the first."""

        def values(*arrays: Value) -> Sequence[Value]:
            given = _problem(arrays)
            return self._stepper(given).solve(given.start, given.times)

        return self.differentiable(problem, *numerically(values, *problem.arrays()))

    def differentiable(self, problem: Problem, later: Value, counts: Value, dts: Value) -> Value:
        """The results of `Stepper.solve`, as states that have gradients."""
        inputs, is_opaque = (later, counts, dts, *problem.arrays()), self.field.has_user_code()
        rule = partial(self._run, self._pull_back)
        return Solution.apply(*inputs, rule=rule, has_user_code=is_opaque)[0]

    def _run(self, rule: Callable[..., Grads], wanted: Mask, *values: Value) -> Grads:
        if self.field.is_fixed:
            return rule(wanted, *values)
        with eagerly("differentiates odeint in Python, since its func is not traced"):
            self.field.check_unchanged()
            return rule(wanted, *map(settled, values))

    def _stepper(self, problem: Problem) -> Stepper:
        rtol, atol, times, start, parameters = problem
        point = OdePoint(start, times[0])
        crossings = problem.crossings(self.field, (False,) * len(parameters))
        return Stepper(
            lambda y, time: self.field.slope(parameters, OdePoint(y, time)),
            rtol,
            atol,
            self.limits,
            switches=crossings.are_possible(point),
            cut=crossings.cut if crossings.may_cut(point) else None,
            has_tangent=isinstance(self.field, Tangent),
        ).with_resting_limit(start, times, self.field.is_driven())

    def _pull_back(self, wanted: Mask, grad: Value, later: Value, *saved: Value) -> Grads:
        (counts, dts, *arrays), (in_times, in_start), varied = saved, wanted[4:6], wanted[6:]
        problem = _problem(arrays)

        def gradients(*values: Value) -> list[Value]:
            grad, later, counts, dts, *arrays = values
            given = _problem(arrays)
            states = np.concatenate([given.start[None], later])
            adjoint = Adjoint(self._stepper(given), given.crossings(self.field, varied))
            found = adjoint.solve(states, given.times, counts, dts, grad)
            return [np.concatenate([x.reshape(-1) for x in found])]

        (joined,) = numerically(gradients, grad, later, counts, dts, *arrays)
        rule = partial(self._run, partial(self._pull_back_gradient, varied))
        (joined,) = Solution.apply(joined, grad, *arrays, rule=rule)
        *totals, adjoint = _parts(joined, problem, varied)
        by_time = self._in_times(problem, later, grad, adjoint) if in_times else None
        return [*[None] * 4, by_time, adjoint if in_start else None, *spread(totals, varied)]

    def _in_times(self, problem: Problem, later: Value, grad: Value, adjoint: Value) -> Value:
        """The gradient in the times. Each moves its own state, and the first one moves them all."""
        slope = partial(self.field.slope, problem.parameters)
        points = OdePoint(np.concatenate([traced(problem.start)[None], later]), problem.times)
        slopes: Value = scan(lambda _, point: (None, slope(point)), None, points)[1]
        return (slopes * np.concatenate([-adjoint[None], grad])).sum(axis=1).astype(float)

    def _tangents(self, varied: Mask, problem: Problem, direction: Value) -> Value:
        """How the later states change, when the varied parameters and the start do."""
        rtol, atol, times, start, parameters = problem
        *pushes, tangent = _parts(direction, problem, varied)
        # The equation is linear, so it is solved for a normalised direction.
        pairs = zip(pushes, chosen(parameters, varied), strict=True)
        sizes = [abs(x) / np.maximum(abs(p), 1) for x, p in pairs]
        size = detached(np.concatenate([x.reshape(-1) for x in (*sizes, abs(tangent))]).max())
        usable, size = np.isfinite(size), np.where(size > 0, size, 1.0)

        def scaled(x: Value) -> Value:
            return np.where(usable, x / size, 0.0).astype(x.dtype)

        relative, floor = accuracy_of(rtol, atol)
        both = Problem(
            np.concatenate([rtol, relative]),
            np.concatenate([atol, floor]),
            times,
            np.concatenate([start, scaled(tangent)]),
            [*parameters, *map(scaled, pushes)],
        )
        later = OdeFlow(Tangent(self.field, varied), self.limits).solve(both)
        return (later[:, len(start) :] * np.where(usable, size, np.nan)).astype(start.dtype)

    def _pull_back_gradient(
        self, varied: Mask, wanted: Mask, direction: Value, _: Value, *saved: Value
    ) -> Grads:
        grad, *arrays = map(traced, saved)

        def tangents(*values: Value) -> Value:
            problem = _problem(merged(values, wanted[1:], arrays))
            return self._tangents(varied, problem, traced(direction))

        tape = Tape(tangents, chosen(arrays, wanted[1:]), "odeint", has_aux=False)
        in_arrays = tape.gradients([grad], retain=True)[0] if any(wanted[1:]) else []
        return [tape.value() if wanted[0] else None, *spread(in_arrays, wanted[1:])]


def _parts(joined: Value, problem: Problem, varied: Mask) -> list[Value]:
    """A vector, cut into arrays like the varied parameters and the start."""
    models = [*chosen(problem.parameters, varied), problem.start]
    ends = itertools.pairwise([0, *itertools.accumulate(x.size for x in models)])
    pairs = zip(models, ends, strict=True)
    return [joined[a:b].reshape(x.shape).astype(x.dtype, copy=False) for x, (a, b) in pairs]
