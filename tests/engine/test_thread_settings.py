"""Helpers compute under the caller's floating-point modes and SciPy error state."""

import ctypes
import platform
import threading
import warnings
from contextlib import contextmanager

import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_array_equal

import parallel_ad as pad
from parallel_ad.runtime.tasks import run_tasks, spread

# Where glibc's fenv_t keeps the control register, in words, and the bits of two modes in it.
CONTROL = {
    "x86_64": (7, {"flush to zero": 0x8040, "round up": 0x4000}),
    "aarch64": (0, {"flush to zero": 1 << 24, "round up": 1 << 22}),
}
TINY = np.full(4, 1e-38, np.float32)


@contextmanager
def float_mode(name):
    if platform.libc_ver()[0] != "glibc" or platform.machine() not in CONTROL:
        pytest.skip("needs a known fenv_t")
    word, bits = CONTROL[platform.machine()]
    libc, before = ctypes.CDLL(None), (ctypes.c_uint32 * 32)()
    libc.fegetenv(before)
    changed = type(before)(*before)
    changed[word] |= bits[name]
    libc.fesetenv(changed)
    try:
        yield
    finally:
        libc.fesetenv(before)


modes = pytest.mark.parametrize("mode", ["flush to zero", "round up"])


def probe():
    """Differs from mode to mode."""
    with np.errstate(all="ignore"):
        return (TINY * np.float32(0.3)).tobytes() + (TINY + 1).tobytes()


def as_a_job(calls):
    results = []
    run_tasks([(lambda call=call: results.append(call()) or (), 1e9) for call in calls])
    return results


def on_both_threads(share, look):
    meeting = threading.Barrier(2, timeout=30)
    return share([lambda: (meeting.wait(), look())[1]] * 2)


@modes
@pytest.mark.parametrize("share", [spread, as_a_job])
def test_a_helper_takes_the_mode_and_gets_its_own_back(mode, share):
    with pad.Engine(2) as engine:
        usual = on_both_threads(share, probe)[0]  # A thread starts in the mode of its maker.
        with float_mode(mode):
            assert on_both_threads(share, probe) == [probe()] * 2 != [usual] * 2
        assert {engine._pool._executor.submit(probe).result() for _ in range(4)} == {usual}


@modes
def test_compiled_bits_follow_the_callers_mode(mode):
    def shrink(x):
        return [x * np.float32(0.3 + k / 100) for k in range(8)]

    x, compiled = np.full(400_000, 1e-38, np.float32), pad.jit(shrink)
    with pad.Engine(3) as engine, np.errstate(all="ignore"):
        usual = on_both_threads(spread, probe)[0]
        # A thread is born with its maker's mode, so both must be there before that changes.
        both = threading.Barrier(2)
        list(engine._pool._executor.map(lambda _: both.wait(30), range(2)))
        for _ in range(3):
            compiled(x)
        with float_mode(mode):
            expected = np.stack(shrink(x)).tobytes()
            assert all(np.stack(compiled(x)).tobytes() == expected for _ in range(8))
        assert engine._pool._executor.submit(probe).result() == usual
        assert np.stack(compiled(x)).tobytes() == np.stack(shrink(x)).tobytes() != expected


@pytest.mark.parametrize("share", [spread, as_a_job])
def test_a_helper_takes_the_special_error_state(share):
    with pad.Engine(2):
        usual = scipy.special.geterr()
        with scipy.special.errstate(singular="warn"):
            assert on_both_threads(share, scipy.special.geterr) == [scipy.special.geterr()] * 2
        assert on_both_threads(share, scipy.special.geterr) == [usual] * 2


@pytest.mark.parametrize(("workers", "size"), [(1, 3), (3, 100_000)])
def test_a_loop_raises_and_warns_as_in_eager_mode(workers, size):
    compiled, x = pad.jit(lambda x: scipy.special.gammaln(x) + 1), np.ones(size)
    with pad.Engine(workers):
        compiled(x)
        for pole in np.linspace(0, size - 1, 5, dtype=int):
            bad = np.where(np.arange(size) == pole, 0.0, x)
            with scipy.special.errstate(all="raise"):
                with pytest.raises(scipy.special.SpecialFunctionError, match="singular"):
                    compiled(bad)
                assert_array_equal(compiled(x), 1)
            with scipy.special.errstate(all="warn"):
                with pytest.warns(scipy.special.SpecialFunctionWarning, match="singular"):
                    assert compiled(bad)[pole] == np.inf
                with warnings.catch_warnings(action="error"), pytest.raises(Warning, match="sing"):
                    compiled(bad)


def test_a_loop_is_not_blamed_for_the_flags_of_an_earlier_one():
    compiled = pad.jit(lambda x: scipy.special.erf(1 / (1 + 1 / x)))
    compiled(np.ones(3))
    with scipy.special.errstate(all="raise"):
        assert_array_equal(compiled(np.zeros(3)), 0)
