"""Python's tasks and native ones share one scheduler."""

import threading
import time
from functools import partial

import numpy as np
import pytest

import parallel_ad as pad
from parallel_ad.native import IS_BUILT
from parallel_ad.runtime import engine as engine_module
from parallel_ad.runtime.engine import current_engine, current_scheduler
from parallel_ad.runtime.tasks import run_tasks, spread
from parallel_ad.testing import concurrently, explore

needs_extension = pytest.mark.skipif(not IS_BUILT, reason="the C extension is not built")


def test_every_worker_takes_part_and_so_do_the_tasks_that_tasks_release():
    meeting = threading.Barrier(5, timeout=60)
    with pad.Engine(5):
        assert sorted(spread([meeting.wait] * 5)) == list(range(5))
        last = [(lambda: (meeting.wait(), ())[1], 1e9)] * 5
        run_tasks([(lambda: last, 1e9)])


@needs_extension
def test_a_leader_with_nothing_to_do_helps_a_job_within_its_own():
    meeting, leader = threading.Barrier(2, timeout=60), threading.get_ident()

    def outer():
        meeting.wait()
        if threading.get_ident() != leader:
            spread([meeting.wait] * 2)

    with pad.Engine(2):
        spread([outer] * 2)


def test_the_error_is_the_earliest_calls_under_any_schedule():
    def call(number):
        if number in (3, 6):
            raise KeyError(number)

    def scenario():
        with pytest.raises(KeyError, match="3"):
            spread([partial(call, number) for number in range(8)])

    explore(scenario, 20, workers=3, depth=10)


def test_nested_jobs_of_several_callers_run_each_task_once():
    def scenario():
        def tree(depth):
            return sum(spread([partial(tree, depth - 1)] * 3)) if depth else 1

        assert concurrently(*[partial(current_scheduler().with_permit, partial(tree, 2))] * 2) == [
            9,
            9,
        ]

    explore(scenario, 15, workers=4, depth=30)


@needs_extension
def test_native_work_wakes_no_more_threads_than_there_are_cores(monkeypatch):
    monkeypatch.setattr(engine_module, "available_cores", lambda: 2)
    compiled = pad.jit(np.tanh)
    with pad.Engine(64):
        for _ in range(3):
            compiled(np.ones(1_000_000))
        assert len(current_engine()._pool._executor._threads) <= 3  # One may be on its way back.


@needs_extension
def test_helpers_go_back_to_the_pool_and_come_again():
    meeting = threading.Barrier(2, timeout=60)
    with pad.Engine(2):
        for _ in range(2):
            spread([meeting.wait] * 2)
            while current_scheduler().counts()["helpers"]:
                time.sleep(0.01)
