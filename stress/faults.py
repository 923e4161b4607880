"""Faults that need a process of their own: `python stress/faults.py FAULT eager|compiled`."""

import contextvars
import faulthandler
import gc
import itertools
import os
import queue
import random
import signal
import sys
import threading
import time
import warnings

import numpy as np

import parallel_ad as pad
from parallel_ad.runtime import blas, sync
from parallel_ad.runtime.engine import current_scheduler
from parallel_ad.testing import concurrently
from parallel_ad.testing.random_graphs import Blend

WORKERS = 3


def make_step(compiled, side=96):
    """Parameters, and a function that adds 2 * side to every element of their gradients."""
    parameters = [pad.Parameter(np.ones((side, side))) for _ in range(4)]

    def step(x):
        sum(Blend.apply(product := x @ w, product).sum() for w in parameters).backward()

    step, x = pad.jit(step) if compiled else step, np.ones((side, side))
    step(x)
    return parameters, lambda: step(x)


def passes_in(parameters):
    (count,) = {value for w in parameters for value in np.unique(w.grad / (2 * len(w)))}
    return count


def check_usable(parameters, step):
    before = passes_in(parameters)
    step()
    concurrently(step, step, timeout=60)
    assert passes_in(parameters) == before + 3
    assert (parameters[0] * 2).requires_grad


def assert_permits_come_back():
    deadline = time.monotonic() + 20  # A helper gives its own back a moment after its last task.
    while current_scheduler().counts()["permits"]:
        assert time.monotonic() < deadline
        time.sleep(0)


def interrupter():
    """Send a real SIGINT after each delay that is put in the queue."""
    delays = queue.SimpleQueue()

    def send():
        while True:
            time.sleep(delays.get())
            os.kill(os.getpid(), signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=send, daemon=True).start()
    return delays


def interrupt(compiled):
    parameters, step = make_step(compiled)
    delays, generator, setting = interrupter(), random.Random(0), blas.describe()
    # Python drops an interrupt that lands in a weak reference's callback, so send another.
    sys.unraisablehook = lambda _: delays.put(0)
    sys.setswitchinterval(1e-5)
    for _ in range(int(os.environ.get("INTERRUPTS", 200))):
        before, done = passes_in(parameters), 0
        try:
            delays.put(generator.random() * 0.002)
            while True:
                step()
                done += 1
        except KeyboardInterrupt:
            assert passes_in(parameters) - before in (done, done + 1)
        assert_permits_come_back()
        assert (parameters[0] * 2).requires_grad
    check_usable(parameters, step)
    assert blas.describe() == setting


def timeout(compiled):
    """A handler raises an ordinary exception, at any moment of a whole training step."""
    parameters, backward = make_step(compiled, side=48)
    optimizer, generator = pad.optim.SGD(parameters, lr=0.0), random.Random(0)
    kinds, setting = itertools.cycle([TimeoutError, RuntimeError, SystemExit]), blas.describe()
    raised = []

    def expire(*_):
        raised.append(next(kinds)())
        raise raised[-1]

    def step():
        backward()
        optimizer.step()
        pad.grad(lambda x: pad.nn.dropout(x, 0.5).sum())(np.ones(3))
        contextvars.copy_context().run(assign)

    @pad.no_grad()
    def assign():
        parameters[0][[0]] *= 1

    signal.signal(signal.SIGALRM, expire)
    sys.unraisablehook = lambda _: signal.setitimer(signal.ITIMER_REAL, 1e-4)
    for _ in range(int(os.environ.get("INTERRUPTS", 600))):
        try:
            signal.setitimer(signal.ITIMER_REAL, generator.uniform(1e-5, 2e-3))
            for _ in range(10_000):
                step()
            raise AssertionError("The exception was swallowed.")
        except (TimeoutError, RuntimeError, SystemExit) as error:
            assert error is raised.pop()
        assert not any(lock._is_owned() for lock in sync.live_locks() if hasattr(lock, "_is_owned"))
        assert_permits_come_back()
        assert threading.get_ident() not in blas._limit.threads
        assert (parameters[0] * 2).requires_grad and gc.isenabled()
        assert signal.getsignal(signal.SIGALRM) is expire
    concurrently(step, step, timeout=60)
    backward()
    check_usable(parameters, backward)
    assert blas.describe() == setting


def interrupt_long_call(compiled):
    """The signal is sent from inside the call, which would commit if it ran to its end."""
    w, delays = pad.Parameter(np.ones(1)), interrupter()

    class Start(pad.Operation):
        def forward(self, x):
            if x.flat[0] == 1:
                delays.put(0)
            return x.copy()

    @pad.jit
    def step(x):
        x = Start.apply(x)
        for _ in range(40):
            x = np.sin(x)
        (w * x.sum()).backward()

    step(np.zeros(1 << 21))
    w.grad = None
    try:
        step(np.ones(1 << 21))
    except KeyboardInterrupt:
        assert w.grad is None
    else:
        raise AssertionError("The call ignored Ctrl-C.")


def keep_busy(step, threads):
    def loop():
        while True:
            step()
            time.sleep(0.001)  # On a busy machine, no other thread would ever get the GIL.

    for _ in range(threads):
        threading.Thread(target=loop, daemon=True).start()


def fork(compiled):
    warnings.simplefilter("ignore", DeprecationWarning)  # Python warns of forking with threads.
    parameters, step = make_step(compiled, side=48)
    keep_busy(step, WORKERS + 1)
    for _ in range(12):
        time.sleep(0.003)
        if (child := os.fork()) == 0:
            signal.alarm(60)
            try:
                check_usable(parameters, step)
            except BaseException:
                sys.excepthook(*sys.exc_info())
                os._exit(1)
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0


def leave(compiled):
    """One thread trains on after the script has ended, and daemon threads never stop."""
    parameters, step = make_step(compiled)
    keep_busy(make_step(compiled)[1], 2)

    def outlive():
        threading.main_thread().join()
        for _ in range(20):
            step()
        print("survived" if passes_in(parameters) == 21 else "lost a pass")

    threading.Thread(target=outlive).start()
    sys.exit()


if __name__ == "__main__":
    faulthandler.dump_traceback_later(90, exit=True)
    pad.set_workers(WORKERS)
    globals()[sys.argv[1]](compiled=sys.argv[2] == "compiled")
    print("survived")
