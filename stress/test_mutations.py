"""Proof that the harness can fail: each safeguard is removed in turn, and the explorer notices."""

import random
from contextlib import nullcontext
from functools import partial
from importlib import import_module

import pytest

from parallel_ad.engine import commit
from parallel_ad.engine.visitor import ParallelVisitor
from parallel_ad.optim import step
from parallel_ad.runtime import sync
from parallel_ad.state.row_store import RowStore, TableMemory
from parallel_ad.testing import ScheduleFailure, explore, replay
from parallel_ad.testing.cases import Case
from parallel_ad.testing.scenarios import nothing_lost, same_bits, whole_steps
from parallel_ad.testing.table_scenarios import held_rows, whole_rows


def without_parameter_lock(patch):
    # C's few switch points take far longer to hit.
    patch.setattr(commit.extension, "commit", lambda _: False)
    patch.setattr(commit, "with_leaves_locked", lambda leaves, work: work())


def without_counter_lock(patch):
    construct = ParallelVisitor.__init__

    def unlocked(self, *arguments):
        construct(self, *arguments)
        self._lock = nullcontext()

    patch.setattr(ParallelVisitor, "__init__", unlocked)


def without_ordered_sum(patch):
    report = ParallelVisitor._report

    def in_order_of_arrival(self, edge, node, part):
        with self._lock:
            self._turns[edge] = self._children[node] - self._waiting[node]
            return report(self, edge, node, part)

    patch.setattr(ParallelVisitor, "_report", in_order_of_arrival)


def without_atomic_commit(patch):
    def one_by_one(gradients):
        for leaf, gradient in gradients.items():
            commit.commit({leaf: gradient})

    patch.setattr(import_module("parallel_ad.engine.backward"), "commit", one_by_one)


def with_torn_rows(patch):
    def in_halves(optimizer, swaps, stores, updates):
        sync.assign_all([*swaps, *((x.slot.parameter._node, "grad", None) for x in updates)])
        for update in updates:
            table, gradient = update.slot.parameter._data, update.gradient
            table[gradient.rows, :1] += gradient.values[:, :1]
            table[gradient.rows, 1:] += gradient.values[:, 1:]
        return ()

    patch.setattr(step, "swap_and_queue", in_halves)


def without_copy_when_held(patch):
    patch.setattr(TableMemory, "is_private", lambda block: True)


def without_saved_rows(patch):
    patch.setattr(RowStore, "keep_for_pins", lambda *_: ())


@pytest.mark.parametrize(
    ("mutate", "scenario", "callers", "nodes", "symptom"),
    [
        (without_parameter_lock, nothing_lost, 2, 1, "An update was lost"),
        (without_counter_lock, same_bits, 1, 6, "KeyError|differs from the serial"),
        (without_ordered_sum, same_bits, 1, 6, "differs from the serial"),
        (without_atomic_commit, whole_steps, 2, 1, "Some weights have had an update"),
        (with_torn_rows, whole_rows, 2, 1, "A row is torn"),
        (without_copy_when_held, held_rows, 2, 1, "array that was held|saw a later step"),
        (without_saved_rows, held_rows, 2, 1, "saw a later step"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_explorer_catches(mutate, scenario, callers, nodes, symptom):
    sizes = {"nodes": nodes, "side": 3, "callers": callers, "repeats": 1}
    case = Case(random.Random(0), whole=scenario is not same_bits, compiled=False, **sizes)
    run = partial(scenario, case)
    # Two callers race with each other, and one caller with its helpers.
    search = {"depth": 4, "workers": 2} if callers == 2 else {"depth": 20, "workers": 3}
    with pytest.MonkeyPatch.context() as patch:
        mutate(patch)
        with pytest.raises(ScheduleFailure, match=symptom) as caught:
            explore(run, 20_000, **search)
        with pytest.raises(ScheduleFailure) as again:
            replay(run, caught.value.seed)
    # The same switches at the same lines. The error before them may show an object's address.
    assert str(again.value).partition("Replay")[2] == str(caught.value).partition("Replay")[2]
    explore(run, 20, **search)  # With the safeguard back, the scenario passes.
