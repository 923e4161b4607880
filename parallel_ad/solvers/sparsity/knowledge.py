"""The values that a pattern may rest on, computed on demand, and a note of those that it did."""

from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from parallel_ad.arrays import Array
from parallel_ad.ir.graph import Graph, Literal, Step, Var
from parallel_ad.ir.nested import nested_in
from parallel_ad.ir.replay import apply_step
from parallel_ad.runtime.signals import raise_if_signalled


class Steadiness(IntEnum):
    #: The pattern must hold for all its values. It is read only where it decides a shape.
    VARYING = 0
    #: It comes from integers that a call is given, and is read where it is an index.
    INDEX = 1
    #: It comes from plain arrays and numbers, so its zeros count too.
    CONSTANT = 2


class Unavailable(Exception):
    """A value cannot be known."""


def unavailable() -> Any:
    raise Unavailable


class Lazy:
    """A value that is `compute(*operands)`."""

    __slots__ = ("compute", "is_done", "number", "operands", "steadiness", "value")

    def __init__(
        self, steadiness: Steadiness, compute: Callable[..., Any], operands: Sequence["Lazy"] = ()
    ) -> None:
        self.steadiness, self.compute, self.operands = steadiness, compute, operands
        self.is_done = False
        self.value: Any = None
        #: Its place among the values of the outermost Graph, if it is one.
        self.number: int | None = None


def given(value: object, steadiness: Steadiness = Steadiness.CONSTANT) -> Lazy:
    return Lazy(steadiness, lambda: value)


def unknown() -> Lazy:
    return Lazy(Steadiness.VARYING, unavailable)


def values_of(graph: Graph, inputs: Sequence[Lazy]) -> dict[Var, Lazy]:
    values = dict(zip(graph.inputs, inputs, strict=True))

    def of(var: Var) -> Lazy:
        if isinstance(var, Literal) and var not in values:
            values[var] = given(var.value)
        return values[var]

    for var, step, compute in graph.derived("recipes", partial(_recipes, graph)):
        operands = list(map(of, step.inputs))
        least = min([x.steadiness for x in operands], default=Steadiness.VARYING)
        values[var] = Lazy(Steadiness.VARYING if step.runs_unused else least, compute, operands)
    for var in (*graph.outputs, *(x for step in graph.steps for x in step.inputs)):
        of(var)
    return values


def _recipes(graph: Graph) -> list[tuple[Var, Step, Callable[..., Any]]]:
    """For each result, the least Step that gives it. A loop's counter needs little of the loop."""
    found: list[tuple[Var, Step, Callable[..., Any]]] = []
    for whole in graph.steps:
        for var in whole.outputs:
            nested = None if var.is_inexact else nested_in(whole)
            step = (
                nested.pruned(whole, tuple([y is var for y in whole.outputs])) if nested else whole
            )
            found.append((var, step, partial(_result, step, step.outputs.index(var))))
    return found


def _result(step: Step, position: int, *operands: Any) -> Any:
    try:
        return apply_step(step, list(operands))[position]
    except Exception as error:  # It may lie in a branch that these values do not take.
        raise_if_signalled(error)
        raise Unavailable from None


def _computed(wanted: Lazy, outermost: Callable[[Lazy], object] | None = None) -> Any:
    """Without recursion, since Graphs are long. `outermost` computes those that have a number."""
    waiting = [wanted]
    while waiting:
        if outermost and (lazy := waiting[-1]).number is not None:
            outermost(waiting.pop())
        elif (lazy := waiting[-1]).is_done:
            waiting.pop()
        elif missing := [x for x in lazy.operands if not x.is_done]:
            waiting += missing
        else:
            for x in lazy.operands if outermost else ():
                if x.number is not None:
                    outermost(x)  # type: ignore[misc]
            lazy.value, lazy.is_done = lazy.compute(*[x.value for x in lazy.operands]), True
    return wanted.value


class Fact(NamedTuple):
    """What a value of the outermost Graph must be for a pattern to hold."""

    number: int
    steadiness: Steadiness
    #: Whether `value` only says which elements are not zero.
    is_of_zeros: bool
    value: Array


class Knowledge:
    def __init__(self, graph: Graph, inputs: Sequence[Lazy]) -> None:
        self.values = values_of(graph, inputs)
        self._numbered = list(self.values.values())
        for number, lazy in enumerate(self._numbered):
            lazy.number = number
        self._facts: dict[tuple[int, bool], Fact] = {}

    @property
    def facts(self) -> list[Fact]:
        return list(self._facts.values())

    def holds(self, fact: Fact) -> bool:
        if (lazy := self._numbered[fact.number]).steadiness < fact.steadiness:
            return False
        try:
            value = np.asarray(_computed(lazy))
        except Unavailable:
            return False
        return np.array_equal(value != 0 if fact.is_of_zeros else value, fact.value)

    def _note(self, lazy: Lazy, is_of_zeros: bool = False) -> None:
        assert lazy.number is not None
        if (key := (lazy.number, is_of_zeros)) not in self._facts:
            value = np.array(_computed(lazy))
            value = value != 0 if is_of_zeros else value
            self._facts[key] = Fact(lazy.number, lazy.steadiness, is_of_zeros, value)

    def read(self, lazy: Lazy) -> Array:
        return np.asarray(_computed(lazy, self._note))

    def nonzeros(self, lazy: Lazy, fewest: int, most: int) -> Array | None:
        """A mask of a constant's elements that are not zero, if there are that many."""
        if lazy.steadiness < Steadiness.CONSTANT:
            return None
        mask: Array = (self.read(lazy) if lazy.number is None else np.asarray(_computed(lazy))) != 0
        if not fewest <= np.count_nonzero(mask) <= most:
            return None
        if lazy.number is not None:
            self._note(lazy, is_of_zeros=True)
        return mask
