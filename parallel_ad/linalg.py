"""Differentiable forms of SciPy's linear algebra, which cannot dispatch on Tensors."""

from parallel_ad.ops.lu import lu_factor, lu_solve

__all__ = ["lu_factor", "lu_solve"]
