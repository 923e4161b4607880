"""Errors, signals, fork and exit, at awkward moments. The last three get a process each."""

import os
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import parallel_ad as pad
from parallel_ad.engine import commit, visitor
from parallel_ad.testing.cases import Case, check_equal

needs_posix = pytest.mark.skipif(os.name != "posix", reason="needs fork and signals")
modes = pytest.mark.parametrize("mode", ["eager", "compiled"])


def run_fault(*arguments):
    root = Path(pad.__file__).parents[1]
    done = subprocess.run(
        [sys.executable, Path(__file__).with_name("faults.py"), *arguments],
        env={**os.environ, "PYTHONPATH": str(root)},
        capture_output=True,
        text=True,
        timeout=100,
    )
    assert (done.returncode, done.stdout) == (0, "survived\n"), done.stderr


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize("error", [ZeroDivisionError, MemoryError, KeyboardInterrupt])
@pytest.mark.parametrize("step", ["entries_of", "gradient_of", "accumulate", "total_of"])
def test_an_error_anywhere_in_a_pass_changes_nothing(step, error, workers, monkeypatch):
    sizes = {"nodes": 6, "side": 3, "callers": 1, "repeats": 1}
    case = Case(random.Random(3), whole=True, compiled=False, **sizes)
    parameters, real, fuse = case.fresh_parameters(), getattr(visitor, step), []

    def failing(*arguments):
        if next(fuse[0], False):
            raise error
        return real(*arguments)

    monkeypatch.setattr(visitor, step, failing)
    with pad.Engine(workers):
        for calls in range(1000):
            fuse[:] = [iter([False] * calls + [True])]
            try:
                case.accumulate(case.batch(0))
                break
            except error:
                assert all(parameter.grad is None for parameter in parameters)
    assert calls > 0
    check_equal([parameter.grad for parameter in parameters], case.serial(0), "After the errors")


@modes
def test_running_out_of_memory_in_the_middle_of_a_commit(mode, monkeypatch):
    a, b = pad.Parameter(np.ones(3)), pad.Parameter(np.ones(3))

    def step():
        (a * b).sum().backward()

    step = pad.jit(step) if mode == "compiled" else step
    step()

    additions = iter([commit.added])

    def one_addition_left(*gradients):
        for add in additions:
            return add(*gradients)
        raise MemoryError

    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(commit, "added", one_addition_left)
        # A commit in C allocates nothing.
        patch.setattr(commit.extension, "commit", lambda _: False)
        step()
    assert a.grad.tolist() == b.grad.tolist() == [1, 1, 1]
    step()
    assert a.grad.tolist() == b.grad.tolist() == [2, 2, 2]


@needs_posix
@modes
def test_ctrl_c_at_random_moments(mode):
    run_fault("interrupt", mode)


@needs_posix
@modes
def test_timeouts_at_random_moments(mode):
    run_fault("timeout", mode)


@needs_posix
def test_ctrl_c_stops_a_long_compiled_call():
    run_fault("interrupt_long_call", "compiled")


@needs_posix
@modes
def test_fork_while_busy(mode):
    run_fault("fork", mode)


@modes
def test_exit_while_busy(mode):
    run_fault("leave", mode)
