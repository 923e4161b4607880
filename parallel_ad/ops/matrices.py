"""Small helpers that the linear algebra shares. They work on stacks of matrices."""

import functools
import operator
from typing import Any

import numpy as np

from parallel_ad.arrays import DType
from parallel_ad.core.tensor import Value
from parallel_ad.ops.batching import Batched, Broadcasting, aligned
from parallel_ad.ops.joining import as_value


class MatrixOperation(Broadcasting):
    """Calls LAPACK on stacks of matrices, and takes cubic time."""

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


def below_diagonal(x: Value) -> Value:
    return np.where(np.tri(x.shape[-1], k=-1, dtype=bool), x, 0.0)


def upper(x: Value) -> Value:
    return np.where(np.tri(x.shape[-1], k=-1, dtype=bool), 0.0, x)


def hermitian_from_lower(x: Value) -> Value:
    """The matrix that LAPACK sees when it reads only the lower triangle."""
    below = below_diagonal(x)
    return below + adjoint(below) + on_diagonal(x.real)


def folded_into_lower(grad: Value) -> Value:
    """The gradient through `hermitian_from_lower`."""
    return below_diagonal(grad + adjoint(grad)) + on_diagonal(grad.real)


def lapack_dtype(*arrays: Value) -> DType:
    kinds: Any = (x.dtype if x.dtype.kind in "fc" else np.float64 for x in arrays)
    if (dtype := np.result_type(*kinds, np.float32)).char not in "fdFD":
        raise TypeError(f"LAPACK does not support {dtype}.")
    return dtype


def check_square(a: Value, caller: str) -> None:
    if a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        raise np.linalg.LinAlgError(f"{caller} needs square matrices, not shape {a.shape}.")


def matrices(a: Value, caller: str) -> Value:
    """`a`, in a dtype that LAPACK takes."""
    if (a := as_value(a)).ndim < 2:
        raise np.linalg.LinAlgError(f"{caller} needs at least two axes, not shape {a.shape}.")
    return a.astype(lapack_dtype(a), copy=False)


def square_matrices(a: Value, caller: str) -> Value:
    check_square(a := as_value(a), caller)
    return matrices(a, caller)


def unless_dropped(result: Value, *grads: Value) -> Value:
    """A rule's result, without the NaNs of those matrices of a stack that get no gradient."""
    if result.ndim == 2:
        return result
    counted = [(grad != 0).any(axis=(-2, -1), keepdims=True) for grad in grads if grad is not None]
    return np.where(functools.reduce(operator.or_, counted) | (result == result), result, 0.0)
