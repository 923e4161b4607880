"""Permits bound the threads that compute, cost nothing when free, and are lent when idle."""

import threading
import time
from functools import partial

import pytest

import parallel_ad as pad
from parallel_ad.native import IS_BUILT
from parallel_ad.runtime.engine import current_scheduler
from parallel_ad.runtime.tasks import spread
from parallel_ad.testing import concurrently, explore
from parallel_ad.testing.random_graphs import Tap

pytestmark = pytest.mark.skipif(not IS_BUILT, reason="without the extension there are no permits")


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


def test_idle_helpers_hold_no_permit():
    meeting = threading.Barrier(3, timeout=60)
    with pad.Engine(3):
        spread([meeting.wait] * 3)
        while count("permits"):
            time.sleep(0)
        concurrently(*[partial(current_scheduler().with_permit, meeting.wait)] * 3)
        assert count("waits") == 0
