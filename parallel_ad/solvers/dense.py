"""The linear solves behind Newton's steps and behind the gradient of a root."""

from typing import cast

import numpy as np

from parallel_ad.core.tensor import Value
from parallel_ad.ops.elementwise import chain
from parallel_ad.ops.logic import detached
from parallel_ad.ops.lu import LuFactor, LuSolve
from parallel_ad.solvers.typed import abs
from parallel_ad.transforms.containers import traced
from parallel_ad.transforms.implicit import Map
from parallel_ad.transforms.vmap import BatchedInput, map_over


def _row_sizes(matrix: Value) -> Value:
    """For scaling the rows, since pivoting by size assumes that equations have like units."""
    sizes = abs(detached(matrix)).max(axis=1, keepdims=True)
    return np.where(sizes > 0, sizes, 1.0)


class LuFactors:
    """An LU factorisation. Unlike `solve`, it gives inf or NaN for a singular matrix."""

    def __init__(self, matrix: Value) -> None:
        self.matrix, self._rows = matrix, _row_sizes(matrix)
        self._factors, self._pivots, _ = cast(
            tuple[Value, ...], LuFactor.apply(matrix / self._rows)
        )

    def solve(self, b: Value) -> Value:
        columns = b.reshape(len(b), -1) / self._rows
        x = LuSolve.apply(self._factors, self._pivots, columns, transposed=False)
        return x.reshape(b.shape)

    def inverse(self) -> Value:
        return self.solve(traced(np.eye(len(self.matrix), dtype=self.matrix.dtype)))

    def is_regular(self) -> Value:
        """Judged by a condition number that does not change when rows or columns are scaled."""
        condition = abs(self.inverse() * self.matrix.T).sum()
        return cast(Value, condition * np.finfo(self.matrix.dtype).eps < 0.1)


def solve_densely(product: Map, b: Value, _: Map) -> Value:
    """The solution, or NaN if the matrix is numerically singular or not finite."""
    identity = traced(np.eye(b.size, dtype=b.dtype))
    if b.size == 1:
        matrix = product(identity[0])[None]
    else:
        matrix = map_over(product, [BatchedInput(identity)], "a solver", out_axes=1)
    with np.errstate(all="ignore"):
        regular = LuFactors(detached(matrix)).is_regular()
    matrix = np.where(regular, matrix, identity)
    rows = _row_sizes(matrix)
    u = b / matrix[0] if b.size == 1 else np.linalg.solve(matrix / rows, b / rows[:, 0])
    return chain(u, np.where(regular, 1.0, np.nan).astype(b.dtype))
