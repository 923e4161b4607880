"""Scenarios that aim the explorer at the native scheduler. Each function makes one."""

from functools import partial

import numpy as np

import parallel_ad as pad
from parallel_ad.kernels.products import product
from parallel_ad.runtime.engine import current_scheduler
from parallel_ad.testing import concurrently
from parallel_ad.testing.cases import check_bits


def shared_plan():
    """A plan whose tasks hand buffers to each other gives the bits of one worker."""

    def towers(x, weights):
        for _ in range(3):
            first, second = (x @ w for w in weights)
            x = (first @ weights[0]) * (second @ weights[1]).sum(axis=0) / len(x)
        return x

    rng = np.random.default_rng(0)
    weights = list(rng.standard_normal((2, 96, 96), np.float32) / 10)
    # Two inputs, or memory that a task reads too soon would hold the right values already.
    inputs, compiled = rng.standard_normal((2, 96, 96), np.float32), pad.jit(towers)
    with pad.Engine(1):
        expected = [compiled(x, weights) for x in inputs]

    def scenario():
        check_bits([compiled(x, weights) for x in inputs], expected, "A plan differs")

    return scenario


def shared_pieces():
    """Tiles that each lead a job of pieces give the bits of one worker."""
    a, b = np.random.default_rng(0).standard_normal((2, 2, 260, 260), np.float32)
    with pad.Engine(1):
        expected = [product(x, y) for x, y in zip(a, b, strict=True)]

    def scenario():
        check_bits([product(x, y) for x, y in zip(a, b, strict=True)], expected, "Pieces differ")

    return scenario


def queued_callers():
    """More callers than permits all get their turn."""

    def work():
        return None  # A line at which the holder can be preempted.

    return lambda: concurrently(*[partial(current_scheduler().with_permit, work)] * 3)


def reads_during_a_step():
    """A replay reads all its Parameters on one side of a step."""

    def scenario():
        a, b = pad.Parameter(0.0), pad.Parameter(0.0)
        compiled = pad.no_grad()(pad.jit(lambda: a - b))
        compiled(), compiled(), (a + b).backward()
        found = concurrently(compiled, pad.optim.SGD([a, b]).step)[0]
        assert found == 0, "A call saw half of a step"

    return scenario


def held_gradient():
    """A step writes over no gradient that another thread has taken."""

    def scenario():
        w = pad.Parameter(np.ones(3))
        (2 * w).sum().backward()
        held = concurrently(pad.optim.SGD([w]).step, lambda: w.grad)[1]
        assert held is None or (held == 2).all(), "A held gradient was overwritten"

    return scenario


#: Each with the workers to explore it on.
SCENARIOS = {
    shared_plan: 2,
    shared_pieces: 4,
    queued_callers: 1,
    reads_during_a_step: 1,
    held_gradient: 1,
}
