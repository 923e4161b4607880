"""A solution whose derivatives are solutions too, each with steps that suit its own error.

No derivative passes through a solver's steps, which suit only the value: at an equilibrium, one
step may span all the time. The gradient comes from the adjoint equation. That is linear in its
seed, and its own derivatives are those of the tangent equation, which is solved as the first was.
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
from parallel_ad.ir.graph import Mask, chosen, spread
from parallel_ad.ops.logic import detached
from parallel_ad.solvers.ode.adjoint import Adjoint, accuracy_of
from parallel_ad.solvers.ode.crossings import Crossings
from parallel_ad.solvers.ode.fields import Field, Point, Tangent
from parallel_ad.solvers.ode.runge_kutta import Limits, Stepper, span_of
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
class Flow:
    """It holds no array, since its rules may run in another recording."""

    field: Field
    limits: Limits

    def _key(self) -> Hashable:
        """By this `jit` knows the rules of one call in the next."""
        return self.field, self.limits

    def solve(self, problem: Problem) -> Value:
        """The states at all the times but the first."""

        def values(*arrays: Value) -> Sequence[Value]:
            given = _problem(arrays)
            return self._stepper(given).solve(given.start, given.times)

        return self.differentiable(problem, *numerically(values, *problem.arrays()))

    def differentiable(
        self, problem: Problem, later: Value, counts: Value, reaches: Value
    ) -> Value:
        """The results of `Stepper.solve`, as states that have gradients."""
        inputs, is_opaque = (later, counts, reaches, *problem.arrays()), self.field.has_user_code()
        rule = partial(self._run, self._pull_back)
        return Solution.apply(*inputs, rule=rule, has_user_code=is_opaque)[0]

    def _run(self, rule: Callable[..., list[Value]], wanted: Mask, *values: Value) -> list[Value]:
        if self.field.is_fixed:
            return rule(wanted, *values)
        with eagerly("differentiates odeint in Python, since its func is not traced"):
            self.field.check_unchanged()
            return rule(wanted, *map(settled, values))

    def _stepper(self, problem: Problem) -> Stepper:
        rtol, atol, times, start, parameters = problem
        point, varied = Point(start, times[0]), (False,) * len(parameters)
        crossings = Crossings(self.field, parameters, varied, rtol, atol, span_of(times))
        return Stepper(
            lambda y, time: self.field.slope(parameters, Point(y, time)),
            rtol,
            atol,
            self.limits,
            switches=crossings.are_possible(point),
            cut=crossings.cut if crossings.may_cut(point) else None,
            has_tangent=isinstance(self.field, Tangent),
        ).watching(start, times, self.field.is_driven())

    def _pull_back(self, wanted: Mask, grad: Value, later: Value, *saved: Value) -> list[Value]:
        (counts, reaches, *arrays), (in_times, in_start), varied = saved, wanted[4:6], wanted[6:]
        problem = _problem(arrays)

        def gradients(*values: Value) -> list[Value]:
            grad, later, counts, reaches, *arrays = values
            rtol, atol, times, start, parameters = given = _problem(arrays)
            crossings = Crossings(self.field, parameters, varied, rtol, atol, span_of(times))
            states = np.concatenate([start[None], later])
            found = Adjoint(self._stepper(given), crossings).solve(
                states, times, counts, reaches, grad
            )
            return [np.concatenate([x.reshape(-1) for x in found])]

        (joined,) = numerically(gradients, grad, later, counts, reaches, *arrays)
        rule = partial(self._run, partial(self._pull_back_gradient, varied))
        (joined,) = Solution.apply(joined, grad, *arrays, rule=rule)
        *totals, adjoint = _parts(joined, problem, varied)
        by_time = self._in_times(problem, later, grad, adjoint) if in_times else None
        return [*[None] * 4, by_time, adjoint if in_start else None, *spread(totals, varied)]

    def _in_times(self, problem: Problem, later: Value, grad: Value, adjoint: Value) -> Value:
        """A later time moves its own state along the slope, and the first time moves all."""
        slope = partial(self.field.slope, problem.parameters)
        points = Point(np.concatenate([traced(problem.start)[None], later]), problem.times)
        slopes = scan(lambda _, point: (None, slope(point)), None, points)[1]
        return (np.concatenate([-adjoint[None], grad]) * slopes).sum(axis=1).astype(float)

    def _tangents(self, varied: Mask, problem: Problem, direction: Value) -> Value:
        """How the later states change, when the varied parameters and the start do."""
        rtol, atol, times, start, parameters = problem
        *pushes, tangent = _parts(direction, problem, varied)
        # The equation is linear, so it is solved for a direction of one size.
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
        later = Flow(Tangent(self.field, varied), self.limits).solve(both)
        return (later[:, len(start) :] * np.where(usable, size, np.nan)).astype(start.dtype)

    def _pull_back_gradient(
        self, varied: Mask, wanted: Mask, direction: Value, _: Value, *saved: Value
    ) -> list[Value]:
        grad, *arrays = map(traced, saved)

        def tangents(*values: Value) -> Value:
            pairs = zip(spread(values, wanted[1:]), arrays, strict=True)
            problem = _problem([given if x is None else x for x, given in pairs])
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
