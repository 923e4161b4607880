"""The engine's promises as programs, for the explorer and for real threads alike.

Each takes a Case, raises if a promise is broken, and returns how many passes it checked.
"""

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from parallel_ad.arrays import Array
from parallel_ad.errors import GraphFreedError
from parallel_ad.runtime.context import context_variable
from parallel_ad.runtime.engine import Engine, get_workers
from parallel_ad.state.effects import snapshot
from parallel_ad.state.randomness import key_stream
from parallel_ad.testing.cases import Case, Mismatch, check_bits, check_equal
from parallel_ad.testing.table_scenarios import held_rows, rows_add_up, whole_rows
from parallel_ad.testing.threads import concurrently

_expected: ContextVar[list[Array]] = context_variable("expected_gradients", default=[])


def same_bits(case: Case) -> int:
    """Every pass has the bits of the serial one."""
    gradient = case.gradient

    def differentiate(caller: int) -> None:
        found = gradient(case.graph.weights, case.batch(caller))
        check_bits(found, case.serial(caller), "A pass differs from the serial one")

    case.each_caller(differentiate)
    return case.passes


def nothing_lost(case: Case) -> int:
    """Every pass into shared Parameters is right, and counts once."""
    parameters, accumulate = case.fresh_parameters(), case.accumulate

    def check(index: int, gradient: Array) -> None:
        check_equal([gradient], [_expected.get()[index]], "A pass differs from the serial one")

    def differentiate(caller: int) -> None:
        _expected.set(case.serial(caller))
        accumulate(case.batch(caller))

    removers = [p.register_hook(partial(check, index)) for index, p in enumerate(parameters)]
    case.each_caller(differentiate)
    for remove in removers:
        remove()
    check_equal([p.grad for p in parameters], case.total(range(case.callers)), "An update was lost")
    return case.passes


def whole_steps(case: Case) -> int:
    """Every thread steps. A step sees whole passes, and a snapshot sees whole steps."""
    parameters, train = case.fresh_parameters(), case.train
    # The counts that earlier runs left would steer the step, and a failure would not replay.
    case.optimizer.load_state_dict({**case.optimizer.state_dict(), "state": {}})

    def check_in_step(seen: list[Any]) -> None:
        pairs = zip(seen, case.graph.weights, strict=True)
        first, *others = [np.asarray(now) - start for now, start in pairs]
        check_equal(others, [first] * len(others), "Some weights have had an update, others not")

    def step(caller: int) -> None:
        with snapshot(parameters):
            check_in_step(train(case.batch(caller)))
        with snapshot(parameters):
            check_in_step([parameter.data for parameter in parameters])

    case.each_caller(step)
    moved = 2 * case.repeats * sum(case.batch(caller) for caller in range(case.callers))
    expected = [weight - moved for weight in case.graph.weights]
    check_equal([p.data for p in parameters], expected, "A gradient was lost or applied twice")
    return case.passes


class _Injected(Exception):
    pass


def _fail() -> None:
    raise _Injected


def all_or_nothing(case: Case) -> int:
    """Every other caller's passes raise. They leave no trace, and disturb nobody."""
    parameters = case.fresh_parameters()

    def differentiate(caller: int) -> None:
        loss = case.graph.loss(parameters, case.batch(caller), _fail if caller % 2 else None)
        try:
            loss.backward()
        except _Injected:
            return
        if caller % 2:
            raise Mismatch("An error in a rule did not reach the caller.")

    case.each_caller(differentiate)
    expected = case.total(range(0, case.callers, 2))
    check_equal([p.grad for p in parameters], expected, "A failed pass left a trace")
    return case.passes


def one_claim(case: Case) -> int:
    """Of the threads that differentiate one graph, one gets all of it and the rest an error."""
    parameters = case.fresh_parameters()
    loss = case.graph.loss(parameters, case.batch(0))

    def claim() -> bool:
        try:
            loss.backward()
        except GraphFreedError:
            return False
        return True

    if (winners := sum(concurrently(*[claim] * case.callers))) != 1:
        raise Mismatch(f"{winners} threads differentiated a graph that was not retained.")
    check_equal([p.grad for p in parameters], case.serial(0), "The winner's gradient is wrong")
    return 1


def retained_graph(case: Case) -> int:
    """A retained graph serves many passes at once."""
    parameters = case.fresh_parameters()
    loss = case.graph.loss(parameters, case.batch(0))
    case.each_caller(lambda _: loss.backward(retain_graph=True))
    check_equal([p.grad for p in parameters], case.total([0] * case.callers), "An update was lost")
    return case.passes


def nested_passes(case: Case) -> int:
    """A rule runs a pass of its own, on whichever thread it finds itself."""
    parameters = case.fresh_parameters()

    def inner() -> None:
        check_equal(case.gradient(case.graph.weights, case.batch(0)), case.serial(0), "Inner pass")

    case.each_caller(lambda k: case.graph.loss(parameters, case.batch(k), inner).backward())
    check_equal([p.grad for p in parameters], case.total(range(case.callers)), "Outer passes")
    return 2 * case.passes


def closed_in_use(case: Case) -> int:
    """Work in flight outlives its engine."""
    engine = Engine(get_workers())
    with engine.activate():
        concurrently(partial(same_bits, case), engine.close)
    return case.passes


def same_shards(case: Case) -> int:
    """A data-parallel step with dropout has the bits that it has on one worker."""

    def step() -> list[Any]:
        parameters = case.fresh_parameters()
        with key_stream(np.arange(4, dtype=np.uint32)):
            loss = case.sharded(case.batch(0))
        return [loss, *(parameter.grad for parameter in parameters)]

    if case.sharded_serially is None:
        with Engine(1):
            case.sharded_serially = step()
    for _ in range(case.repeats):
        check_bits(step(), case.sharded_serially, "Shards differ from those of one worker")
    return case.repeats


class Scenario(NamedTuple):
    run: Callable[[Case], int]
    #: Whether it needs integer-valued gradients, to compare totals exactly.
    whole: bool
    compiled: bool = False

    @property
    def name(self) -> str:
        return self.run.__name__ + (" (compiled)" if self.compiled else "")


_EAGER_AND_COMPILED = [
    Scenario(same_bits, whole=False),
    Scenario(nothing_lost, whole=True),
    Scenario(whole_steps, whole=True),
    Scenario(closed_in_use, whole=False),
    Scenario(same_shards, whole=False),
    Scenario(nested_passes, whole=True),
]
SCENARIOS = [
    *_EAGER_AND_COMPILED,
    *(Scenario(run, whole=True) for run in (all_or_nothing, one_claim, retained_graph)),
    *(scenario._replace(compiled=True) for scenario in _EAGER_AND_COMPILED),
    *(
        Scenario(run, whole=True, compiled=compiled)
        for run in (whole_rows, held_rows, rows_add_up)
        for compiled in (False, True)
    ),
]
