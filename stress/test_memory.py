"""Long chains and long runs."""

import gc
import os
import subprocess
import sys
import threading
import tracemalloc
import weakref
from pathlib import Path

import numpy as np
import pytest

import parallel_ad as pad
from parallel_ad.testing.random_graphs import Blend


def test_a_million_nodes_are_differentiated_and_freed_on_a_small_stack():
    # In a process of its own, since overflowing the C stack would end this one.
    done = subprocess.run(
        [sys.executable, Path(__file__).with_name("long_chain.py"), "1000000"],
        env={**os.environ, "PYTHONPATH": str(Path(pad.__file__).parents[1])},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert "1,000,000 nodes" in done.stdout


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("mode", ["serial", "parallel", "compiled"])
def test_memory_is_flat_over_ten_thousand_steps(mode, no_collector):
    w = pad.Parameter(np.ones(8))
    optimizer = pad.optim.SGD([w], lr=1e-3)

    def step():
        (Blend.apply(w, w) if mode == "parallel" else np.tanh(w)).backward()
        optimizer.step()

    step = pad.jit(step) if mode == "compiled" else step
    with pad.Engine(2):
        for _ in range(2_500):  # Python fills its free lists, of up to 2,000 objects each.
            step()
        before = sys.getallocatedblocks()
        for _ in range(7_000):
            step()
        objects = sys.getallocatedblocks() - before
        tracemalloc.start()  # It sees arrays' data and growing lists too, but is slow.
        kept = []
        try:
            for _ in range(6):
                for _ in range(400):
                    step()
                kept.append(tracemalloc.get_traced_memory()[0])
        finally:
            tracemalloc.stop()
    assert objects < 2_000
    # A leak shows in every stretch. Without the GIL, Python frees some blocks late, in batches.
    assert np.median(np.diff(kept)) < 64 * 400


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("workers", [1, 3])
def test_a_graph_is_freed_without_the_collector(workers, fails, no_collector):
    class Last(pad.Operation):
        def forward(self, x):
            return x.copy()

        def backward(self, grad):
            return lambda: 1 / 0 if fails else grad

    w, others = pad.Parameter(np.ones(8)), set(threading.enumerate())
    with pad.Engine(workers):
        y = np.tanh(Last.apply(w) + Last.apply(w))  # Tanh saves its own output.
        saved = weakref.ref(y.data)
        try:
            y.backward(retain_graph=True)
        except ZeroDivisionError:
            assert fails
        del y
    for helper in set(threading.enumerate()) - others:
        helper.join(60)
    assert saved() is None
