"""The C runner refuses what could take it out of bounds, and Python can stand in for it."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from parallel_ad.native import IS_BUILT, extension

pytestmark = pytest.mark.skipif(not IS_BUILT, reason="the C extension is not built")


def negation(
    length=4,
    stride=8,
    offset=0,
    base=1,
    form=0,
    task=(0, 3, 0, 0, -1, 1),
    successors=(),
    loop="d->d",
):
    """A plan for `second = -first`, on two arrays of four doubles."""
    description = [1, np.negative.types.index(loop), 1, length, stride, 8]
    code, edges = [form, offset << 24 | base, 2], np.array(successors, np.int64)
    return extension.Plan((np.negative,), (description,), code, task, edges, [0, 32, 32])


def test_a_valid_plan_runs():
    out = np.zeros(4)
    negation(stride=-8, offset=24).run((np.arange(4.0), out))
    assert out.tolist() == [-3, -2, -1, 0]


@pytest.mark.parametrize(
    "fault",
    [
        {"length": 5},
        {"length": -1},
        {"length": 2**62},
        {"stride": 16},
        {"stride": -8},
        {"stride": 4},
        {"offset": 8},
        {"offset": -8},
        {"base": 0},
        {"base": 3},
        {"form": 1},
        {"loop": "O->O"},
        {"task": (0, 2, 0, 0, -1, 1)},
        {"task": (0, 9, 0, 0, -1, 1)},
        {"task": (0, 3, 0, 1, -1, 1), "successors": [0]},
    ],
    ids=str,
)
def test_an_invalid_plan_is_refused(fault):
    with pytest.raises(ValueError, match="invalid plan"):
        negation(**fault)


@pytest.mark.parametrize(
    "out", [np.zeros(3), np.zeros(8)[::2], np.zeros(4, object), np.frombuffer(bytes(32)), [0.0] * 4]
)
def test_a_wrong_array_is_refused(out):
    with pytest.raises(ValueError, match="invalid plan"):
        negation().run((np.zeros(4), out))


def repetition(limit=3, flag=-1, counter=-1, branches=False, parts=1, bytes=(96, 96), **first):
    """A plan that negates each of three rows of four doubles."""
    slot = {"offset": 0, "base": 1, "size": 32, "step": 32, "partner": 0} | first
    slots = [slot["offset"] << 24 | slot["base"], slot["size"], slot["step"], slot["partner"]]
    parts = ((negation(), False, None),) * parts if type(parts) is int else parts
    control = branches, limit, flag, counter, parts, [*slots, 2, 32, 32, 1]
    return extension.Plan((), (), [], (0, 0, 0, 0, -1, 1), [], [0, *bytes], (control,))


def test_a_valid_loop_runs():
    rows, out = np.arange(12.0).reshape(3, 4), np.zeros((3, 4))
    repetition(offset=64, step=-32).run((rows, out))
    assert (out == -rows[::-1]).all()
    unaligned, frozen = np.zeros(97, np.uint8)[1:], np.frombuffer(bytes(96))
    for arrays in (rows[:2], out), (unaligned, out), (rows, frozen):
        with pytest.raises(ValueError, match="invalid plan"):
            repetition().run(arrays)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ({"limit": 4}, "out of bounds"),
        ({"offset": 8}, "out of bounds"),
        ({"offset": -8}, "out of bounds"),
        ({"step": -32}, "out of bounds"),
        ({"size": 40}, "out of bounds"),
        ({"bytes": (96, 95)}, "out of bounds"),
        ({"limit": 2**62}, "bad step"),
        ({"step": 2**62}, "bad step"),
        ({"step": -(2**63), "limit": 2}, "bad step"),
        ({"limit": 0}, "bad step"),
        ({"limit": -1, "flag": 0, "step": 0}, "bad step"),
        ({"flag": 0}, "bad step"),
        ({"counter": 0}, "bad step"),
        ({"size": 24}, "too small"),
        ({"size": -1}, "bad slot"),
        ({"base": 0}, "bad slot"),
        ({"base": 3}, "bad slot"),
        ({"partner": 2}, "bad slot"),
        ({"partner": -1}, "bad slot"),
        ({"partner": 1, "step": 0}, "must match"),
        ({"step": 4}, "not aligned"),
        ({"offset": 4, "step": 0}, "not aligned"),
        ({"limit": -1}, "bad flag"),
        ({"flag": 2}, "bad flag"),
        ({"counter": 2}, "bad flag"),
        ({"branches": True, "parts": 2}, "bad flag"),
        ({"branches": True, "flag": 0}, "number of parts"),
        ({"parts": 3}, "number of parts"),
        ({"parts": (None,)}, "not a part"),
    ],
    ids=str,
)
def test_an_invalid_loop_is_refused(fault, reason):
    with pytest.raises(ValueError, match=f"invalid plan.*{reason}"):
        repetition(**fault)


def test_the_python_replay_passes_the_same_tests():
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
    # The others are slow, and ask nothing of the runner that these do not.
    command += [Path(__file__).with_name(f"test_{name}.py") for name in ("jit", "lookups")]
    command += [Path(__file__).parents[1] / "transforms" / "test_loops.py"]
    command += ["-k", "not foreign_arrays and not any_index"]
    environment = {**os.environ, "PARALLEL_AD_NATIVE": "0"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
