"""The promises for sparse tables, whose rows are updated in place. As in scenarios.py."""

from collections.abc import Sequence

import numpy as np

from parallel_ad.arrays import Array
from parallel_ad.core.sparse_gradient import SparseGradient
from parallel_ad.state.effects import snapshot
from parallel_ad.testing.cases import Case, Mismatch, check_equal


def _check_whole(found: Sequence[Array]) -> None:
    """Each array holds the rows of a batch, of which the two halves always get the same updates."""
    for rows in found:
        if np.ptp(rows, axis=-1).any():
            raise Mismatch("A row is torn: some of its elements have had an update, others not.")
        check_equal([rows[0]], [rows[1]], "Some rows have had an update, others not")


def _check_totals(case: Case, found: Sequence[Array], callers: Sequence[int], what: str) -> None:
    total = case.repeats * np.sum([case.tables.gradient(caller) for caller in callers], axis=0)
    check_equal(list(map(np.asarray, found)), [total] * len(found), what)


def whole_rows(case: Case) -> int:
    """Every thread steps. A lookup sees whole steps, its own thread's among them."""
    tables = case.tables.fresh()
    for _ in range(2 * case.compiled):  # Only a replay reads both tables at one instant.
        tables.read(tables.batch(0))

    def step(caller: int) -> None:
        rows = tables.batch(caller)
        before = tables.train(rows)
        after = tables.read(rows)
        _check_whole([*before, *after])
        if case.compiled:
            check_equal(after[:1], after[1:], "One table has had an update, the other not")
        if any((new <= old).any() for old, new in zip(before, after, strict=True)):
            raise Mismatch("A lookup missed a step that had returned.")

    case.each_caller(step)
    weights = [weight.data for weight in tables.weights]
    _check_totals(case, weights, range(case.callers), "A gradient was lost or applied twice")
    return case.passes


def held_rows(case: Case) -> int:
    """A snapshot, and an array from `.data`, keep their values while every thread steps."""
    tables = case.tables.fresh()

    def step(caller: int) -> None:
        rows = tables.batch(caller)
        if caller % 2:
            seen = (held := tables.weights[0].data)[rows]
            tables.train(rows)
            _check_whole([seen])
            check_equal([held[rows]], [seen], "A step wrote to an array that was held")
            return
        with snapshot(tables.weights):
            first, second = tables.train(rows)
            _check_whole([first])
            found = [second, *tables.read(rows), tables.weights[1].data[rows]]
            check_equal(found, [first] * 4, "A snapshot saw a later step")

    case.each_caller(step)
    weights = [weight.data for weight in tables.weights]
    _check_totals(case, weights, range(case.callers), "A gradient was lost or applied twice")
    return case.passes


def rows_add_up(case: Case) -> int:
    """Sparse passes count once each, and those whose hook raises leave no trace."""
    tables = case.tables.fresh()

    def refuse(gradient: SparseGradient) -> None:
        if tables.marked_row in gradient.rows:
            raise InterruptedError

    def differentiate(caller: int) -> None:
        rows = tables.batch(caller)
        tables.accumulate(rows)
        try:
            tables.accumulate(np.full_like(rows, tables.marked_row))
        except InterruptedError:
            return
        raise Mismatch("An error in a hook did not reach the caller.")

    remove = tables.weights[1].register_hook(refuse)
    try:
        case.each_caller(differentiate)
    finally:
        remove()
    gradients = [weight.grad for weight in tables.weights]
    _check_totals(case, gradients, range(case.callers), "A pass was lost, or a failed one kept")
    return 2 * case.passes
