"""Products of vectors and tensors, beyond `matmul`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from parallel_ad.core.dispatch import implements
from parallel_ad.core.tensor import Value
from parallel_ad.ops.einsum import Labels, Term, contract
from parallel_ad.ops.joining import as_value
from parallel_ad.ops.matmul import dot, matmul, outer
from parallel_ad.ops.matrices import conj
from parallel_ad.ops.numpy_types import DTypeLike, moveaxis
from parallel_ad.ops.reductions import sum_


@implements(np.tensordot, np.linalg.tensordot)
def tensordot(a: Value, b: Value, axes: Any = 2) -> Value:
    a, b = as_value(a), as_value(b)
    left, right = axes if np.iterable(axes) else (range(-axes, 0), range(axes))
    left, right = normalize_axis_tuple(left, a.ndim), normalize_axis_tuple(right, b.ndim)
    if [a.shape[k] for k in left] != [b.shape[k] for k in right]:
        raise ValueError(
            f"tensordot: shape mismatch between axes {left} of {a.shape} and {right} of {b.shape}."
        )
    partners = dict(zip(right, left, strict=True))
    first: Labels = list(range(a.ndim))
    second: Labels = [partners.get(k, a.ndim + k) for k in range(b.ndim)]
    output = [label for label in first + second if label not in left]
    return contract([Term(a, first), Term(b, second)], output, "tensordot")


@implements(np.inner)
def inner(a: Value, b: Value, /) -> Value:
    a, b = as_value(a), as_value(b)
    return tensordot(a, b, (-1, -1)) if a.ndim and b.ndim else a * b


@implements(np.vdot)
def vdot(a: Value, b: Value, /) -> Value:
    return dot(conj(as_value(a)).reshape(-1), as_value(b).reshape(-1))


@implements(np.vecdot, np.linalg.vecdot)
def vecdot(a: Value, b: Value, /, *, axis: int = -1, keepdims: bool = False) -> Value:
    a, b = moveaxis(as_value(a), axis, -1), moveaxis(as_value(b), axis, -1)
    if a.shape[-1] != b.shape[-1]:
        raise ValueError(f"vecdot: shape mismatch: lengths {a.shape[-1]} and {b.shape[-1]}.")
    total = (terms := conj(a) * b).sum(axis=-1).astype(terms.dtype, copy=False)
    return np.expand_dims(total, axis) if keepdims else total


def matvec(a: Value, v: Value, /) -> Value:
    return matmul(a, as_value(v)[..., None])[..., 0]


def vecmat(v: Value, a: Value, /) -> Value:
    return matmul(conj(as_value(v))[..., None, :], a)[..., 0, :]


if hasattr(np, "matvec"):  # Since NumPy 2.2.
    implements(np.matvec)(matvec)
    implements(np.vecmat)(vecmat)


@implements(np.linalg.outer)
def vector_outer(a: Value, b: Value, /) -> Value:
    if np.ndim(a) != 1 or np.ndim(b) != 1:
        raise ValueError(f"linalg.outer needs vectors, not shapes {np.shape(a)} and {np.shape(b)}.")
    return outer(a, b)


@implements(np.linalg.multi_dot)
def multi_dot(arrays: Sequence[Value]) -> Value:
    values = list(map(as_value, arrays))
    if len(values) == 2:
        return dot(*values)
    count = len(values)
    labels: list[Labels] = [[k, k + 1] for k in range(count)]
    if count > 2:
        labels[0], labels[-1] = labels[0][-values[0].ndim :], labels[-1][: values[-1].ndim]
    if (
        count < 2
        or any(x.ndim != len(axes) for x, axes in zip(values, labels, strict=True))
        or any(values[k].shape[-1] != values[k + 1].shape[0] for k in range(count - 1))
    ):
        shapes = ", ".join(str(x.shape) for x in values)
        raise ValueError(f"multi_dot needs two or more matrices that chain, not shapes {shapes}.")
    return contract(list(map(Term, values, labels)), labels[0][:-1] + labels[-1][1:], "multi_dot")


@implements(np.kron)
def kron(a: Value, b: Value) -> Value:
    a, b = as_value(a), as_value(b)
    left, right = (1,) * (b.ndim - a.ndim) + a.shape, (1,) * (a.ndim - b.ndim) + b.shape
    a = a.reshape([k for n in left for k in (n, 1)])
    b = b.reshape([k for n in right for k in (1, n)])
    return (a * b).reshape([m * n for m, n in zip(left, right, strict=True)])


@implements(np.cross)
def cross(
    a: Value, b: Value, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None
) -> Value:
    if axis is not None:
        axisa = axisb = axisc = axis
    u, v = list(moveaxis(as_value(a), axisa, 0)), list(moveaxis(as_value(b), axisb, 0))
    if not {len(u), len(v)} <= {2, 3}:
        raise ValueError(f"cross needs vectors of length 2 or 3, not {len(u)} and {len(v)}.")
    last = u[0] * v[1] - u[1] * v[0]
    if len(u) == len(v) == 2:
        return last
    u, v = [*u, 0], [*v, 0]
    return np.stack([u[1] * v[2] - u[2] * v[1], u[2] * v[0] - u[0] * v[2], last], axisc)


@implements(np.linalg.cross)
def cross_in_space(a: Value, b: Value, /, *, axis: int = -1) -> Value:
    if np.shape(a)[axis] != 3 or np.shape(b)[axis] != 3:
        raise ValueError(f"linalg.cross needs 3-vectors, not shapes {np.shape(a)}, {np.shape(b)}.")
    return cross(a, b, axis=axis)


@implements(np.trace)
def trace(
    a: Value, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: DTypeLike = None
) -> Value:
    return sum_(np.diagonal(a, offset, axis1, axis2), -1, dtype)


@implements(np.linalg.trace)
def matrix_trace(x: Value, /, *, offset: int = 0, dtype: DTypeLike = None) -> Value:
    return trace(x, offset, -2, -1, dtype)


@implements(np.linalg.diagonal)
def matrix_diagonal(x: Value, /, *, offset: int = 0) -> Value:
    return np.diagonal(x, offset, -2, -1)
