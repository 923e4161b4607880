"""Distributions with a parameter or a point on a bound, and with inputs of mixed precision."""

import numpy as np
import pytest
import scipy.stats
from ops.edges import both_ways, evaluate
from scipy import special

import parallel_ad as pad
from parallel_ad import stats

f32, COUNTS = np.float32, np.arange(4)
# Each is a function of a library and a number, the bound, and the side on which it is defined.
ENDS = {
    "binom at 0": (lambda s, p: s.binom.pmf(COUNTS, 3, p), 0, 1),
    "binom at 1": (lambda s, p: s.binom.pmf(COUNTS, 3, p), 1, -1),
    "binom's upper tail": (lambda s, p: s.binom.sf(COUNTS, 3, p), 0, 1),
    "binom's lower tail": (lambda s, p: s.binom.cdf(COUNTS, 3, p), 1, -1),
    "bernoulli": (lambda s, p: s.bernoulli.pmf(COUNTS, p) + s.bernoulli.cdf(COUNTS, p), 1, -1),
    "poisson": (lambda s, mu: s.poisson.pmf(COUNTS, mu), 0, 1),
    "poisson's tail": (lambda s, mu: s.poisson.sf(COUNTS, mu), 0, 1),
    "geom": (lambda s, p: s.geom.pmf(COUNTS, p), 1, -1),
    "geom's tail": (lambda s, p: s.geom.sf(COUNTS, p), 1, -1),
    "nbinom": (lambda s, p: s.nbinom.pmf(COUNTS, 2.5, p) + s.nbinom.sf(COUNTS, 2.5, p), 1, -1),
    "multinomial": (
        lambda s, p: s.multinomial.pmf([[1, 2], [2, 1]], 3, np.stack([p, 1 - p])),
        0,
        1,
    ),
    "dirichlet": (lambda s, x: s.dirichlet.pdf(np.stack([x, 1 - x]), [2, 3]), 0, 1),
    "gamma": (lambda s, x: s.gamma.pdf(x, 1 + COUNTS, scale=2), 0, 1),
    "gamma's tail": (lambda s, x: s.gamma.cdf(x, 1 + COUNTS, scale=2), 0, 1),
    "chi2": (lambda s, x: s.chi2.pdf(x, 4), 0, 1),
    "weibull": (lambda s, x: s.weibull_min.pdf(x, 2) + s.weibull_min.cdf(x, 1), 0, 1),
    "beta": (lambda s, x: s.beta.pdf(x, 3, 2) + s.beta.sf(x, 2, 1), 1, -1),
    "expon": (lambda s, x: s.expon.logsf(x, scale=2), 0, 1),
    "uniform": (lambda s, x: s.uniform.cdf(x, 0, 2), 2, -1),
    "pareto": (lambda s, x: s.pareto.cdf(x, 2), 1, 1),
    "truncnorm": (lambda s, x: s.truncnorm.cdf(x, 0.5, 2), 0.5, 1),
}


@both_ways
@pytest.mark.parametrize("name", ENDS)
def test_value_and_two_derivatives_on_a_bound(name, compiled):
    function, end, side = ENDS[name]

    def total(library, x):
        y = np.ravel(function(library, x))
        return y @ (1.0 + np.arange(len(y)) ** 2)

    def ours(x):
        return total(stats, x)

    def derivatives(x):
        return ours(x), pad.grad(ours)(x), pad.grad(pad.grad(ours))(x)

    step = side * 1e-4
    a, b, c, d = (total(scipy.stats, end + k * step) for k in range(4))
    expected = a, (4 * b - 3 * a - c) / (2 * step), (2 * a - 5 * b + 4 * c - d) / step**2
    with np.errstate(all="ignore"):
        found = evaluate(derivatives, [np.array(end, float)], compiled)
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("method", "shape"),
    [(stats.weibull_min.logsf, 0.5), (stats.gamma.cdf, 0.5), (stats.gamma.pdf, 1.5)],
)
def test_a_time_of_zero_adds_nothing_to_the_gradient_in_a_scale(method, shape):
    with np.errstate(all="ignore"):
        assert pad.grad(lambda scale: method(0.0, shape, scale=scale))(2.0) == 0


def test_the_incomplete_gamma_function_keeps_its_curvature_at_zero():
    assert pad.hessian(lambda x: special.gammainc(2.0, x))(0.0) == 1


@pytest.mark.parametrize("seed", range(8))
def test_a_point_on_a_bound_in_single_precision_is_inside(seed):
    x, loc, scale = np.random.default_rng(seed).uniform([2, 0, 0.5], [3, 1, 1]).astype(f32)
    for name, *given in [
        ("truncnorm", x, -np.inf, (x - loc) / scale, loc, scale),
        ("beta", x, 2, 1, loc, x - loc),
        ("pareto", x, 3.0, loc, x - loc),
    ]:
        expected = getattr(scipy.stats, name).logpdf(*given)
        assert np.isfinite(expected)
        np.testing.assert_allclose(getattr(stats, name).logpdf(*given), expected, atol=1e-5)


def test_shares_add_up_to_one_in_their_own_precision():
    shares, others = f32([0.1, 0.2, 0.7]), np.array([1.0, 3, 2])
    expected = scipy.stats.multinomial.logpmf(others, 6, [0.1, 0.2, 0.7])
    np.testing.assert_allclose(stats.multinomial.logpmf(others, 6, shares), expected, 1e-6)
    expected = scipy.stats.dirichlet.logpdf([0.1, 0.2, 0.7], others)
    np.testing.assert_allclose(stats.dirichlet.logpdf(shares, others), expected, 1e-5)
    assert np.isclose(stats.dirichlet.pdf(f32([0.2, 0.8]), np.ones(3)), 2)
    assert np.isnan(stats.multinomial.logpmf(f32(others), 6, np.array([0.1, 0.2, 0.7000001])))
