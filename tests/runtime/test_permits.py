"""Permits bound the threads that compute, cost nothing when free, and are lent when idle."""

import signal
import threading
import time
from contextvars import copy_context
from functools import partial

import pytest

import parallel_ad as pad
from parallel_ad.native import IS_BUILT
from parallel_ad.runtime.engine import current_scheduler
from parallel_ad.runtime.tasks import spread
from parallel_ad.testing import concurrently, explore
from parallel_ad.testing.random_graphs import Tap


def count(name):
    return current_scheduler().counts()[name]


def compute(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        pass


def test_no_more_threads_compute_than_there_are_workers():
    peaks = []

    def scenario():
        w, inside = pad.Parameter([1.0]), []

        def count():
            inside.append(None)
            for _ in range(50):  # Long enough to be preempted.
                peaks.append(len(inside))
            inside.pop()

        def differentiate():
            (Tap.apply(w, action=count) + Tap.apply(w, action=count)).backward()

        concurrently(*[differentiate] * 4)

    explore(scenario, 15, depth=300, workers=2)
    assert max(peaks) == 2


def test_a_rule_that_waits_for_another_threads_pass_lends_its_permit():
    w, done = pad.Parameter([1.0]), threading.Event()

    def wait_for_another_thread():
        concurrently(w.backward, timeout=60)
        done.set()

    def work_without_a_permit():
        while not done.wait(0.001):
            spread([int])

    with pad.Engine(1):
        concurrently(Tap.apply(w, action=wait_for_another_thread).backward, work_without_a_permit)
        assert count("loans") >= 1 and count("permits") == 0
    assert w.grad == 2


@pytest.mark.skipif(
    not (IS_BUILT or hasattr(time, "pthread_getcpuclockid")), reason="needs threads' CPU clocks"
)
def test_a_holder_that_computes_keeps_its_permit_and_a_lender_waits_to_get_one_back():
    w, borrowed, events = pad.Parameter([1.0]), threading.Event(), []

    def long_rule():
        borrowed.set()
        compute(0.8)  # Three of the periods for which a waiter watches the holders.
        events.append("the borrower ends")

    def lend():
        borrower.start()
        borrowed.wait(60)

    with pad.Engine(1) as engine:
        second = Tap.apply(w, action=long_rule)
        borrower = threading.Thread(
            target=lambda: (engine.activate().__enter__(), second.backward())
        )
        after = Tap.apply(w, action=partial(events.append, "the lender goes on"))
        Tap.apply(after, action=lend).backward()
        borrower.join()
        assert (count("loans"), count("permits")) == (1, 0)
    assert events == ["the borrower ends", "the lender goes on"]


def test_a_caller_that_never_pauses_does_not_starve_another():
    w, done = pad.Parameter([1.0]), threading.Event()

    def hog():
        while not done.is_set():
            Tap.apply(w, action=partial(time.sleep, 0.001)).backward()

    def modest():
        for _ in range(5):
            (2 * w).backward()
        done.set()

    with pad.Engine(1):
        concurrently(hog, modest, timeout=30)


@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="needs signals")
def test_ctrl_c_takes_a_caller_out_of_the_queue():
    main, interrupted = threading.get_ident(), threading.Event()

    def hold():
        while not count("waits"):
            pass
        signal.pthread_kill(main, signal.SIGINT)
        while not interrupted.is_set():  # It computes, so its permit is not lent.
            pass

    with pad.Engine(1):
        with_permit = current_scheduler().with_permit
        holder = threading.Thread(target=copy_context().run, args=(with_permit, hold))
        holder.start()
        while not count("permits"):
            time.sleep(0.001)
        with pytest.raises(KeyboardInterrupt):
            with_permit(interrupted.wait)
        interrupted.set()
        holder.join()
        assert concurrently(partial(with_permit, partial(with_permit, int)), timeout=30) == [0]
        assert count("permits") == 0


def test_a_helper_takes_up_a_permit_that_comes_free_during_a_job():
    meeting, holds, may_end = threading.Barrier(2, timeout=30), *map(threading.Semaphore, (0, 0))

    def other_caller():
        current_scheduler().with_permit(lambda: (holds.release(), may_end.acquire()))

    def first_task():
        time.sleep(0.05)  # For the helper to come, and to find no permit.
        may_end.release()
        meeting.wait()

    with pad.Engine(2):
        concurrently(other_caller, lambda: (holds.acquire(), spread([first_task, meeting.wait])))


def test_idle_helpers_hold_no_permit():
    meeting = threading.Barrier(3, timeout=60)
    with pad.Engine(3):
        spread([meeting.wait] * 3)
        while count("permits"):
            time.sleep(0)
        concurrently(*[partial(current_scheduler().with_permit, meeting.wait)] * 3)
        assert count("waits") == 0
