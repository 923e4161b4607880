"""Ordinary differential equations, and the further equations that their derivatives obey."""

from parallel_ad.solvers.ode.odeint import odeint

__all__ = ["odeint"]  # Pickles of commit a0170d9 name it here.
