"""No lock outlives a fork, or an exception that a signal's handler raises."""

import os
import signal
import sys
import threading
from contextlib import contextmanager

import numpy as np
import pytest

import parallel_ad as pad
from parallel_ad.native import IS_BUILT
from parallel_ad.runtime import sync
from parallel_ad.state.randomness import default_generator

pytestmark = [
    pytest.mark.skipif(os.name != "posix", reason="needs fork and signals"),
    pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning"),
]


@contextmanager
def held_by_another_thread(lock):
    taken, done = threading.Event(), threading.Event()
    thread = threading.Thread(
        target=sync.holding, args=([lock], lambda: taken.set() or done.wait())
    )
    thread.start()
    taken.wait()
    try:
        yield
    finally:
        done.set()
        thread.join()


@contextmanager
def handling(number, handler):
    previous = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, previous)


def expire(*_):
    raise TimeoutError


@pytest.mark.parametrize("own", [False, True], ids=["the default generator", "the user's"])
@pytest.mark.parametrize(
    "draw",
    [
        lambda rng: pad.nn.dropout(np.ones(3), 0.5, rng=rng),
        lambda rng: pad.nn.init.normal_(np.empty(3), generator=rng),
    ],
    ids=["dropout", "initialiser"],
)
def test_a_child_can_draw_though_a_thread_was_drawing_at_the_fork(draw, own):
    generator = np.random.default_rng(0) if own else None
    draw(generator)
    with held_by_another_thread((generator or default_generator()).bit_generator.lock):
        if (child := os.fork()) == 0:
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(20)
                draw(generator)
                os._exit(0)
            finally:
                os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


def test_a_timeout_while_waiting_for_one_lock_frees_the_others():
    first, second = sync.make_lock(), sync.make_lock()
    timer = threading.Timer(0.05, signal.pthread_kill, (threading.get_ident(), signal.SIGUSR1))
    with held_by_another_thread(second), handling(signal.SIGUSR1, expire):
        with pytest.raises(TimeoutError):
            timer.start()
            sync.holding([first, second], int)
        assert not first._is_owned()


def test_an_error_under_a_lock_that_was_held_already_leaves_it_held():
    lock = sync.make_lock()
    with lock:
        with pytest.raises(TimeoutError):
            sync.holding([lock], expire)
        assert lock._is_owned()
    assert not lock._is_owned()


@pytest.mark.skipif(IS_BUILT, reason="the profile hook in C puts interrupts off")
def test_an_interrupt_in_a_profile_hook_does_not_skip_the_release():
    lock = sync.make_lock()

    def hook(frame, event, function):
        if event == "c_call" and function.__name__ == "__exit__":
            raise TimeoutError

    sys.setprofile(hook)
    try:
        with lock:
            pass
    finally:
        sys.setprofile(None)
    assert not lock._is_owned()


def test_a_cleanup_that_any_exception_cuts_short_is_repeated():
    steps = [expire, int]
    with pytest.raises(TimeoutError):
        sync.with_cleanup(int, lambda: steps.pop(0)())
    assert not steps


def test_every_handler_waits_for_uninterrupted_work_and_then_runs():
    events = []

    def work():
        signal.raise_signal(signal.SIGUSR1)
        signal.raise_signal(signal.SIGUSR2)
        events.append("work")

    def note(number, frame):
        events.append(number)

    with handling(signal.SIGUSR1, expire), handling(signal.SIGUSR2, note):
        with pytest.raises(TimeoutError):
            sync.uninterrupted(work)
        assert signal.getsignal(signal.SIGUSR1) is expire
    assert events == ["work", signal.SIGUSR2]
