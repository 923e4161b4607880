"""Dormand and Prince's explicit Runge-Kutta pair of orders 5 and 4."""

from collections.abc import Sequence

import numpy as np

from parallel_ad.core.tensor import Value
from parallel_ad.solvers.ode.methods import Method, MethodState, System, Trial, combined, growth

# For each stage after the first: its fraction of the step, and the weights of earlier slopes.
# The last stage is at the result, so its slope is the next step's first.
_STAGES = (
    (1 / 5, (1 / 5,)),
    (3 / 10, (3 / 40, 9 / 40)),
    (4 / 5, (44 / 45, -56 / 15, 32 / 9)),
    (8 / 9, (19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729)),
    (1, (9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656)),
    (1, (35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84)),
)
_ERROR = (71 / 57600, 0, -71 / 16695, 71 / 1920, -17253 / 339200, 22 / 525, -1 / 40)
# The highest coefficient of the polynomial that interpolates a step.
_BEND = (
    *(-12715105075 / 11282082432, 0, 87487479700 / 32700410799, -10690763975 / 1880347072),
    *(701980252875 / 199316789632, -1453857185 / 822651844, 69997945 / 29380423),
)
_WORK = np.array([len(_STAGES), 0, 0])


class DormandPrince(Method):
    nodes = (0, *dict.fromkeys(theta for theta, _ in _STAGES))
    is_implicit = False

    def attempt(
        self, system: System, values: Sequence[Value], length: Value, state: MethodState
    ) -> Trial:
        *integrals, y = values
        h = length.astype(y.dtype)
        rates = [system.rates(y, 0) if system.first_slope is None else [system.first_slope]]
        for theta, weights in _STAGES:
            new = y + h * combined(weights, [x[-1] for x in rates])
            rates.append(system.rates(new, theta))
        *columns, slopes = zip(*rates, strict=True)
        news, errors = [], []
        for old, column in zip(integrals, columns, strict=True):
            news.append(old + length.astype(old.dtype) * combined(_STAGES[-1][1], column[:-1]))
            errors.append(length.astype(old.dtype) * combined(_ERROR, column))
        errors.append(h * combined(_ERROR, slopes))
        curve = slopes[0], slopes[-1], h * combined(_BEND, slopes)
        return Trial([*news, new], errors, curve, _WORK, state)

    def judged(self, trial: Trial, error: Value, is_cut: Value) -> tuple[Value, MethodState]:
        return growth(error, 5), trial.state


DORMAND_PRINCE = DormandPrince()
