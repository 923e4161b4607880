"""The same calls without MPI, and the division of cores."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest

import parallel_ad as pad
from parallel_ad import distributed
from parallel_ad.distributed import world
from parallel_ad.distributed.cores import deal


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_one_rank_is_plain_backward(reduction):
    assert (distributed.rank(), distributed.size()) == (0, 1)
    w, x = pad.Parameter([1.0, 2.0]), np.arange(10.0).reshape(5, 2)

    def loss(x):
        return getattr(np, reduction)((x @ w) ** 2)

    loss(x).backward()
    expected, w.grad = w.grad, None
    assert distributed.data_parallel(loss, [w], 2, reduction)(x) == pytest.approx(loss(x).item())
    np.testing.assert_allclose(w.grad, expected)
    assert distributed.broadcast([w], metadata={"step": 3}) == {"step": 3}
    assert distributed.mean(loss(x), weight=5) == loss(x).item()
    assert "mpi4py.MPI" not in sys.modules


@pytest.mark.parametrize("check", [False, True], ids=["jit", "checked"])
def test_a_compiled_mean_is_of_this_call(check):
    mean = pad.jit(lambda x, weight: distributed.mean(x * 2, weight) + 1, check=check)
    assert [mean(np.array(x), x) for x in (1.0, 2.0, 3.0)] == [3, 5, 7]


def test_bad_arguments():
    w = pad.Parameter(1.0)
    for call, error, message in [
        (lambda: distributed.average_gradients([w], -1), ValueError, "weight must be at least 0"),
        (lambda: distributed.average_gradients([w], 0), ValueError, "weight of 0"),
        (lambda: distributed.average_gradients([w.data]), TypeError, "needs Parameters"),
        (lambda: distributed.average_gradients(iter([])), ValueError, "no Parameters"),
        (lambda: distributed.mean("text"), TypeError, "needs numbers"),
        (lambda: distributed.init(timeout="1"), TypeError, "number of seconds"),
        (lambda: distributed.init(timeout=float("nan")), ValueError, "above 0 seconds"),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_ranks_that_cannot_find_each_other_do_not_train_alone(monkeypatch):
    monkeypatch.setattr(world, "_world", None)
    monkeypatch.setenv("PMI_RANK", "1")
    monkeypatch.setenv("PMI_SIZE", "2")
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    with pytest.raises(ImportError, match=r"parallel-ad\[mpi\]"):
        distributed.init()
    lonely = SimpleNamespace(MPI=SimpleNamespace(COMM_WORLD=SimpleNamespace(size=1)))
    monkeypatch.setitem(sys.modules, "mpi4py", lonely)
    with pytest.raises(RuntimeError, match="started 2 ranks, but mpi4py sees 1"):
        distributed.init()


@pytest.mark.parametrize(
    ("environment", "is_alone"),
    [
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "2", "SLURM_STEP_NUM_TASKS": "2"}, False),
        ({"SLURM_PROCID": "1"}, False),
        ({"PMIX_RANK": "1"}, False),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}, True),  # A batch script, without srun.
        ({"SLURM_STEP_NUM_TASKS": "2", "PMI_RANK": "0", "PMI_SIZE": "1"}, True),
    ],
)
def test_the_launcher_must_agree_with_mpi(monkeypatch, environment, is_alone):
    monkeypatch.setattr(world, "_world", None)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    lonely = SimpleNamespace(MPI=SimpleNamespace(COMM_WORLD=SimpleNamespace(size=1)))
    monkeypatch.setitem(sys.modules, "mpi4py", lonely)
    if is_alone:
        assert distributed.size() == 1
    else:
        with pytest.raises(RuntimeError, match="started 2 ranks, but mpi4py sees 1"):
            distributed.init()


def cores(start, stop, quota=None):
    return set(range(start, stop)), quota or stop - start


@pytest.mark.parametrize(
    ("allowances", "workers"),
    [
        ([cores(0, 8)] * 3, [3, 3, 2]),
        ([cores(0, 2)] * 3, [1, 1, 1]),
        ([cores(0, 4), cores(4, 10)], [4, 6]),
        ([cores(0, 4), cores(0, 4), cores(4, 8)], [2, 2, 4]),
        ([cores(0, 8), cores(0, 2)], [6, 2]),
        ([cores(0, 64, quota=5)] * 2, [3, 2]),
        ([cores(0, 32, quota=4), cores(32, 64, quota=4)], [2, 2]),
    ],
)
def test_cores_are_shared_fairly(allowances, workers):
    assert deal(allowances) == workers
