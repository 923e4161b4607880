"""Recover the rates of a predator and prey model from its trajectory.

The observations come from SciPy's solver. The fit differentiates an adaptive one.
"""

import numpy as np
from scipy.integrate import odeint
from scipy.optimize import minimize

import parallel_ad as pad

TRUTH = {"birth": 1.5, "predation": 1.0, "death": 3.0, "growth": 1.0}
START = [1.0, 1.0]
TIMES = np.linspace(0, 3, 31)


def slope(state, time, rates):
    prey, predators = state
    return [
        prey * (rates["birth"] - rates["predation"] * predators),
        predators * (rates["growth"] * prey - rates["death"]),
    ]


def misfit(rates, observed):
    return np.mean(np.log(pad.integrate.odeint(slope, START, TIMES, (rates,)) / observed) ** 2)


def observations():
    return odeint(slope, START, TIMES, (TRUTH,))


def fit(observed):
    objective = pad.optimize.Objective(misfit, dict.fromkeys(TRUTH, 1.0), (observed,))
    found = minimize(objective.value_and_grad, objective.x0, jac=True, bounds=[(0.5, 4)] * 4)
    return objective.nested(found.x)


if __name__ == "__main__":
    for name, rate in fit(observations()).items():
        print(f"{name:10} {rate:.3f}   (true {TRUTH[name]})")
