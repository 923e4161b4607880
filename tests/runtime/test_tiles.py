"""Large work is cut by shape alone, shared out, and gives NumPy's results and errors."""

import contextvars
import operator
import re
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import parallel_ad as pad
from parallel_ad.core.error_state import error_state
from parallel_ad.kernels.kernel import on_workers
from parallel_ad.native import IS_BUILT
from parallel_ad.runtime.cores import available_cores
from parallel_ad.runtime.engine import current_engine
from parallel_ad.runtime.tasks import gil_enabled
from parallel_ad.runtime.tiles import product_grid
from parallel_ad.scaling.steps import OPS
from parallel_ad.scaling.workloads import WORKLOADS

X = np.random.default_rng(0).standard_normal((3, 347, 301)).astype(np.float32)


def shared(function):
    """Its result, which has the same bits on one worker and on three, where it asks for help."""
    with pad.Engine(1):
        alone = function()
    with pad.Engine(3):
        assert_array_equal(function(), alone, strict=True)
        if IS_BUILT and available_cores() > 1:
            assert current_engine()._pool._executor is not None
    return alone


@pytest.mark.parametrize(
    "function",
    [np.tanh, lambda x: x * x, lambda x: 2 / x, lambda x: x + np.broadcast_to(X[0, 0, 0], X.shape)],
)
def test_eager_elementwise_work(function):
    assert_array_equal(shared(lambda: function(pad.Tensor(X)).data), function(X), strict=True)


@pytest.mark.parametrize(
    "inputs",
    [
        (X[0, 0], X),
        (X, X[:, :, :1].copy()),
        (X, X[0, :, :1].copy()),
        (np.broadcast_to(X[0], X.shape), X[:1]),
        (X.transpose(2, 0, 1), 2),
        (X.T, np.array(2, "f")),
        (X.reshape(1, -1), X.reshape(-1)),
    ],
)
def test_broadcasts_and_other_layouts_give_numpys_bits_and_layout(inputs):
    found, expected = shared(partial(on_workers, np.subtract, *inputs)), np.subtract(*inputs)
    assert_array_equal(found, expected, strict=True)
    assert found.strides == expected.strides


@pytest.mark.parametrize(
    "other", [X[:, :1], X[::-1], X[:, None, :1], X.astype(float), 1e300, 10**400, 1j, np.array(2)]
)
def test_other_operands_are_left_to_numpy(other):
    def outcome(function):
        try:
            return function(X, other)
        except (OverflowError, RuntimeWarning) as error:
            return repr(error)

    with warnings.catch_warnings(action="error"):
        assert_array_equal(outcome(partial(on_workers, np.add)), outcome(np.add), strict=True)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_tiny_arrays_give_numpys_bits_layouts_and_errors(dtype):
    a = np.array([[0.0, -0.0, 0.3, -2.5], [np.inf, np.nan, 1e30, 1e-30], [1, 2, 3, 0.5]], dtype)
    arrays = [a, a.T.copy().T, a[2], a[2, :2], a[:, 2:3], a[:1], a[::-1], a[2:, None], a[:0]]
    arrays += [np.broadcast_to(a[2], (3, 4)), np.broadcast_to(a[2, 3], (3, 4)), a[2, 3, ...]]

    def outcome(function, *inputs):
        with warnings.catch_warnings(record=True, action="always") as caught:
            try:
                y = function(*inputs)
            except (TypeError, ValueError) as error:
                return repr(error)
        layout = np.isfortran(np.asarray(y)), y.shape, y.dtype
        return type(y), layout, y.tobytes(), [str(x.message) for x in caught]

    for ufunc in {x for x in vars(np).values() if isinstance(x, np.ufunc) and x.nout == 1}:
        others = [()] if ufunc.nin == 1 else [(x,) for x in (*arrays, 2, 0.5, -1.0)]
        for inputs in ((x, *other)[::way] for x in arrays for other in others for way in (1, -1)):
            assert outcome(on_workers, ufunc, *inputs) == outcome(ufunc, *inputs), (ufunc, inputs)


def test_an_error_in_any_tile_is_reported_as_numpy_would():
    x = np.ones(300_000)
    x[-1] = 0
    with pad.Engine(2):
        with pytest.warns(RuntimeWarning, match="divide by zero encountered in log"):
            np.log(pad.Tensor(x))
        with np.errstate(over="raise"), pytest.raises(FloatingPointError):
            pad.Tensor(x * 1e308).sum()


@pytest.mark.parametrize("name", ["sum", "max"])
@pytest.mark.parametrize("axis", [None, 0, 1, 2, (0, 1), (1, 2)])
def test_eager_reductions(name, axis):
    for keepdims in False, True:
        reduce = partial(getattr(pad.Tensor(X), name), axis, keepdims=keepdims)
        found = shared(lambda reduce=reduce: reduce().data)
        expected = getattr(X.astype(float), name)(axis, keepdims=keepdims)
        assert (found.shape, found.dtype) == (expected.shape, X.dtype)
        assert_allclose(found, expected, rtol=1e-5, atol=1e-4)


def test_a_large_product_is_cut_both_ways():
    assert list(map(len, product_grid(256, 1024, 6e6, 4e4))) == [1, 8]
    assert list(map(len, product_grid(2560, 1024, 6e7, 4e4))) == [8, 8]
    a, b, bias = map(np.random.default_rng(0).random, [(401, 1500), (1500, 301), 301])
    assert list(map(len, product_grid(401, 301, 9e6, 4e4))) == [1, 2]
    for function in pad.nn.linear, pad.jit(pad.nn.linear):
        assert_allclose(shared(partial(function, a, b, bias)), a @ b + bias, atol=1e-9)


@pytest.mark.parametrize(("name", "rows"), [("mlp", 2560), ("transformer", 160)])
def test_a_large_plan_has_work_for_dozens_of_cores(name, rows):
    params, batch, loss = WORKLOADS[name](rows=rows)
    compiled = pad.jit(pad.value_and_grad(partial(loss, OPS)))
    (times,) = re.findall(r"work (\d+) us, critical path (\d+) us", compiled.plan(params, batch))
    assert int(times[0]) > 48 * int(times[1])


@pytest.mark.skipif(not IS_BUILT or not gil_enabled(), reason="needs the extension and a GIL")
def test_elementwise_work_on_small_arrays_keeps_the_gil():
    x, turns, stop = X[0, :16].copy(), [], threading.Event()
    assert_array_equal(on_workers(np.multiply, x, x[0]), x * x[0], strict=True)

    def wait_for_turns():
        while not stop.wait(1e-5):
            turns.append(None)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(wait_for_turns)
        # A loop in C, so that only the calls themselves could let the other thread in.
        calls = [turns.__len__, *[partial(on_workers, np.sin, x)] * 1000, turns.__len__]
        before, *_, after = map(operator.call, calls)
        stop.set()
    assert before == after


@pytest.mark.skipif(not IS_BUILT, reason="the C extension is not built")
def test_a_tiny_elementwise_call_skips_numpys_dispatch():
    def add(function):
        error_state.set(None)  # NumPy's dispatch reads this first, and fails.
        return function(np.add, x, x)

    x = np.ones(3)
    with pytest.raises((ValueError, TypeError)):
        contextvars.copy_context().run(add, operator.call)
    assert contextvars.copy_context().run(add, on_workers).tolist() == [2, 2, 2]
