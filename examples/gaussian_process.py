"""Fit a Gaussian process by handing its marginal likelihood to scipy.optimize.

The data is drawn from a process with known settings, so the fit can be compared with them.
"""

import numpy as np
from scipy.optimize import minimize

import parallel_ad as pad

TRUTH = {"length": 0.7, "amplitude": 1.5, "noise": 0.2}


def covariance(logs, x):
    distances = np.subtract.outer(x, x) / np.exp(logs["length"])
    signal = np.exp(2 * logs["amplitude"] - 0.5 * distances**2)
    return signal + np.exp(2 * logs["noise"]) * np.eye(len(x))


def negative_log_likelihood(logs, x, y):
    return -pad.stats.multivariate_normal.logpdf(y, cov=covariance(logs, x))


def observations(count=150):
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 30, count)
    factor = np.linalg.cholesky(covariance({k: np.log(v) for k, v in TRUTH.items()}, x))
    return x, factor @ rng.normal(size=count)


def fit(x, y):
    """The logarithms of the settings, and their standard errors."""
    objective = pad.optimize.Objective(negative_log_likelihood, dict.fromkeys(TRUTH, 0.0), (x, y))
    found = minimize(objective.value_and_grad, objective.x0, jac=True, method="L-BFGS-B").x
    errors = np.sqrt(np.diag(np.linalg.inv(objective.hess(found))))
    return objective.nested(found), objective.nested(errors)


if __name__ == "__main__":
    logs, errors = fit(*observations())
    for name, truth in TRUTH.items():
        value = np.exp(logs[name])
        print(f"{name:10} {value:.3f} +- {value * errors[name]:.3f}   (true {truth})")
