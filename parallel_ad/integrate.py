"""Differential equations whose solutions have gradients."""

from parallel_ad.public_names import publish
from parallel_ad.solvers.ode.ivp import solve_ivp
from parallel_ad.solvers.ode.odeint import odeint

__all__ = ["odeint", "solve_ivp"]
publish(__name__)
