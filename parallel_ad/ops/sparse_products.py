"""A sparse matrix times a dense one, and sparse systems. The stored values are an input."""

import sys
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from parallel_ad.arrays import Array
from parallel_ad.core.operation import Builtin, Gradients
from parallel_ad.core.tensor import Value
from parallel_ad.kernels import sparse_products as kernels
from parallel_ad.kernels.lu import on_one_thread
from parallel_ad.ops.batching import ONE_BY_ONE, Batched, Broadcasting, as_more_columns
from parallel_ad.ops.joining import as_value
from parallel_ad.ops.matrices import check_inner
from parallel_ad.ops.patterns import Pattern, pattern_of


class SparseProduct(Broadcasting):
    """`A @ dense`, or `A.T @ dense`, for inputs of one dtype whose leading axes broadcast."""

    cores = (1, 2)

    def __init__(self, pattern: Pattern, transposed: bool, zero_wins: bool) -> None:
        self.pattern, self.transposed, self.zero_wins = pattern, transposed, zero_wins
        self.applied = pattern.transposed if transposed else pattern

    def forward(self, values: Array, dense: Array) -> Array:
        self.save(values, dense)
        places, columns, bounds = self.applied.by_rows
        batch = np.broadcast_shapes(values.shape[:-1], dense.shape[:-2])
        out = np.empty((*batch, len(bounds) - 1, dense.shape[-1]), dense.dtype)
        work = len(columns) * kernels.entry_cost(dense) * int(np.prod(batch))
        self.cost = work / max(out.size, 1)
        shared = values[..., None, :], places, columns, _by_rows(dense)[..., None, :, :]
        inputs = [*shared, bounds[:-1], bounds[1:], np.array(self.zero_wins)]
        return kernels.over_indices(kernels.sparse_row, inputs, out, work)

    def backward(self, grad: Value, values: Value, dense: Value) -> Gradients:
        left, right = (dense, grad) if self.transposed else (grad, dense)
        return (
            lambda: EntryDots.apply(left, right, pattern=self.pattern),
            lambda: _chained(self.pattern, values, grad, not self.transposed),
        )


def _by_rows(dense: Array) -> Array:
    """Make the rows contiguous, since each is read many times."""
    scattered = dense.shape[-1] > 1 and dense.strides[-1] != dense.itemsize
    return np.ascontiguousarray(dense) if scattered else dense


def _chained(pattern: Pattern, values: Value, dense: Value, transposed: bool) -> Value:
    return SparseProduct.apply(
        values, dense, pattern=pattern, transposed=transposed, zero_wins=True
    )


class EntryDots(Broadcasting):
    """`a @ b.T` at the entries of a pattern. Zero times infinity or NaN is zero, as in `chain`."""

    cores = (2, 2)

    def __init__(self, pattern: Pattern) -> None:
        self.pattern = pattern

    def forward(self, a: Array, b: Array) -> Array:
        self.save(a, b)
        rows, columns = self.pattern.rows, self.pattern.columns
        out = np.empty((*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), len(rows)), a.dtype)
        self.cost = 2 * kernels.entry_cost(a)
        inputs = [_by_rows(a)[..., None, :, :], _by_rows(b)[..., None, :, :], rows, columns]
        return kernels.over_indices(kernels.row_dot, inputs, out, self.cost * out.size)

    def backward(self, grad: Value, a: Value, b: Value) -> Gradients:
        return (
            lambda: _chained(self.pattern, grad, b, transposed=False),
            lambda: _chained(self.pattern, grad, a, transposed=True),
        )


class SparseSolve(Builtin):
    """Solves `A x = b`, or `A.T x = b`, for a matrix `b` of the values' dtype."""

    cost = 200.0

    def __init__(self, pattern: Pattern, transposed: bool, ordering: str | None) -> None:
        self.pattern, self.transposed, self.ordering = pattern, transposed, ordering

    def forward(self, values: Array, b: Array) -> Array:
        x = on_one_thread(self._solve, values, b) if b.size else b.copy()
        self.save(values, x)
        return x

    def _solve(self, values: Array, b: Array) -> Array:
        """The pattern caches the last factors, for backward and for repeated solves."""
        from scipy.sparse import csc_array
        from scipy.sparse.linalg import splu

        pattern, last = self.pattern, self.pattern.factored
        key = self.ordering, values.dtype, values.tobytes()
        if last is None or last[0] != key:
            matrix = csc_array((values, (pattern.rows, pattern.columns)), pattern.shape)
            ordering: Any = self.ordering
            try:
                last = pattern.factored = key, splu(matrix, ordering)
            except RuntimeError as error:
                raise np.linalg.LinAlgError(f"Singular matrix ({error})") from None
        factors: Any = last[1]
        return np.asarray(factors.solve(b, "T" if self.transposed else "N"))

    def backward(self, grad: Value, values: Value, x: Value) -> Gradients:
        settings = {"pattern": self.pattern, "ordering": self.ordering}
        in_b = SparseSolve.apply(values, grad, transposed=not self.transposed, **settings)
        left, right = (x, in_b) if self.transposed else (in_b, x)
        return lambda: EntryDots.apply(-left, right, pattern=self.pattern), in_b

    def batch(self, batched: Batched, values: Value, b: Value) -> Value:
        """Each matrix needs factors of its own, but one matrix solves all members at once."""
        return ONE_BY_ONE if batched[0] else as_more_columns(partial(self.again, values), b)


def is_scipy_sparse(value: object) -> bool:
    return "scipy.sparse" in sys.modules and bool(sys.modules["scipy.sparse"].issparse(value))


def entries_of(matrix: Any) -> tuple[Array, Pattern]:
    """The stored values and the pattern of a SciPy matrix."""
    if matrix.ndim != 2:
        raise ValueError(f"A sparse operand must have two axes, not shape {matrix.shape}.")
    matrix = matrix if matrix.format in ("csr", "csc", "coo") else matrix.tocsr()
    form = matrix.format
    indices = (matrix.row, matrix.col) if form == "coo" else (matrix.indices, matrix.indptr)
    return matrix.data, pattern_of(form, *indices, matrix.shape)


def sparse_matmul(values: Value, pattern: Pattern, dense: ArrayLike, dense_first: bool) -> Value:
    """`A @ dense`, or `dense @ A`, with the meaning that `@` has for dense operands."""
    values, dense = as_value(values), as_value(dense)
    check_inner("matmul", *(pattern.shape, dense.shape)[:: -1 if dense_first else 1])
    dtype, is_vector = np.result_type(values.dtype, dense.dtype), dense.ndim == 1
    dense = dense[:, None] if is_vector else dense.mT if dense_first else dense
    inputs = values.astype(dtype, copy=False), dense.astype(dtype, copy=False)
    y = SparseProduct.apply(*inputs, pattern=pattern, transposed=dense_first, zero_wins=False)
    return y[:, 0] if is_vector else y.mT if dense_first else y
