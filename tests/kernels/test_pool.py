import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy._core.multiarray import get_handler_name

import parallel_ad as pad
from parallel_ad.kernels.memory import recycling
from parallel_ad.native import IS_BUILT

pytestmark = pytest.mark.skipif(not IS_BUILT, reason="needs the C extension")


def test_arrays_of_many_sizes_on_many_threads_never_overlap():
    def churn(seed):
        rng, kept = np.random.default_rng(seed), {}
        with recycling():
            for value in range(1500):
                array, old = kept.pop(place := rng.integers(40), (np.zeros(1), 0))
                assert (array == old).all()
                kept[place] = np.full(int(2 ** rng.uniform(0, 16)), value, np.int32), value

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(churn, range(3)))


def test_resizing_keeps_the_contents():
    with recycling():
        array = np.arange(100.0)
        for size in 1000, 5_000_000, 50:
            array.resize(size, refcheck=False)
            assert array[:50].tolist() == list(range(50))


def test_what_small_arrays_leave_serves_a_large_one():
    program = """
import numpy as np
from parallel_ad.kernels.memory import recycling
with recycling():
    small = [np.empty(100_000) for _ in range(8)]
    start, end = small[0].ctypes.data, small[-1].ctypes.data
    del small[:-1]
    assert start <= np.empty(600_000).ctypes.data < end
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_an_eager_operation_draws_on_the_pool_and_puts_the_allocator_back():
    x = pad.Tensor(np.ones(10_000))
    assert get_handler_name((x + 1)._data) == "parallel_ad"
    with pytest.raises(ValueError, match="broadcast"):
        x + np.ones(3)
    assert get_handler_name() == "default_allocator"
