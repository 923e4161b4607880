import math

import numpy as np
import pytest
import scipy.stats
from ops.records import all_records
from scientific.checks import assert_batches, assert_close, assert_compiles_natively
from scipy import special

import parallel_ad as pad
from parallel_ad import stats

POINTS = np.array([-np.inf, -4, -1, 0, 0.5, 1, 2, 5, 35, np.nan])
SHAPES = {
    **{name: [()] for name in ("norm", "cauchy", "laplace", "logistic", "expon", "uniform")},
    **{name: [()] for name in ("halfnorm", "halfcauchy")},
    **{name: [(0.5,), (2,), (0,)] for name in ("gamma", "chi2", "invgamma", "lognorm")},
    **{name: [(0.5,), (2,), (0,)] for name in ("weibull_min", "pareto")},
    "t": [(3,), (np.inf,)],
    "beta": [(1, 1), (0.5, 2)],
    "truncnorm": [(-np.inf, 1), (30, 40), (1, 0)],
    "bernoulli": [(0,), (0.3,)],
    "binom": [(5, 0), (5, 1), (0, 0.5), (5, 0.3)],
    "nbinom": [(2.5, 1), (2.5, 0.3)],
    "geom": [(1,), (0.3,)],
    "poisson": [(0,), (2,), (-1,)],
}


@pytest.mark.parametrize("name", SHAPES)
def test_ends_of_the_support_and_bad_parameters_are_as_in_scipy(name):
    family = getattr(scipy.stats, name)
    for shapes in SHAPES[name]:
        for method in "pmf" if hasattr(family, "pmf") else "pdf", "cdf", "sf":
            with np.errstate(all="ignore"):
                expected = getattr(family, method)(POINTS, *shapes)
            assert_close(getattr(getattr(stats, name)(*shapes), method)(POINTS), expected)


@pytest.mark.parametrize(
    ("ours", "closed_form", "x"),
    [
        (stats.gamma(2).logsf, lambda x: np.log1p(x) - x, 2000.0),
        (stats.gamma(2).logcdf, lambda x: 2 * np.log(x) - math.log(2), 1e-200),
        (stats.gamma(2).logcdf, lambda x: -(1 + x) * np.exp(-x), 100.0),
        (stats.beta(500, 1).logcdf, lambda x: 500 * np.log(x), 0.01),
        (stats.t(2).logsf, lambda x: -2 * np.log(x) - math.log(2), 1e120),
        (stats.cauchy.logcdf, lambda x: -np.log(-math.pi * x), -1e100),
        (stats.gumbel_r.logsf, np.negative, 1000.0),
        (stats.halfnorm.logsf, lambda x: -x * math.sqrt(2 / math.pi), 1e-30),
        (
            stats.truncnorm(50, np.inf).logsf,
            lambda x: special.log_ndtr(-x) - special.log_ndtr(-50),
            60.0,
        ),
        (lambda mu: stats.poisson.logcdf(1, mu), lambda mu: np.log1p(mu) - mu, 5000.0),
        (lambda p: stats.binom.logsf(999, 1000, p), lambda p: 1000 * np.log(p), 0.1),
    ],
)
def test_tails_keep_their_digits(ours, closed_form, x):
    assert_close(pad.value_and_grad(ours)(x), pad.value_and_grad(closed_form)(x), 1e-11, 0)


@pytest.mark.parametrize("name", [*SHAPES, "gumbel_r"])
def test_derivatives_of_both_tails(name):
    family, (sample,) = getattr(stats, name), all_records()[f"stats.{name}"].calls
    odds = sample.bind(lambda *args, **kw: family.logcdf(*args, **kw) - family.logsf(*args, **kw))
    pad.testing.check_grads(odds, sample.draw(np.float64), order=2)


@pytest.mark.parametrize("a", [0.02, 3.0, 400.0])
def test_slopes_in_a_shape_hold_for_small_and_large_shapes(a):
    for x in 1e-5, 0.9, 0.999:  # Here the probability is x**a.
        assert_close(pad.grad(lambda a, x=x: stats.beta.logcdf(x, a, 1))(a), np.log(x), 1e-7)
    x, step = a * np.array([0.9, 1, 1.1]), 1e-6 * a
    expected = (special.gammainc(a + step, x) - special.gammainc(a - step, x)) / (2 * step)
    assert_close(pad.jacobian(lambda a: stats.gamma.cdf(x, a))(a), expected, 1e-6)


def test_a_point_outside_the_support_adds_nothing_to_a_gradient():
    def total(scale, x):
        return stats.lognorm.pdf(x, 2, scale=scale).sum()

    assert pad.grad(total)(2.0, np.array([-1, 0, 3])) == pad.grad(total)(2.0, 3)


def test_single_precision_stays_and_scalars_give_scalars():
    assert stats.poisson.logpmf(np.arange(3), np.float32(2)).dtype == np.float32
    assert pad.jit(stats.norm.logpdf)(np.ones(2, np.float32), 0.5).dtype == np.float32
    assert type(stats.norm.cdf(0)) is np.float64


def test_a_censored_likelihood_and_a_normal_vector_run_without_python_and_batch():
    def loss(p):
        cov = np.outer(p, p) + np.eye(2)
        return stats.gamma.logsf(3, p[0], scale=p[1]) + stats.multivariate_normal.logpdf(
            p, None, cov
        )

    assert_compiles_natively(pad.value_and_grad(loss), np.array([1.5, 0.7]))
    assert_batches(pad.value_and_grad(loss), np.array([[1.5, 0.7], [4, 2]]))


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: stats.gamma.logpdf(1.0), r"gamma\(a, loc=0, scale=1\).*'a'"),
        (lambda: stats.norm.cdf(1j), "real numbers"),
        (lambda: stats.multivariate_normal.logpdf(np.ones(3), np.ones(2)), "components"),
        (lambda: stats.multivariate_normal.logpdf(np.ones(2), cov=-np.eye(2)), "definite"),
        (lambda: stats.dirichlet.logpdf(np.ones(4), np.ones(2)), "one fewer"),
    ],
)
def test_bad_input_is_named(attempt, message):
    with pytest.raises((TypeError, ValueError), match=message):
        attempt()
