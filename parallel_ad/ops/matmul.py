"""Matrix products in all their forms, and the fully connected layer."""

import math
from collections.abc import Sequence
from typing import ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

from parallel_ad.arrays import Array, Shape
from parallel_ad.core.deferred import Deferred
from parallel_ad.core.dispatch import implements
from parallel_ad.core.node import Node
from parallel_ad.core.operation import Builtin, Gradients
from parallel_ad.core.tensor import Operand, Parameter, Tensor, Value, typed_as_tensor, unwrap
from parallel_ad.kernels import products
from parallel_ad.kernels.kernel import Kernel
from parallel_ad.kernels.panels import times_panels
from parallel_ad.kernels.products import product, task_cost
from parallel_ad.ops.batching import Batched, aligned
from parallel_ad.ops.joining import as_value
from parallel_ad.ops.matrices import check_inner
from parallel_ad.ops.reductions import summed
from parallel_ad.ops.shapes import Reshape
from parallel_ad.ops.sparse_products import entries_of, is_scipy_sparse, sparse_matmul
from parallel_ad.state.frozen import is_kept_eagerly, kept_panels

# With fewer columns than this, a batch of right operands is worth rearranging into one.
_NARROW = 16
_TINY_MATRIX, _SMALL_MATRIX, _TALL = 36, 4096, 4


def chain_matmul(a: Value, b: Value) -> Value:
    """`a @ b`, in which zero times infinity or NaN is zero, as in `chain`."""
    if type(a) is type(b) is np.ndarray:
        return product(a, b, None, products.chain_matmul)
    return ChainMatMul.apply(a, b)


def _rows(x: Value) -> Value:
    """All the samples of a batch as the rows of one matrix."""
    return x if x.ndim == 2 else _reshaped(x, (math.prod(x.shape[:-1]), x.shape[-1]))


def _reshaped(x: Value, shape: Shape) -> Value:
    """Faster, since it is not tracked as a view. So `x` or the result must stay internal."""
    return Reshape.apply(x, shape=shape) if type(x) is Tensor else x.reshape(shape)


class DeferredProduct(Deferred):
    """The gradient `left.T @ right`. A shared weight's many thin products become a single one."""

    __slots__ = ("left", "right", "size")

    def __init__(self, left: Value, right: Value) -> None:
        self.left, self.right, self.size = left, right, left.size + right.size

    @classmethod
    def total(cls, parts: Sequence[Self], node: Node) -> Value:
        if len(parts) == 1:
            return chain_matmul(parts[0].left.T, parts[0].right)
        left = np.concatenate([part.left for part in parts])
        return chain_matmul(left.T, np.concatenate([part.right for part in parts]))


def summed_outer(left: Value, right: Value) -> Value | Deferred:
    """`left.T @ right`, deferred if the factors are much smaller than the product."""
    if 2 * (left.size + right.size) <= left.shape[1] * right.shape[1]:
        return DeferredProduct(left, right)
    return chain_matmul(left.T, right)


def _expands(a: Value, b: Value) -> bool:
    """Whether `a` makes much of each tiny matrix in `b`, as the directions of a Jacobian do.

    Generated code then makes each product where it is used. One large product would be stored.
    """
    is_tall = len(a) > _TALL * a.shape[1] and a.size <= _SMALL_MATRIX
    return is_tall and b.shape[-1] > 1 and math.prod(b.shape[-2:]) <= _TINY_MATRIX


