import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from ways import ways

import parallel_ad as pad
from parallel_ad.compiler.following.recordings import (
    MOST_COSTLY_RECORDINGS,
    MOST_RECORDINGS_IN_A_ROW,
    WORTHWHILE_CALLS,
)
from parallel_ad.compiler.programs import plans


def summing(depth=1, **options):
    """A compiled function, and the lengths for which it did not run eagerly."""
    traced = []

    def function(x):
        if isinstance(x, pad.Tensor) and len(x) not in traced:
            traced.append(len(x))
        for _ in range(depth):
            x = x + 1
        return x.sum()

    return pad.jit(function, **options), traced


@pytest.mark.parametrize(
    ("depth", "traces"), [(1, MOST_RECORDINGS_IN_A_ROW), (150, MOST_COSTLY_RECORDINGS)]
)
def test_lengths_that_pass_by_run_eagerly(depth, traces):
    compiled, traced = summing(depth)
    for n in [*range(1, 30)] * 2:
        assert compiled(np.zeros(n)) == n * depth
    assert traced == list(range(1, traces + 1))


def test_a_length_that_stays_is_compiled_and_then_a_last_short_batch_at_once():
    compiled, traced = summing()
    for n in [*range(1, 30), *[50] * (2 * WORTHWHILE_CALLS), 40]:
        compiled(np.zeros(n))
    assert traced[MOST_RECORDINGS_IN_A_ROW:] == [50, 40]


def multiplying():
    """As `summing`, with nearly all its time in products."""
    traced, w = [], np.eye(128, dtype=np.float32)

    def function(x):
        if isinstance(x, pad.Tensor) and len(x) not in traced:
            traced.append(len(x))
        for _ in range(110):
            x = x @ w
        return x.sum()

    return pad.jit(function), traced


def test_where_compiling_saves_little_a_second_shape_waits_until_it_has_come_often():
    compiled, traced = multiplying()
    for n in [64, *[40] * (WORTHWHILE_CALLS - 1)]:
        assert compiled(np.ones((n, 128), "f")) == n * 128
    assert traced == [64]
    compiled(np.ones((40, 128), "f")), compiled(np.ones((41, 128), "d"))
    assert traced == [64, 40, 41]


def test_such_a_function_runs_every_last_short_batch_eagerly():
    compiled, traced = multiplying()
    for n in [64, 64, 64, 40] * (WORTHWHILE_CALLS + 2):
        compiled(np.ones((n, 128), "f"))
    assert traced == [64]


def test_more_lengths_than_the_cache_holds_are_never_compiled_in_turn():
    compiled, traced = summing()
    for n in [*range(1, 100)] * (WORTHWHILE_CALLS + 2):
        compiled(np.zeros(n))
    assert len(traced) == MOST_RECORDINGS_IN_A_ROW


def test_always_and_plan_and_shards_compile_every_length():
    always, for_always = summing(always=True)
    planned, for_plan = summing()
    loss, for_shards = summing()
    w = pad.Parameter(1.0)
    sharded = pad.data_parallel(pad.jit(lambda x: w * loss(x)), [w], shards=1)
    for n in (lengths := list(range(1, MOST_RECORDINGS_IN_A_ROW + 3))):
        always(np.zeros(n)), planned.plan(np.zeros(n)), sharded(np.zeros(n))
    assert for_always == for_plan == for_shards == lengths


def test_training_on_many_lengths_matches_eager_mode():
    def trained(wrap):
        pad.seed(0)
        model = pad.nn.Sequential(pad.nn.Linear(2, 3), pad.nn.Dropout(), pad.nn.BatchNorm1d(3))
        optimizer = pad.optim.SGD(model.parameters(), lr=0.1)

        @wrap
        def step(x):
            (loss := np.sin(model(x)).mean()).backward()
            optimizer.step()
            return loss

        rng = np.random.default_rng(0)
        return [step(rng.random((n, 2), "f")) for n in range(4, 8 + MOST_RECORDINGS_IN_A_ROW)]

    losses = trained(pad.jit)
    assert set(map(type, losses)) == {np.float32}
    np.testing.assert_allclose(losses, [x.item() for x in trained(lambda f: f)], atol=1e-5)


def test_an_eager_call_copies_only_the_results_that_another_holds():
    w, kept = pad.Parameter(np.ones(3)), np.ones(3)

    @pad.no_grad()
    @pad.jit
    def grown(cache):
        longer, twice = np.concatenate([cache, w]), cache * 2
        return longer, id(longer._data), cache, w.detach(), kept, twice, twice

    for n in range(1, 2 * MOST_RECORDINGS_IN_A_ROW):
        longer, address, *others = grown(cache := np.zeros(n))
    assert id(longer) == address
    for a, b in itertools.combinations([cache, w.data, kept, *others], 2):
        assert not np.shares_memory(a, b)


def test_threads_that_meet_one_signature_together_are_not_a_changing_argument(monkeypatch):
    compiled, traced = summing()
    optimized, others_have_ended = plans.optimized, threading.Event()

    def slow(graph):
        started.release()
        others_have_ended.wait(60)
        return optimized(graph)

    monkeypatch.setattr(plans, "optimized", slow)
    started = threading.Semaphore(0)
    with ThreadPoolExecutor(MOST_RECORDINGS_IN_A_ROW) as pool:
        try:
            first = [pool.submit(compiled, np.ones(3)) for _ in range(MOST_RECORDINGS_IN_A_ROW)]
            assert all(started.acquire(timeout=60) for _ in first)
        finally:
            others_have_ended.set()
        assert [call.result() for call in first] == [6] * MOST_RECORDINGS_IN_A_ROW
    compiled(np.ones(4))
    assert traced == [3, 4] and not ways(compiled).eager


def test_a_replay_checks_a_mask_of_which_only_the_length_is_used():
    compiled = pad.jit(lambda x: x + len(x[x > 0]))
    for x, count in [*[(np.array([1.0, -1.0]), 1)] * 3, (np.ones(2), 2)]:
        np.testing.assert_array_equal(compiled(x), x + count)
