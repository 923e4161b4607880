"""Roots and fixed points that have gradients, and compiled derivatives for `scipy.optimize`."""

from parallel_ad.public_names import publish
from parallel_ad.solvers.bisection import bisect
from parallel_ad.solvers.fixed_points import fixed_point
from parallel_ad.solvers.newton import root
from parallel_ad.solvers.objective import Objective

__all__ = ["Objective", "bisect", "fixed_point", "root"]
publish(__name__)
