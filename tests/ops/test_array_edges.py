"""Zeros, ties, infinities, NaNs, repeats and empty axes in array functions and reductions."""

import numpy as np
import pytest
import scipy.sparse

import parallel_ad as pad

inf, nan = np.inf, np.nan


def assigned(v):
    z = np.zeros_like(v, shape=3)
    z[[0, 0]] = v
    return z


# The gradient of the sum of each function's result.
CASES = {
    "masked log": (lambda x: np.log(x)[3], [0, 1, 2, 3], [0, 0, 0, 1 / 3]),
    "nanmean": (lambda x: np.nanmean(x**2), [nan, 1, 2, 3, 4], [0, 0.5, 1, 1.5, 2]),
    "nanmean of none": (lambda x: np.nanmean(x, 1)[1], [[nan, nan], [1, 2]], [[0, 0], [0.5, 0.5]]),
    "nanstd": (np.nanstd, [nan, 1, 3], [0, -0.5, 0.5]),
    "nanstd flat": (np.nanstd, [nan, 0.1, 0.1, 0.1], [0, 0, 0, 0]),
    "nanprod": (np.nanprod, [nan, 0, 3], [0, 3, 0]),
    "nanmax": (lambda x: np.nanmax(x, 1), [[nan, nan, nan], [2, nan, 2]], [[0] * 3, [0.5, 0, 0.5]]),
    "nanmin infinite": (np.nanmin, [inf, nan], [1, 0]),
    "nanmedian": (np.nanmedian, [nan, 3, 1, nan], [0, 0.5, 0.5, 0]),
    "nancumprod": (np.nancumprod, [2, nan, 0], [2, 0, 2]),
    "max ties": (np.max, [1, 2, 2, 2], [0, 1 / 3, 1 / 3, 1 / 3]),
    "max over an axis": (lambda x: x.max(0), [[1, 2], [1, 0]], [[0.5, 1], [0.5, 0]]),
    "min infinite": (np.min, [-inf, 0, -inf], [0.5, 0, 0.5]),
    "max ties with initial": (lambda x: np.max(x, initial=2), [1, 2], [0, 0.5]),
    "ptp flat": (np.ptp, [1, 1], [0, 0]),
    "running max": (np.maximum.accumulate, [1, 1, 0, 2], [2, 1, 0, 1]),
    "sort ties": (lambda x: np.sort(x)[-1], [2, 1, 2], [0.5, 0, 0.5]),
    "partition ties": (lambda x: np.partition(x, 0)[0], [1, 1, 2], [0.5, 0.5, 0]),
    "median ties": (np.median, [2, 1, 2, 2, 5], [1 / 3, 0, 1 / 3, 1 / 3, 0]),
    "median beside infinity": (np.median, [-inf, 1, inf], [0, 1, 0]),
    "quantile at the top": (lambda x: np.quantile(x, 1), [3, 1, 3], [0.5, 0, 0.5]),
    "quantile in q at 1": (lambda q: np.quantile([0.0, 1, 4], q), [0, 1], [2, 6]),
    "repeated index": (lambda x: x[[0, 0]], [5], [2]),
    "repeated assignment": (assigned, [1, 2], [0, 1]),
    "broadcast": (lambda x: np.broadcast_to(x, (4, 3)), [1, 1, 1], [4, 4, 4]),
    "reflect": (lambda x: np.pad(x, 2, "reflect"), [1, 2, 3], [2, 3, 2]),
    "edge": (lambda x: np.pad(x, 2, "edge"), [1, 2, 3], [3, 1, 3]),
    "tile": (lambda x: np.tile(x, (3, 2, 1, 1, 1)), np.ones((2, 3, 4)), np.full((2, 3, 4), 6)),
    "repeat": (lambda x: np.repeat(x, [0, 2, 3]), [1, 2, 3], [0, 2, 3]),
    "prod one zero": (np.prod, [2, 0, 3, 4], [0, 24, 0, 0]),
    "prod two zeros": (np.prod, [0, 0, 3], [0, 0, 0]),
    "prod underflows": (np.prod, [1e-30, 1e-30, 1], [1e-30, 1e-30, 1e-60]),
    "prod masked": (lambda x: x.prod(1)[0], [[1, 2], [inf, nan]], [[2, 1], [0, 0]]),
    "cumprod zero": (np.cumprod, [0, 2, 3], [9, 0, 0]),
    "cumprod masked": (lambda x: np.cumprod(x)[1], [2, 3, inf, nan], [3, 2, 0, 0]),
    "std flat": (np.std, [0.1, 0.1, 0.1], [0, 0, 0]),
    "std masked": (lambda x: x.std(1)[0], [[1, 3], [nan, 1]], [[-0.5, 0.5], [0, 0]]),
    "std far from zero": (np.std, [1e7, 1e7 + 2], [-0.5, 0.5]),
    "tril masked": (lambda x: np.tril(np.log(x)), [[1, 0], [2, 4]], [[1, 0], [0.5, 0.25]]),
    "select": (lambda x: np.select([x > 0], [np.sqrt(x)]), [-1, 0, 4], [0, 0, 0.25]),
    "interp": (lambda x: np.interp(x, [0, 1, 2], [0, 1, 4]), [-inf, 0, 1, 2, inf], [0, 1, 3, 3, 0]),
    "interp jump": (lambda f: np.interp(1.0, [0, 1, 1], f), [0, 1, 5], [0, 0, 1]),
    **{
        f"{function.__name__} empty": (lambda x, f=function: f(x, 1), [[], []], [[], []])
        for function in (np.cumsum, np.cumprod, np.sum, np.prod, np.sort, np.flip, np.nansum)
    },
}


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "jit"])
@pytest.mark.parametrize("name", CASES)
def test_gradient(name, compiled):
    function, x, expected = CASES[name]
    gradient = pad.grad(lambda x: function(x).sum())
    gradient = pad.jit(gradient) if compiled else gradient
    for dtype in (np.float64, np.float32):
        with np.errstate(all="ignore"):
            gradient(np.ones(np.shape(x), dtype))  # So that jit replays, from an ordinary point.
            found = gradient(np.array(x, dtype))
        np.testing.assert_allclose(found, np.array(expected, dtype), rtol=1e-6, strict=True)


