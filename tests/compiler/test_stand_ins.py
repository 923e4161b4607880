"""Array arguments, and what NumPy makes of them, act inside `jit` as the real ones do."""

import contextvars
import statistics
from collections import OrderedDict

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import parallel_ad as pad
from parallel_ad import nn


def batch(seed, order="C"):
    return np.asarray(np.random.default_rng(seed).standard_normal((4, 3)), order=order)


def assert_as_numpy(function, order="C"):
    compiled = pad.jit(function)
    for seed in range(4):
        x, y = batch(seed, order), batch(seed, order)
        for actual, expected in zip(compiled(x), function(y), strict=True):
            assert type(actual) is type(expected)
            assert_allclose(actual, expected, rtol=1e-6, strict=True)
        assert_allclose(x, y)


@pytest.mark.parametrize(
    "make",
    [np.std, np.linalg.norm, lambda x: x[0] @ x[1], lambda x: np.vdot(x, x), lambda x: x.sum().T],
)
def test_a_scalar_never_changes_in_place(make):
    def function(x):
        first = total = grown = make(x)
        total += 1
        grown += x[0]
        return first, total, grown

    assert_as_numpy(function)
    assert_as_numpy(lambda x: [isinstance(make(x), float), len({make(x)})])


def writes_to_a_view_of_a_scalar(x):
    total = x.sum()
    total[None][0] = 3
    return [total]


def writes_through_a_view_with_no_axes(x):
    y = x * 2
    corner = np.add(x[1, 1], 1, out=y[0, 0, ...])
    corner += 1
    return [y]


def assigns_shapes_and_dtypes(x):
    y, z, bits = x * 2, x * 3, x * 4
    before = y + 1
    y.shape = x.shape = 3, 4
    z.resize(2, 6)
    bits.dtype = np.int64
    return before, y + x, z + 1, bits > 0


def gives_out_by_position(x):
    y = x * 2
    np.isposinf(x, y)
    return [y]


@pytest.mark.parametrize(
    "function",
    [
        writes_to_a_view_of_a_scalar,
        writes_through_a_view_with_no_axes,
        assigns_shapes_and_dtypes,
        gives_out_by_position,
        lambda x: [len([1, 2] * (x > 0).sum())],
        lambda x: [np.allclose(x, x) is True, np.array_equal(x, -x) is False],
        lambda x: [np.dot(x.astype(np.float32), 2.0)],
        lambda x: [statistics.mean(x[0])],
        lambda x: [(x * 1000).round((x[0] > 0).sum())],
        lambda x: [(x.T * 2).flags.f_contiguous],
    ],
)
@pytest.mark.filterwarnings("ignore:Setting the .* on a NumPy array:DeprecationWarning")
def test_corners_of_numpy(function):
    assert_as_numpy(function)


def test_orders_that_follow_memory_see_that_of_an_argument():
    assert_as_numpy(lambda x: [x.ravel("K"), x.flatten("A")], order="F")


@pytest.mark.filterwarnings("ignore:you are shuffling")
@pytest.mark.parametrize("generator", [np.random.default_rng, np.random.RandomState])
def test_shuffling_keeps_every_row(generator):
    kept = []

    def function(x):
        kept.append(y := x * 2)
        generator(0).shuffle(x)
        generator(1).shuffle(y)
        first = next(iter(y))
        first += y[1]
        return x + 1, y

    assert_as_numpy(function)
    for y in kept[-2:]:
        generator(2).shuffle(y)
    assert_allclose(kept[-2], kept[-1])


@pytest.mark.parametrize("kind", [dict, OrderedDict])
def test_a_new_order_of_keys_reaches_the_callers_dict(kind):
    @pad.jit
    def rotate(cache):
        oldest = next(iter(cache))
        cache[oldest] = cache.pop(oldest)

    cache = kind(a=batch(0), b=batch(1), c=batch(2))
    for expected in "bca", "cab", "abc", "bca":
        rotate(cache)
        assert "".join(cache) == expected


def test_a_context_that_was_copied_in_a_call_serves_after_it():
    w, contexts = pad.Parameter(batch(0)), []

    @pad.jit
    def function(x):
        contexts.append(contextvars.copy_context())
        with pad.no_grad():
            contexts.append(contextvars.copy_context())
        return x * 2

    function(batch(1))
    contexts[0].run(lambda: (w * w).sum().backward())
    assert_array_equal(w.grad, 2 * batch(0))
    assert contexts[1].run(lambda: w.detach().sum().item()) == pytest.approx(batch(0).sum())


def test_running_statistics_are_updated_before_an_exit():
    means = []
    for wrap in pad.jit, lambda f: f:
        layer = nn.BatchNorm1d(3)

        def function(x, layer=layer):
            layer(x)
            raise SystemExit

        with pytest.raises(SystemExit):
            wrap(function)(batch(0).astype(np.float32))
        means.append(layer.running_mean.data)
    assert_allclose(*means, rtol=1e-5)


def test_a_tensor_of_an_argument_sees_writes_to_it():
    def function(x):
        tensor = pad.Tensor(x)
        x[0] = 5
        return x * 2, (tensor * 2).data

    assert_as_numpy(function)
