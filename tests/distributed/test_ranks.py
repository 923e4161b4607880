"""Real ranks, started by mpiexec on this machine."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import parallel_ad as pad
from parallel_ad.runtime.cores import available_cores
from parallel_ad.storage import files

RANKS = Path(__file__).with_name("ranks.py")
EXAMPLE = Path(__file__).parents[2] / "examples" / "several_machines.py"
MPIEXEC = shutil.which("mpiexec", path=Path(sys.executable).parent) or shutil.which("mpiexec")
pytestmark = pytest.mark.skipif(
    not (MPIEXEC and importlib.util.find_spec("mpi4py")),
    reason="needs mpi4py and mpiexec: pip install mpi4py mpich",
)


def launch(count, *arguments, succeeds=True):
    """With a count of None, the script runs without mpiexec."""
    launcher = [MPIEXEC, "-n", str(count)] if count else []
    environment = {k: v for k, v in os.environ.items() if k != "PARALLEL_AD_WORKERS"}
    with subprocess.Popen(
        [*launcher, sys.executable, *arguments],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env=environment,
    ) as job:
        try:
            output, _ = job.communicate(timeout=90)
        finally:
            job.terminate()  # Unlike a kill, this lets mpiexec end the ranks of a job that hangs.
    assert (job.returncode == 0) == succeeds, output
    return output


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    launch(None, RANKS, "training", folder, "eager")
    return {reduction: pad.load(folder / f"{reduction}-0-of-1") for reduction in ("mean", "sum")}


@pytest.mark.parametrize(("count", "mode"), [(3, "eager"), (2, "jit")])
def test_ranks_agree_exactly_and_equal_one_process_to_rounding(tmp_path, alone, count, mode):
    launch(count, RANKS, "training", tmp_path, mode)
    for reduction, expected in alone.items():
        first, *others = (pad.load(tmp_path / f"{reduction}-{k}-of-{count}") for k in range(count))
        np.testing.assert_equal(others, [first] * (count - 1))
        for name in expected:
            np.testing.assert_allclose(first[name], expected[name], rtol=1e-12)


@pytest.mark.parametrize(
    ("count", "way"), [(3, "eager"), (2, "compiled loss"), (2, "compiled step")]
)
def test_losses_of_every_kind_equal_the_unsharded(count, way):
    launch(count, RANKS, "losses", way)


@pytest.mark.parametrize("mode", ["eager", "jit"])
def test_ranks_that_would_drift_apart_all_raise(mode):
    launch(2, RANKS, "agreement", mode)


def test_mpi_must_allow_calls_from_several_threads():
    script = "import mpi4py, parallel_ad; mpi4py.rc.thread_level = 'funneled'; "
    output = launch(2, "-c", script + "parallel_ad.distributed.init()", succeeds=False)
    assert "below MPI_THREAD_SERIALIZED" in output


def test_collectives(tmp_path):
    launch(3, RANKS, "collectives", tmp_path)
    first, *others = (files.read(tmp_path / f"state-{rank}") for rank in range(3))
    np.testing.assert_equal(others, [first, first])
    assert "optimizer0.weight.exp_avg" in first[0]
    own = [pad.load(tmp_path / f"own-{rank}") for rank in range(3)]
    assert sum(results["workers"] for results in own) <= max(3, available_cores())


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("exception", "KeyError: 'the cause'"),
        ("thread", "KeyError: 'the cause'"),
        ("kill", ""),
        ("hang", "TimeoutError: Rank 0 waited 0.5 s at average_gradients for rank 1"),
        ("stall", "TimeoutError: Rank 0 waited 0.5 s in the middle of an exchange"),
        ("exit", "reached exit"),
        ("return", "reached exit"),
        ("order", "reached barrier"),
        ("shapes", "other shapes or dtypes"),
        ("model", "Rank 1 differs from rank 0"),
    ],
)
def test_a_rank_that_fails_ends_the_job(how, message):
    output = launch(2, RANKS, "failure", how, succeeds=False)
    assert message in output
    assert "went on" not in output


def test_the_example_resumes_on_another_number_of_ranks(tmp_path):
    pytest.importorskip("sklearn")
    launch(None, EXAMPLE, "--epochs", "3", "--checkpoint", tmp_path / "one", "--eager")
    launch(None, EXAMPLE, "--epochs", "1", "--checkpoint", tmp_path / "two", "--eager")
    output = launch(2, EXAMPLE, "--epochs", "3", "--checkpoint", tmp_path / "two")
    assert "ranks: 2" in output and "epoch 1:" not in output
    one, two = pad.load(tmp_path / "one"), pad.load(tmp_path / "two")
    for name in one:
        np.testing.assert_allclose(two[name], one[name], atol=1e-4)
