"""Engines, permits and the BLAS limit."""

import os
import subprocess
import sys
import sysconfig
import threading
from functools import partial

import numpy as np
import pytest
from threadpoolctl import ThreadpoolController

import parallel_ad as pad
from parallel_ad.runtime import blas, cores
from parallel_ad.runtime.engine import current_engine
from parallel_ad.runtime.tasks import spread
from parallel_ad.testing import concurrently


def run_python(code, **settings):
    environment = {**os.environ, "PYTHONPATH": os.path.dirname(pad.__path__[0]), **settings}
    environment.pop("PYTHON_GIL", None)
    command = [sys.executable, "-c", code]
    return subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True).stdout


@pytest.mark.parametrize("make", [pad.Engine, pad.set_workers])
@pytest.mark.parametrize("workers", [0, -1, 10**6, 1.5, "2", True])
def test_bad_worker_counts(make, workers):
    with pytest.raises((ValueError, TypeError), match="workers must be"):
        make(workers)


def test_worker_count_from_the_environment(monkeypatch):
    monkeypatch.setenv("PARALLEL_AD_WORKERS", " 5 ")
    assert pad.Engine().workers == 5
    monkeypatch.setenv("PARALLEL_AD_WORKERS", "many")
    with pytest.raises(ValueError, match="PARALLEL_AD_WORKERS"):
        pad.Engine()


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 8),
        ({"cpu.max": "max 100000\n"}, 8),
        ({"cpu.max": "250000 100000\n"}, 3),
        ({"cpu.max": "6400000 100000\n"}, 8),
        ({"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1),
    ],
)
def test_default_is_the_smaller_of_affinity_and_quota(files, expected, tmp_path, monkeypatch):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(cores, "_CGROUP", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    assert cores.available_cores() == expected


def test_activation_nests_and_a_closed_engine_says_so():
    outer = pad.Engine(3)
    with outer.activate():
        with pad.Engine(5) as inner, outer.activate():
            assert pad.get_workers() == 3
        assert pad.get_workers() == 3
    with pytest.raises(RuntimeError, match="closed"), inner.activate():
        pass


def test_the_caller_finishes_alone_when_the_pool_refuses():
    with pad.Engine(4):
        spread([int] * 4)
        current_engine()._pool._executor.shutdown()
        assert spread([partial(int, k) for k in range(9)]) == list(range(9))


def test_threads_share_pivots():
    generator = np.random.default_rng(0)
    lu, pivots = pad.linalg.lu_factor(generator.standard_normal((60, 60)))
    pivots.setflags(write=False)
    solve = partial(pad.linalg.lu_solve, (lu, pivots), generator.standard_normal((60, 40)))
    results = concurrently(*[lambda: {solve().tobytes() for _ in range(20)}] * 3)
    assert results == [{solve().tobytes()}] * 3


@pytest.fixture
def blas_threads():
    """Sets BLAS to three threads, and gives a function that reads the setting."""
    pad.linalg.lu_factor(np.eye(2))  # Loads SciPy's BLAS.
    libraries = ThreadpoolController().select(user_api="blas")
    if not libraries.lib_controllers:
        pytest.skip("no controllable BLAS")
    with libraries.limit(limits=3):
        yield lambda: {library.num_threads for library in libraries.lib_controllers}


@pytest.mark.parametrize("cost", [None, 0.0])
def test_blas_has_one_thread_in_forward_and_backward(cost, blas_threads):
    seen = []

    class Look(pad.Operation):
        def forward(self, x):
            self.cost = cost
            seen.append(blas_threads())
            return x.copy()

        backward = forward

    y = Look.apply(pad.Parameter(np.ones((40, 40))))
    assert blas_threads() == {3}
    y.backward()
    assert (seen, blas_threads()) == ([{1}, {1}], {3})
    with pad.threaded_blas():
        Look.apply(y)
    assert seen[-1] == {3}


def test_overlapping_limits_end_with_the_users_setting(blas_threads):
    first_in, second_in, first_out = (threading.Event() for _ in range(3))

    def first():
        blas.single_threaded(lambda: (first_in.set(), second_in.wait(60)))
        first_out.set()

    def second():
        first_in.wait(60)
        return blas.single_threaded(lambda: (second_in.set(), first_out.wait(60), blas_threads()))

    assert concurrently(first, second)[1][-1] == {1}
    assert blas_threads() == {3}


def test_a_blas_that_loads_later_is_limited_too():
    code = """
import threadpoolctl
from parallel_ad.runtime import blas
blas.single_threaded(int)
import scipy.linalg
threadpoolctl.threadpool_limits(3)
print({i["num_threads"] for i in blas.single_threaded(threadpoolctl.threadpool_info)} <= {1})
"""
    assert run_python(code) == "True\n"


def test_no_controllable_blas_is_normal(monkeypatch):
    monkeypatch.setattr(blas._limit, "find_libraries", list)
    assert blas.single_threaded(blas.describe) == []


@pytest.mark.skipif(not sysconfig.get_config_var("Py_GIL_DISABLED"), reason="needs free threading")
def test_import_leaves_the_gil_off():
    code = """
import sys, numpy, parallel_ad as pad
pad.jit, pad.optim, pad.testing, pad.linalg.lu_factor(numpy.eye(2))
print(sys._is_gil_enabled())
"""
    assert run_python(code) == "False\n"
