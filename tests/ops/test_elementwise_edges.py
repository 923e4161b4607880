"""Zeros, ties, infinities and the ends of float32, in elementwise functions."""

import math
import subprocess
import sys

import numpy as np
import pytest
from ops.edges import both_ways, check_gradient, curvature
from ops.records import all_records
from scipy import special as sp

import parallel_ad as pad
from parallel_ad.testing import check_grads

inf, nan, f32 = math.inf, math.nan, np.float32
logsumexp = pad.special.logsumexp

CASES = {
    "powers of zero": (lambda x: x ** np.arange(3), 0.0, 1),
    "powers of zero, from a list": (lambda x: x ** [0, 1, 2], 0.0, 1),
    "zero to a power": (lambda p: np.array([0, 2]) ** p, [1, 1], [0, 2 * math.log(2)]),
    "zeroth power": (lambda x: x ** np.zeros(4), [0, 5e-324, inf, nan], 0),
    "infinity to a negative power": (np.power, (inf, -1), (0, 0)),
    "power of a negative number": (lambda x: x**3.0, -2, 12),
    "curvature of powers of zero": (curvature(lambda x: x ** np.arange(4)), 0.0, 2),
    "masked overflow": (lambda x: np.where(x > 0, 0, np.exp(x)), 1e10, 0),
    "unused logarithm": (lambda x: np.log(x)[3], [0, 1, 2, 3], [0, 0, 0, 1 / 3]),
    "the price of masking": (lambda x: np.sqrt(x) ** 2, 0.0, 0),
    "root of zero": (np.sqrt, 0.0, inf),
    "curvature under a zero gradient": (curvature(lambda x: np.sin(x) ** 2), 0.0, 2),
    "maximum with itself": (lambda x: np.maximum(x, x), 1.0, 1),
    "tied maximum": (np.maximum, ([1, inf], [1, inf]), (0.5, 0.5)),
    "tied minimum": (np.minimum, ([1, 0], [1, 2]), ([0.5, 1], [0.5, 0])),
    "maximum with NaN": (np.maximum, (nan, 1), (1, 0)),
    "fmax with NaN": (np.fmax, ([nan, 1, nan], [1, 1, nan]), ([0, 0.5, 0], [1, 0.5, 0])),
    "fmin with NaN": (np.fmin, (1, nan), (1, 0)),
    "clip at its bounds": (np.clip, ([-1, 0, 1, 2], 0, 1), ([0, 1, 1, 0], 1, 1)),
    "abs at zero": (np.abs, [0, -inf], [0, -1]),
    "root of abs at zero": (lambda x: np.sqrt(abs(x)), 0.0, 0),
    "complex abs": (lambda z: abs(z) ** 2, [3 + 4j, 0], [6 + 8j, 0]),
    "tiny complex abs": (np.abs, np.complex64(3e-30 + 4e-30j), 0.6 + 0.8j),
    "angle at zero": (np.angle, [0, 2j], [0, -0.5]),
    "relu at zero": (pad.nn.relu, [0, inf, -inf], [0, 1, 0]),
    "hypot at zero and infinity": (np.hypot, ([0, -inf], [0, 1]), ([0, -1], 0)),
    "arctan2 at zero and infinity": (np.arctan2, ([0, inf], [0, 1]), (0, 0)),
    "logaddexp of infinities": (
        np.logaddexp,
        ([-inf, inf, inf, -inf], [-inf, inf, 0, 0]),
        ([0, 0.5, 1, 0], [0, 0.5, 0, 1]),
    ),
    "curvature of logaddexp at a tie": (curvature(lambda x: np.logaddexp(x, 0)), 0.0, 0.25),
    "logsumexp of nothing": (logsumexp, [-inf, -inf], 0),
    "logsumexp of infinity": (logsumexp, [0, inf], [0, 1]),
    "logsumexp of tied infinities": (logsumexp, [inf, -inf, inf], [0.5, 0, 0.5]),
    "logsumexp, one row masked": (lambda x: logsumexp(x, 1), [[-inf, -inf], [1, 1]], [[0], [0.5]]),
    "logsumexp of an empty axis": (lambda x: logsumexp(x, 1), np.ones((2, 0)), 0),
    "logsumexp with a zero weight": (
        lambda x, b: logsumexp(x, b=b),
        ([0, 0], [0, 2]),
        ([0, 1], 0.5),
    ),
    "masked softmax": (lambda x: pad.nn.softmax(x)[0], [0, 0, -inf], [0.25, -0.25, 0]),
    "masked log_softmax": (lambda x: pad.nn.log_softmax(x)[0], [0, 0, -inf], [0.5, -0.5, 0]),
    "sinc at zero": (np.sinc, f32(0), 0),
    "sinc near zero": (np.sinc, f32(1e-6), -(math.pi**2) / 3 * 1e-6),
    "curvature of sinc at zero": (curvature(np.sinc), 0.0, -(math.pi**2) / 3),
    "nan_to_num": (np.nan_to_num, [nan, inf, -inf, 1], [0, 0, 0, 1]),
    "remainder of a rounded quotient": (np.remainder, (1.0, 0.1), (1, -9)),
    "period of unwrap": (lambda p, t: np.unwrap(p, period=t), ([0, 2.1], 1), (1, -2)),
    "steps": (lambda x: np.floor(x) + np.round(x) + np.sign(x) + x // 2, [0, 0.5, 2], 0),
    "large quotient": (np.divide, (f32(1e20), f32(1e20)), (1e-20, -1e-20)),
    "small quotient": (np.divide, (f32(1e-30), f32(1e-30)), (1e30, -1e30)),
    "large reciprocal": (lambda x: 1e30 * np.reciprocal(x), f32(1e25), -1e-20),
    "float32 square": (lambda x: x**2, f32(3), 6),
    "softplus": (lambda x: np.logaddexp(0, x), f32([90, 1e30, -1e30]), [1, 1, 0]),
    "saturated sigmoid": (pad.nn.sigmoid, f32([-200, 200]), 0),
    "large logaddexp": (np.logaddexp, (f32(1e30), f32(1e30)), (0.5, 0.5)),
    "large logsumexp": (logsumexp, f32([3e38, 3e38, -3e38]), [0.5, 0.5, 0]),
    "large hypot": (np.hypot, (f32(3e30), f32(4e30)), (0.6, 0.8)),
    "small arctan2": (np.arctan2, (f32(3e-30), f32(4e-30)), (1.6e29, -1.2e29)),
    "large arcsinh": (np.arcsinh, f32(1e30), 1e-30),
    "large arccosh": (np.arccosh, f32(1e30), 1e-30),
    "large arctan": (lambda x: 1e30 * np.arctan(x), f32(1e25), 1e-20),
    "large log10": (lambda x: 1e30 * np.log10(x), f32(3e38), 1 / 3e8 / math.log(10)),
    "very negative expm1": (np.expm1, f32(-50), math.exp(-50)),
    "expit in its tail": (sp.expit, f32(50), math.exp(-50)),
    "log_ndtr in its tails": (sp.log_ndtr, [-1e9, 50], [1e9, 0]),
    "rgamma at the poles": (sp.rgamma, [0, -1, -2, -3], [1, -1, 2, -6]),
    "xlogy at zero": (lambda y: sp.xlogy(0, y), 0.0, 0),
    "Bessel functions at zero": (lambda x: sp.j1(x) + sp.i1(x) + sp.i1e(x) + sp.jv(1, x), 0.0, 2),
    "scaled Bessel function at zero": (lambda x: sp.ive(np.arange(3), x), 0.0, 0.5),
    "gammainc at zero": (lambda x: sp.gammainc(np.array([1, 2]), x), 0.0, 1),
}


@both_ways
@pytest.mark.parametrize("name", CASES)
def test_hard_case(name, compiled):
    check_gradient(*CASES[name], compiled)


UFUNCS = [
    record
    for record in all_records().values()
    if isinstance(record.key, np.ufunc)
    and record.gradient
    and record.key.signature is None
    and record.key is not sp.hyp1f1  # SciPy never returns from an infinite argument.
]


@pytest.mark.parametrize("record", UFUNCS, ids=lambda record: record.name)
def test_a_masked_result_poisons_no_gradient(record):
    sample, hostile = record.calls[0], np.array([0, 1, -1, inf, -inf, nan, 1e300, 5e-324])
    arrays = sample.draw(np.float64)
    varied = tuple(k for k, x in enumerate(arrays) if x.dtype.kind == "f")

    def masked(*inputs):
        results = sample.bind(record.run)(*inputs)
        results = results if isinstance(results, tuple) else [results]
        return sum(np.where(False, y, 0.0).real.sum() for y in results)

    grid = np.meshgrid(*[hostile] * len(varied))
    for k, values in zip(varied, grid, strict=True):
        arrays[k] = values[..., None]
    with np.errstate(all="ignore"):
        for gradient in pad.grad(masked, varied)(*arrays):
            np.testing.assert_array_equal(gradient, 0)


@pytest.mark.parametrize(
    "a", [[-inf, -inf], [0, inf], [nan, 1], [], [1000, 1000], [1, 2], [-inf, 3]], ids=str
)
def test_logsumexp_matches_scipy_on_plain_input(a):
    np.testing.assert_allclose(logsumexp(a), sp.logsumexp(a or [-inf]))


def test_sinc_to_fourth_order_on_both_sides_of_its_series():
    check_grads(np.sinc, (np.array([0, 1e-9, 0.3, 1 / math.pi, 0.33, -4.2]),), order=4)


def test_a_parameter_with_no_derivative_is_an_error():
    with pytest.raises(TypeError, match="jv has no derivative in argument 0"):
        pad.grad(lambda a: sp.jv(a, 2.0))(1.5)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: pad.special.multigammaln(x, 5), "must be above"),
        (lambda x: pad.special.polygamma(0.5, x), "must be an integer"),
        (lambda x: np.nan_to_num(x, copy=False), "in place"),
        (lambda x: np.clip(x, 0, 1, min=0), "each bound once"),
        (lambda x: np.where(x > 0, x), "both"),
    ],
)
def test_bad_arguments(function, message):
    with pytest.raises((TypeError, ValueError), match=message):
        function(pad.Parameter([1.0, 2.0]))


def test_scipy_is_not_imported_until_the_caller_does():
    code = """
import sys
import parallel_ad as pad
assert "scipy" not in sys.modules
from scipy.special import expit
assert pad.grad(expit)(0.0) == 0.25
"""
    subprocess.run([sys.executable, "-c", code], check=True)
