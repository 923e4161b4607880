"""Sparse matrices whose stored values have gradients, sparse systems and derivatives, and segments.

A SciPy matrix needs none of this to multiply a Tensor: write `matrix @ tensor`.
"""

import copyreg
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import ArrayLike

from parallel_ad.arrays import Array, DType
from parallel_ad.core.tensor import Operand, Tensor, Value, with_shared_dtype
from parallel_ad.errors import TraceError
from parallel_ad.ops.joining import as_value
from parallel_ad.ops.matrices import check_square, lapack_dtype
from parallel_ad.ops.numpy_types import DTypeLike
from parallel_ad.ops.patterns import Pattern, pattern_of
from parallel_ad.ops.segments import (
    segment_max,
    segment_mean,
    segment_min,
    segment_softmax,
    segment_sum,
)
from parallel_ad.ops.sparse_products import SparseSolve, entries_of, is_scipy_sparse, sparse_matmul
from parallel_ad.public_names import publish

__all__ = [
    "SparseArray",
    "coo_array",
    "csc_array",
    "csr_array",
    "hessian",
    "jacobian",
    "segment_max",
    "segment_mean",
    "segment_min",
    "segment_softmax",
    "segment_sum",
    "spsolve",
]


class _Entries(NamedTuple):
    data: Value
    pattern: Pattern


class SparseArray(_Entries):
    """What `csr_array`, `csc_array` and `coo_array` make. `data` keeps the order it was given in.

    As a tuple, it passes through `jit` and sits in a Module like any container of arrays.
    """

    __slots__ = ()
    # So that NumPy and Tensors leave `dense @ sparse` to us.
    __array_ufunc__ = None
    ndim = 2

    def __array__(self, dtype: DTypeLike = None, copy: bool | None = None) -> NoReturn:
        raise TypeError("A SparseArray works with `@`, or with NumPy after `.toarray()`.")

    @property
    def shape(self) -> tuple[int, int]:
        return self.pattern.shape

    @property
    def dtype(self) -> DType:
        return self.data.dtype

    @property
    def nnz(self) -> int:
        return len(self.pattern.rows)

    @property
    def T(self) -> "SparseArray":
        return SparseArray(self.data, self.pattern.transposed)

    def with_data(self, data: ArrayLike) -> "SparseArray":
        """The same entries with other values."""
        return _filled(data, self.pattern, None)

    def __matmul__(self, dense: ArrayLike) -> Value:
        return sparse_matmul(self.data, self.pattern, dense, dense_first=False)

    def __rmatmul__(self, dense: ArrayLike) -> Value:
        return sparse_matmul(self.data, self.pattern, dense, dense_first=True)

    def __mul__(self, factor: ArrayLike) -> "SparseArray":  # type: ignore[override]
        return SparseArray(as_value(self.data) * self._at_entries(factor), self.pattern)

    __rmul__ = __mul__  # type: ignore[assignment]

    def __truediv__(self, divisor: ArrayLike) -> "SparseArray":
        return SparseArray(as_value(self.data) / self._at_entries(divisor), self.pattern)

    def __neg__(self) -> "SparseArray":
        return self * -1

    def __add__(self, other: object) -> "SparseArray":
        other = _as_sparse(other, "A SparseArray is added to")
        if other.shape != self.shape:
            raise ValueError(f"Cannot add sparse matrices of shapes {self.shape}, {other.shape}.")
        ours, theirs = as_value(self.data), as_value(other.data)
        if other.pattern is self.pattern:
            return SparseArray(ours + theirs, self.pattern)
        return SparseArray(np.concatenate([ours, theirs]), self.pattern.followed_by(other.pattern))

    def __sub__(self, other: object) -> "SparseArray":
        return self + -_as_sparse(other, "A SparseArray is added to")

    def _at_entries(self, dense: ArrayLike) -> Operand:
        """The elements of `dense`, once broadcast, at the stored entries."""
        if isinstance(dense, int | float | complex) or not (dense := as_value(dense)).ndim:
            return dense
        if dense.ndim > 2 or np.broadcast_shapes(dense.shape, self.shape) != self.shape:
            raise ValueError(f"Shape {dense.shape} does not broadcast to {self.shape}.")
        matrix: Value = np.atleast_2d(dense)
        indices = zip((self.pattern.rows, self.pattern.columns), matrix.shape, strict=True)
        return matrix[tuple(0 if length == 1 else index for index, length in indices)]

    def sum(self, axis: int | None = None) -> Value:
        if axis is None:
            return as_value(self.data).sum()
        matrix = self if np.lib.array_utils.normalize_axis_index(axis, 2) else self.T
        return segment_sum(self.data, matrix.pattern.rows, matrix.shape[0])

    def diagonal(self) -> Value:
        (places,) = np.nonzero(self.pattern.rows == self.pattern.columns)
        return segment_sum(as_value(self.data)[places], self.pattern.rows[places], min(self.shape))

    def toarray(self) -> Value:
        rows, columns = self.shape
        places = self.pattern.rows.astype(np.int64) * columns + self.pattern.columns
        return segment_sum(self.data, places, rows * columns).reshape(self.shape)

    def to_scipy(self) -> Any:
        """A `scipy.sparse.csr_array` of the same values, outside the graph."""
        from scipy import sparse

        values = self.data.data if isinstance(self.data, Tensor) else self.data
        return sparse.csr_array((values, (self.pattern.rows, self.pattern.columns)), self.shape)

    @classmethod
    def _restore_pattern(cls, rows: Array, columns: Array, shape: tuple[int, int]) -> Pattern:
        """Pickles call this, so that they need not name the private class."""
        return Pattern(with_shared_dtype(rows), with_shared_dtype(columns), shape)


