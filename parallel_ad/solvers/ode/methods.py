"""What a Runge-Kutta method is given and gives. The solution and its adjoint both step with it."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple

import numpy as np

from parallel_ad.core.tensor import Value
from parallel_ad.solvers.ode.fields import OdePoint
from parallel_ad.trees import Tree

_SAFETY, _LEAST_FACTOR, _MOST_FACTOR = 0.9, 0.2, 10.0


class System(NamedTuple):
    """An equation within one step. Besides its unknown, it may have integrals to add up."""

    #: From the unknown and one of the method's nodes: the integrands, and last the unknown's slope.
    rates: Callable[[Value, float], list[Value]]
    #: The slope at the step's start, if that is known and there are no integrals.
    first_slope: Value | None
    #: The derivative of the slope in the unknown, at a point such as `here`.
    jacobian: Callable[[OdePoint], Value]
    #: The point of the solution at which the step starts.
    here: OdePoint
    #: The error that each component of the unknown may have, from its magnitude.
    allowed: Callable[[Value], Value]
    rtol: Value
    #: Whether values are read from within the step, and so must be as accurate as its end.
    is_interpolated: bool


class MethodState(NamedTuple):
    """What one attempt hands to the next."""

    #: A few vectors and numbers, which decide the steps that follow.
    memory: Tree = ()
    #: Matrices, which can be computed again from the memory. So no checkpoint holds them.
    cache: Tree = ()


class Trial(NamedTuple):
    #: The integrals and last the unknown, at the step's end, and estimates of their errors.
    values: list[Value]
    errors: list[Value]
    #: The `first_slope`, `last_slope` and `bend` of an OdeStep.
    curve: tuple[Value, Value, Value]
    #: How many slopes, Jacobians and factorisations it took.
    work: Value
    #: What `judged` makes the next MethodState from.
    state: Tree


class Method:
    #: The fractions of a step at which it may ask for rates.
    nodes: ClassVar[tuple[float, ...]]
    is_implicit: ClassVar[bool]

    def first_memory(self, here: OdePoint) -> Tree:
        return ()

    def resumed(self, memory: Tree) -> MethodState:
        return MethodState(memory)

    def attempt(
        self, system: System, values: Sequence[Value], length: Value, state: MethodState
    ) -> Trial:
        """Try one step from `values`, which are the integrals and last the unknown."""
        raise NotImplementedError

    def judged(self, trial: Trial, error: Value, is_cut: Value) -> tuple[Value, MethodState]:
        """The factor for the next step's length, and its state.

        `error` is squared and in units of the tolerance, so the step is taken if it is at most 1.
        A step that `is_cut` ends early, at a jump of the slope.
        """
        raise NotImplementedError


def combined(weights: Sequence[float], slopes: Sequence[Value]) -> Value:
    terms = (weight * slope for weight, slope in zip(weights, slopes, strict=True) if weight)
    return functools.reduce(operator.add, terms)


def growth(error: Value, order: int) -> Value:
    """The factor for a step whose squared error is this, and goes as its length to the `order`."""
    factor = np.minimum(_SAFETY * (error + 1e-30) ** (-0.5 / order), _MOST_FACTOR)
    return np.where(factor > _LEAST_FACTOR, factor, _LEAST_FACTOR)  # Also for a NaN.


def next_dt(dt: Value, length: Value, factor: Value) -> Value:
    """The step size to try next. A step that was cut short does not lower it."""
    return np.maximum(length * factor, np.where(factor >= 1, dt, 0.0))
