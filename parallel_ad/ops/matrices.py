"""Small helpers that the linear algebra shares. They work on stacks of matrices."""

import functools
import operator

import numpy as np
from numpy.typing import ArrayLike

from parallel_ad.arrays import DType, Shape
from parallel_ad.core.tensor import Value
from parallel_ad.ops.batching import Batched, Broadcasting, aligned
from parallel_ad.ops.joining import as_value


class MatrixOperation(Broadcasting):
    """An operation that calls LAPACK on stacks of matrices, and takes cubic time."""

    _uses_blas = True
    cost = 50.0

    def batch(self, batched: Batched, *inputs: Value) -> Value:
        return self.again(*aligned(batched, inputs, self.cores or [2] * len(inputs)))


def conj(x: Value) -> Value:
    """The conjugate, which for real values costs nothing."""
    return np.conjugate(x) if x is not None and x.dtype.kind == "c" else x


def adjoint(x: Value) -> Value:
    return conj(x).mT


def identity_like(x: Value) -> Value:
    return np.eye(x.shape[-1], dtype=x.dtype)


def diagonal(x: Value) -> Value:
    return np.diagonal(x, axis1=-2, axis2=-1)


def on_diagonal(x: Value) -> Value:
    """`x` with zeros off the diagonal. A row, `v[..., None, :]`, gives the diagonal matrix."""
    return np.where(np.eye(x.shape[-1], dtype=bool), x, 0.0)


def hermitian_from_lower(x: Value) -> Value:
    """The matrix that LAPACK sees when it reads only the lower triangle."""
    below: Value = np.tril(x, -1)
    return below + adjoint(below) + on_diagonal(x.real)


def folded_into_lower(grad: Value) -> Value:
    """The gradient through `hermitian_from_lower`."""
    return on_diagonal(grad.real) + np.tril(grad + adjoint(grad), -1)


def lapack_dtype(*arrays: Value) -> DType:
    kinds = (x.dtype if x.dtype.kind in "fc" else np.float64 for x in arrays)
    if (dtype := np.result_type(*kinds, np.float32)).char not in "fdFD":
        raise TypeError(f"LAPACK does not support {dtype}.")
    return dtype


def check_inner(caller: str, a: Shape, b: Shape) -> None:
    if not a or not b or a[-1] != b[-2 if len(b) > 1 else 0]:
        raise ValueError(
            f"{caller}: shape mismatch between {a} and {b}. The last axis of the first operand "
            "must be as long as the rows of the second."
        )


def check_square(shape: Shape, caller: str) -> None:
    if len(shape) < 2 or shape[-1] != shape[-2]:
        raise np.linalg.LinAlgError(f"{caller} needs square matrices, not shape {shape}.")


def matrices(a: ArrayLike, caller: str) -> Value:
    """`a`, in a dtype that LAPACK takes."""
    if (a := as_value(a)).ndim < 2:
        raise np.linalg.LinAlgError(f"{caller} needs at least two axes, not shape {a.shape}.")
    return a.astype(lapack_dtype(a), copy=False)


def square_matrices(a: ArrayLike, caller: str) -> Value:
    check_square((a := as_value(a)).shape, caller)
    return matrices(a, caller)


def unless_dropped(result: Value, *grads: Value) -> Value:
    """A rule's result, with NaN made zero in those matrices of a stack whose gradient is zero."""
    if result.ndim == 2:
        return result
    counted = [(grad != 0).any(axis=(-2, -1), keepdims=True) for grad in grads if grad is not None]
    return np.where(functools.reduce(operator.or_, counted) | (result == result), result, 0.0)