copyreg.pickle(Pattern, lambda x: (SparseArray._restore_pattern, (x.rows, x.columns, x.shape)))


def coo_array(
    arg1: object, shape: tuple[int, int] | None = None, dtype: DTypeLike = None
) -> SparseArray:
    """From `(data, (rows, columns))`, or from a sparse matrix. Repeated entries add up."""
    return _made("coo", arg1, shape, dtype)


def csr_array(
    arg1: object, shape: tuple[int, int] | None = None, dtype: DTypeLike = None
) -> SparseArray:
    """From `(data, indices, indptr)` row by row, or from whatever `coo_array` takes."""
    return _made("csr", arg1, shape, dtype)


def csc_array(
    arg1: object, shape: tuple[int, int] | None = None, dtype: DTypeLike = None
) -> SparseArray:
    """From `(data, indices, indptr)` column by column, or from whatever `coo_array` takes."""
    return _made("csc", arg1, shape, dtype)


def _made(form: str, given: Any, shape: Any, dtype: DTypeLike) -> SparseArray:
    if isinstance(given, SparseArray) or is_scipy_sparse(given):
        matrix = _as_sparse(given, form)
        if shape is not None and tuple(shape) != matrix.shape:
            raise ValueError(f"{form}_array: the matrix has shape {matrix.shape}, not {shape}.")
        return _filled(matrix.data, matrix.pattern, dtype)
    match given:
        case tuple((data, (_, _) | np.ndarray(shape=(2, _)) | Tensor(shape=(2, _)))):
            form, (first, second) = "coo", given[1]
        case tuple((data, first, second)) if form != "coo":
            pass
        case _:
            compressed = "" if form == "coo" else "`(data, indices, indptr)`, "
            raise TypeError(
                f"{form}_array takes `(data, (rows, columns))`, {compressed}or a sparse matrix."
            )
    first, second = _known(first), _known(second)
    if shape is None:
        across = int(first.max(initial=-1)) + 1
        along = int(second.max(initial=-1)) + 1 if form == "coo" else len(second) - 1
        shape = (along, across) if form == "csr" else (across, along)
    shape = tuple(map(operator.index, shape))
    return _filled(data, pattern_of(form, first, second, shape), dtype)


def _known(indices: ArrayLike) -> Array:
    try:
        return np.asarray(indices)
    except TraceError:
        raise TraceError(
            "The indices of a sparse matrix cannot be traced. Make the matrix outside, and call "
            "its `with_data`. For edges that change from call to call, use `segment_sum`."
        ) from None


