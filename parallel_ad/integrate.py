"""Differential equations whose solutions have gradients."""

from parallel_ad.public_names import publish
from parallel_ad.solvers.ode.odeint import odeint

__all__ = ["odeint"]
publish(__name__)