class MatMul(Builtin):
    """For operands of two or more dimensions."""

    kernel: ClassVar[Kernel] = products.matmul
    _runs_in_tiles = True

    def forward(self, a: Array, b: Array) -> Array:
        self._saved = a, b
        self.cost = task_cost(a.shape[-1], a.itemsize)
        return product(a, b, None, self.kernel)

    def backward(self, grad: Value, a: Value, b: Value) -> Gradients:
        def in_a() -> Value | Deferred:
            if grad.ndim == 2:
                return summed_outer(grad.T, b.T)
            if a.ndim == 2:  # Shared by the batch.
                return summed_outer(_rows(grad.mT), _rows(b.mT))
            return chain_matmul(grad, b.mT)

        def in_b() -> Value | Deferred:
            if b.ndim == 2 == a.ndim and b.shape[1] == 1:
                return chain_matmul(a.T, grad)
            return summed_outer(_rows(a), _rows(grad)) if b.ndim == 2 else chain_matmul(a.mT, grad)

        return in_a, in_b

    def batch(self, batched: Batched, a: Value, b: Value) -> Value:
        if not batched[1] and b.ndim == 2:
            return self.apply(_rows(a), b).reshape(*a.shape[:-1], b.shape[1])
        if not batched[0] and a.ndim == 2 and b.shape[-1] < _NARROW and not _expands(a, b):
            return self.batch((True, False), b.mT, a.T).mT
        return self.apply(*aligned(batched, (a, b), (2, 2)))


class ChainMatMul(MatMul):
    kernel = products.chain_matmul


class MatVec(Builtin):
    """A matrix times a vector. It is common in loops, where reshaping around MatMul is too slow."""

    def forward(self, a: Array, v: Array) -> Array:
        self.save(a, v)
        self.cost = len(v) * 0.1
        return product(a, v[:, None])[:, 0]

    def backward(self, grad: Value, a: Value, v: Value) -> Gradients:
        row = grad[None]
        return lambda: summed_outer(row, v[None]), lambda: chain_matmul(row, a)[0]

    def batch(self, batched: Batched, a: Value, v: Value) -> Value:
        if not batched[1]:
            return self.apply(_rows(a), v).reshape(a.shape[:-1])
        return MatMul.apply(a, v[..., None])[..., 0] if batched[0] else MatMul.apply(v, a.T)


class Linear(Builtin):
    """`x @ w + b` for a matrix `x` and a vector `b`."""

    _runs_in_tiles = True

    def forward(self, x: Array, w: Array, b: Array) -> Array:
        self.save(x, w)
        self.cost = task_cost(len(w), w.itemsize)
        return product(x, w, b)

    def backward(self, grad: Value, x: Value, w: Value) -> Gradients:
        return (
            lambda: chain_matmul(grad, w.T),
            lambda: summed_outer(x, grad),
            lambda: summed(grad, (0,)),
        )

    def batch(self, batched: Batched, x: Value, w: Value, b: Value) -> Value:
        if not any(batched[1:]):
            return self.apply(_rows(x), w, b).reshape(*x.shape[:-1], w.shape[1])
        y = MatMul().batch(batched[:2], x, w) if any(batched[:2]) else MatMul.apply(x, w)
        return y + (b[:, None] if batched[2] else b)


class _PackedProduct(Builtin):
    """An eager product with a frozen Parameter, whose matrix is packed once and kept."""

    def __init__(self, matrix: Array) -> None:
        self._matrix: Array | None = matrix

    def forward(self, *inputs: Array) -> Array:
        x, w, *bias = inputs
        # A snapshot or a transform may have put another array in its place.
        is_same, self._matrix = w is self._matrix, None
        one_dtype = all(other.dtype == w.dtype for other in inputs)
        if not (is_same and one_dtype) or (panels := kept_panels(w)) is None:
            y: Array = super().forward(*inputs)
            return y
        self.save(x, w)
        self.cost = task_cost(len(w), w.itemsize)
        return times_panels(w, panels, products.matmul, x, *bias)


class FrozenMatMul(_PackedProduct, MatMul):
    _name = "MatMul"


class FrozenLinear(_PackedProduct, Linear):
    _name = "Linear"


def _times_matrix(x: Value, w: Value, *bias: object) -> Value:
    """`x @ w + bias` for two matrices."""
    if is_kept_eagerly(w, x):
        return (FrozenLinear if bias else FrozenMatMul).apply(x, w, *bias, matrix=unwrap(w))
    return (Linear if bias else MatMul).apply(x, w, *bias)