def _filled(data: ArrayLike, pattern: Pattern, dtype: DTypeLike) -> SparseArray:
    # Copy, since SciPy may reorder a matrix's values in place, and our indices would not follow.
    data = as_value(data).copy() if isinstance(data, np.ndarray) else as_value(data)
    if data.shape != pattern.rows.shape:
        raise ValueError(
            f"A sparse matrix with {len(pattern.rows)} entries needs as many values, not shape "
            f"{data.shape}."
        )
    return SparseArray(data if dtype is None else data.astype(dtype, copy=False), pattern)


def _as_sparse(matrix: object, subject: str) -> SparseArray:
    if isinstance(matrix, SparseArray):
        return matrix
    if not is_scipy_sparse(matrix):
        raise TypeError(f"{subject} a sparse matrix, not {type(matrix).__name__}.")
    return SparseArray(*entries_of(matrix))


def spsolve(
    A: object, b: ArrayLike, permc_spec: str | None = None, use_umfpack: bool = True
) -> Value:
    """Solve `A x = b` for a dense vector or matrix `b`, through SuperLU. The flag is ignored.

    The factors are used again, by backward too, for as long as the values stay the same.
    """
    matrix, b = _as_sparse(A, "spsolve needs"), as_value(b)
    check_square(matrix.shape, "spsolve")
    if b.ndim > 2 or b.shape[:1] != matrix.shape[:1]:
        raise ValueError(f"spsolve: shape mismatch between A {matrix.shape} and b {b.shape}.")
    dtype, columns = lapack_dtype(matrix.data, b), b[:, None] if b.ndim == 1 else b
    inputs = (as_value(x).astype(dtype, copy=False) for x in (matrix.data, columns))
    x = SparseSolve.apply(*inputs, pattern=matrix.pattern, transposed=False, ordering=permc_spec)
    return x[:, 0] if b.ndim == 1 else x


def jacobian(f: Callable[..., Any], pattern: object = None, argnums: int = 0) -> Callable[..., Any]:
    """Make a function that returns the Jacobian of `f` as a `scipy.sparse.csr_array`.

    It takes `f`'s arguments. The result and the argument at `argnums` count as flat vectors. The
    entries are those of `pattern`, a sparse or dense matrix, or else are found from `f`. Where the
    values need a graph, as under `jit`, `vmap` or `grad`, the result is a `SparseArray`.
    """
    return _derivative("jacobian", f, pattern, argnums)


def hessian(f: Callable[..., Any], pattern: object = None, argnums: int = 0) -> Callable[..., Any]:
    """As `jacobian`, for the Hessian of a scalar. One triangle of `pattern` is enough."""
    return _derivative("hessian", f, pattern, argnums)


def _derivative(
    name: str, f: Callable[..., Any], pattern: object, argnums: int
) -> Callable[..., Any]:
    # Imported here, since it brings the compiler, which sparse products do not need.
    from parallel_ad.solvers.sparsity.derivatives import SparseDerivative

    if not callable(f):
        raise TypeError(f"sparse.{name} needs a function, not {type(f).__name__}.")
    if not isinstance(argnums, int | np.integer):
        raise TypeError(f"sparse.{name}: argnums must be one position, not {argnums!r}.")
    marks = None if pattern is None else _marks(pattern, f"sparse.{name}")
    return SparseDerivative(f, marks, int(argnums), name == "hessian", SparseArray)


def _marks(pattern: object, caller: str) -> Any:
    """A boolean CSR array of a sparse matrix's stored entries, or of a dense one's nonzeros."""
    from scipy import sparse

    if isinstance(pattern, SparseArray) or is_scipy_sparse(pattern):
        stored = _as_sparse(pattern, caller).pattern
        places, shape = (stored.rows, stored.columns), stored.shape
    elif (dense := np.asarray(pattern)).ndim == 2 and dense.dtype.kind in "biuf":
        places, shape = np.nonzero(dense), dense.shape  # type: ignore[assignment]
    else:
        found = f"{dense.dtype} of shape {dense.shape}"
        raise TypeError(f"{caller}: the pattern must be a sparse or dense matrix, not {found}.")
    return sparse.csr_array((np.ones(len(places[0]), bool), places), shape)


publish(__name__)