@pytest.mark.parametrize(
    "function",
    [
        np.quantile,
        lambda x, s: np.linspace(x, s, 3),
        lambda x, s: np.trapezoid(x, dx=s),
        lambda x, s: np.gradient(x, s),
        lambda x, s: np.pad(x, 1, constant_values=s),
        lambda x, s: np.pad(x, 1, "linear_ramp", end_values=s),
        lambda x, s: np.select([x > 1], [x], s),
        lambda x, s: np.full_like(x, s),
        lambda x, s: np.max(x, initial=s * 9),
        lambda x, s: np.var(x, ddof=s),
        lambda x, s: np.interp(x, [1.5, 3], [0, 1], left=s),
    ],
)
def test_jit_reads_a_float_setting_at_every_call(function):
    x, compiled = np.float32([1, 4, 2]), pad.jit(function)
    for setting in (0.0, 0.7):
        with np.errstate(all="ignore"):
            found, expected = compiled(x, setting), function(x, setting)
        np.testing.assert_allclose(found, expected, rtol=1e-6, strict=True)


def test_second_derivatives_of_products_at_zeros():
    assert pad.hessian(np.prod)(np.array([0.0, 0, 3])).tolist() == [[0, 3, 0], [3, 0, 0], [0, 0, 0]]
    found = pad.hessian(lambda x: np.cumprod(x).sum())(np.array([0.0, 2, 0]))
    assert found.tolist() == [[0, 1, 2], [1, 0, 0], [2, 0, 0]]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    "function",
    [np.median, np.nanmedian, np.nanvar, np.nanmax, np.nanmean, np.nanprod, np.max, np.sort],
)
def test_values_with_nans_match_numpy(function):
    x = np.array([[1, nan, 3], [nan, nan, nan], [2, 5, 4]])
    np.testing.assert_allclose(function(pad.Tensor(x), 1), function(x, 1))


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x: np.pad(x, -1), ValueError, "negative"),
        (lambda x: np.pad(x, 1, "mirror"), ValueError, "reflect"),
        (lambda x: np.pad(x, 1, "edge", constant_values=1), ValueError, "constant_values"),
        (lambda x: np.split(x, 2), ValueError, "array_split"),
        (lambda x: np.sum(x, 1), np.exceptions.AxisError, "out of bounds"),
        (lambda x: np.quantile(x, 1.5), ValueError, "range"),
        (lambda x: np.average(x, weights=[1, 2]), ValueError, "Weights"),
        (lambda x: np.average(x, weights=[1, -1, 0]), ZeroDivisionError, "zero"),
        (lambda x: np.quantile(x, x[0] / 2, method="hazen"), pad.GraphError, "linear"),
        (lambda x: np.add(x, 1, where=x > 0), TypeError, "np.where"),
        (lambda x: x[x], IndexError, "integer"),
        (lambda x: np.dot(x, scipy.sparse.eye_array(3)), TypeError, "sparse.*toarray"),
    ],
)
def test_bad_arguments(function, error, message):
    with pytest.raises(error, match=message):
        pad.grad(lambda x: function(x).sum())(np.ones(3))


def test_queries_of_shape_and_dtype_take_the_tensor_by_keyword():
    x = pad.Tensor(np.ones((2, 3)))
    assert (np.shape(a=x), np.ndim(a=x), np.size(a=x, axis=1)) == ((2, 3), 2, 3)
    assert np.isrealobj(x=x) and not np.iscomplexobj(x=x)
