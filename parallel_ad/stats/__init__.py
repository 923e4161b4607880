"""Differentiable log densities and distribution functions, with the names of `scipy.stats`."""

from parallel_ad.stats import continuous, discrete, multivariate

__all__ = [
    "bernoulli",
    "beta",
    "binom",
    "cauchy",
    "chi2",
    "dirichlet",
    "expon",
    "gamma",
    "geom",
    "gumbel_r",
    "halfcauchy",
    "halfnorm",
    "invgamma",
    "laplace",
    "logistic",
    "lognorm",
    "multinomial",
    "multivariate_normal",
    "nbinom",
    "norm",
    "pareto",
    "poisson",
    "t",
    "truncnorm",
    "uniform",
    "weibull_min",
]

beta = continuous.Beta("beta", "a", "b")
cauchy = continuous.Cauchy("cauchy")
chi2 = continuous.ChiSquared("chi2", "df")
expon = continuous.Exponential("expon")
gamma = continuous.Gamma("gamma", "a")
gumbel_r = continuous.Gumbel("gumbel_r")
halfcauchy = continuous.HalfCauchy("halfcauchy")
halfnorm = continuous.HalfNormal("halfnorm")
invgamma = continuous.InverseGamma("invgamma", "a")
laplace = continuous.Laplace("laplace")
logistic = continuous.Logistic("logistic")
lognorm = continuous.LogNormal("lognorm", "s")
norm = continuous.Normal("norm")
pareto = continuous.Pareto("pareto", "b")
t = continuous.Student("t", "df")
truncnorm = continuous.TruncatedNormal("truncnorm", "a", "b")
uniform = continuous.Uniform("uniform")
weibull_min = continuous.Weibull("weibull_min", "c")

bernoulli = discrete.Bernoulli("bernoulli", "p")
binom = discrete.Binomial("binom", "n", "p")
geom = discrete.Geometric("geom", "p")
nbinom = discrete.NegativeBinomial("nbinom", "n", "p")
poisson = discrete.Poisson("poisson", "mu")

dirichlet = multivariate.Dirichlet()
multinomial = multivariate.Multinomial()
multivariate_normal = multivariate.MultivariateNormal()
