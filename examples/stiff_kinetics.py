"""Fit the rate constants of Robertson's stiff reactions to noisy concentrations, with their errors.

    A -> B              slowly
    B + B -> B + C      very fast
    B + C -> A + C      fast

The rates span nine orders of magnitude, so an explicit method would need some hundred
million steps. The measurements come from SciPy's solver. The fit differentiates Radau's method.
To fit other reactions, change `reactions`, the constants above it, and `measurements`.
"""

import numpy as np
import scipy.integrate
from scipy.optimize import least_squares

import parallel_ad as pad

TRUTH = {"decay": 0.04, "pairing": 3e7, "return": 1e4}
GUESS = {"decay": 1.0, "pairing": 1e6, "return": 1e3}
START = [1.0, 0.0, 0.0]
TIMES = np.geomspace(1e-3, 1e5, 25)
# Each measurement is off by a fraction of itself, and by its species' limit of detection.
RELATIVE_NOISE, DETECTION_LIMITS = 0.03, np.array([[1e-3], [1e-7], [1e-3]])
# B never exceeds 4e-5, so it needs a finer absolute tolerance than the others.
TOLERANCES = {"rtol": 1e-6, "atol": [1e-9, 1e-13, 1e-9]}


def reactions(time, concentrations, rates):
    a, b, c = concentrations
    decay, pairing, back = rates["decay"] * a, rates["pairing"] * b * b, rates["return"] * b * c
    return [back - decay, decay - pairing - back, pairing]


def simulate(rates, solve_ivp=pad.integrate.solve_ivp):
    """The concentrations, with a row for each species and a column for each time."""
    span = 0, TIMES[-1]
    return solve_ivp(reactions, span, START, "Radau", TIMES, args=(rates,), **TOLERANCES).y


def uncertainty(concentrations):
    return np.hypot(RELATIVE_NOISE * concentrations, DETECTION_LIMITS)


def measurements(seed=0):
    exact = simulate(TRUTH, scipy.integrate.solve_ivp)
    return np.random.default_rng(seed).normal(exact, uncertainty(exact))


def residuals(logs, measured):
    """The misfits, in standard deviations. Logarithms keep the rates positive and of one scale."""
    rates = {name: np.exp(log) for name, log in logs.items()}
    return ((simulate(rates) - measured) / uncertainty(measured)).ravel()


def fit(measured):
    """The logarithms of the rates, their standard errors, and chi-squared per degree of freedom."""
    guess = {name: np.log(rate) for name, rate in GUESS.items()}
    objective = pad.optimize.Objective(residuals, guess, (measured,))
    found = least_squares(objective.fun, objective.x0, objective.jac)
    if not found.success:
        raise RuntimeError(f"The fit did not converge: {found.message}")
    errors = np.sqrt(np.diag(np.linalg.inv(found.jac.T @ found.jac)))
    misfit = 2 * found.cost / (found.fun.size - found.x.size)
    return objective.nested(found.x), objective.nested(errors), misfit


if __name__ == "__main__":
    logs, errors, misfit = fit(measurements())
    for name, truth in TRUTH.items():
        print(f"{name:8} {np.exp(logs[name]):9.3g} ± {errors[name]:.1%}   (true {truth:.3g})")
    print(f"chi-squared per degree of freedom: {misfit:.2f}")
