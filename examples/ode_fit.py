"""Recover the rates of a predator and prey model from its trajectory.

The observations come from SciPy's solver. The fit differentiates a Runge-Kutta loop.
"""

import numpy as np
from scipy.integrate import solve_ivp
from scipy.optimize import minimize

import parallel_ad as pad

TRUTH = {"birth": 1.5, "predation": 1.0, "death": 3.0, "growth": 1.0}
START = np.array([1.0, 1.0])
TIMES = np.linspace(0, 3, 31)


def slope(state, rates):
    prey, predators = state
    birth, predation, death, growth = rates
    return np.stack([prey * (birth - predation * predators), predators * (growth * prey - death)])


def trajectory(rates):
    states = np.zeros_like(rates, shape=(len(TIMES), 2))
    states[0] = START
    for k, dt in enumerate(np.diff(TIMES)):
        y = states[k]
        k1 = slope(y, rates)
        k2 = slope(y + dt / 2 * k1, rates)
        k3 = slope(y + dt / 2 * k2, rates)
        k4 = slope(y + dt * k3, rates)
        states[k + 1] = y + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
    return states


def misfit(rates, observed):
    return np.mean(np.log(trajectory(rates) / observed) ** 2)


def observations():
    rates = list(TRUTH.values())
    solution = solve_ivp(lambda _, y: slope(y, rates), (0, 3), START, t_eval=TIMES, rtol=1e-9)
    return solution.y.T


def fit(observed):
    objective = pad.jit(pad.value_and_grad(misfit))
    return minimize(objective, np.ones(4), args=(observed,), jac=True, bounds=[(0.5, 4)] * 4).x


if __name__ == "__main__":
    for name, rate in zip(TRUTH, fit(observations()), strict=True):
        print(f"{name:10} {rate:.3f}   (true {TRUTH[name]})")
