"""Long sums, slopes far out, floating-point errors in products, and the order of `einsum`."""

import functools
import itertools
import math
import random

import numpy as np
import pytest
import scipy.special as sp
from numpy.testing import assert_allclose, assert_array_equal

import parallel_ad as pad
from parallel_ad import nn
from parallel_ad.ops import einsum

ROWS = 200_000


def eager_and_compiled(function, *arrays):
    return [function(*map(pad.Tensor, arrays)).data, pad.jit(function)(*arrays)]


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.complex64])
@pytest.mark.parametrize(
    "shape, arrange, axes",
    [
        ((ROWS, 3), lambda x: x, 0),
        ((ROWS, 3), lambda x: x.T, 1),
        ((ROWS, 4), lambda x: x[::-1, ::2], None),
        ((ROWS // 4, 3, 2, 2), lambda x: x, (0, 2, 3)),
        ((3,), lambda x: np.broadcast_to(x, (ROWS, 3)), 0),
    ],
)
def test_sums_over_any_axis(dtype, shape, arrange, axes):
    x = np.full(shape, 0.1, dtype)
    exact = arrange(x).astype(complex).sum(axes)
    for found in eager_and_compiled(lambda x: arrange(x).sum(axes), x):
        assert found.dtype == dtype
        assert_allclose(found, exact, rtol=4 * np.finfo(dtype).eps)


@pytest.mark.parametrize(
    "look_up",
    [lambda w, at: w[at], lambda w, at: w[:, at].T, lambda w, at: w[at, at, None]],
    ids=["rows", "columns", "elements"],
)
def test_the_gradient_of_an_index_that_repeats(look_up):
    at = np.r_[np.zeros(ROWS, int), 2, 2, np.full(100, -1)]
    gradient = pad.grad(lambda w, at: (look_up(w, at) * w.dtype.type(0.1)).sum())
    for run in gradient, pad.jit(gradient):
        assert_allclose(run(np.ones((4, 4), np.float32), at), gradient(np.ones((4, 4)), at), 1e-6)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.var(0),
        lambda x: np.linalg.norm(x, axis=0),
        lambda x: np.cumsum(x, 0),
        lambda x: pad.special.logsumexp(x, 0),
        lambda x: nn.softmax(x, 0),
        lambda x: nn.log_softmax(x, 0),
        lambda x: nn.layer_norm(x.T),
        lambda x: nn.rms_norm(x.T),
        lambda x: nn.BatchNorm1d(2, affine=False, track_running_stats=False)(x),
        lambda x: pad.grad(lambda b: ((x + b) * x).sum())(x[0]),
        lambda x: pad.grad(lambda b: (nn.linear(x, x[:2], b) * x).sum())(x[0]),
    ],
)
def test_what_is_made_of_sums(function):
    x = np.tile(np.float32([[0.1, 0.3], [0.7, 0.9]]), (ROWS // 2, 1))
    exact = function(pad.Tensor(x.astype(float))).data
    for found in eager_and_compiled(function, x):
        assert_allclose(found, exact, rtol=1e-6)


def logistic_slope(x):
    return math.exp(-abs(x)) / (1 + math.exp(-abs(x))) ** 2


def pair(x):
    return np.stack([x, 0 * x])


ROOT_PI = math.sqrt(math.pi)
# A function, a point, and the slope there. Those without a formula are from mpmath at 60 digits.
TAILS = [
    (np.tanh, -30, 4 * logistic_slope(60)),
    (np.tanh, 9, 4 * logistic_slope(18)),
    (pad.grad(np.tanh), 30, -8 * logistic_slope(60)),
    (lambda x: np.tan(1j * x).imag, 30, 4 * logistic_slope(60)),
    (nn.sigmoid, 50, logistic_slope(50)),
    (pad.grad(nn.sigmoid), 50, -logistic_slope(50)),
    (sp.expit, 50, logistic_slope(50)),
    (lambda x: nn.softmax(pair(x))[0], 50, logistic_slope(50)),
    (lambda x: nn.log_softmax(pair(x))[0], 50, math.exp(-50)),
    (lambda x: nn.cross_entropy(pair(x), np.array(0)), 50, -math.exp(-50)),
    (sp.erfcx, 2**30, -(2.0**-60) / ROOT_PI),
    (pad.grad(sp.erfcx), 2**30, 2.0**-89 / ROOT_PI),
    (pad.grad(sp.log_ndtr), -(2**30), -1),
    (sp.dawsn, -(2**30), -(2.0**-61)),
    (lambda x: sp.wofz(x).imag, 2**30, -(2.0**-60) / ROOT_PI),
    (lambda x: sp.wofz(x).real, 8, -16 * math.exp(-64)),
    (sp.i0e, -(2**50), 2.0**-76 / math.sqrt(math.tau)),
    (sp.k1e, 2**50, -(2.0**-76) * math.sqrt(math.pi / 2)),
    (lambda x: sp.betaln(x, 0.5), 2**50, -(2.0**-51)),
    (sp.erfcx, 11, -0.004606082417566812),
    (sp.erfcx, 13, -0.003309198615660565),
    (sp.dawsn, 11, -0.004184547610552442),
    (sp.dawsn, 13, -0.002985236188201516),
    (sp.i1e, 900, -7.378579880937446e-06),
    (sp.i1e, -2100, -2.071659377502619e-06),
    (sp.k0e, 900, -2.3199860484912104e-05),
    (sp.k0e, 1100, -1.7170896125826366e-05),
    (lambda x: sp.ive(2, x), 6000, -4.287912377463884e-07),
    (lambda x: sp.kve(2.5, x), 8000, -8.767653351853426e-07),
    (lambda x: sp.betaln(3, x), 1100, -0.0027247971388671727),
]


@pytest.mark.parametrize("function, x, slope", TAILS)
def test_slopes_far_out(function, x, slope):
    for dtype, tolerance in (np.float32, 2e-6), (np.float64, 2e-12):
        for run in pad.grad(function), pad.jit(pad.grad(function)):
            assert_allclose(run(np.array(x, dtype)), slope, rtol=tolerance)


def test_the_logarithm_of_a_probability_near_one():
    for found in eager_and_compiled(nn.log_softmax, np.float32([[50, 0, 0], [3, 3, -99]])):
        assert_allclose(found[:, 0], [-2 * math.exp(-50), -math.log(2)], rtol=1e-6)


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize("side", [3, 50, 300])
def test_products_obey_errstate(side, workers):
    def last_row(value):
        x = np.ones((side, side), np.float32)
        x[-1] = value
        return pad.Tensor(x)

    huge, tiny, infinite = last_row(1e30), last_row(1e-30), last_row(np.inf)
    with pad.Engine(workers):
        for multiply in np.matmul, lambda a, b: nn.linear(a, b, np.zeros(side, np.float32)):
            for error, a, b in [
                ("over", huge, huge.T),
                ("under", tiny, tiny.T),
                ("invalid", infinite, last_row(0).T),
            ]:
                with (
                    np.errstate(**{error: "raise"}),
                    pytest.raises(FloatingPointError, match=error),
                ):
                    multiply(a, b)
                with np.errstate(all="raise", **{error: "ignore"}):
                    assert not 0 < multiply(a, b).data[-1, -1] < np.inf


def fewest_multiplications(operands, output, sizes):
    @functools.cache
    def fewest(terms):
        costs = []
        for i, j in itertools.combinations(range(len(terms)), 2):
            both, others = terms[i] | terms[j], terms[:i] + terms[i + 1 : j] + terms[j + 1 :]
            rest = fewest((*others, both & frozenset(output).union(*others)))
            costs.append(math.prod(sizes[label] for label in both) + rest)
        return min(costs, default=0)

    return fewest(tuple(map(frozenset, operands)))


@pytest.fixture
def multiplications(monkeypatch):
    counts, product = [], einsum._product

    def counting(a, b, needed):
        counts.append(math.prod((a.sizes() | b.sizes()).values()))
        return product(a, b, needed)

    monkeypatch.setattr(einsum, "_product", counting)
    return counts


@pytest.mark.parametrize("seed", range(12))
def test_einsum_takes_the_cheapest_order(seed, multiplications):
    rng = random.Random(seed)
    sizes = {label: rng.choice([2, 3, 12]) for label in "abcdefgh"}
    operands = [""] * rng.randint(3, 6)
    for label in sizes:
        for k in rng.sample(range(len(operands)), 2):
            operands[k] += label
    arrays = [np.random.default_rng(seed).random([sizes[k] for k in x]) for x in operands]
    formula = ",".join(operands) + "->a"
    found = np.einsum(formula, *map(pad.Tensor, arrays))
    assert_allclose(found.data, np.einsum(formula, *arrays, optimize=True))
    assert sum(multiplications) == fewest_multiplications(operands, "a", sizes)


def test_a_long_chain_given_in_any_order_is_multiplied_from_its_thin_end(multiplications):
    terms = [(pad.Tensor(np.eye(20)), [k, k + 1]) for k in range(13)] + [(np.ones(20), [13])]
    random.Random(0).shuffle(terms)
    assert_array_equal(np.einsum(*itertools.chain(*terms), [0]).data, 1)
    assert sum(multiplications) == 13 * 400
