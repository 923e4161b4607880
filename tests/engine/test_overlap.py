"""What threads need in order to overlap: the GIL released, and BLAS limited in each of them."""

import sys
import threading
from functools import partial

import numpy as np
import pytest

import parallel_ad as pad
from parallel_ad.kernels import lu, products
from parallel_ad.native import IS_BUILT
from parallel_ad.runtime import blas
from parallel_ad.runtime.tasks import gil_enabled


def releases_the_gil(call):
    """With no forced switches, a thread that waits for the GIL gets it only if `call` lets go."""
    start, ran, interval = threading.Lock(), [], sys.getswitchinterval()
    start.acquire()
    other = threading.Thread(target=lambda: ran.append(start.acquire()))
    sys.setswitchinterval(1000)
    try:
        other.start()
        start.release()
        return any((call(), bool(ran))[1] for _ in range(200))
    finally:
        sys.setswitchinterval(interval)
        other.join()


@pytest.mark.skipif(not gil_enabled(), reason="there is no GIL")
def test_heavy_calls_release_the_gil():
    a = np.random.default_rng(0).random((200, 200))
    lu.load_lapack()
    calls = [
        partial(products.product, a, a),
        partial(lu.lu_factor, a),
        partial(lu.lu_solve, *lu.lu_factor(a), a, np.False_),
    ]
    if IS_BUILT:  # NumPy itself would hold the GIL for a product with so small a result.
        calls.append(partial(pad.jit(np.matmul), np.ones((8, 50_000)), np.ones((50_000, 8))))

    def check():
        assert not releases_the_gil(partial(sum, range(10_000)))
        for call in calls:
            call()
            assert releases_the_gil(call)

    with pad.Engine(1):
        blas.single_threaded(check)  # Setting the limit would itself release the GIL.


class PerThreadBlas(threading.local):
    internal_api, threads = "mkl", 4

    def get_num_threads(self):
        return self.threads

    def set_num_threads(self, count):
        self.threads = count


def test_a_blas_with_a_limit_for_each_thread_is_limited_in_helpers_too(monkeypatch):
    library, both, seen = PerThreadBlas(), threading.Barrier(2, timeout=60), {}
    monkeypatch.setattr(blas._limit, "find_libraries", lambda: [library])

    class Meets(pad.Operation):
        def forward(self, x):
            return x.copy()

        def backward(self, grad):
            both.wait()
            seen[threading.get_ident()] = library.threads
            return grad

    w = pad.Parameter(1.0)
    with pad.Engine(2):
        (Meets.apply(w) + Meets.apply(w)).backward()
    assert list(seen.values()) == [1, 1]
    assert library.threads == 4
