import gc
import os
import threading
from contextlib import nullcontext

import numpy as np
import pytest

import parallel_ad as pad
from parallel_ad.compiler.programs import plans


def while_compiling(monkeypatch, action):
    optimized = plans.optimized
    monkeypatch.setattr(plans, "optimized", lambda graph: (action(), optimized(graph))[1])


@pytest.mark.parametrize("enabled", [True, False])
@pytest.mark.parametrize("fails", [True, False])
def test_the_collector_is_paused_only_while_a_plan_compiles(enabled, fails, monkeypatch):
    seen = []

    def note():
        seen.append(gc.isenabled())
        if fails:
            raise MemoryError

    while_compiling(monkeypatch, note)
    gc.enable() if enabled else gc.disable()
    try:
        with pytest.raises(MemoryError) if fails else nullcontext():
            pad.jit(lambda x: seen.append(gc.isenabled()) or -x)(np.ones(2))
        assert (seen, gc.isenabled()) == ([enabled, False], enabled)
    finally:
        gc.enable()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_forked_while_another_thread_compiles_collects(monkeypatch):
    compiling, forked = threading.Event(), threading.Event()
    while_compiling(monkeypatch, lambda: (compiling.set(), forked.wait(60)))
    thread = threading.Thread(target=pad.jit(np.negative), args=(np.ones(2),))
    thread.start()
    assert compiling.wait(60)
    if (child := os.fork()) == 0:
        os._exit(0 if gc.isenabled() else 1)
    forked.set()
    thread.join()
    assert os.waitpid(child, 0)[1] == 0
