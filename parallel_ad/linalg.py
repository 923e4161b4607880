"""Differentiable forms of SciPy's linear algebra, which cannot dispatch on Tensors."""

from parallel_ad.ops.lu import lu_factor, lu_solve
from parallel_ad.ops.solving import cho_factor, cho_solve, expm, solve_triangular
from parallel_ad.ops.structured import block_diag, solve_banded, solve_sylvester, sqrtm
from parallel_ad.public_names import publish
from parallel_ad.solvers.conjugate_gradients import cg

__all__ = [
    "block_diag",
    "cg",
    "cho_factor",
    "cho_solve",
    "expm",
    "lu_factor",
    "lu_solve",
    "solve_banded",
    "solve_sylvester",
    "solve_triangular",
    "sqrtm",
]
publish(__name__)
