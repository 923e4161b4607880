"""Differentiable log densities and distribution functions, with the names of `scipy.stats`."""

from parallel_ad.stats import continuous, discrete, families, multivariate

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

__all__ = sorted(name for name, x in [*globals().items()] if isinstance(x, families.Distribution))
