"""Fit a Gaussian process by handing its marginal likelihood to scipy.optimize.

The data is drawn from a process with known settings, so the fit can be compared with them.
"""

import numpy as np
from scipy.optimize import minimize

import parallel_ad as pad

TRUTH = {"length": 0.7, "amplitude": 1.5, "noise": 0.2}


def covariance(log_settings, x):
    length, amplitude, noise = np.exp(log_settings)
    k = amplitude**2 * np.exp(-0.5 * (np.subtract.outer(x, x) / length) ** 2)
    k[np.diag_indices_from(k)] += noise**2
    return k


def negative_log_likelihood(log_settings, x, y):
    factor = np.linalg.cholesky(covariance(log_settings, x))
    whitened = np.linalg.solve(factor, y)
    return 0.5 * (whitened @ whitened + len(x) * np.log(2 * np.pi)) + np.log(np.diag(factor)).sum()


def observations(count=150):
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 30, count)
    factor = np.linalg.cholesky(covariance(np.log(list(TRUTH.values())), x))
    return x, factor @ rng.normal(size=count)


def fit(x, y):
    """The logarithms of the settings, and their standard errors."""
    found = minimize(
        pad.value_and_grad(negative_log_likelihood),
        np.zeros(3),
        args=(x, y),
        jac=True,
        hessp=pad.hvp(negative_log_likelihood),
        method="trust-ncg",
    )
    information = pad.hessian(negative_log_likelihood)(found.x, x, y)
    return found.x, np.sqrt(np.diag(np.linalg.inv(information)))


if __name__ == "__main__":
    log_settings, errors = fit(*observations())
    for name, value, error in zip(TRUTH, np.exp(log_settings), errors, strict=True):
        print(f"{name:10} {value:.3f} +- {value * error:.3f}   (true {TRUTH[name]})")
