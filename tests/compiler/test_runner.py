"""The C runner refuses what could take it out of bounds, and Python can stand in for it."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from parallel_ad.native import extension

pytestmark = pytest.mark.skipif(not extension, reason="the C extension is not built")


def negation(
    length=4, stride=8, offset=0, base=1, form=0, task=(0, 3, 0, 0, -1), successors=(), loop="d->d"
):
    """A plan for `second = -first`, on two arrays of four doubles."""
    description = [np.negative.types.index(loop), 1, length, stride, 8]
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
        {"task": (0, 2, 0, 0, -1)},
        {"task": (0, 9, 0, 0, -1)},
        {"task": (0, 3, 0, 1, -1), "successors": [0]},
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


def test_the_python_replay_passes_the_same_tests():
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        Path(__file__).parent,
    ]
    environment = {**os.environ, "PARALLEL_AD_NATIVE": "0"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
