"""Roots and fixed points that have gradients, and compiled derivatives for `scipy.optimize`."""

from parallel_ad.solvers.equations import bisect, fixed_point, root
from parallel_ad.solvers.objective import Objective

__all__ = ["Objective", "bisect", "fixed_point", "root"]
