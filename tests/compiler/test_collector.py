import gc
import os
import threading

import numpy as np
import pytest

import parallel_ad as pad


@pytest.mark.parametrize("enabled", [True, False])
@pytest.mark.parametrize("fails", [True, False])
def test_the_collector_is_paused_for_a_trace_and_then_as_it_was(enabled, fails):
    seen = []

    @pad.jit
    def function(x):
        seen.append(gc.isenabled())
        return x.item() if fails else -x

    gc.enable() if enabled else gc.disable()
    try:
        try:
            function(np.ones(()))
        except pad.TraceError:
            assert fails
        assert (seen, gc.isenabled()) == ([False], enabled)
    finally:
        gc.enable()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_forked_during_another_threads_trace_collects():
    tracing, forked = threading.Event(), threading.Event()

    @pad.jit
    def function(x):
        tracing.set()
        forked.wait(60)
        return -x

    thread = threading.Thread(target=function, args=(np.ones(2),))
    thread.start()
    assert tracing.wait(60)
    if (child := os.fork()) == 0:
        os._exit(0 if gc.isenabled() else 1)
    forked.set()
    thread.join()
    assert os.waitpid(child, 0)[1] == 0
