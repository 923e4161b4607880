import numpy as np
import scipy.stats
from ops.records import call, positive, real, record

import parallel_ad as pad

ANY, ABOVE, SHAPE = real(3), real(3, low=0.6, high=3), positive()
FRACTION, COUNTS = real(3, low=0.1, high=0.9), np.array([0, 1, 4])
PLACED = {"loc": real(low=-0.3, high=0.3), "scale": positive()}
SAMPLES = {
    **dict.fromkeys(["norm", "cauchy", "laplace", "logistic", "gumbel_r"], call(ANY, **PLACED)),
    **dict.fromkeys(["expon", "halfnorm", "halfcauchy"], call(ABOVE, **PLACED)),
    **dict.fromkeys(["gamma", "chi2", "invgamma", "lognorm", "weibull_min"], call(ABOVE, SHAPE)),
    "t": call(ANY, SHAPE),
    "pareto": call(ABOVE, SHAPE, scale=0.5),
    "uniform": call(FRACTION, real(low=-1, high=0), real(low=2, high=3)),
    "beta": call(FRACTION, SHAPE, b=SHAPE),
    "truncnorm": call(FRACTION, real(low=-1, high=0), real(low=1, high=2)),
    "bernoulli": call(np.array([0, 0, 0]), FRACTION),
    "binom": call(COUNTS, 6, FRACTION),
    "nbinom": call(COUNTS, SHAPE, FRACTION),
    "geom": call(COUNTS, FRACTION, loc=-1),
    "poisson": call(COUNTS, SHAPE),
}


def log_density(family):
    return getattr(family, "logpdf", None) or family.logpmf


# SciPy gives float64 for any input.
for name, sample in SAMPLES.items():
    ours, theirs = (log_density(getattr(module, name)) for module in (pad.stats, scipy.stats))
    record(f"stats.{name}", sample, run=ours, reference=theirs, keeps_dtype=False)


def of_vectors(name, method, *calls, prepare=lambda *args: args):
    def using(module):
        function = getattr(getattr(module, name), method)
        return lambda *args: function(*prepare(*args))

    options = {"run": using(pad.stats), "reference": using(scipy.stats), "keeps_dtype": False}
    record(f"stats.{name}", *calls, **options)


of_vectors(
    "multivariate_normal",
    "logpdf",
    call(real(4, 3), real(3), real(3, 3)),
    call(real(3), real(3), positive(3)),
    prepare=lambda x, mean, a: (x, mean, a @ a.T + np.eye(3, dtype=a.dtype) if a.ndim == 2 else a),
)
of_vectors("dirichlet", "logpdf", call(real(2, 4, low=0.1, high=0.4), positive(3)))
of_vectors(
    "multinomial",
    "logpmf",
    call(np.array([[1, 0, 4], [2, 2, 1]]), 5, positive(3)),
    prepare=lambda x, n, weights: (x, n, weights.astype(float) / weights.astype(float).sum()),
)
