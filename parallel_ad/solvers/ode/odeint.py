"""`odeint`: checks its arguments, and gives the states in containers like the first."""

import math

import numpy as np
from numpy.typing import ArrayLike

from parallel_ad.ops.activations import as_real
from parallel_ad.solvers.ode.dormand_prince import DORMAND_PRINCE
from parallel_ad.solvers.ode.equation import Equation, Path, solve
from parallel_ad.solvers.ode.stepper import Options
from parallel_ad.solvers.vectors import as_arguments
from parallel_ad.transforms.containers import traced
from parallel_ad.transforms.signatures import Function
from parallel_ad.trees import Tree, is_container

_MOST_STEPS = 10_000
_FAILURE = (
    "odeint could not reach the next time: the solution is not finite, or the problem is stiff and "
    "needs solve_ivp with method='Radau'. If it only needs more steps, raise mxstep or the "
    "tolerances."
)


def odeint(
    func: Function,
    y0: Tree,
    t: ArrayLike,
    args: object = (),
    *,
    rtol: Tree = None,
    atol: Tree = None,
    h0: float = 0.0,
    hmax: float = 0.0,
    mxstep: int = 0,
    tfirst: bool = False,
) -> Tree:
    """The solution of `dy/dt = func(y, t, *args)` at each of `t`, from `y0` at `t[0]`.

    `y0` may be a container of arrays. The method is explicit, and so not for stiff problems. It
    raises RuntimeError after `mxstep` steps between two times, or 10,000 if that is 0. The
    tolerances also hold for derivatives, in `y0`, `t` and all that `func` uses.
    """
    if min(h0, hmax, mxstep) < 0:
        raise ValueError("odeint: h0, hmax and mxstep must not be negative.")
    extra, order = as_arguments(args), -1 if tfirst else 1
    limits = float(h0), float(hmax) or math.inf, int(mxstep) or _MOST_STEPS
    options = Options("odeint", DORMAND_PRINCE, *limits, resting=100, failure=_FAILURE)

    def slope(*given: Tree) -> Tree:
        return func(*given[::order], *extra)

    def pose() -> Equation:
        times = traced(as_real(t, "odeint"))
        if times.ndim != 1 or not len(times):
            raise ValueError(f"odeint: t must be a vector of times, not of shape {times.shape}.")
        alone = not is_container(y0) and not np.ndim(y0)
        # A solve needs an end, even if only the start was asked for.
        times = times if len(times) > 1 else np.tile(times, 2)
        return Equation(options, slope, [y0] if alone else y0, times, (rtol, atol))

    def states(equation: Equation, path: Path) -> Tree:
        y = path.points.y if len(as_real(t, "odeint")) > 1 else path.points.y[:1].copy()
        return equation.layout.nested(equation.from_real(y))

    return solve("odeint", [func, *extra], pose, states)