@implements(np.matmul, np.linalg.matmul)
def matmul(a: Value, b: Value, /) -> Value:
    if type(a) is not Tensor:
        if is_scipy_sparse(a):
            return sparse_matmul(*entries_of(a), b, dense_first=False)
        a = as_value(a)
    if type(b) is not Tensor:
        if is_scipy_sparse(b):
            return sparse_matmul(*entries_of(b), a, dense_first=True)
        b = as_value(b)
    left, right = a.shape, b.shape
    if len(left) == 2 == len(right) and left[1] == right[0]:
        may_be_frozen = type(b) is Parameter and b._node.frozen
        return _times_matrix(a, b) if may_be_frozen else MatMul.apply(a, b)
    check_inner("matmul", left, right)
    if len(left) == 2:
        return (MatVec if len(right) == 1 else MatMul).apply(a, b)
    if len(right) == 1:
        return MatVec.apply(_rows(a), b).reshape(left[:-1])
    if len(left) == 1 or len(right) == 2:
        times = _times_matrix if len(right) == 2 else MatMul.apply
        return times(_rows(a), b).reshape(*left[:-1], *right[:-2], right[-1])
    if math.prod(right[:-2]) == 1 and len(right) <= len(left):
        return matmul(a, b.reshape(right[-2:]))
    if math.prod(left[:-2]) == 1 and len(left) <= len(right):
        return matmul(a.reshape(left[-2:]), b)
    return MatMul.apply(a, b)


@implements(np.dot)
def dot(a: Value, b: Value) -> Value:
    if not np.ndim(a) or not np.ndim(b):
        return as_value(a) * as_value(b)  # A Python number widens the other, as in NumPy.
    a, b = as_value(a), as_value(b)
    check_inner("dot", a.shape, b.shape)
    if b.ndim <= 2:
        return matmul(a, b)
    return matmul(a, _rows(b.mT).T).reshape(*a.shape[:-1], *b.shape[:-2], b.shape[-1])


@implements(np.outer)
def outer(a: Value, b: Value) -> Value:
    return MatMul.apply(as_value(a).reshape(-1, 1), as_value(b).reshape(1, -1))


@typed_as_tensor
def linear(x: ArrayLike, w: ArrayLike, b: ArrayLike | None = None, alpha: Operand = 1.0) -> Value:
    """`alpha * (x @ w) + b`, for `w` of shape (inputs, outputs) and any leading axes on `x`."""
    x = as_value(x)
    if (
        type(w) is Parameter
        and type(b) is Parameter
        and (type(alpha) is float and alpha == 1)
        and len(shape := x.shape) == 2 == len((leaf := w._node).shape)
        and leaf.shape == shape[1:] + b._node.shape
        and not leaf.frozen
    ):
        return Linear.apply(x, w, b)  # The checks below cost more than a small product.
    w = as_value(w)
    b = b if b is None or isinstance(b, (Tensor, int, float)) else as_value(b)
    if w.ndim != 2 or x.shape[-1:] != w.shape[:1]:
        raise ValueError(
            f"linear: shape mismatch between x {x.shape} and w {w.shape}, which must be "
            "(..., inputs) and (inputs, outputs)."
        )
    shape = (*x.shape[:-1], w.shape[1])
    if isinstance(alpha, Tensor) or alpha != 1:
        alpha = alpha if isinstance(alpha, Tensor) else np.asarray(alpha).item()
        x, w = (x * alpha, w) if x.size < w.size else (x, w * alpha)
    if getattr(b, "shape", None) == shape[-1:]:
        y = _times_matrix(_rows(x), w, b)
        return y if x.ndim == 2 else _reshaped(y, shape)
    if b is not None and not broadcasts(np.shape(b), shape):
        raise ValueError(f"linear: a bias of shape {np.shape(b)} does not fit the result, {shape}.")
    return matmul(x, w) if b is None else matmul(x, w) + b


def broadcasts(shape: Shape, to: Shape) -> bool:
    pairs = zip(shape[::-1], to[::-1], strict=False)
    return len(shape) <= len(to) and all(n in (1, m) for n, m in pairs)
