"""The gradient of a table of which few rows were used."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from parallel_ad.arrays import Array, DType, Shape, read_only
from parallel_ad.kernels.lookup import add_rows, fold_rows

#: Row numbers of any shape, as int64, and a row of values for each. Both are blocks in C order.
Part = tuple[Array, Array]
# A sum merges its terms once their rows exceed twice the largest term's by this many.
_UNMERGED_ROWS = 1 << 14


class SparseGradient:
    """A matrix of `shape` that is zero but for `values[k]` in row `rows[k]`. It never changes.

    Rows that are given twice add up. Sums of these, their multiples and `clip` stay sparse.
    NumPy's other functions see the dense matrix, at the cost of making it.
    """

    __slots__ = ("_merged", "_parts", "dtype", "shape")
    ndim = 2
    _merged: Part | None
    _parts: tuple[Part, ...]
    dtype: DType
    shape: Shape

    def __init__(self, rows: ArrayLike, values: ArrayLike, shape: Sequence[int]) -> None:
        rows, values, shape = np.asarray(rows), np.array(values, order="C"), tuple(shape)
        if (rows.size and rows.dtype.kind not in "iu") or values.dtype.kind not in "fc":
            raise TypeError(
                "SparseGradient needs integer rows and floating-point values, not "
                f"{rows.dtype} and {values.dtype}."
            )
        if len(shape) != 2 or values.shape != (*rows.shape, shape[1]):
            raise ValueError(
                f"SparseGradient: rows of shape {rows.shape} and values of shape {values.shape} "
                f"do not fit a matrix of shape {shape}."
            )
        if (outside := (rows < 0) | (rows >= shape[0])).any():
            raise IndexError(
                f"SparseGradient: row {rows[outside][0]} is not from 0 to {shape[0] - 1}."
            )
        values = values.astype(values.dtype.newbyteorder("="), copy=False)
        self._hold(((np.array(rows, np.int64, order="C"), values),), shape)

    def _hold(self, parts: tuple[Part, ...], shape: Shape) -> "SparseGradient":
        self._parts, self._merged, self.shape, self.dtype = parts, None, shape, parts[0][1].dtype
        return self

    @property
    def rows(self) -> Array:
        """The rows that were used, each once and in increasing order."""
        return read_only(self._merge()[0])

    @property
    def values(self) -> Array:
        """The gradient of each of `rows`."""
        return read_only(self._merge()[1])

    def to_dense(self) -> Array:
        return self._added_to(np.zeros(self.shape, self.dtype))

    def clip(self, min: Any = None, max: Any = None, out: Array | None = None) -> "Gradient":
        """As `np.clip`, which calls this. It is dense if the bounds would move the zeros."""
        if out is not None or np.ndim(min) or np.ndim(max) or np.clip(0, min, max) != 0:
            return self.to_dense().clip(min, max, out=out)
        return self._mapped(lambda values: values.clip(min, max))

    def conjugate(self) -> "SparseGradient":
        return self._mapped(np.conjugate)

    def _merge(self) -> Part:
        if (merged := self._merged) is None:
            given = np.concatenate([rows.reshape(-1) for rows, _ in self._parts])
            distinct, places = np.unique(given, return_inverse=True)
            total, start = np.zeros((len(distinct), self.shape[1]), self.dtype), 0
            for rows, values in self._parts:
                own, start = places[start : start + rows.size], start + rows.size
                values = values.reshape(rows.size, self.shape[1])
                fold_rows(add_rows, values, own, total, total)
            merged = self._merged = distinct, total
        return merged

    def _mapped(self, function: Callable[[Array], Array]) -> "SparseGradient":
        rows, values = self._merge()
        return of_distinct_rows(rows, function(values), self.shape)

    def _added_to(self, dense: Array) -> Array:
        rows, values = self._merge()
        dense[rows] += values
        return dense

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("A SparseGradient cannot become an array without a copy.")
        return np.asarray(self.to_dense(), dtype)

    def __add__(self, other: Any) -> Any:
        if type(other) is not SparseGradient:
            return self.to_dense() + other
        if other.shape != self.shape:
            raise ValueError(f"Cannot add gradients of shapes {self.shape} and {other.shape}.")
        if other.dtype != self.dtype:
            dtype = np.result_type(self.dtype, other.dtype)
            first, second = (x._mapped(lambda values: values.astype(dtype)) for x in (self, other))
            return first + second
        total = of_parts(self._parts + other._parts, self.shape)
        sizes = [rows.size for rows, _ in total._parts]
        if max(sum(sizes), len(sizes) ** 2) > 2 * max(sizes) + _UNMERGED_ROWS:
            return of_distinct_rows(*total._merge(), self.shape)
        return total

    def __radd__(self, other: Any) -> Any:
        return other + self.to_dense()

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return other - self.to_dense()

    def __neg__(self) -> "SparseGradient":
        return self._mapped(np.negative)

    def __mul__(self, factor: Any) -> Any:
        if not np.isscalar(factor):
            return self.to_dense() * factor
        return self._mapped(lambda values: np.multiply(values, factor))

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> Any:
        if not np.isscalar(divisor):
            return self.to_dense() / divisor
        return self._mapped(lambda values: np.divide(values, divisor))

    def __eq__(self, other: object) -> Any:
        return self.to_dense() == other

    def __ne__(self, other: object) -> Any:
        return self.to_dense() != other

    __hash__ = object.__hash__

    def __reduce__(self) -> tuple[Any, ...]:
        return SparseGradient, (*self._merge(), self.shape)

    def __repr__(self) -> str:
        return f"SparseGradient({len(self.rows)} rows of shape {self.shape}, dtype={self.dtype})"


Gradient = Array | SparseGradient

if TYPE_CHECKING:

    class AnyGradient(np.ndarray[tuple[Any, ...], DType]):
        """What a checker sees of `.grad`: either kind, so that users need not test for one."""

        rows: Array
        values: Array
        to_dense: Callable[[], Array]


def of_parts(parts: Sequence[Part], shape: Shape) -> SparseGradient:
    """Without checks or copies, so nothing may change the arrays later."""
    return object.__new__(SparseGradient)._hold(tuple(parts), shape)


def of_distinct_rows(rows: Array, values: Array, shape: Shape) -> SparseGradient:
    """As `of_parts`, for rows in increasing order."""
    gradient = of_parts([(rows, values)], shape)
    gradient._merged = rows, values
    return gradient


def of_lookup(rows: Array, values: Array, padding: int | None) -> Part:
    """The part that one lookup gives, from arrays that nothing will change."""
    if padding is not None and not (kept := rows != padding).all():
        rows, values = rows[kept], values[kept]
    return np.asarray(rows, np.int64, order="C"), np.asarray(values, order="C")


def no_rows(shape: Shape, dtype: DType) -> SparseGradient:
    return of_distinct_rows(np.empty(0, np.int64), np.empty((0, shape[1]), dtype), shape)


def converted(gradient: ArrayLike, dtype: DType) -> Gradient:
    """In `dtype`, which must be of the same kind or a wider one. Copies only to convert."""
    if type(gradient) is not SparseGradient:
        return np.asarray(gradient).astype(dtype, casting="same_kind", copy=False)
    if gradient.dtype == dtype:
        return gradient
    return gradient._mapped(lambda values: values.astype(dtype, casting="same_kind"))


def added(earlier: Gradient, own: Gradient) -> Gradient:
    """`earlier + own`, written into `own` if that is dense."""
    if not isinstance(own, SparseGradient):
        if isinstance(earlier, SparseGradient):
            return earlier._added_to(own)
        return np.add(earlier, own, out=own)
    return earlier + own if isinstance(earlier, SparseGradient) else own._added_to(earlier.copy())


def stored_values(gradient: Gradient) -> Array:
    """All the elements that may not be zero."""
    return gradient.values if isinstance(gradient, SparseGradient) else gradient
